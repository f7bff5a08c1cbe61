//! The file requests that change something. Each makes the directories that it needs.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use hotcell_protocol::files::Metadata;
use rustix::fs::{AtFlags, CWD, FallocateFlags, fallocate, linkat, listxattr};
use rustix::io::Errno;

const NEW_FILE_MODE: u32 = 0o644;
/// Linux follows no more on one path.
const MAX_SYMLINKS: usize = 40;

static CHANGING: RwLock<()> = RwLock::new(());

/// Waits for the changes under way, and holds further ones back.
pub fn hold_changes() -> RwLockWriteGuard<'static, ()> {
    CHANGING.write().unwrap_or_else(PoisonError::into_inner)
}

fn changing<T>(change: impl FnOnce() -> T) -> T {
    let _no_diff = CHANGING.read().unwrap_or_else(PoisonError::into_inner);
    change()
}

/// Writes as `cp` does: through a symlink, only where the user may write, and keeping the mode and
/// the owner. A write that is given up leaves nothing.
pub fn write(
    path: &Path,
    mode: Option<u32>,
    content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<()> {
    let path = &follow_symlinks(path)?;
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return put(path, mode.unwrap_or(NEW_FILE_MODE), spool(path, content, content_ended)?);
        }
        found => found?,
    };
    let in_place = match changing(|| open_to_write(path, false)) {
        // A program that is running can only be replaced.
        Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => None,
        opened => Some(opened?),
    };
    let (mut whole, can_be_named, is_beside) = match nameless_beside(path) {
        Ok((file, can_be_named)) => (file, can_be_named, true),
        Err(error) if error.kind() == ErrorKind::PermissionDenied && in_place.is_some() => {
            (nameless_beside(Path::new("/tmp/spool"))?.0, false, false)
        }
        Err(error) => return Err(error),
    };
    receive(content, content_ended, &mut whole)?;
    // A new file appears in one step, so it is preferred where it can be like the old one.
    let is_alike = is_beside
        && old.is_file()
        && old.nlink() == 1
        && matches!(listxattr(path, &mut [0_u8; 1]), Ok(0) | Err(Errno::NOTSUP))
        && fchown(&whole, Some(old.uid()), Some(old.gid())).is_ok();
    match in_place.filter(|_| !is_alike) {
        None => put(path, mode.unwrap_or(old.mode() & 0o777), (whole, can_be_named)),
        Some(mut file) => changing(|| {
            let mode = mode.filter(|&mode| old.is_file() && mode != old.mode() & 0o7777);
            mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
            fill(&mut file, &mut whole)
        }),
    }
}

/// Unlike `canonicalize`, this also finds the place of a file that is not there yet.
fn follow_symlinks(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(Errno::LOOP.into())
}

/// Puts a spooled file in the place of whatever is at `path`.
fn put(path: &Path, mode: u32, (mut file, can_be_named): (fs::File, bool)) -> io::Result<()> {
    let permissions = Permissions::from_mode(mode);
    if !can_be_named {
        file.rewind()?;
        return changing(|| {
            let name = beside(path);
            let mut copy = private_file().create_new(true).open(&name)?;
            io::copy(&mut file, &mut copy)
                .and_then(|_| file.metadata())
                .and_then(|spooled| fchown(&copy, Some(spooled.uid()), Some(spooled.gid())))
                .and_then(|()| copy.set_permissions(permissions))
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
    changing(|| {
        fill(&mut open_to_write(path, true)?, &mut whole)?;
        super::metadata::replace(path, metadata)
    })
}

fn open_to_write(path: &Path, creates: bool) -> io::Result<fs::File> {
    let mut options = OpenOptions::new();
    options.write(true).create(creates).truncate(false).mode(NEW_FILE_MODE);
    // Opening a FIFO must not wait for a reader.
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Gives `file` the content of `whole`.
fn fill(file: &mut fs::File, whole: &mut fs::File) -> io::Result<()> {
    whole.rewind()?;
    let (old, length) = (file.metadata()?, whole.metadata()?.len());
    // A full disk must show before the old content is gone.
    if old.is_file() && fallocate(&*file, FallocateFlags::KEEP_SIZE, 0, length) == Err(Errno::NOSPC)
    {
        return file.set_len(old.len()).and(Err(Errno::NOSPC.into()));
    }
    io::copy(whole, file)?;
    if old.is_file() && old.len() > length {
        file.set_len(length)?;
    }
    Ok(())
}

/// A nameless file beside `path` with all the content, and whether it can be given a name.
fn spool(
    path: &Path,
    content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<(fs::File, bool)> {
    let (mut file, can_be_named) = nameless_beside(path)?;
    receive(content, content_ended, &mut file).map(|()| (file, can_be_named))
}

fn nameless_beside(path: &Path) -> io::Result<(fs::File, bool)> {
    changing(|| match private_file().custom_flags(libc::O_TMPFILE).open(make_parent(path)?) {
        // As under gVisor.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            let name = beside(path);
            let file = private_file().create_new(true).open(&name)?;
            fs::remove_file(name).map(|()| (file, false))
        }
        opened => opened.map(|file| (file, true)),
    })
}

fn receive(
    mut content: impl Read,
    content_ended: &AtomicBool,
    file: &mut fs::File,
) -> io::Result<()> {
    io::copy(&mut content, file)?;
    if content_ended.load(Ordering::SeqCst) { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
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
        put(to, metadata.mode() & 0o777, spool(to, fs::File::open(from)?, &AtomicBool::new(true))?)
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
