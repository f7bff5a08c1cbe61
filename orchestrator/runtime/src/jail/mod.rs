//! The host resources of one guest: a directory, a uid, a cgroup, a namespace and a process.
//!
//! The directory is made first and removed last, and the names of all other resources follow from
//! its name. So after a crash, the directories lead to everything that must be cleaned up, and to
//! nothing else.

mod cgroup;
mod config;
mod console;
mod huge_pages;
mod network;
mod process;
mod spawn;
pub(crate) mod steering;
pub(crate) mod sys;

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hotcell_protocol::container::IDS;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{UnmountFlags, unmount};
use tokio::net::UnixStream;

pub use self::cgroup::LimitHits;
pub(crate) use self::cgroup::{Cgroup, Limits};
pub use self::config::JailConfig;
pub(crate) use self::console::Console;
pub use self::network::Network;
pub(crate) use self::network::{GUEST_MAC, on_own_thread};
pub use self::process::Process;
pub(crate) use self::spawn::{Child, NewNamespaces, Spawn};
use crate::warden::{self, Request, hard_link};
use crate::{Priority, random_bytes, random_hex, remove_path};

pub const API_SOCKET: &str = "api.sock";
/// Only a VM that boots has this file in its jail. A restored one does not.
pub const KERNEL_FILE: &str = "vmlinux";
/// A jail has this file if its guest has the address [`GUEST_MAC`]. A guest of the first release
/// chose its own, and keeps that in its checkpoints.
pub const FIXED_MAC_FILE: &str = "fixed-mac";
pub const TAP_NAME: &str = "tap0";
/// Holds a symlink from each uid in use to its jail. All homes share it, so no two guests get the
/// same uid.
pub(crate) const UID_LEASES: &str = "/run/hotcell/uids";
pub(crate) const RUN_DIR: &str = "/run/hotcell";

#[derive(Debug, Clone)]
pub struct Binaries {
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GuestKind {
    Firecracker,
    Container,
}

impl GuestKind {
    const ALL: [Self; 2] = [Self::Firecracker, Self::Container];
}

/// The jails of one home. The caller must hold the home's lock.
pub struct Jails {
    base: PathBuf,
    cgroup: Cgroup,
    config: JailConfig,
    /// Whether new jails are allowed. Making one holds the read lock, so that `close` waits for it.
    open: RwLock<bool>,
}

impl Jails {
    pub fn new(home: &Path, config: JailConfig) -> Result<Arc<Self>> {
        let home =
            home.canonicalize().with_context(|| format!("cannot find {}", home.display()))?;
        let (base, cgroup) = (home.join("jails"), Cgroup::of_home(&home));
        Ok(Arc::new(Self { base, cgroup, config, open: RwLock::new(false) }))
    }

    pub fn config(&self) -> &JailConfig {
        &self.config
    }

    /// The processes of each jail that has any.
    pub fn processes(&self) -> Vec<Vec<i32>> {
        self.cgroup.guests().iter().map(Cgroup::processes).filter(|pids| !pids.is_empty()).collect()
    }

    /// Removes what an earlier daemon left, except the jails in `kept`, and allows new jails.
    pub fn open(self: &Arc<Self>, kept: &HashSet<String>) -> Result<()> {
        self.remove_all_except(kept)?;
        for directory in GuestKind::ALL.map(|kind| self.directory(kind)) {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&directory)
                .with_context(|| format!("cannot make {}", directory.display()))?;
        }
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = true;
        Ok(())
    }

    /// Refuses new jails, and removes every one that there is.
    pub fn close(self: &Arc<Self>) -> Result<()> {
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = false;
        Ok(warden::ask(&Request::RemoveJails, &[]).map(drop)?)
    }

    pub(crate) fn find(self: &Arc<Self>, id: &str) -> Option<Jail> {
        let uid = id.split('-').next()?.parse().ok()?;
        let candidates = GuestKind::ALL.map(|kind| Jail {
            jails: self.clone(),
            id: id.to_owned(),
            uid,
            kind,
            cpu_microseconds: Arc::default(),
        });
        candidates.into_iter().find(|jail| jail.dir().exists())
    }

    fn remove_all_except(self: &Arc<Self>, kept: &HashSet<String>) -> Result<()> {
        let kept: Vec<_> = kept.iter().filter_map(|id| self.find(id)).collect();
        // Remove cgroups first, which also stops VMs whose directories somebody has deleted.
        for cgroup in self.cgroup.guests() {
            if !kept.iter().any(|jail| jail.cgroup().name == cgroup.name) {
                cgroup.remove()?;
            }
        }
        for entry in
            GuestKind::ALL.into_iter().flat_map(|kind| fs::read_dir(self.directory(kind))).flatten()
        {
            if let Some(jail) = self.find(&entry?.file_name().to_string_lossy())
                && !kept.iter().any(|kept| kept.id == jail.id)
            {
                jail.remove()?;
            }
        }
        Ok(())
    }

    /// Makes a jail, lets `populate` put files in it, and starts Firecracker there.
    pub(crate) fn launch(
        self: &Arc<Self>,
        binaries: &Binaries,
        (vcpus, memory_mib): (u8, u32),
        priority: Priority,
        populate: impl FnOnce(&Jail) -> Result<()>,
    ) -> Result<(Jail, Process)> {
        let memory_bytes = u64::from(memory_mib) << 20;
        let limits = Limits {
            cpu_percent: u64::from(vcpus) * 100 + u64::from(self.config.cpu_overhead_percent),
            threads: u64::from(vcpus) + u64::from(self.config.max_threads),
            // The hundredth is for the page tables of the host and of KVM.
            memory_bytes: memory_bytes + memory_bytes / 100 + self.config.memory_overhead.0,
        };
        self.create_jail(GuestKind::Firecracker, limits, |jail| {
            fs::create_dir(jail.root())?;
            jail.link_into_dir(&binaries.firecracker, "firecracker")?;
            jail.link_into_dir(&binaries.jailer, "jailer")?;
            populate(jail)?;
            let process = Process::start(jail, binaries)?;
            // Not earlier, because the jailer takes kernel locks that all other starts wait for.
            jail.set_priority(priority).map(|()| process)
        })
    }

    /// Makes a jail with its cgroup, and removes it again if `start` fails.
    pub(crate) fn create_jail<T>(
        self: &Arc<Self>,
        kind: GuestKind,
        limits: Limits,
        start: impl FnOnce(&Jail) -> Result<T>,
    ) -> Result<(Jail, T)> {
        let _open = self.hold_open()?;
        let jail = self.reserve(kind)?;
        let start = || {
            jail.cgroup().create()?;
            jail.cgroup().limit(limits)?;
            jail.set_priority(Priority::Serving)?;
            start(&jail)
        };
        match start() {
            Ok(started) => Ok((jail, started)),
            Err(error) => match jail.remove() {
                Ok(()) => Err(error),
                Err(undo) => Err(error.context(format!("{undo:#}, after the start failed"))),
            },
        }
    }

    /// Keeps [`Jails::close`] waiting while the caller starts a process that it would have to kill.
    pub(crate) fn hold_open(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        ensure!(*open, "the daemon is stopping");
        Ok(open)
    }

    fn reserve(self: &Arc<Self>, kind: GuestKind) -> Result<Jail> {
        let config = &self.config;
        let (first, count, stride, key) = match kind {
            GuestKind::Firecracker => (config.first_uid, config.uid_count, 1, "uid_count"),
            GuestKind::Container => {
                (config.first_container_id, config.container_count, IDS, "container_count")
            }
        };
        let start = u32::from_le_bytes(random_bytes()?) % count;
        for offset in (start..count).chain(0..start) {
            let uid = first + offset * stride;
            let jail = Jail {
                jails: self.clone(),
                id: format!("{uid}-{}", random_hex::<4>()?),
                uid,
                kind,
                cpu_microseconds: Arc::default(),
            };
            fs::create_dir(jail.dir()).context("cannot make a jail")?;
            let Err(error) = symlink(jail.dir(), jail.lease()) else { return Ok(jail) };
            fs::remove_dir(jail.dir())?;
            ensure!(error.kind() == ErrorKind::AlreadyExists, "cannot lease a uid: {error}");
        }
        bail!("the ids for all {count} guests are in use; raise {key} under [jail]")
    }

    /// The jailer puts each jail below the name of the program that it runs.
    fn directory(&self, kind: GuestKind) -> PathBuf {
        self.base.join(if kind == GuestKind::Firecracker { "firecracker" } else { "container" })
    }
}

/// Ends every guest of a home, and removes all that its daemons have made on the host. This is for
/// root, so it follows no symlink of the daemon's.
pub fn remove_all_of(home: &Path) -> Result<()> {
    let home = home.canonicalize().with_context(|| format!("cannot find {}", home.display()))?;
    let (cgroup, jails) = (Cgroup::of_home(&home), home.join("jails"));
    cgroup.remove()?;
    for lease in fs::read_dir(UID_LEASES).into_iter().flatten().flatten().map(|it| it.path()) {
        if fs::read_link(&lease).is_ok_and(|holder| holder.starts_with(&jails)) {
            remove_path(&lease)?;
        }
    }
    forget_user_namespace(&cgroup)?;
    remove_path(&jails)
}

/// Where the user namespace of a home's daemons is mounted.
pub(crate) fn user_namespace_file(home: &Cgroup) -> PathBuf {
    Path::new(RUN_DIR).join(Path::new(&home.name).file_name().unwrap_or_default())
}

pub(crate) fn forget_user_namespace(home: &Cgroup) -> Result<()> {
    let file = user_namespace_file(home);
    // It fails if nothing is mounted there.
    let _ = unmount(&file, UnmountFlags::DETACH);
    remove_path(&file)
}

#[derive(Clone)]
pub struct Jail {
    jails: Arc<Jails>,
    id: String,
    /// For a container, this is the first uid of its range.
    uid: u32,
    pub(crate) kind: GuestKind,
    /// The last reading of its CPU time, which outlasts its cgroup.
    cpu_microseconds: Arc<AtomicU64>,
}

impl Jail {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn uid(&self) -> u32 {
        self.uid
    }

    pub fn config(&self) -> &JailConfig {
        &self.jails.config
    }

    /// The jail's directory, which only the daemon uses. Firecracker sees only [`Jail::root`]
    /// inside it.
    pub fn dir(&self) -> PathBuf {
        self.jails.directory(self.kind).join(&self.id)
    }

    /// Firecracker's chroot. Firecracker can write this directory, so the daemon follows no symlink
    /// in it.
    pub fn root(&self) -> PathBuf {
        self.dir().join("root")
    }

    /// Hard-links a file into the chroot as `name`, replacing any other. All links share one owner
    /// and mode, so a shared image is no guest's, and world-readable. Its private parent directories
    /// keep others out.
    pub fn link_into_chroot(&self, source: &Path, name: &str) -> Result<()> {
        let target = self.root().join(name);
        remove_path(&target)?;
        hard_link(source, &target)
            .with_context(|| format!("cannot link {} into jail {}", source.display(), self.id))
    }

    /// Hard-links a file into [`Jail::dir`], where a checkpoint finds everything that the VM
    /// depends on.
    pub fn link_into_dir(&self, source: &Path, name: &str) -> Result<()> {
        let target = self.dir().join(name);
        if source != target {
            remove_path(&target)?;
            hard_link(source, &target).with_context(|| {
                format!("cannot link {} into jail {}", source.display(), self.id)
            })?;
        }
        Ok(())
    }

    /// Hard-links a file into both the jail's directory and the chroot.
    pub fn link_into_both(&self, source: &Path, name: &str) -> Result<()> {
        self.link_into_dir(source, name).and_then(|()| self.link_into_chroot(source, name))
    }

    /// Makes a file in [`Jail::dir`] that Firecracker may write once it is linked.
    pub fn create_file(&self, name: &str) -> Result<File> {
        let path = self.dir().join(name);
        remove_path(&path)?;
        let file =
            OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot make {}", path.display()))?;
        self.chown_to_guest(&file)?;
        Ok(file)
    }

    pub fn chown_to_guest(&self, file: &File) -> Result<()> {
        Ok(fchown(file, Some(self.uid), Some(self.uid))?)
    }

    /// Opens the file of a socket in the root, to connect to it through `/proc/self/fd`. That follows
    /// no symlink that Firecracker may have left, and avoids the limit of 107 bytes on the path.
    pub fn open_socket(&self, name: &str) -> std::io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::open(self.root().join(name), flags, Mode::empty())?)
    }

    pub async fn connect(&self, name: &str) -> std::io::Result<UnixStream> {
        let socket = self.open_socket(name)?;
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }

    pub fn set_priority(&self, priority: Priority) -> Result<()> {
        self.cgroup().set_cpu_weight(match priority {
            Priority::Refill => self.config().refill_cpu_weight,
            Priority::Serving => self.config().cpu_weight,
        })
    }

    pub fn was_out_of_memory(&self) -> bool {
        self.cgroup().limit_hits().out_of_memory_kills > 0
    }

    pub fn cpu_time(&self) -> Duration {
        let read = self.cgroup().cpu_microseconds().unwrap_or(0);
        Duration::from_micros(self.cpu_microseconds.fetch_max(read, Ordering::Relaxed).max(read))
    }

    /// Kills Firecracker and waits for it. The files stay.
    pub fn stop(&self) -> Result<()> {
        self.cpu_time();
        self.cgroup().remove()
    }

    /// Kills the guest and removes all of its resources. Calling it twice is harmless.
    pub fn remove(&self) -> Result<()> {
        self.stop()?;
        if fs::read_link(self.lease()).is_ok_and(|holder| holder == self.dir()) {
            remove_path(&self.lease())?;
        }
        remove_path(&self.dir())
    }

    pub(crate) fn cgroup(&self) -> Cgroup {
        self.jails.cgroup.child(&self.id)
    }

    fn lease(&self) -> PathBuf {
        Path::new(UID_LEASES).join(self.uid.to_string())
    }
}
