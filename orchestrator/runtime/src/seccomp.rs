//! The system calls that each kind of helper may make once it is confined.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

#[derive(Clone, Copy)]
pub enum Helper {
    /// Turns files that it has open into others.
    Parser,
    PageServer,
    Proxy,
    /// Downloads an image into its own `/tmp`, on several threads.
    Puller,
}

/// Memory, time, signals, and the descriptors that are open already.
#[rustfmt::skip]
const BASICS: &[c_long] = &[
    SYS_brk, SYS_clock_gettime, SYS_clock_nanosleep, SYS_close, SYS_exit, SYS_exit_group, SYS_fcntl,
    SYS_fstat, SYS_futex, SYS_getpid, SYS_getrandom, SYS_gettid, SYS_gettimeofday, SYS_lseek,
    SYS_madvise, SYS_mremap, SYS_munmap, SYS_newfstatat, SYS_poll, SYS_ppoll, SYS_pread64,
    SYS_pwrite64, SYS_read, SYS_readv, SYS_restart_syscall, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_sched_getaffinity, SYS_sched_yield, SYS_sigaltstack, SYS_statx, SYS_time,
    SYS_write, SYS_writev,
    // Older C libraries make these in place of newer calls.
    SYS_lstat, SYS_nanosleep, SYS_stat,
];
const OUTPUT_FILES: &[c_long] = &[SYS_fallocate, SYS_fdatasync, SYS_fsync, SYS_ftruncate];
#[rustfmt::skip]
const NETWORK: &[c_long] = &[
    SYS_accept4, SYS_bind, SYS_connect, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_wait,
    SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_recvfrom, SYS_recvmsg, SYS_sendmmsg,
    SYS_sendmsg, SYS_sendto, SYS_setsockopt, SYS_shutdown,
];
#[rustfmt::skip]
const OWN_FILES_AND_THREADS: &[c_long] = &[
    SYS_dup2, SYS_dup3, SYS_epoll_create1, SYS_eventfd2, SYS_fchmod, SYS_flock, SYS_getcwd,
    SYS_getdents, SYS_getdents64, SYS_geteuid, SYS_getuid, SYS_mkdir, SYS_open, SYS_openat,
    SYS_rename, SYS_renameat, SYS_renameat2, SYS_rseq, SYS_set_robust_list, SYS_socketpair, SYS_uname,
    SYS_unlink, SYS_unlinkat, SYS_utimensat,
];

/// An argument's index, a mask, and what the masked argument must be.
type Condition = (u8, u32, u32);

const fn equals(index: u8, value: c_int) -> Condition {
    (index, u32::MAX, value.cast_unsigned())
}

impl Helper {
    fn free_calls(self) -> Vec<c_long> {
        match self {
            Self::Parser => [BASICS, OUTPUT_FILES].concat(),
            Self::PageServer => [BASICS, &[SYS_accept4, SYS_recvmsg]].concat(),
            Self::Proxy => [BASICS, NETWORK, &[SYS_pipe2, SYS_splice]].concat(),
            Self::Puller => [BASICS, NETWORK, OUTPUT_FILES, OWN_FILES_AND_THREADS].concat(),
        }
    }

    /// A call is allowed if it meets all the conditions of one of its entries.
    fn limited_calls(self) -> Vec<(c_long, Vec<Condition>)> {
        let not_executable = (2, PROT_EXEC.cast_unsigned(), 0);
        let mut calls = vec![
            (SYS_mmap, vec![not_executable]),
            (SYS_mprotect, vec![not_executable]),
            (SYS_tgkill, vec![(0, u32::MAX, std::process::id())]),
        ];
        let ioctl = |request: u32| (SYS_ioctl, vec![(1, u32::MAX, request)]);
        if matches!(self, Self::Proxy | Self::Puller) {
            calls.extend([FIONBIO, FIONREAD].map(|request| ioctl(request as u32)));
            for (kind, protocol) in [(SOCK_STREAM, 0), (SOCK_STREAM, IPPROTO_TCP), (SOCK_DGRAM, 0)]
            {
                // The mask leaves out flags such as `SOCK_CLOEXEC`.
                let (kind, protocol) = ((1, 0xf, kind.cast_unsigned()), equals(2, protocol));
                calls.extend(
                    [AF_INET, AF_INET6]
                        .map(|family| (SYS_socket, vec![equals(0, family), kind, protocol])),
                );
            }
            // The C library lists the host's addresses so.
            calls.push((SYS_socket, vec![equals(0, AF_NETLINK), equals(2, NETLINK_ROUTE)]));
        }
        let thread = CLONE_THREAD.cast_unsigned();
        calls.extend(match self {
            Self::Parser => vec![(SYS_prctl, vec![equals(0, PR_SET_PDEATHSIG)])],
            Self::PageServer => vec![ioctl(linux_raw_sys::ioctl::UFFDIO_COPY)],
            Self::Proxy => Vec::new(),
            Self::Puller => vec![
                (SYS_clone, vec![(0, thread, thread)]),
                (SYS_prctl, vec![equals(0, PR_SET_NAME)]),
            ],
        });
        calls
    }

    /// Other calls fail as if the kernel lacked them, so a newer C library falls back to an older call.
    fn filter(self) -> Result<BpfProgram> {
        let mut rules =
            BTreeMap::from_iter(self.free_calls().into_iter().map(|call| (call, Vec::new())));
        for (call, conditions) in self.limited_calls() {
            let conditions = conditions.into_iter().map(|(index, mask, value)| {
                SeccompCondition::new(
                    index,
                    SeccompCmpArgLen::Dword,
                    SeccompCmpOp::MaskedEq(mask.into()),
                    value.into(),
                )
            });
            rules
                .entry(call)
                .or_default()
                .push(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?);
        }
        let refusal = SeccompAction::Errno(ENOSYS.cast_unsigned());
        Ok(SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?
            .try_into()?)
    }

    pub(crate) fn apply_filter(self) -> Result<()> {
        Ok(seccompiler::apply_filter_all_threads(&self.filter()?)?)
    }
}

/// A filter under which `mknod` succeeds and does nothing. The jailer insists on making its device
/// nodes, which only root can, so the warden has made them before.
pub(crate) fn without_mknod() -> Result<BpfProgram> {
    let rules = [SYS_mknod, SYS_mknodat].map(|call| (call, Vec::new())).into();
    let (otherwise, pretence) = (SeccompAction::Allow, SeccompAction::Errno(0));
    Ok(SeccompFilter::new(rules, otherwise, pretence, TargetArch::x86_64)?.try_into()?)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn each_helper_can_do_only_what_its_work_needs() {
        let tried = |helper: Helper| {
            // A filter holds only for the thread that applies it.
            let attempts = std::thread::spawn(move || {
                seccompiler::apply_filter(&helper.filter().unwrap()).unwrap();
                let is_let_through = |done: std::io::Result<()>| {
                    done.err().and_then(|it| it.raw_os_error()) != Some(ENOSYS)
                };
                [
                    ("open", std::fs::File::open("/dev/null").map(drop)),
                    ("udp", UdpSocket::bind("127.0.0.1:0").map(drop)),
                    ("listen", TcpListener::bind("127.0.0.1:0").map(drop)),
                    ("unix", UnixDatagram::unbound().map(drop)),
                    ("thread", std::thread::Builder::new().spawn(|| ()).map(drop)),
                    ("process", std::process::Command::new("/bin/true").status().map(drop)),
                    (
                        "unshare",
                        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).map_err(Into::into),
                    ),
                ]
                .into_iter()
                .filter_map(|(name, done)| is_let_through(done).then_some(name))
                .collect::<Vec<_>>()
            });
            attempts.join().unwrap().join(" ")
        };
        let all = [Helper::Parser, Helper::PageServer, Helper::Proxy, Helper::Puller];
        assert_eq!(all.map(tried), ["", "", "udp", "open udp thread"]);
    }
}
