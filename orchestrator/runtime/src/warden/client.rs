//! The daemon's side of the warden. Every call blocks.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use hotcell_api::Profile;
use hotcell_overlay::Marks;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::request::{Failure, Reply, Request};
use super::wire;
use crate::jail::sys;

/// Like the process's user, the warden is one for the whole process.
static CONTROL: OnceLock<OwnedFd> = OnceLock::new();
/// Connections with no request under way. The warden has a thread for each.
static IDLE: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());
const MAX_IDLE: usize = 4;
/// A dying warden's sockets close one after another.
const CLOSE_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const ENDED: &str = "the warden has ended; start the daemon again";

pub(super) fn connect(control: OwnedFd) {
    let _ = CONTROL.set(control);
    Marks::read_with(|directory| {
        postcard::from_bytes(&ask(&Request::ReadMarks, &[directory])?.0).map_err(io::Error::other)
    });
}

pub fn ask(
    request: &Request,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let idle = || IDLE.lock().unwrap_or_else(PoisonError::into_inner);
    let exchange = || {
        let kept = idle().pop();
        // A socket keeps alive the network namespace that it was made in.
        let may_keep = kept.is_some() || is_in_the_hosts_network();
        let connection = kept.map_or_else(open_connection, Ok)?;
        wire::send(&connection, request, descriptors)?;
        let answer = wire::receive::<Reply>(&connection)?;
        let mut idle = idle();
        if may_keep && idle.len() < MAX_IDLE.max(hotcell_locks::cores()) {
            idle.push(connection);
        }
        io::Result::Ok(answer)
    };
    let silent = |error| io::Error::other(format!("the daemon's warden does not answer: {error}"));
    match exchange().inspect_err(exit_if_ended).map_err(silent)? {
        (Ok(value), descriptors) => Ok((value, descriptors)),
        (Err(Failure { errno, message }), _) => {
            let kind = errno.map_or(ErrorKind::Other, |it| io::Error::from_raw_os_error(it).kind());
            Err(io::Error::new(kind, message))
        }
    }
}

/// For a request that returns `N` descriptors.
pub fn ask_for<const N: usize>(
    request: &Request,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<[OwnedFd; N]> {
    ask(request, descriptors)?.1.try_into().map_err(|_| ErrorKind::InvalidData.into())
}

/// A caller that got an error would give up its guest. After a crash, the next daemon takes that
/// guest over instead.
fn exit_if_ended(error: &io::Error) {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let (BrokenPipe | ConnectionReset | UnexpectedEof, Ok(control)) = (error.kind(), control())
    else {
        return;
    };
    let mut control = [PollFd::new(control, PollFlags::IN)];
    if retry_on_intr(|| poll(&mut control, Some(&CLOSE_TIMEOUT))) == Ok(1) {
        tracing::error!("this daemon leaves its guests to the next, since {ENDED}");
        std::process::exit(1);
    }
}

fn open_connection() -> io::Result<OwnedFd> {
    let (ours, theirs) = wire::pair()?;
    wire::send(control()?, &0_u8, &[theirs.as_fd()]).map(|()| ours)
}

/// A thread that prepares a guest is in that guest's network namespace.
fn is_in_the_hosts_network() -> bool {
    let namespace = |owner| std::fs::read_link(format!("/proc/{owner}/ns/net")).ok();
    namespace("thread-self").is_some_and(|own| namespace("self") == Some(own))
}

fn control() -> io::Result<&'static OwnedFd> {
    CONTROL.get().ok_or_else(|| io::Error::other("this process is no daemon"))
}

/// Waits until the warden has ended, after which no guest can start. Returns the words for the log.
pub async fn ended() -> &'static str {
    match control().and_then(OwnedFd::try_clone).and_then(sys::watch) {
        Ok(control) => _ = control.readable().await,
        Err(_) => std::future::pending().await,
    }
    ENDED
}

/// Like [`std::fs::hard_link`], and also for the assets, which the kernel lets only root link.
pub fn hard_link(source: impl AsRef<Path>, target: impl AsRef<Path>) -> io::Result<()> {
    match std::fs::hard_link(&source, &target) {
        Err(error)
            if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::CrossesDevices) =>
        {
            let (source, target) = (source.as_ref().canonicalize()?, std::path::absolute(target)?);
            let (parent, name) = target.parent().zip(target.file_name()).ok_or(error)?;
            let target = parent.canonicalize()?.join(name);
            ask(&Request::Link { source, target }, &[]).map(drop)
        }
        linked => linked,
    }
}

/// Reads a file that the configuration names.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let ([file], mut bytes) = (ask_for(&Request::Open(path.into()), &[])?, Vec::new());
    File::from(file).read_to_end(&mut bytes).map(|_| bytes)
}

/// Fails with what the host lacks for `profile`.
pub fn check_host(profile: Profile) -> io::Result<()> {
    ask(&Request::CheckHost(profile), &[]).map(drop)
}

/// Fails with the end of the output of `hotcell setup`.
pub fn make_template(name: &str) -> io::Result<()> {
    ask(&Request::MakeTemplate(name.into()), &[]).map(drop)
}

pub fn withdraw() -> io::Result<()> {
    ask(&Request::Withdraw, &[]).map(drop)
}
