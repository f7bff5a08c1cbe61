//! Streams the changes in a directory, from inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, PipeReader, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hotcell_protocol::export::write_record;
use hotcell_protocol::files::{FileEvent, FileEventKind};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

const WANTED: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR);

struct Watch<'a, W> {
    inotify: &'a OwnedFd,
    root: &'a Path,
    recursive: bool,
    /// The watched directories by watch descriptor, relative to the root.
    directories: HashMap<i32, PathBuf>,
    output: W,
}

/// Streams events until `cancel` is closed or the directory is gone.
pub fn run(
    root: &Path,
    recursive: bool,
    cancel: &PipeReader,
    output: impl Write,
) -> io::Result<()> {
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let mut watch =
        Watch { inotify: &inotify, root, recursive, directories: HashMap::new(), output };
    watch.add(PathBuf::new(), false)?;
    watch.send(FileEventKind::Watching, Path::new(""))?;
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut events = inotify::Reader::new(&inotify, &mut buffer);
    while !watch.directories.is_empty() {
        match events.next() {
            Ok(event) => {
                let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
                watch.handle(event.wd(), event.events(), name)?;
            }
            Err(Errno::AGAIN | Errno::INTR) => {
                watch.output.flush()?;
                let mut waits =
                    [PollFd::new(cancel, PollFlags::IN), PollFd::new(&inotify, PollFlags::IN)];
                if poll(&mut waits, None).is_ok() && !waits[0].revents().is_empty() {
                    break;
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    watch.output.flush()
}

impl<W: Write> Watch<'_, W> {
    /// Starts watching `top`. With `announce`, existing entries are reported as created, because
    /// they appeared in a new directory before inotify was watching it.
    fn add(&mut self, top: PathBuf, announce: bool) -> io::Result<()> {
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            let (path, is_root) = (self.root.join(&directory), directory.as_os_str().is_empty());
            let flags = if is_root { WANTED } else { WANTED | WatchFlags::DONT_FOLLOW };
            match inotify::add_watch(self.inotify, &path, flags) {
                Ok(id) => drop(self.directories.insert(id, directory.clone())),
                Err(Errno::NOSPC) => {
                    return Err(io::Error::other("it has more directories than inotify can watch"));
                }
                Err(error) if is_root => return Err(error.into()),
                // The subdirectory has been removed, or the user may not read it.
                Err(_) => continue,
            }
            for entry in self
                .recursive
                .then(|| fs::read_dir(&path))
                .into_iter()
                .flatten()
                .flatten()
                .flatten()
            {
                let child = directory.join(entry.file_name());
                if announce {
                    self.send(FileEventKind::Created, &child)?;
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(child);
                }
            }
        }
        Ok(())
    }

    fn handle(&mut self, id: i32, flags: ReadFlags, name: Option<&OsStr>) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return self.send(FileEventKind::Overflow, Path::new(""));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.directories.remove(&id);
        }
        let (Some(directory), Some(name)) = (self.directories.get(&id), name) else {
            return Ok(());
        };
        let path = directory.join(name);
        let kind = match flags.difference(ReadFlags::ISDIR) {
            ReadFlags::CREATE | ReadFlags::MOVED_TO => FileEventKind::Created,
            ReadFlags::MOVED_FROM => FileEventKind::MovedAway,
            ReadFlags::DELETE => FileEventKind::Removed,
            ReadFlags::ATTRIB => FileEventKind::AttributesChanged,
            _ => FileEventKind::Written,
        };
        self.send(kind, &path)?;
        match kind {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            FileEventKind::Created => self.add(path, true)?,
            FileEventKind::MovedAway => {
                for (id, _) in self.directories.extract_if(|_, watched| watched.starts_with(&path))
                {
                    let _ = inotify::remove_watch(self.inotify, id);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn send(&mut self, kind: FileEventKind, path: &Path) -> io::Result<()> {
        write_record(
            &mut self.output,
            &FileEvent { kind, path: path.as_os_str().as_bytes().to_vec() },
        )
    }
}
