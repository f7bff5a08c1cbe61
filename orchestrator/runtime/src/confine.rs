//! Confines the daemon's helper processes. Each runs this same program, opens its files as the
//! daemon, and then drops its privileges.

use std::ffi::OsString;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

use crate::netlink;
pub use crate::seccomp::Helper;

/// The id of helpers that need none of their own. On the host it is the one after the daemon's.
pub const NOBODY: u32 = 65_534;

/// Builds the command for a helper. `/proc/self/exe` is the running version, even after an upgrade
/// has replaced the file.
pub fn command(name: &str, directory: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("hotcell").arg(name).current_dir(directory).env_clear();
    command
}

/// The daemon's variables that choose the authorities of TLS, for a helper that speaks it.
pub fn certificate_variables() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(|(name, _)| name == "SSL_CERT_FILE" || name == "SSL_CERT_DIR")
}

/// Moves this process into new mount and network namespaces, whose only addresses are loopback and
/// `addresses`. The process must have only one thread.
pub fn isolate_from_host(addresses: &[Ipv4Addr]) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
        .context("cannot make namespaces")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    netlink::configure(async |netlink| {
        netlink.bring_up("lo", None).await?;
        for &address in addresses {
            netlink.add_address("lo", address, 32).await?;
        }
        Ok(())
    })
}

/// Takes away the filesystem, the network, all privileges, and the system calls that this kind of helper
/// does not need. Open descriptors keep working. The process must have only one thread.
pub fn enter(uid: u32, helper: Helper) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot give up the network")?;
    drop_privileges(uid, helper)
}

/// Like [`enter`], but the process can still open network connections.
pub fn drop_privileges(uid: u32, helper: Helper) -> Result<()> {
    drop_privileges_but_threads(uid, helper, 0)
}

/// The process keeps only the directory `void` as its root, and may have `threads` of them.
pub(crate) fn drop_privileges_but_threads(uid: u32, helper: Helper, threads: u64) -> Result<()> {
    let confine = || -> Result<()> {
        unshare(CloneFlags::CLONE_NEWIPC)?;
        fs::create_dir_all("void")?;
        std::os::unix::fs::chroot("void")?;
        std::env::set_current_dir("/")?;
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(uid));
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
        rustix::thread::set_no_new_privs(true)?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        setrlimit(Resource::Nproc, Rlimit { current: Some(threads), maximum: Some(threads) })?;
        helper.apply_filter()
    };
    confine().context("cannot give up the daemon's privileges")
}
