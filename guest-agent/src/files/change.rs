//! The file requests that change something. Each makes the directories that it needs.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use hotcell_protocol::files::Metadata;
use rustix::fs::{AtFlags, CWD, FallocateFlags, fallocate, linkat};
use rustix::io::Errno;

const NEW_FILE_MODE: u32 = 0o644;

static CHANGING: RwLock<()> = RwLock::new(());

/// Waits for the changes under way, and holds further ones back.
pub fn hold_changes() -> RwLockWriteGuard<'static, ()> {
    CHANGING.write().unwrap_or_else(PoisonError::into_inner)
}

fn changing<T>(change: impl FnOnce() -> T) -> T {
    let _no_diff = CHANGING.read().unwrap_or_else(PoisonError::into_inner);
    change()
}

/// The file has no name until it is whole, so a write that is given up leaves nothing.
pub fn write(
    path: &Path,
    mode: Option<u32>,
    content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<()> {
    let existing = fs::symlink_metadata(path).ok();
    if existing.as_ref().is_some_and(fs::Metadata::is_dir) {
        return Err(ErrorKind::IsADirectory.into());
    }
    let (mut file, can_be_named) = spool(path, content, content_ended)?;
    let kept = existing.filter(fs::Metadata::is_file).map(|old| old.mode() & 0o777);
    let permissions = Permissions::from_mode(mode.or(kept).unwrap_or(NEW_FILE_MODE));
    if !can_be_named {
        file.rewind()?;
        return changing(|| {
            let name = beside(path);
            let mut copy = private_file().create_new(true).open(&name)?;
            io::copy(&mut file, &mut copy)
                .and_then(|_| copy.set_permissions(permissions))
                .and_then(|()| fs::rename(&name, path))
                .inspect_err(|_| drop(fs::remove_file(&name)))
        });
    }
    file.set_permissions(permissions)?;
    let nameless = format!("/proc/self/fd/{}", file.as_raw_fd());
    replace(path, |at| Ok(linkat(CWD, &nameless, CWD, at, AtFlags::SYMLINK_FOLLOW)?))
}

/// The file keeps its inode, as after a shell's `>`. It is touched only once all content is here.
pub fn overwrite(
    path: &Path,
    metadata: &Metadata,
    content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<()> {
    if path.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    }
    let (mut whole, _) = spool(path, content, content_ended)?;
    whole.rewind()?;
    changing(|| {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false).mode(NEW_FILE_MODE);
        // Opening a FIFO must not wait for a reader.
        let mut file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
        let (old, length) = (file.metadata()?, whole.metadata()?.len());
        // A full disk must show before the old content is gone.
        if old.is_file()
            && fallocate(&file, FallocateFlags::KEEP_SIZE, 0, length) == Err(Errno::NOSPC)
        {
            return file.set_len(old.len()).and(Err(Errno::NOSPC.into()));
        }
        io::copy(&mut whole, &mut file)?;
        if old.is_file() && old.len() > length {
            file.set_len(length)?;
        }
        super::metadata::replace(path, metadata)
    })
}

/// A nameless file beside `path` with all the content, and whether it can be given a name.
fn spool(
    path: &Path,
    mut content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<(fs::File, bool)> {
    let (mut file, can_be_named) = changing(|| {
        match private_file().custom_flags(libc::O_TMPFILE).open(make_parent(path)?) {
            // As under gVisor.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let name = beside(path);
                let file = private_file().create_new(true).open(&name)?;
                fs::remove_file(name).map(|()| (file, false))
            }
            opened => opened.map(|file| (file, true)),
        }
    })?;
    io::copy(&mut content, &mut file)?;
    if !content_ended.load(Ordering::SeqCst) {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok((file, can_be_named))
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

pub fn symlink(target: &OsStr, path: &Path) -> io::Result<()> {
    changing(|| make_parent(path))?;
    replace(path, |at| std::os::unix::fs::symlink(target, at))
}

pub fn make_directory(path: &Path) -> io::Result<()> {
    changing(|| fs::create_dir_all(path))
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    changing(|| {
        fs::symlink_metadata(from)?;
        make_parent(to)?;
        fs::rename(from, to)
    })
}

pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_symlink() {
        symlink(fs::read_link(from)?.as_os_str(), to)
    } else if metadata.is_dir() {
        make_directory(to)?;
        fs::read_dir(from)?.try_for_each(|entry| {
            entry.and_then(|entry| copy(&entry.path(), &to.join(entry.file_name())))
        })
    } else {
        write(to, Some(metadata.mode() & 0o777), fs::File::open(from)?, &AtomicBool::new(true))
    }
}

pub fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    changing(|| match fs::symlink_metadata(path)?.is_dir() {
        true if recursive => fs::remove_dir_all(path),
        true => fs::remove_dir(path),
        false => fs::remove_file(path),
    })
}

fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(ErrorKind::IsADirectory)?;
    fs::create_dir_all(parent).map(|()| parent)
}

/// Puts what `make` makes at `path`, in one step.
fn replace(path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    changing(|| match make(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let beside = beside(path);
            make(&beside)?;
            fs::rename(&beside, path).inspect_err(|_| drop(fs::remove_file(&beside)))
        }
        made => made,
    })
}

fn beside(path: &Path) -> PathBuf {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    path.with_file_name(format!(".hotcell-write-{}", COUNT.fetch_add(1, Ordering::Relaxed)))
}
