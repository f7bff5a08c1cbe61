//! The system calls that no library wraps safely. All of the host's `unsafe` is here.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::ptr;
use std::sync::Mutex;

use linux_raw_sys::general::{MOUNT_ATTR_IDMAP, mount_attr, uffdio_copy};
use linux_raw_sys::ioctl::UFFDIO_COPY;
use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::prctl::{get_thp_disable, set_thp_disable};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use vm_memory::VolatileSlice;

/// Makes a TAP device in this thread's network namespace that `owner` may open.
pub fn create_tap(name: &str, owner: u32) -> io::Result<()> {
    let tun = OpenOptions::new().read(true).write(true).open("/dev/net/tun")?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    for (slot, byte) in ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *slot = byte.cast_signed();
    }
    let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags };
    let mut request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which `request` is, for the whole call.
    Errno::result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    for (setting, value) in [(libc::TUNSETOWNER, owner), (libc::TUNSETPERSIST, 1)] {
        // SAFETY: both take their argument by value, so the kernel touches none of our memory.
        Errno::result(unsafe {
            libc::ioctl(tun.as_raw_fd(), setting, libc::c_ulong::from(value))
        })?;
    }
    Ok(())
}

/// Makes the child join a cgroup before it execs. Until then it shares the daemon's lock on the
/// home, so a new daemon cannot start its cleanup and miss the child.
pub fn start_in_cgroup(command: &mut Command, join_files: Vec<File>) {
    let enter = move || Ok(enter_cgroup(&join_files)?);
    // SAFETY: between fork and exec the closure makes system calls only. It allocates nothing and
    // takes no lock that another thread could have held at the fork.
    unsafe { command.pre_exec(enter) };
}

/// Runs a command in a cgroup and waits for it. Only the program and its arguments are used. The
/// child shares our memory until it execs, as with vfork. After a real fork, the daemon would take
/// a page fault on each page that it next wrote.
pub fn run_in_cgroup(
    command: &Command,
    join_files: &[File],
    output: &File,
    huge_pages: bool,
) -> io::Result<ExitStatus> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let words = words.map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    let (input, failure, mut stack) = (File::open("/dev/null")?, Cell::new(None), [0; 32 << 10]);
    let start = || -> rustix::io::Result<()> {
        enter_cgroup(join_files)?;
        dup2_stdin(&input).and(dup2_stdout(output)).and(dup2_stderr(output))?;
        // SAFETY: the child has signal actions of its own. Both lists are of C strings, and end with null.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execve(argv[0], argv.as_ptr(), [ptr::null()].as_ptr());
        }
        Err(rustix::io::Errno::from_raw_os_error(Errno::last_raw()))
    };
    let child = Box::new(|| {
        failure.set(start().err());
        127
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // The huge page setting belongs to the address space, which the child shares until it execs. So
    // it is changed in the daemon, under a lock, and restored afterwards.
    static SETTING: Mutex<()> = Mutex::new(());
    let (setting, was_disabled) = (SETTING.lock(), get_thp_disable()?);
    set_thp_disable(was_disabled || !huge_pages)?;
    // SAFETY: this thread stands still until the child has exec'd or ended, so all that the child
    // borrows lives. The child makes system calls only, on a stack of its own that is ample for them.
    let pid = unsafe { nix::sched::clone(child, &mut stack, flags, Some(libc::SIGCHLD)) };
    let _ = set_thp_disable(was_disabled);
    drop(setting);
    let pid = pid?;
    let wait = || waitpid(Pid::from_raw(pid.as_raw()), WaitOptions::empty());
    let status = rustix::io::retry_on_intr(wait)?.ok_or(Errno::ECHILD)?.1;
    failure.get().map_or(Ok(ExitStatus::from_raw(status.as_raw())), |errno| Err(errno.into()))
}

fn enter_cgroup(join_files: &[File]) -> rustix::io::Result<()> {
    join_files.iter().try_for_each(|file| rustix::io::write(file, b"0").map(drop))?;
    rustix::process::setsid().map(drop)
}

pub fn start_in_new_user_namespace(command: &mut Command) {
    let enter = || Ok(nix::sched::unshare(CloneFlags::CLONE_NEWUSER)?);
    // SAFETY: between fork and exec the closure makes one system call.
    unsafe { command.pre_exec(enter) };
}

/// Attaches `image` to a free loop device, which detaches itself once nothing has it open or
/// mounted.
pub fn attach_loop(image: &File) -> io::Result<(PathBuf, File)> {
    const GET_FREE: libc::Ioctl = 0x4c82;
    const CONFIGURE: libc::Ioctl = 0x4c0a;
    const AUTOCLEAR: u32 = 4;
    // These are the 32-bit words of `struct loop_config`. The device is read-only if `image` is.
    let mut settings = [0_u32; 76];
    (settings[0], settings[1], settings[15]) = (image.as_raw_fd().cast_unsigned(), 4096, AUTOCLEAR);
    let control = File::open("/dev/loop-control")?;
    loop {
        // SAFETY: it takes no argument, so the kernel touches none of our memory.
        let number = Errno::result(unsafe { libc::ioctl(control.as_raw_fd(), GET_FREE, 0) })?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = OpenOptions::new().read(true).write(true).open(&path)?;
        // SAFETY: the kernel reads one `struct loop_config`, which has the size of `settings`.
        match Errno::result(unsafe {
            libc::ioctl(device.as_raw_fd(), CONFIGURE, settings.as_ptr())
        }) {
            // Somebody else has just taken it.
            Err(Errno::EBUSY) => {}
            attached => return Ok(attached.map(|_| (path, device))?),
        }
    }
}

/// Turns a detached mount into an id-mapped one, with the mapping of the user namespace `users`.
pub fn map_owners(mount: &OwnedFd, users: &File) -> io::Result<()> {
    let attributes = mount_attr {
        attr_set: MOUNT_ATTR_IDMAP.into(),
        attr_clr: 0,
        propagation: 0,
        userns_fd: users.as_raw_fd() as u64,
    };
    let (descriptor, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the kernel reads a C string, and the given size of the attributes.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            descriptor,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size,
        )
    })?;
    Ok(())
}

/// Registers a descriptor with tokio, so that a task can wait until it is readable.
pub fn watch(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same while registered.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

/// Copies `source` to the missing pages at `address` in the process that made the userfaultfd, and
/// wakes the threads that wait for them. Returns the bytes copied, which may be fewer than asked.
pub fn fill_pages(
    faults: &OwnedFd,
    address: u64,
    source: &VolatileSlice<'_>,
) -> Result<u64, Errno> {
    let pinned = source.ptr_guard();
    let (src, len) = (pinned.as_ptr() as u64, source.len() as u64);
    let mut request = uffdio_copy { dst: address, src, len, mode: 0, copy: 0 };
    // SAFETY: the kernel reads `len` bytes at `src`, which `source` keeps mapped. The only memory of
    // ours that it writes is `request.copy`.
    let result = Errno::result(unsafe {
        libc::ioctl(faults.as_raw_fd(), UFFDIO_COPY.into(), &raw mut request)
    });
    if request.copy > 0 { Ok(request.copy.cast_unsigned()) } else { result.and(Err(Errno::EINVAL)) }
}

/// Makes a BPF map with room for this many sockets.
pub fn create_socket_map(entries: u32) -> io::Result<OwnedFd> {
    const MAP_CREATE: u32 = 0;
    const SOCKMAP: u32 = 15;
    // SAFETY: the attributes hold no pointer, and the command returns a new descriptor.
    unsafe {
        bpf(MAP_CREATE, &[pair(SOCKMAP, 4), pair(8, entries)]).map(|map| OwnedFd::from_raw_fd(map))
    }
}

/// Sets or clears one entry of a socket map.
pub fn set_socket(map: &OwnedFd, key: u32, socket: Option<BorrowedFd<'_>>) -> io::Result<()> {
    const UPDATE: u32 = 2;
    const DELETE: u32 = 3;
    let value = socket.map(|socket| socket.as_raw_fd() as u64);
    let value_address = value.as_ref().map_or(0, |value| std::ptr::from_ref(value) as u64);
    let attributes = [map.as_raw_fd() as u64, &raw const key as u64, value_address];
    // SAFETY: the kernel reads a key of 4 bytes and a value of 8, as the map was made, from locals.
    match unsafe { bpf(if socket.is_some() { UPDATE } else { DELETE }, &attributes) } {
        // The entry was empty already.
        Err(error)
            if socket.is_none()
                && matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOENT)) =>
        {
            Ok(())
        }
        done => done.map(drop),
    }
}

/// Attaches an `sk_lookup` program, which chooses the socket for each packet in a namespace. It
/// stays attached while the returned descriptor is open.
pub fn steer_lookups(namespace: &File, program: &[u64]) -> io::Result<OwnedFd> {
    const PROG_LOAD: u32 = 5;
    const LINK_CREATE: u32 = 28;
    const PROGRAM_TYPE: u32 = 30;
    const ATTACH_TYPE: u32 = 36;
    let mut load = [0; 9];
    load[..3].copy_from_slice(&[
        pair(PROGRAM_TYPE, program.len() as u32),
        program.as_ptr() as u64,
        c"Apache-2.0".as_ptr() as u64,
    ]);
    load[8] = pair(0, ATTACH_TYPE);
    // SAFETY: the kernel reads the instructions, whose count is given, and a C string. It verifies
    // the program itself. The command returns a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?) };
    let link = [pair(loaded.as_raw_fd() as u32, namespace.as_raw_fd() as u32), ATTACH_TYPE.into()];
    // SAFETY: the attributes hold no pointer, and the command returns a new descriptor.
    unsafe { bpf(LINK_CREATE, &link).map(|link| OwnedFd::from_raw_fd(link)) }
}

/// Two 32-bit fields of `union bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

/// # Safety
///
/// Each field that `command` takes for a pointer must be valid for that use.
unsafe fn bpf(command: u32, attributes: &[u64]) -> io::Result<RawFd> {
    // SAFETY: the kernel reads the given size of the attributes; the caller vouches for the rest.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
    };
    Ok(Errno::result(result)? as RawFd)
}

/// Makes the allocator give large blocks back to the kernel as soon as they are freed. Otherwise
/// glibc raises its thresholds with use, and each thread keeps up to 64 MiB.
pub fn return_large_blocks_at_once() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointer, and changes its settings under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// Gives the kernel the free pages that lie between blocks in use.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes no pointer, and touches only free blocks, under the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_that_borrows_our_memory_gets_nothing_else_of_ours() {
        let output = tempfile::NamedTempFile::new().unwrap();
        let run = |command: &Command| run_in_cgroup(command, &[], output.as_file(), false);
        let script = "cat; grep THP_enabled /proc/$$/status; echo ${HOME-none} >&2; kill -PIPE $$";
        let before = get_thp_disable().unwrap();
        let status = run(Command::new("/bin/sh").args(["-c", script])).unwrap();
        assert_eq!(status.signal(), Some(libc::SIGPIPE));
        assert_eq!(std::fs::read_to_string(&output).unwrap(), "THP_enabled:\t0\nnone\n");
        assert_eq!(get_thp_disable().unwrap(), before);
        assert_eq!(run(&Command::new("/absent")).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
