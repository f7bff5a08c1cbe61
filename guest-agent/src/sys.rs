//! The system calls that no library wraps safely. All of the agent's `unsafe` is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::user::User;

const BLKFLSBUF: libc::Ioctl = 0x1261;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
const SECCOMP_NOTIF_RECV: libc::Ioctl = 0xc050_2100;
const SECCOMP_NOTIF_SEND: libc::Ioctl = 0xc018_2101;

/// Registers a descriptor with the Tokio runtime.
pub fn watch(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same while registered.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// Drops the kernel's cached blocks of a device.
pub fn drop_block_cache(device: &File) -> io::Result<()> {
    // SAFETY: BLKFLSBUF takes no argument, so the kernel touches none of our memory.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), BLKFLSBUF, 0) })?;
    Ok(())
}

/// Returns, for each page of a file's first `length` bytes, whether it is in the page cache.
pub fn cached_pages(file: BorrowedFd<'_>, length: u64) -> io::Result<Vec<bool>> {
    let (length, file) = (length as usize, file.as_raw_fd());
    let mut pages = vec![0_u8; length.div_ceil(4096)];
    // SAFETY: the mapping is new, is never accessed, and is removed again. `mincore` writes one byte
    // for each of its pages, which `pages` has room for.
    unsafe {
        let start =
            libc::mmap(std::ptr::null_mut(), length, libc::PROT_NONE, libc::MAP_PRIVATE, file, 0);
        let listed =
            Errno::result(libc::mincore(Errno::result(start)?, length, pages.as_mut_ptr()));
        libc::munmap(start, length);
        listed?;
    }
    Ok(pages.into_iter().map(|flags| flags & 1 == 1).collect())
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

pub enum Confinement {
    /// The child joins the cgroup whose `cgroup.procs` this is.
    Cgroup(OwnedFd),
    /// The child has only the `kept` capabilities, even as root, and cannot gain any.
    FewCapabilities { kept: CapabilitySet, tag: Option<u32>, max_processes: Option<u32> },
}

/// Configures the child to start a new session and become `user` before it execs. With
/// `on_terminal`, its stdin becomes the session's controlling terminal.
pub fn confine(command: &mut Command, confinement: Confinement, user: &User, on_terminal: bool) {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    // As after a login, the user's own group is among them, so a setgid program cannot shed it.
    let others = user.groups.iter().copied().filter(|&group| group != user.gid);
    let mut groups: Vec<Gid> = [gid].into_iter().chain(others.map(Gid::from_raw)).collect();
    if let Confinement::FewCapabilities { tag, .. } = confinement {
        groups.extend(tag.map(Gid::from_raw));
    }
    let enter = move || {
        match &confinement {
            Confinement::Cgroup(procs) => drop(rustix::io::write(procs, b"0")?),
            Confinement::FewCapabilities { kept, max_processes, .. } => {
                restrict(*kept, *max_processes)?
            }
        }
        rustix::process::setsid()?;
        if on_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        setgroups(&groups)?;
        setgid(gid)?;
        setuid(uid)?;
        if let Confinement::FewCapabilities { kept, .. } = confinement {
            let inheritable = CapabilitySet::empty();
            set_capabilities(
                None,
                CapabilitySets { effective: kept, permitted: kept, inheritable },
            )?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes system calls only. It allocates nothing and
    // takes no lock that another thread could have held at the fork.
    unsafe { command.pre_exec(enter) };
}

fn restrict(kept: CapabilitySet, max_processes: Option<u32>) -> io::Result<()> {
    // When memory runs out, the kernel should kill a command rather than the agent.
    let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty());
    let _ = score.and_then(|score| rustix::io::write(score, b"1000"));
    if let Some(limit) = max_processes.map(u64::from) {
        setrlimit(Resource::Nproc, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    let dropped = capabilities(None)?.permitted - kept;
    Ok(dropped.iter().try_for_each(remove_capability_from_bounding_set)?)
}

/// Installs a seccomp filter on this thread, which its later threads and children inherit. With
/// `has_listener`, this returns the descriptor on which notifications arrive.
pub fn install_filter(
    program: &mut [libc::sock_filter],
    has_listener: bool,
) -> io::Result<Option<OwnedFd>> {
    const NEW_LISTENER_AND_WAIT_KILLABLE: libc::c_ulong = 1 << 3 | 1 << 5;
    let flags = if has_listener { NEW_LISTENER_AND_WAIT_KILLABLE } else { 0 };
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // SAFETY: the kernel only reads `program` and the `len` instructions that it points to.
    let result = Errno::result(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })?;
    // SAFETY: with the listener flag, the result is a new descriptor that has no other owner.
    Ok(has_listener.then(|| unsafe { OwnedFd::from_raw_fd(result as RawFd) }))
}

/// Waits for the next seccomp notification.
pub fn receive_notification(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the ioctl number encodes the size of `call`, which is all that the kernel writes.
    Errno::result(unsafe { libc::ioctl(listener.as_raw_fd(), SECCOMP_NOTIF_RECV, &raw mut call) })?;
    Ok(call)
}

/// Fails the call with `errno` or, without one, lets it go ahead.
pub fn answer_notification(listener: &OwnedFd, id: u64, errno: Option<Errno>) -> io::Result<()> {
    let (error, flags) = errno.map_or((0, 1), |errno| (-(errno as i32), 0));
    let answer = libc::seccomp_notif_resp { id, val: 0, error, flags };
    // SAFETY: the ioctl number encodes the size of `answer`, which the kernel only reads.
    Errno::result(unsafe {
        libc::ioctl(listener.as_raw_fd(), SECCOMP_NOTIF_SEND, &raw const answer)
    })?;
    Ok(())
}
