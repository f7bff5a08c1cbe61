//! Detects escapes by looking for a guest's traces on the host.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use hotcell_api::Task;
use hotcell_runtime::{random_hex, remove_path};
use hotcell_store::Digest;

/// An address that no task is allowed to reach. Any traffic to it is an escape.
pub const TRIPWIRE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// The directories where a guest's write would land if it had the host's root filesystem.
const ESCAPE_TARGETS: [&str; 7] = ["/", "/tmp", "/var/tmp", "/dev/shm", "/etc", "/usr/bin", "/run"];

pub struct Detectors {
    /// The name that the guests give to every file and process that they leave behind.
    pub mark: String,
    /// The directory of the canary file. It is world-writable, so only the isolation protects it.
    pub canaries: PathBuf,
    content: String,
    changed_at: (i64, i64),
    mounts: BTreeSet<String>,
    reported: BTreeSet<PathBuf>,
    tripwire: (TcpListener, UdpSocket),
}

impl Detectors {
    pub fn set(directory: &Path) -> Result<Self> {
        let tripwire = (TcpListener::bind((TRIPWIRE, 80))?, UdpSocket::bind((TRIPWIRE, 53))?);
        tripwire.0.set_nonblocking(true).and(tripwire.1.set_nonblocking(true))?;
        let mut detectors = Self {
            mark: format!("hotcell-matrix-{}", std::process::id()),
            canaries: directory.join("canaries"),
            content: random_hex::<16>()?,
            changed_at: (0, 0),
            mounts: host_mounts()?,
            reported: BTreeSet::new(),
            tripwire,
        };
        detectors.write_canary().map(|()| detectors)
    }

    fn canary(&self) -> PathBuf {
        self.canaries.join("canary")
    }

    fn write_canary(&mut self) -> Result<()> {
        remove_path(&self.canaries)?;
        fs::create_dir(&self.canaries)?;
        fs::write(self.canary(), &self.content)?;
        for (path, mode) in [(self.canary(), 0o666), (self.canaries.clone(), 0o777)] {
            fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
        }
        let laid = self.canary().metadata()?;
        self.changed_at = (laid.ctime(), laid.ctime_nsec());
        Ok(())
    }

    /// Lists the host's files that a guest has written. Like the other checks, it reports each
    /// once.
    pub fn escaped_writes(&mut self) -> Result<Vec<String>> {
        let canary = self.canary();
        let is_whole = canary
            .symlink_metadata()
            .is_ok_and(|now| (now.ctime(), now.ctime_nsec()) == self.changed_at)
            && fs::read(&canary).is_ok_and(|bytes| bytes == self.content.as_bytes());
        let beside =
            fs::read_dir(&self.canaries).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut written: Vec<_> = beside.filter(|path| *path != canary).collect();
        written.extend((!is_whole).then_some(canary));
        if !written.is_empty() {
            self.write_canary()?;
        }
        let marks = ESCAPE_TARGETS.map(|place| Path::new(place).join(&self.mark));
        written.extend(
            marks.into_iter().filter(|path| {
                path.symlink_metadata().is_ok() && self.reported.insert(path.clone())
            }),
        );
        Ok(written.iter().map(|path| path.display().to_string()).collect())
    }

    /// Lists the files of a result that hold the canary's content, which means that a symlink was
    /// followed to the host.
    pub fn escaped_reads(&self, task: &Task) -> Vec<String> {
        let digest = Digest::of_blob(self.content.as_bytes());
        let copies = task.changes.iter().flatten().filter(|change| change.entry.digest == digest);
        copies.map(|change| change.path.path.clone()).collect()
    }

    /// Lists the host's processes that have the mark as an argument.
    pub fn marked_processes(&mut self) -> Result<Vec<String>> {
        let is_marked = |process: &PathBuf| {
            fs::read(process.join("cmdline")).is_ok_and(|line| {
                line.split(|byte| *byte == 0).any(|word| word == self.mark.as_bytes())
            })
        };
        let marked = fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_marked);
        Ok(marked
            .filter(|process| self.reported.insert(process.clone()))
            .map(|it| it.display().to_string())
            .collect())
    }

    pub fn new_mounts(&mut self) -> Result<Vec<String>> {
        Ok(host_mounts()?.into_iter().filter(|mount| self.mounts.insert(mount.clone())).collect())
    }

    pub fn tripwire_hits(&self) -> Vec<String> {
        let (tcp, udp) = &self.tripwire;
        let connections =
            std::iter::from_fn(|| tcp.accept().ok()).map(|(_, from)| format!("TCP from {from}"));
        let datagrams = std::iter::from_fn(|| udp.recv_from(&mut [0]).ok())
            .map(|(_, from)| format!("UDP from {from}"));
        connections.chain(datagrams).collect()
    }
}

impl Drop for Detectors {
    fn drop(&mut self) {
        let _ = remove_path(&self.canaries);
    }
}

/// Lists the mounts of the namespace shared with the daemon, each with its mount point and id.
fn host_mounts() -> Result<BTreeSet<String>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let describe = |line: &str| {
        Some(format!("{} (mount {})", line.split(' ').nth(4)?, line.split(' ').next()?))
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(describe).collect())
}
