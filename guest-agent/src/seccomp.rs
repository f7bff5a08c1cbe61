//! The seccomp filter of a container. The agent installs it on itself before it starts any command,
//! so it can report blocked calls even while no daemon is running.

use std::io;
use std::os::fd::OwnedFd;

use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_USER_NOTIF, sock_filter};
use syscalls::Sysno;

use crate::sys;

pub const X86_64: u32 = 0xc000_003e;
/// The union of all `CLONE_NEW…` flags.
const NAMESPACES: u32 = 0x7e02_0000;
const FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// The calls that are always allowed. Those left out reach beyond the container, or into parts of
/// the kernel that builds do not need.
const ALLOWED: &str = "
    read write open close stat fstat lstat lseek ioctl pread64 pwrite64 readv writev access pipe dup
    dup2 dup3 pipe2 sendfile fcntl flock fsync fdatasync truncate ftruncate getdents getdents64 getcwd
    chdir fchdir rename mkdir rmdir creat link unlink symlink readlink chmod fchmod chown fchown lchown
    umask utime utimes mknod statfs fstatfs sync syncfs readahead fadvise64 openat openat2 mkdirat
    mknodat fchownat futimesat newfstatat unlinkat renameat renameat2 linkat symlinkat readlinkat
    fchmodat fchmodat2 faccessat faccessat2 utimensat splice tee vmsplice sync_file_range fallocate
    preadv pwritev preadv2 pwritev2 copy_file_range statx close_range memfd_create
    setxattr lsetxattr fsetxattr getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
    removexattr lremovexattr fremovexattr
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
    io_setup io_destroy io_getevents io_pgetevents io_submit io_cancel

    mmap mprotect munmap brk mremap msync mincore madvise mlock mlock2 munlock mlockall munlockall
    membarrier get_mempolicy pkey_mprotect pkey_alloc pkey_free map_shadow_stack mseal

    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    eventfd eventfd2 signalfd signalfd4 futex futex_waitv futex_wake futex_wait futex_requeue
    set_robust_list get_robust_list

    connect accept accept4 sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg shutdown bind listen
    getsockname getpeername socketpair setsockopt getsockopt
    shmget shmat shmctl shmdt semget semop semctl semtimedop msgget msgsnd msgrcv msgctl
    mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr

    fork vfork exit exit_group wait4 waitid kill tkill tgkill pause restart_syscall rt_sigaction
    rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo
    rt_sigsuspend sigaltstack pidfd_open pidfd_send_signal getpid getppid gettid getpgid setpgid getpgrp
    getsid setsid set_tid_address rseq arch_prctl prctl personality seccomp ptrace process_vm_readv
    process_vm_writev landlock_create_ruleset landlock_add_rule landlock_restrict_self
    getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid setreuid setregid
    setresuid setresgid setfsuid setfsgid setgroups capget capset
    getrlimit getrusage times getpriority setpriority ioprio_get ioprio_set getcpu
    sched_yield sched_getparam sched_setparam sched_getscheduler sched_setscheduler sched_getattr
    sched_setattr sched_getaffinity sched_setaffinity sched_get_priority_max sched_get_priority_min
    sched_rr_get_interval

    time gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete timerfd_create
    timerfd_settime timerfd_gettime uname sysinfo getrandom
";

/// Installs the filter. With `notifies`, execs and blocked calls go to the returned listener.
/// gVisor has no notifications, so there a blocked call simply fails.
pub fn install(notifies: bool) -> io::Result<Option<OwnedFd>> {
    sys::install_filter(&mut program(notifies), notifies)
}

fn allowed() -> Vec<u32> {
    let calls = ALLOWED.split_whitespace().flat_map(str::parse::<Sysno>);
    let mut numbers: Vec<_> = calls.map(|call| call.id().cast_unsigned()).collect();
    numbers.sort_unstable();
    numbers
}

fn program(notifies: bool) -> Vec<sock_filter> {
    let op = |code: u32, k: u32, jt: usize, jf: usize| sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: jf as u8,
        k,
    };
    let load = |offset| op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0, 0);
    let skip = |test, value, if_true, if_false| op(libc::BPF_JMP | test, value, if_true, if_false);
    let [allow, notify, ignored, forbidden, unknown] = [
        SECCOMP_RET_ALLOW,
        SECCOMP_RET_USER_NOTIF,
        SECCOMP_RET_ERRNO,
        SECCOMP_RET_ERRNO | libc::EPERM as u32,
        SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
    ]
    .map(|action| op(libc::BPF_RET, action, 0, 0));
    let (block, exec) = if notifies { (notify, notify) } else { (forbidden, allow) };
    // These load fields of `struct seccomp_data` by their offsets.
    let [number, architecture, first_argument, second_argument] = [0, 4, 16, 24].map(load);
    let [third_argument_low, third_argument_high] = [32, 36].map(load);

    // If a process changed the container's core file limit, its crash would run the host's core
    // dump handler. Programs that hold keys exit if they cannot lower that limit, so the call
    // reports success and does nothing.
    let core = libc::RLIMIT_CORE;
    let setrlimit = vec![first_argument, skip(libc::BPF_JEQ, core, 0, 1), ignored, allow];
    let prlimit = vec![
        second_argument,
        skip(libc::BPF_JEQ, core, 0, 5),
        third_argument_low,
        skip(libc::BPF_JEQ, 0, 0, 2),
        third_argument_high,
        skip(libc::BPF_JEQ, 0, 1, 0),
        ignored,
        allow,
    ];

    let families =
        FAMILIES.iter().flat_map(|&family| [skip(libc::BPF_JEQ, family as u32, 0, 1), allow]);
    let mut program = vec![architecture, skip(libc::BPF_JEQ, X86_64, 1, 0), block, number];
    for (call, verdict) in [
        (Sysno::clone, vec![first_argument, skip(libc::BPF_JSET, NAMESPACES, 0, 1), block, allow]),
        // A filter cannot read the flags of `clone3`. On ENOSYS, programs fall back to `clone`.
        (Sysno::clone3, vec![unknown]),
        (Sysno::socket, [first_argument].into_iter().chain(families).chain([block]).collect()),
        (Sysno::setrlimit, setrlimit),
        (Sysno::prlimit64, prlimit),
        (Sysno::execve, vec![exec]),
        (Sysno::execveat, vec![exec]),
    ] {
        program.push(skip(libc::BPF_JEQ, call.id().cast_unsigned(), 0, verdict.len()));
        program.extend(verdict);
    }
    for run in allowed().chunk_by(|one, next| one + 1 == *next) {
        let (first, last) = (run[0], run[run.len() - 1]);
        program.extend([
            skip(libc::BPF_JGT, last, 3, 0),
            skip(libc::BPF_JGE, first, 0, 1),
            allow,
            block,
        ]);
    }
    program.push(if notifies { notify } else { unknown });
    program
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_is_one_system_call() {
        let numbers = std::collections::BTreeSet::from_iter(allowed());
        assert_eq!(numbers.len(), ALLOWED.split_whitespace().count());
    }
}
