//! The system calls that no library wraps safely. All of the agent's `unsafe` is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::user::User;

const BLKFLSBUF: libc::Ioctl = 0x1261;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// Lets the runtime wait on a descriptor.
pub fn watch(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same while registered.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// Forgets the cached blocks of a device.
pub fn drop_block_cache(device: &File) -> io::Result<()> {
    // SAFETY: BLKFLSBUF takes no argument, so the kernel touches none of our memory.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), BLKFLSBUF, 0) })?;
    Ok(())
}

/// Mixes `entropy` into the kernel's pool, and makes the generator draw from it at once.
pub fn reseed(entropy: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        entropy_bits: libc::c_int,
        buffer_bytes: libc::c_int,
        buffer: [u8; 32],
    }
    let info = PoolInfo { entropy_bits: 256, buffer_bytes: 32, buffer: entropy };
    let random = File::open("/dev/urandom")?;
    // SAFETY: `info` is laid out as `struct rand_pool_info`, and `buffer_bytes` is the length of
    // the buffer that follows, which the kernel only reads.
    Errno::result(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
    // SAFETY: RNDRESEEDCRNG takes no argument.
    Errno::result(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) })?;
    Ok(())
}

/// Makes the child join the cgroup of `procs`, lead a session and become `user` before it execs.
/// With `on_terminal`, its stdin becomes the session's terminal.
pub fn confine(command: &mut Command, procs: OwnedFd, user: &User, on_terminal: bool) {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let enter = move || {
        rustix::io::write(&procs, b"0")?;
        rustix::process::setsid()?;
        if on_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        setgroups(&groups)?;
        setgid(gid)?;
        Ok(setuid(uid)?)
    };
    // SAFETY: between fork and exec the closure makes system calls only. It allocates nothing and
    // takes no lock that another thread could have held at the fork.
    unsafe { command.pre_exec(enter) };
}
