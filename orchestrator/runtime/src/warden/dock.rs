//! Locks the flags of a mount. Otherwise the daemon could clear `nodev`, and reach the host's disk
//! through a device node in an image that it wrote.
//!
//! The kernel locks them only in a mount that has propagated to another user namespace. So each
//! mount is attached in an outer namespace, and cloned from its copy in an inner one.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, Mode, mkdirat, unlinkat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_change, move_mount, open_tree, unmount,
};

use super::drop::Holder;
use crate::jail::{RUN_DIR, on_own_thread};

const CLEARING_DELAY: Duration = Duration::from_millis(50);

/// Its namespaces are made at the first use.
#[derive(Default)]
pub struct Dock {
    namespaces: Mutex<Option<Arc<Namespaces>>>,
    next_name: AtomicU64,
}

struct Namespaces {
    /// The warden's own namespace.
    home: File,
    outer: File,
    inner: File,
    /// The directory of the mount points, in the outer namespace.
    berths: File,
}

impl Namespaces {
    /// Unmounts both copies, and must run on a thread that ends afterwards. An unmount interrupts all
    /// CPUs, so it comes only when the container has started.
    fn clear(&self, name: &str) -> Result<()> {
        std::thread::sleep(CLEARING_DELAY);
        unshare(CloneFlags::CLONE_FS)?;
        setns(&self.outer, CloneFlags::CLONE_NEWNS)?;
        // It fails if the mount has failed.
        let _ = unmount(format!("{RUN_DIR}/{name}"), UnmountFlags::DETACH);
        Ok(unlinkat(&self.berths, name, AtFlags::REMOVEDIR)?)
    }
}

impl Dock {
    /// `make` returns a detached mount, and may enter any mount namespace. It runs on the caller's
    /// thread, since a task waits for it.
    pub fn lock(&self, make: impl FnOnce() -> Result<OwnedFd>) -> Result<OwnedFd> {
        let namespaces = self.namespaces().context("cannot make a mount namespace")?;
        let name = self.next_name.fetch_add(1, Ordering::Relaxed).to_string();
        let Namespaces { home, outer, inner, berths } = &*namespaces;
        unshare(CloneFlags::CLONE_FS)?;
        mkdirat(berths, &name, Mode::RWXU)?;
        let locked = make().and_then(|mount| {
            setns(outer, CloneFlags::CLONE_NEWNS)?;
            move_mount(mount, "", berths, &name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            setns(inner, CloneFlags::CLONE_NEWNS)?;
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            Ok(open_tree(CWD, format!("{RUN_DIR}/{name}"), flags)?)
        });
        // Root must never follow a path in a namespace that the daemon has arranged.
        if setns(home, CloneFlags::CLONE_NEWNS).is_err() {
            std::process::exit(1);
        }
        std::thread::Builder::new().spawn(move || namespaces.clear(&name))?;
        locked
    }

    fn namespaces(&self) -> Result<Arc<Namespaces>> {
        let mut made = self.namespaces.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(namespaces) = &*made {
            return Ok(namespaces.clone());
        }
        let home = File::open("/proc/thread-self/ns/mnt")?;
        let namespaces = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount("dock", RUN_DIR, "tmpfs", MountFlags::empty(), c"mode=700")?;
            mount_change(RUN_DIR, MountPropagationFlags::SHARED)?;
            Ok(Namespaces {
                home,
                outer: File::open("/proc/thread-self/ns/mnt")?,
                inner: File::open(Holder::start()?.file("ns/mnt"))?,
                berths: File::open(RUN_DIR)?,
            })
        })?;
        Ok(made.insert(namespaces.into()).clone())
    }
}
