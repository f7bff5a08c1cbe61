//! Opens directories below a root one name at a time, never following a symlink.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hotcell_protocol::TreePath;
use rustix::fs::{Dir, Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;

/// Keeps the last path's directories open, so that sorted paths cost one `openat` per directory.
pub(super) struct Cursor<'a> {
    root: BorrowedFd<'a>,
    open: Vec<(Vec<u8>, OwnedFd)>,
}

pub(super) enum Lookup<'a> {
    Directory(BorrowedFd<'a>),
    Missing,
    /// The path component at this index is not a directory.
    Blocked(usize),
}

impl<'a> Cursor<'a> {
    pub fn new(root: BorrowedFd<'a>) -> Self {
        Self { root, open: Vec::new() }
    }

    pub fn parent(&mut self, path: &TreePath) -> io::Result<Lookup<'_>> {
        self.walk(path.parent_names(), false)
    }

    /// Opens the parent of `path`, creating any missing directories.
    pub fn make_parent(&mut self, path: &TreePath) -> io::Result<BorrowedFd<'_>> {
        match self.walk(path.parent_names(), true)? {
            Lookup::Directory(directory) => Ok(directory),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    pub fn enter<'n>(&mut self, names: impl Iterator<Item = &'n [u8]>) -> io::Result<Lookup<'_>> {
        self.walk(names, false)
    }

    fn walk<'n>(
        &mut self,
        names: impl Iterator<Item = &'n [u8]>,
        create: bool,
    ) -> io::Result<Lookup<'_>> {
        let mut depth = 0;
        for name in names {
            if self.open.get(depth).is_none_or(|(open, _)| open != name) {
                self.open.truncate(depth);
                let mut opened = open_directory(self.innermost(), name);
                if create && matches!(opened, Err(Errno::NOENT)) {
                    make_directory(self.innermost(), name)?;
                    opened = open_directory(self.innermost(), name);
                }
                match opened {
                    Ok(directory) => self.open.push((name.to_vec(), directory)),
                    Err(Errno::NOENT) => return Ok(Lookup::Missing),
                    Err(Errno::NOTDIR | Errno::LOOP) => return Ok(Lookup::Blocked(depth)),
                    Err(error) => return Err(error.into()),
                }
            }
            depth += 1;
        }
        self.open.truncate(depth);
        Ok(Lookup::Directory(self.innermost()))
    }

    fn innermost(&self) -> BorrowedFd<'_> {
        self.open.last().map_or(self.root, |(_, directory)| directory.as_fd())
    }
}

pub(super) fn open_directory(parent: impl AsFd, name: &[u8]) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty())
}

pub(super) fn make_directory(parent: impl AsFd, name: &[u8]) -> Result<(), Errno> {
    mkdirat(parent, name, Mode::from_raw_mode(0o777))
}

/// Opens a file for reading, without blocking if it has become a FIFO.
pub(super) fn open_file(parent: impl AsFd, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?.into())
}

/// Creates a file, and fails if the name exists, even as a symlink. The umask applies to `mode`.
pub(super) fn create_file(parent: impl AsFd, name: &[u8], mode: u32) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(parent, name, flags, Mode::from_raw_mode(mode))?.into())
}

pub(super) fn list_names(directory: OwnedFd) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for entry in Dir::new(directory)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(name.to_vec()),
        }
    }
    Ok(names)
}
