//! Writes an archive's files to the destination of a `COPY`. This runs in a guest, as root, so the
//! archive can reach nothing that the build's own commands could not.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use hotcell_tar::{Entry, EntryKind, Reader};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lsetxattr, makedev, mknodat,
    utimensat,
};
use rustix::io::Errno;

use crate::pack::normalise;
use crate::{Chmod, at};

const MAX_HEADER_BYTES: u64 = 1 << 20;

pub struct Destination<'a> {
    /// With a final slash, this is a directory even for a single file.
    pub path: &'a str,
    /// The user and the group of all that is written, in place of the archive's.
    pub owner: Option<(u32, u32)>,
    pub chmod: Option<Chmod>,
}

/// Copies the file or the directory `from` of the archive, which may be empty for all of it. Files
/// without a time all get the current one.
pub fn extract(archive: impl Read, from: &Path, destination: &Destination<'_>) -> io::Result<()> {
    let from = &plain(from.as_os_str().as_bytes())?;
    let (mut archive, top) = (Reader::new(archive, MAX_HEADER_BYTES), Path::new(destination.path));
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let now = (now.as_secs().cast_signed(), now.subsec_nanos());
    let (mut is_directory, mut is_first) = (destination.path.ends_with('/') || top.is_dir(), true);
    while let Some(entry) = archive.next_entry().map_err(io::Error::other)? {
        let whole = plain(&entry.path)?;
        let Ok(relative) = whole.strip_prefix(from) else { continue };
        let is_the_file = whole == *from && !matches!(entry.kind, EntryKind::Directory);
        let own_name = whole.file_name().filter(|_| is_the_file).map(Path::new);
        let name =
            PathBuf::from_iter(top.components().chain(own_name.unwrap_or(relative).components()));
        let is_top = name.components().eq(top.components());
        is_directory |= is_top && is_first;
        if !is_directory && !is_first {
            let problem = "several files are copied to it, so end it with a slash";
            return Err(at(top)(io::Error::other(problem)));
        }
        is_first = false;
        // An existing destination keeps its attributes, and is followed if it is a symlink.
        let path = match is_directory {
            _ if is_top && top.is_dir() => continue,
            true => name,
            false => top.canonicalize().unwrap_or_else(|_| top.into()),
        };
        let written = write(&entry, &mut archive, (from, &path), destination)
            .and_then(|()| set_attributes(&entry, &path, destination, now));
        written.map_err(at(&path))?;
    }
    io::copy(&mut archive, &mut io::sink()).map(drop)
}

/// Makes a directory and its parents. The new ones belong to `owner`, or else to root.
pub fn make_directories(path: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.is_dir()).collect();
    missing.into_iter().rev().try_for_each(|path| {
        fs::create_dir(path).map_err(at(path))?;
        owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))
    })
}

fn plain(name: &[u8]) -> io::Result<PathBuf> {
    let name = Path::new(OsStr::from_bytes(name));
    normalise(name)
        .map_err(|_| at(name)(io::Error::other("this path of the archive leaves its destination")))
}

fn write(
    entry: &Entry,
    archive: &mut impl Read,
    (from, path): (&Path, &Path),
    destination: &Destination<'_>,
) -> io::Result<()> {
    make_directories(path.parent().unwrap_or(path), destination.owner)?;
    if matches!(entry.kind, EntryKind::Directory) && path.is_dir() {
        return Ok(());
    }
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        removed => removed?,
    }
    let node = |kind, device| Ok(mknodat(CWD, path, kind, Mode::RUSR, device)?);
    let device = || entry.device(|major, minor| Some(makedev(major, minor)));
    match &entry.kind {
        EntryKind::Directory => fs::create_dir(path),
        EntryKind::File => {
            let stored = archive.take(entry.stored_size().map_err(io::Error::other)?);
            let (size, mut content) = entry.content(stored).map_err(io::Error::other)?;
            match io::copy(&mut content, &mut File::create_new(path)?)? == size {
                true => Ok(()),
                false => Err(io::Error::other("the archive is cut short")),
            }
        }
        EntryKind::Symlink(target) => symlink(OsStr::from_bytes(target), path),
        EntryKind::HardLink(target) => {
            let target = plain(target)?;
            let target = target.strip_prefix(from).map_err(io::Error::other)?;
            fs::hard_link(Path::new(destination.path).join(target), path)
        }
        EntryKind::Fifo => node(FileType::Fifo, 0),
        EntryKind::CharacterDevice => {
            node(FileType::CharacterDevice, device().map_err(io::Error::other)?)
        }
        EntryKind::BlockDevice => node(FileType::BlockDevice, device().map_err(io::Error::other)?),
        EntryKind::Other(_) => Err(io::Error::other("the archive gives it an unknown kind")),
    }
}

fn set_attributes(
    entry: &Entry,
    path: &Path,
    destination: &Destination<'_>,
    now: (i64, u32),
) -> io::Result<()> {
    let is_directory = matches!(entry.kind, EntryKind::Directory);
    // A hard link has its target's attributes. A symlink to a directory was followed, and stays.
    if matches!(entry.kind, EntryKind::HardLink(_)) || (is_directory && path.is_symlink()) {
        return Ok(());
    }
    let read = || Ok::<_, hotcell_tar::Error>((entry.owner()?, entry.mode()?, entry.mtime()?));
    let (owner, mode, mtime) = read().map_err(io::Error::other)?;
    let (uid, gid) = destination.owner.unwrap_or(owner);
    // The owner comes first, because changing it clears the setuid bit and file capabilities.
    lchown(path, Some(uid), Some(gid))?;
    if !matches!(entry.kind, EntryKind::Symlink(_)) {
        let mode = destination.chmod.as_ref().map_or(mode, |it| it.apply(mode, is_directory));
        fs::set_permissions(path, Permissions::from_mode(mode.into()))?;
    }
    for (name, value) in entry.xattrs() {
        match lsetxattr(path, name, &value, XattrFlags::empty()) {
            // As in Docker, an attribute that this filesystem cannot have is left out.
            Err(Errno::NOTSUP | Errno::PERM) => {}
            set => set?,
        }
    }
    let (tv_sec, nanos) = if mtime == (0, 0) { now } else { mtime };
    let time = Timespec { tv_sec, tv_nsec: nanos.into() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
