//! The system calls that no library wraps safely. All of the host's `unsafe` is here.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::ptr;

use linux_raw_sys::general::{
    CLONE_CLEAR_SIGHAND, CLONE_INTO_CGROUP, CLONE_NEWNS, CLONE_NEWUSER, CLONE_VFORK, CLONE_VM,
    MOUNT_ATTR_IDMAP, clone_args, mount_attr, uffdio_copy,
};
use linux_raw_sys::ioctl::UFFDIO_COPY;
use nix::errno::Errno;
use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use vm_memory::VolatileSlice;

/// Makes a TAP device in this thread's network namespace that `owner` may open.
pub fn create_tap(tun: &Path, name: &str, owner: u32) -> io::Result<()> {
    let tun = OpenOptions::new().read(true).write(true).open(tun)?;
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

/// Starts a process as `vfork` and `execve` would, in `cgroup` from its first moment. The child runs
/// `prepare` on our memory, so that may only make system calls.
pub fn vfork_exec(
    argv: &[CString],
    cgroup: Option<&File>,
    new_namespaces: u32,
    prepare: &dyn Fn() -> rustix::io::Result<()>,
) -> io::Result<Pid> {
    extern "C" fn run_child(child: &&dyn Fn()) -> ! {
        child();
        // SAFETY: it ends the child without running any of the parent's code.
        unsafe { libc::_exit(127) }
    }
    let argv: Vec<_> = argv.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    let (failure, mut stack) = (Cell::new(None), [0_u128; 2 << 10]);
    let child: &dyn Fn() = &|| {
        let exec = |()| {
            // SAFETY: the child has signal actions of its own. Both lists are of C strings, and end
            // with null.
            unsafe {
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                libc::execve(argv[0], argv.as_ptr(), [ptr::null()].as_ptr());
            }
            Errno::last_raw()
        };
        failure.set(Some(prepare().map_or_else(|error| error.raw_os_error(), exec)));
    };
    let flags = CLONE_VM | CLONE_VFORK | new_namespaces & (CLONE_NEWUSER | CLONE_NEWNS);
    let arguments = clone_args {
        flags: u64::from(flags) | CLONE_CLEAR_SIGHAND | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        exit_signal: libc::SIGCHLD as u64,
        stack: stack.as_mut_ptr() as u64,
        stack_size: size_of_val(&stack) as u64,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
        cgroup: cgroup.map_or(0, |directory| directory.as_raw_fd() as u64),
    };
    let result: i64;
    // SAFETY: the C library has no wrapper for `clone3`, and a child on a new stack cannot return
    // through `syscall`. The child calls `run_child` on that stack, which is aligned and ample, and
    // never comes back. This thread stands still until the child has exec'd or ended, so all that
    // the child borrows lives.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {run_child}",
            "2:",
            run_child = sym run_child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of_val(&arguments),
            in("r12") &raw const child,
            out("rcx") _,
            out("r11") _,
        );
    }
    let pid = (result > 0).then(|| Pid::from_raw(result as i32)).flatten();
    let pid = pid.ok_or_else(|| io::Error::from_raw_os_error(-result as i32))?;
    let Some(errno) = failure.get() else { return Ok(pid) };
    let _ = waitpid(Some(pid), WaitOptions::empty());
    Err(io::Error::from_raw_os_error(errno))
}

/// The start of the name that marks a loop device as ours.
const LOOP_NAME: u32 = u32::from_le_bytes(*b"\x01hot");

/// Attaches `image` to a free loop device, which detaches itself once nothing has it open or
/// mounted.
pub fn attach_loop(image: &OwnedFd) -> io::Result<(PathBuf, File)> {
    const GET_FREE: libc::Ioctl = 0x4c82;
    const CONFIGURE: libc::Ioctl = 0x4c0a;
    const AUTOCLEAR: u32 = 4;
    // These are the 32-bit words of `struct loop_config`. The device is read-only if `image` is.
    let mut settings = [0_u32; 76];
    (settings[0], settings[1], settings[15]) = (image.as_raw_fd().cast_unsigned(), 4096, AUTOCLEAR);
    settings[16] = LOOP_NAME;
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

/// Whether [`attach_loop`] has attached this loop device.
pub fn is_own_loop(device: &File) -> bool {
    const GET_STATUS: libc::Ioctl = 0x4c05;
    let mut status = [0_u32; 58];
    // SAFETY: the kernel writes one `struct loop_info64`, which has the size of `status`.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), GET_STATUS, status.as_mut_ptr()) };
    result == 0 && status[14] == LOOP_NAME
}

/// Turns a detached mount into an id-mapped one, with the mapping of the user namespace `users`.
pub fn map_owners(mount: &OwnedFd, users: &OwnedFd) -> io::Result<()> {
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
    let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", map.as_raw_fd()))?;
    if !about.contains("\nmap_type:\t15\nkey_size:\t4\nvalue_size:\t8\n") {
        return Err(io::Error::other("that is no socket map"));
    }
    let value = socket.map(|socket| socket.as_raw_fd() as u64);
    let value_address = value.as_ref().map_or(0, |value| std::ptr::from_ref(value) as u64);
    let attributes = [map.as_raw_fd() as u64, &raw const key as u64, value_address];
    // SAFETY: the kernel reads a key of 4 bytes and a value of 8, as checked above, from locals.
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

/// Makes SIGTERM do nothing. Unlike an ignored signal, that does not pass to child processes.
pub fn disregard_sigterm() {
    extern "C" fn nothing(_: libc::c_int) {}
    // SAFETY: the handler touches nothing.
    unsafe { libc::signal(libc::SIGTERM, nothing as *const () as libc::sighandler_t) };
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

/// Closes what the caller's shell left open, except the standard streams. The daemon and its helpers
/// would otherwise keep root's access to those files. Call it before this process opens any.
pub fn close_inherited_descriptors() -> io::Result<()> {
    // SAFETY: nothing in this process owns a descriptor yet, so none is used after it is closed.
    Ok(Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }).map(drop)?)
}

/// Without a controlling terminal, a process cannot type into the shell that started it. A session's
/// leader has no such shell, and would get SIGHUP.
pub fn leave_terminal() {
    let is_leader = rustix::process::getsid(None) == Ok(rustix::process::getpid());
    if let Some(terminal) = File::open("/dev/tty").ok().filter(|_| !is_leader) {
        // SAFETY: this request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
}

/// Whoever has a session keyring can read its keys. This fails only where keyrings are unusable.
pub fn leave_session_keyring() {
    // SAFETY: a null name asks for a new keyring, and the kernel reads no memory.
    unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, ptr::null::<u8>())
    };
}
