//! The daemon's helpers: this same program, which opens its files as root and then gives up all else.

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

/// A helper that starts in `directory`. It is the running program, even after an upgrade.
pub fn command(name: &str, directory: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("hotcell").arg(name).current_dir(directory).env_clear();
    command
}

/// Gives this process, which has one thread, its own mounts and a network of only these addresses.
pub fn leave_the_host(addresses: &[Ipv4Addr]) -> Result<()> {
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

/// Leaves the process its descriptors, and no file, network, privilege or child. It has one thread.
pub fn enter(uid: u32) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot give up the network")?;
    enter_with_network(uid)
}

/// The same, but it can still make connections.
pub fn enter_with_network(uid: u32) -> Result<()> {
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
        Ok(setrlimit(Resource::Nproc, Rlimit { current: Some(0), maximum: Some(0) })?)
    };
    confine().context("cannot give up the daemon's privileges")
}
