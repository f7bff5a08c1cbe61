//! Sends each file that is closed in `/artifacts` to the host.
//!
//! Fanotify provides a descriptor of the closed file, so deleting the file loses nothing. Each open
//! in the directory waits for the agent's permission, which comes only after earlier closes have
//! been sent, so overwriting the file loses nothing either. A container has no fanotify, and sends
//! only the files that exist when the task ends.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use hotcell_protocol::TreePath;
use hotcell_protocol::export::{Artifact, write_content, write_record};
use hotcell_protocol::limits::{MAX_ARTIFACTS, MAX_FILE_BYTES};
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::blocking::BlockingStream;

pub const DIR: &str = hotcell_protocol::ARTIFACTS_DIR;

#[derive(Clone)]
pub struct Artifacts(Arc<Watch>);

struct Watch {
    events: Option<Fanotify>,
    /// The same directory on a mount that fanotify does not watch. Opening a file through the
    /// watched mount would make the agent wait for its own permission.
    unwatched: std::os::fd::OwnedFd,
    exporter: Mutex<Option<Exporter>>,
}

struct Exporter {
    stream: BufWriter<BlockingStream>,
    sent: HashMap<TreePath, Version>,
    /// The budget for files that are sent as they are closed. It is limited so that many appends to
    /// a file cannot use up the room that the final versions need.
    closes_left: usize,
    bytes_left: u64,
    has_deferred: bool,
    /// How many more bytes the host accepts, including those of the final sweep.
    total_bytes_left: u64,
}

type Version = (u64, u64, i64, i64);

impl Artifacts {
    pub fn for_container() -> Result<Self> {
        let unwatched = File::open(DIR)?.into();
        Ok(Self(Arc::new(Watch { events: None, unwatched, exporter: Mutex::new(None) })))
    }

    pub fn for_microvm() -> Result<Self> {
        let flags = InitFlags::FAN_CLASS_CONTENT
            | InitFlags::FAN_CLOEXEC
            | InitFlags::FAN_NONBLOCK
            | InitFlags::FAN_UNLIMITED_QUEUE;
        let file_flags =
            EventFFlags::O_CLOEXEC | EventFFlags::O_LARGEFILE | EventFFlags::O_NONBLOCK;
        let events = Fanotify::init(flags, file_flags).context("cannot start fanotify")?;
        let mask = MaskFlags::FAN_CLOSE_WRITE | MaskFlags::FAN_OPEN_PERM;
        events.mark(
            MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_MOUNT,
            mask,
            AT_FDCWD,
            Some(DIR),
        )?;
        let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let unwatched = open_tree(rustix::fs::CWD, DIR, clone)?;
        let watch = Arc::new(Watch { events: Some(events), unwatched, exporter: Mutex::new(None) });
        let background = watch.clone();
        std::thread::spawn(move || {
            while let Some(events) = &background.events {
                let _ = poll(&mut [PollFd::new(events, PollFlags::IN)], None);
                background.drain_events(&mut background.exporter());
            }
        });
        Ok(Self(watch))
    }

    pub fn send_to(&self, stream: BufWriter<BlockingStream>, max_bytes: u64) {
        *self.0.exporter() = Some(Exporter::new(stream, max_bytes));
    }

    /// Sends the files that are there now. This call blocks.
    pub fn export(&self, stream: BufWriter<BlockingStream>, max_bytes: u64) {
        self.0.sweep(Exporter::new(stream, max_bytes));
    }

    /// Sends the files that no close event has reported, such as renamed ones, and ends the stream.
    /// This call blocks.
    pub fn finish(&self) {
        let mut exporter = self.0.exporter();
        self.0.drain_events(&mut exporter);
        exporter.take().into_iter().for_each(|exporter| self.0.sweep(exporter));
    }
}

impl Watch {
    /// It fails only past the limits or if the host has stopped reading, and the host sees both itself.
    fn sweep(&self, mut exporter: Exporter) {
        let _ = exporter.sweep(Path::new(&format!("/proc/self/fd/{}", self.unwatched.as_raw_fd())));
    }

    fn exporter(&self) -> MutexGuard<'_, Option<Exporter>> {
        self.exporter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn drain_events(&self, exporter: &mut Option<Exporter>) {
        let Some(queue) = &self.events else { return };
        while let Ok(events) = queue.read_events() {
            for event in events {
                let Some(file) = event.fd() else { continue };
                if event.mask().contains(MaskFlags::FAN_OPEN_PERM) {
                    let _ = queue.write_response(FanotifyResponse::new(file, Response::FAN_ALLOW));
                } else if let Some(active) = exporter
                    && active.send_closed(file).is_err()
                {
                    *exporter = None;
                }
            }
        }
    }
}

impl Exporter {
    fn new(stream: BufWriter<BlockingStream>, max_bytes: u64) -> Self {
        Self {
            stream,
            sent: HashMap::new(),
            closes_left: MAX_ARTIFACTS,
            bytes_left: max_bytes.min(MAX_FILE_BYTES),
            has_deferred: false,
            total_bytes_left: max_bytes.saturating_mul(2),
        }
    }

    fn send_closed(&mut self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        let link = fs::read_link(format!("/proc/self/fd/{}", descriptor.as_raw_fd()));
        let link = link.unwrap_or_default().into_os_string().into_vec();
        let file = File::from(descriptor.try_clone_to_owned()?);
        let metadata = file.metadata()?;
        let name = link.strip_prefix(DIR.as_bytes()).and_then(|name| name.strip_prefix(b"/"));
        // The kernel appends " (deleted)" to the name of a deleted file, but a live file can have
        // such a name too.
        let name = name.map(|name| match name.strip_suffix(b" (deleted)") {
            Some(shorter) if !is_same_file(&link, &metadata) => shorter,
            _ => name,
        });
        let Some(Ok(path)) = name.map(TreePath::new).filter(|_| metadata.is_file()) else {
            return Ok(());
        };
        if self.closes_left > 0 && metadata.len() <= self.bytes_left {
            self.closes_left -= 1;
            self.bytes_left -= metadata.len();
            return self.send(path, file, &metadata);
        }
        if !std::mem::replace(&mut self.has_deferred, true) {
            write_record(&mut self.stream, &Artifact::Deferred { path })?;
        }
        self.stream.flush()
    }

    /// Sends every file that is new or changed since it was last sent. The smallest go first,
    /// because a file that is too large ends the stream.
    fn sweep(&mut self, root: &Path) -> io::Result<()> {
        let mut files = Vec::new();
        list_files(root, None, &mut files);
        files.retain(|(path, metadata)| self.sent.get(path) != Some(&version(metadata)));
        files.sort_by_key(|(_, metadata)| metadata.len());
        for (path, metadata) in files {
            if let Ok(file) = File::open(root.join(path.as_path())) {
                self.send(path, file, &metadata)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, path: TreePath, file: File, metadata: &Metadata) -> io::Result<()> {
        write_record(
            &mut self.stream,
            &Artifact::File { path: path.clone(), size: metadata.len() },
        )?;
        if metadata.len() > self.total_bytes_left.min(MAX_FILE_BYTES) {
            self.stream.flush()?;
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.total_bytes_left -= metadata.len();
        write_content(&mut self.stream, file, metadata.len())?;
        self.sent.insert(path, version(metadata));
        self.stream.flush()
    }
}

fn list_files(directory: &Path, parent: Option<&TreePath>, files: &mut Vec<(TreePath, Metadata)>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let path = TreePath::child(parent, entry.file_name().as_encoded_bytes());
        let (Ok(path), Ok(metadata)) = (path, entry.metadata()) else { continue };
        if metadata.is_dir() {
            list_files(&entry.path(), Some(&path), files);
        } else if metadata.is_file() && files.len() <= 3 * MAX_ARTIFACTS {
            files.push((path, metadata));
        }
    }
}

fn is_same_file(path: &[u8], file: &Metadata) -> bool {
    rustix::fs::lstat(path).is_ok_and(|named| named.st_ino == file.ino())
}

fn version(file: &Metadata) -> Version {
    (file.ino(), file.len(), file.ctime(), file.ctime_nsec())
}
