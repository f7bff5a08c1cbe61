//! Handles a container's seccomp notifications, which report each exec and each blocked call.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use hotcell_protocol::report::{MAX_ARGUMENTS, MAX_TEXT_BYTES, Observation, Report};
use libc::seccomp_notif;
use nix::errno::Errno;
use syscalls::Sysno;

use super::records::truncated;
use super::report;
use crate::seccomp::X86_64;
use crate::sys;

/// Answers notifications forever. The calling process waits for the answer, so its call is recorded
/// before it continues.
pub fn serve_notifications(listener: &OwnedFd, emit: impl Fn(Report)) {
    let mut programs = HashSet::new();
    loop {
        let Ok(call) = sys::receive_notification(listener) else { continue };
        let known = Sysno::new(call.data.nr as usize).filter(|_| call.data.arch == X86_64);
        let errno = if let Some(name @ (Sysno::execve | Sysno::execveat)) = known {
            exec(&call, name == Sysno::execveat, &mut programs).into_iter().for_each(&emit);
            None
        } else {
            let blocked = Observation::Blocked { call: describe(&call, known) };
            emit(Report { program: program_of(call.pid), ..report(Some(call.pid), blocked) });
            Some(if known.is_some() { Errno::EPERM } else { Errno::ENOSYS })
        };
        // Answering fails only if the calling process has been killed.
        let _ = sys::answer_notification(listener, call.id, errno);
    }
}

pub fn program_of(pid: u32) -> Option<Vec<u8>> {
    Some(truncated(fs::read_link(format!("/proc/{pid}/exe")).ok()?.into_os_string().into_vec()))
}

fn describe(call: &seccomp_notif, known: Option<Sysno>) -> String {
    match known {
        Some(Sysno::socket) => format!("socket (of the family {})", call.data.args[0] as u32),
        Some(Sysno::clone) => "clone (into a new namespace)".into(),
        Some(name) => name.name().into(),
        None if call.data.arch == X86_64 => format!("number {}", call.data.nr),
        None => format!("number {} (of a 32-bit program)", call.data.nr),
    }
}

/// Describes an exec. Returns `None` if the program does not exist, as for each miss in a `PATH`
/// search. `programs` holds the pids that have called exec before.
fn exec(call: &seccomp_notif, has_directory: bool, programs: &mut HashSet<u32>) -> Option<Report> {
    let (pid, arguments) = (call.pid, &call.data.args[usize::from(has_directory)..]);
    let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
    let mut path = PathBuf::from(match call.data.args[0] as i32 {
        directory if has_directory && directory != libc::AT_FDCWD => {
            format!("/proc/{pid}/fd/{directory}")
        }
        _ => format!("/proc/{pid}/cwd"),
    });
    let name = read_string(&memory, arguments[0], MAX_TEXT_BYTES);
    path.extend((!name.is_empty()).then(|| OsStr::from_bytes(&name)));
    let path = path
        .strip_prefix("/proc/self")
        .map_or(path.clone(), |own| PathBuf::from(format!("/proc/{pid}")).join(own));
    // A path through `/proc/self` resolves differently for the agent, so such an exec is reported
    // even if the file seems to be missing.
    let is_ambiguous = || {
        path.is_symlink()
            || path
                .parent()
                .and_then(|it| it.canonicalize().ok())
                .is_some_and(|it| it.starts_with("/proc"))
    };
    if !fs::metadata(&path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
        && !is_ambiguous()
    {
        return None;
    }

    let (mut argv, mut bytes_left, mut pointer) = (Vec::new(), MAX_TEXT_BYTES, [0; 8]);
    let is_cut = loop {
        let address = arguments[1].saturating_add(8 * argv.len() as u64);
        if memory.read_exact_at(&mut pointer, address).is_err() || pointer == [0; 8] {
            break bytes_left == 0;
        } else if bytes_left == 0 || argv.len() == MAX_ARGUMENTS {
            break true;
        }
        let word = read_string(&memory, u64::from_ne_bytes(pointer), bytes_left);
        bytes_left -= word.len();
        argv.push(word);
    };
    let mut ancestors =
        std::iter::successors(status(pid, "PPid:", 0), |&pid| status(pid, "PPid:", 0));
    let parent = ancestors.find(|pid| programs.contains(pid)).unwrap_or(1);
    programs.insert(pid);
    let observation = Observation::Exec { parent, uid: status(pid, "Uid:", 1)?, argv, is_cut };
    let program = truncated(path.canonicalize().unwrap_or(path).into_os_string().into_vec());
    Some(Report { program: Some(program), ..report(Some(pid), observation) })
}

fn read_string(memory: &File, address: u64, limit: usize) -> Vec<u8> {
    let mut text = vec![0; limit];
    let length = memory.read_at(&mut text, address).unwrap_or(0);
    text.truncate(text[..length].iter().position(|&byte| byte == 0).unwrap_or(length));
    text
}

fn status(pid: u32, field: &str, column: usize) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| line.strip_prefix(field))?
        .split_whitespace()
        .nth(column)?
        .parse()
        .ok()
}
