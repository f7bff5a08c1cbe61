//! The file requests that modify something. Each creates any missing parent directories.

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
/// The most symlinks that Linux follows in one path.
const MAX_SYMLINKS: usize = 40;

static CHANGE_LOCK: RwLock<()> = RwLock::new(());

/// Waits for the file changes in progress, and blocks new ones until the guard is dropped.
pub fn block_changes() -> RwLockWriteGuard<'static, ()> {
    CHANGE_LOCK.write().unwrap_or_else(PoisonError::into_inner)
}

fn with_change_lock<T>(change: impl FnOnce() -> T) -> T {
    let _guard = CHANGE_LOCK.read().unwrap_or_else(PoisonError::into_inner);
    change()
}

/// Writes a file as `cp` does: through a symlink, only where the user may write, and keeping the
/// mode and the owner. An abandoned write changes nothing.
pub fn write(
    path: &Path,
    mode: Option<u32>,
    content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<()> {
    let path = &follow_symlinks(path)?;
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return install(
                path,
                mode.unwrap_or(NEW_FILE_MODE),
                spool(path, content, content_ended)?,
            );
        }
        found => found?,
    };
    let in_place = match with_change_lock(|| open_to_write(path, false)) {
        // A running program cannot be opened for writing, so it must be replaced.
        Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => None,
        opened => Some(opened?),
    };
    let (mut spooled_file, is_linkable, is_beside) = match unnamed_file_beside(path) {
        Ok((file, is_linkable)) => (file, is_linkable, true),
        Err(error) if error.kind() == ErrorKind::PermissionDenied && in_place.is_some() => {
            (unnamed_file_beside(Path::new("/tmp/spool"))?.0, false, false)
        }
        Err(error) => return Err(error),
    };
    receive(content, content_ended, &mut spooled_file)?;
    // Replacing the file is atomic, so it is preferred unless it would lose the old file's owner,
    // hard links or extended attributes.
    let can_replace = is_beside
        && old.is_file()
        && old.nlink() == 1
        && matches!(listxattr(path, &mut [0_u8; 1]), Ok(0) | Err(Errno::NOTSUP))
        && fchown(&spooled_file, Some(old.uid()), Some(old.gid())).is_ok();
    match in_place.filter(|_| !can_replace) {
        None => install(path, mode.unwrap_or(old.mode() & 0o777), (spooled_file, is_linkable)),
        Some(mut file) => with_change_lock(|| {
            let mode = mode.filter(|&mode| old.is_file() && mode != old.mode() & 0o7777);
            mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
            copy_in_place(&mut file, &mut spooled_file)
        }),
    }
}

/// Follows the symlinks at the end of `path`. Unlike `canonicalize`, this works when the target
/// does not exist yet.
fn follow_symlinks(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(Errno::LOOP.into())
}

/// Atomically replaces whatever is at `path` with a spooled file.
fn install(path: &Path, mode: u32, (mut file, is_linkable): (fs::File, bool)) -> io::Result<()> {
    let permissions = Permissions::from_mode(mode);
    if !is_linkable {
        file.rewind()?;
        return with_change_lock(|| {
            let name = temp_path(path);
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
    let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
    replace(path, |at| Ok(linkat(CWD, &unnamed, CWD, at, AtFlags::SYMLINK_FOLLOW)?))
}

/// Writes a file in place, keeping its inode as a shell's `>` does. The file is not touched until
/// all the content has arrived.
pub fn overwrite(
    path: &Path,
    metadata: &Metadata,
    content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<()> {
    if path.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    }
    let (mut spooled_file, _) = spool(path, content, content_ended)?;
    with_change_lock(|| {
        copy_in_place(&mut open_to_write(path, true)?, &mut spooled_file)?;
        super::metadata::replace(path, metadata)
    })
}

fn open_to_write(path: &Path, creates: bool) -> io::Result<fs::File> {
    let mut options = OpenOptions::new();
    options.write(true).create(creates).truncate(false).mode(NEW_FILE_MODE);
    // Opening a FIFO must not wait for a reader.
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Replaces the content of `file` with that of `spooled_file`.
fn copy_in_place(file: &mut fs::File, spooled_file: &mut fs::File) -> io::Result<()> {
    spooled_file.rewind()?;
    let (old, length) = (file.metadata()?, spooled_file.metadata()?.len());
    // The space is reserved first, so that a full disk is noticed while the old content is intact.
    if old.is_file() && fallocate(&*file, FallocateFlags::KEEP_SIZE, 0, length) == Err(Errno::NOSPC)
    {
        return file.set_len(old.len()).and(Err(Errno::NOSPC.into()));
    }
    io::copy(spooled_file, file)?;
    if old.is_file() && old.len() > length {
        file.set_len(length)?;
    }
    Ok(())
}

/// Receives the content into an unnamed file in the directory of `path`. Also returns whether
/// `linkat` can give that file a name.
fn spool(
    path: &Path,
    content: impl Read,
    content_ended: &AtomicBool,
) -> io::Result<(fs::File, bool)> {
    let (mut file, is_linkable) = unnamed_file_beside(path)?;
    receive(content, content_ended, &mut file).map(|()| (file, is_linkable))
}

fn unnamed_file_beside(path: &Path) -> io::Result<(fs::File, bool)> {
    with_change_lock(|| {
        match private_file().custom_flags(libc::O_TMPFILE).open(make_parent(path)?) {
            // Some filesystems, such as gVisor's, lack `O_TMPFILE`.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let name = temp_path(path);
                let file = private_file().create_new(true).open(&name)?;
                fs::remove_file(name).map(|()| (file, false))
            }
            opened => opened.map(|file| (file, true)),
        }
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
    with_change_lock(|| make_parent(path))?;
    replace(path, |at| std::os::unix::fs::symlink(target, at))
}

pub fn make_directory(path: &Path) -> io::Result<()> {
    with_change_lock(|| fs::create_dir_all(path))
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    with_change_lock(|| {
        fs::symlink_metadata(from)?;
        make_parent(to)?;
        fs::rename(from, to)
    })
}

pub fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    with_change_lock(|| match fs::symlink_metadata(path)?.is_dir() {
        true if recursive => fs::remove_dir_all(path),
        true => fs::remove_dir(path),
        false => fs::remove_file(path),
    })
}

fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(ErrorKind::IsADirectory)?;
    fs::create_dir_all(parent).map(|()| parent)
}

/// Atomically replaces `path` with the entry that `make` creates.
fn replace(path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    with_change_lock(|| match make(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let temp_path = temp_path(path);
            make(&temp_path)?;
            fs::rename(&temp_path, path).inspect_err(|_| drop(fs::remove_file(&temp_path)))
        }
        made => made,
    })
}

fn temp_path(path: &Path) -> PathBuf {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    path.with_file_name(format!(".hotcell-write-{}", COUNT.fetch_add(1, Ordering::Relaxed)))
}
