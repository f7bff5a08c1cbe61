//! Handles file requests. Each runs in a thread that has the user's ids, so the kernel checks every
//! permission.

mod change;
mod list;
mod metadata;
mod watch;

use std::ffi::OsStr;
use std::fs::OpenOptions;
use std::io::{self, ErrorKind, PipeReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

use hotcell_protocol::Reply;
use hotcell_protocol::files::{FileFault, FileOperation, FileRequest};
use hotcell_protocol::guest::Responder;
use rustix::thread::{
    CapabilitySet, CapabilitySets, Gid, Uid, capabilities, set_capabilities, set_thread_groups,
    set_thread_res_gid, set_thread_res_uid,
};

pub use self::change::block_changes;
use crate::blocking::serve_in_thread;
use crate::control::Control;
use crate::observer::Observer;
use crate::user::User;
use crate::{Platform, workspace};

/// Starts the request in a new thread. The returned `Control` takes the content of a write.
pub fn start(
    platform: Platform,
    request: FileRequest,
    responder: &Responder,
    observer: Observer,
) -> io::Result<Rc<Control>> {
    serve_in_thread(responder, move |input, input_ended, output| {
        if needs_disk_space(&request.operation) {
            // A deleted file keeps its blocks until every fanotify event about it has been read.
            observer.flush();
        }
        match User::find_on(platform, &request.user) {
            Err(reason) => Reply::Refused(reason),
            Ok(user) => act_as(platform, &user, request.is_privileged)
                .and_then(|()| perform(&request, input, input_ended, output))
                .unwrap_or_else(|error| Reply::FileFailed(fault(&error), error.to_string())),
        }
    })
}

fn needs_disk_space(operation: &FileOperation) -> bool {
    use FileOperation::{MakeDirectory, Overwrite, Symlink, Write};
    matches!(operation, Write { .. } | Overwrite { .. } | MakeDirectory | Symlink { .. })
}

/// Gives only this thread the user's effective ids. The real and saved ids stay root's, so the user
/// cannot signal the thread.
fn act_as(platform: Platform, user: &User, is_privileged: bool) -> io::Result<()> {
    set_thread_groups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    set_thread_res_gid(Gid::ROOT, Gid::from_raw(user.gid), Gid::ROOT)?;
    set_thread_res_uid(Uid::ROOT, Uid::from_raw(user.uid), Uid::ROOT)?;
    let held = capabilities(None)?;
    let effective = match platform {
        Platform::MicroVm if is_privileged => held.permitted,
        Platform::MicroVm => return Ok(()),
        _ => CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, CapabilitySets { effective, ..held })?)
}

fn perform(
    request: &FileRequest,
    input: PipeReader,
    input_ended: &AtomicBool,
    output: &mut impl Write,
) -> io::Result<Reply> {
    let path = resolve(&request.path);
    match &request.operation {
        FileOperation::Stat => {}
        FileOperation::List { after, limit } => return list::directory(&path, after, *limit),
        FileOperation::Read => return read(&path, output).map(|()| Reply::Done),
        FileOperation::Watch { recursive } => {
            return watch::run(&path, *recursive, &input, output).map(|()| Reply::Done);
        }
        FileOperation::Remove { recursive } => {
            return change::remove(&path, *recursive).map(|()| Reply::Done);
        }
        FileOperation::Move { to } => {
            change::rename(&path, &resolve(to))?;
            return list::one(&resolve(to));
        }
        FileOperation::Write { mode } => change::write(&path, *mode, input, input_ended)?,
        FileOperation::Overwrite { metadata } => {
            change::overwrite(&path, metadata, input, input_ended)?;
        }
        FileOperation::Copy { .. } => return Err(ErrorKind::Unsupported.into()),
        FileOperation::MakeDirectory => change::make_directory(&path)?,
        FileOperation::Symlink { target } => change::symlink(OsStr::from_bytes(target), &path)?,
    }
    list::one(&path)
}

fn resolve(path: &[u8]) -> PathBuf {
    Path::new(workspace::directory()).join(OsStr::from_bytes(path))
}

fn read(path: &Path, output: &mut impl Write) -> io::Result<()> {
    // Opening a FIFO must not wait for a writer.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is no regular file"));
    }
    io::copy(&mut file, output)?;
    output.flush()
}

fn fault(error: &io::Error) -> FileFault {
    match error.kind() {
        ErrorKind::NotFound => FileFault::NotFound,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => FileFault::Denied,
        ErrorKind::StorageFull | ErrorKind::FileTooLarge => FileFault::NoRoom,
        _ => FileFault::Conflict,
    }
}
