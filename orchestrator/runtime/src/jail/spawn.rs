//! Starts a process in a jail's cgroup.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use linux_raw_sys::general::{CLONE_NEWNS, CLONE_NEWUSER};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use seccompiler::BpfProgram;

use super::huge_pages::HugePages;
use super::{Cgroup, sys};

/// How a process starts. By default it has `/dev/null` for all three streams.
#[derive(Default)]
pub struct Spawn<'a> {
    pub stdin: Option<BorrowedFd<'a>>,
    /// Gets both stdout and stderr.
    pub output: Option<&'a File>,
    pub namespaces: NewNamespaces,
    pub without_huge_pages: bool,
    /// A seccomp filter for the process and all that it runs.
    pub filter: Option<&'a BpfProgram>,
}

#[derive(Default, Clone, Copy)]
#[repr(u32)]
pub enum NewNamespaces {
    #[default]
    None = 0,
    User = CLONE_NEWUSER,
    UserAndMount = CLONE_NEWUSER | CLONE_NEWNS,
}

pub struct Child(pub Pid);

impl Spawn<'_> {
    /// Only the program, its arguments and its directory are taken from `command`. The process gets
    /// no variables, and a session of its own.
    ///
    /// It is born in `cgroup`, because a later move takes a lock that stalls every fork on the
    /// host. It also borrows our memory until it execs: after a real fork, the daemon would take a
    /// page fault on each page that it next wrote.
    pub fn start(self, command: &Command, cgroup: Option<&Cgroup>) -> Result<Child> {
        let text = |word: &OsStr| CString::new(word.as_bytes());
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let argv = words.map(text).collect::<Result<Vec<_>, _>>()?;
        let directory = command.get_current_dir().map(|path| text(path.as_ref())).transpose()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let (stdin, output) = (self.stdin.unwrap_or(null.as_fd()), self.output.unwrap_or(&null));
        let (unified, legacy) = cgroup.map(Cgroup::entrances).transpose()?.unzip();
        let prepare = || {
            legacy.iter().flatten().try_for_each(|file| rustix::io::write(file, b"0").map(drop))?;
            rustix::process::setsid()?;
            directory.as_deref().map(rustix::process::chdir).transpose()?;
            let filtered = self.filter.map(|filter| seccompiler::apply_filter(filter));
            filtered.transpose().map_err(|_| Errno::NOSYS)?;
            dup2_stdin(stdin).and(dup2_stdout(output)).and(dup2_stderr(output))
        };
        let _setting = HugePages::hold(self.without_huge_pages)?;
        sys::vfork_exec(&argv, unified.as_ref(), self.namespaces as u32, &prepare)
            .map(Child)
            .with_context(|| format!("cannot run {}", command.get_program().display()))
    }
}

impl Child {
    pub fn wait(self) -> Result<ExitStatus> {
        let ended = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()))?;
        Ok(ExitStatus::from_raw(ended.context("the process has no status")?.1.as_raw()))
    }

    /// Lets the process run on, and collects its status in the background.
    pub fn detach(self) -> Result<()> {
        Ok(std::thread::Builder::new().stack_size(64 << 10).spawn(|| self.wait()).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::prctl::get_thp_disable;

    use super::*;

    #[test]
    fn a_child_that_borrows_our_memory_gets_nothing_else_of_ours() {
        let output = tempfile::NamedTempFile::new().unwrap();
        let run = |command: &Command| {
            let output = Some(output.as_file());
            Spawn { output, without_huge_pages: true, ..Spawn::default() }.start(command, None)
        };
        let script =
            "cat; grep THP_enabled /proc/$$/status; echo ${HOME-none} >&2; pwd; kill -PIPE $$";
        let before = get_thp_disable().unwrap();
        let child = run(Command::new("/bin/sh").args(["-c", script]).current_dir("/dev")).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGPIPE));
        assert_eq!(std::fs::read_to_string(&output).unwrap(), "THP_enabled:\t0\nnone\n/dev\n");
        std::thread::scope(|scope| {
            for without_huge_pages in [false, true, false, true] {
                let status = format!("THP_enabled:.{}", u8::from(!(before || without_huge_pages)));
                let check = format!("grep -q {status} /proc/$$/status");
                scope.spawn(move || {
                    for _ in 0..20 {
                        let spawn = Spawn { without_huge_pages, ..Spawn::default() };
                        let child = spawn.start(Command::new("/bin/sh").args(["-c", &check]), None);
                        assert!(child.unwrap().wait().unwrap().success());
                    }
                });
            }
        });
        assert_eq!(get_thp_disable().unwrap(), before);
        let absent = run(&Command::new("/absent")).err().unwrap();
        assert_eq!(
            absent.downcast::<std::io::Error>().unwrap().kind(),
            std::io::ErrorKind::NotFound
        );
    }
}
