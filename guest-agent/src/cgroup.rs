//! Gives each command in a microVM its own cgroup.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hotcell_protocol::RequestId;
use tokio::io::Interest;

use crate::{Platform, sys};

const COMMANDS: &str = "/sys/fs/cgroup/commands";
/// Memory that commands cannot use, so that the agent can still report when they run out.
const RESERVED_BYTES: u64 = 48 << 20;

const FREEZE_TIMEOUT: Duration = Duration::from_secs(60);
const EMPTY: &str = "populated 0";

pub fn prepare() -> io::Result<()> {
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids")?;
    fs::create_dir(COMMANDS)?;
    let system = rustix::system::sysinfo();
    let memory = system.totalram * u64::from(system.mem_unit);
    fs::write(format!("{COMMANDS}/memory.max"), memory.saturating_sub(RESERVED_BYTES).to_string())
}

/// Keeps every command frozen until it is dropped.
pub struct Frozen(());

/// Freezes all commands. Returns `None` if none is running.
pub async fn freeze_commands() -> io::Result<Option<Frozen>> {
    let events = Events::of(Path::new(COMMANDS))?;
    if events.has(EMPTY)? {
        return Ok(None);
    }
    fs::write(format!("{COMMANDS}/cgroup.freeze"), "1")?;
    let frozen = Frozen(());
    tokio::time::timeout(FREEZE_TIMEOUT, events.until("frozen 1")).await??;
    Ok(Some(frozen))
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = fs::write(format!("{COMMANDS}/cgroup.freeze"), "0");
    }
}

/// Counts how often the commands, taken together, have hit their cgroup's limits.
#[derive(Clone, Copy, Default)]
pub struct LimitHits {
    pub out_of_memory_kills: u64,
    pub forks: u64,
}

impl LimitHits {
    /// Reads the counters. They are zero in a container, whose cgroup only the host can read.
    pub fn count(platform: Platform) -> Self {
        if platform != Platform::MicroVm {
            return Self::default();
        }
        let counter = |file: &str, key: &str| {
            let events = fs::read_to_string(format!("{COMMANDS}/{file}")).ok()?;
            events.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
        };
        Self {
            out_of_memory_kills: counter("memory.events", "oom_kill ").unwrap_or(0),
            forks: counter("pids.events", "max ").unwrap_or(0),
        }
    }
}

/// The cgroup of one command. It inherits its parent's limits and enables no controllers, which
/// makes it cheap to create.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create(exec: RequestId, max_processes: u32) -> io::Result<Self> {
        fs::write(format!("{COMMANDS}/pids.max"), max_processes.to_string())?;
        let path = PathBuf::from(format!("{COMMANDS}/{exec}"));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    pub fn procs(&self) -> io::Result<OwnedFd> {
        Ok(OpenOptions::new().write(true).open(self.0.join("cgroup.procs"))?.into())
    }

    pub fn processes(&self) -> Vec<u32> {
        let listed = fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default();
        listed.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Kills every process, and waits until they are gone.
    pub async fn kill_all(&self) -> io::Result<()> {
        let events = Events::of(&self.0)?;
        if events.has(EMPTY)? {
            return Ok(());
        }
        fs::write(self.0.join("cgroup.kill"), "1")?;
        events.until(EMPTY).await
    }

    pub async fn wait_until_empty(&self) -> io::Result<()> {
        Events::of(&self.0)?.until(EMPTY).await
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // Removal fails only if a root command has made child cgroups, which are harmless to leave.
        let _ = fs::remove_dir(&self.0);
    }
}

struct Events(OwnedFd);

impl Events {
    fn of(cgroup: &Path) -> io::Result<Self> {
        Ok(Self(File::open(cgroup.join("cgroup.events"))?.into()))
    }

    fn has(&self, line: &str) -> io::Result<bool> {
        let mut text = [0; 64];
        let length = rustix::io::pread(&self.0, &mut text, 0)?;
        Ok(text[..length].split(|&byte| byte == b'\n').any(|found| found == line.as_bytes()))
    }

    async fn until(self, line: &str) -> io::Result<()> {
        let changes = sys::watch(self.0.try_clone()?, Interest::PRIORITY)?;
        while !self.has(line)? {
            changes.ready(Interest::PRIORITY).await?.clear_ready();
        }
        Ok(())
    }
}
