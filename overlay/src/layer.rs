//! Reads one directory tree by paths below its root, never through a symlink.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use hotcell_protocol::{TreePath, escape, escape_git_names, is_git_dir, unescape_git_names};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::{Error, Marks};

/// Git accepts far larger ignore files, but no real one is this large and the agent has little
/// memory.
const MAX_IGNORE_FILE_BYTES: u64 = 4 << 20;

pub(crate) struct Layer(OwnedFd, GitNames);

/// What becomes of the name `.git`, which no [`TreePath`] can have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GitNames {
    LeftOut,
    Escaped,
}

impl GitNames {
    fn on_disk(self, path: &[u8]) -> Cow<'_, [u8]> {
        if self == Self::Escaped { unescape_git_names(path).into() } else { path.into() }
    }

    fn in_tree(self, path: &[u8]) -> Vec<u8> {
        if self == Self::Escaped { escape_git_names(path) } else { path.to_vec() }
    }
}

/// An open directory of a layer.
pub(crate) struct Directory {
    descriptor: OwnedFd,
    git_names: GitNames,
    marks: OnceCell<Marks>,
    /// The path inside the layer, or `None` for its root.
    pub path: Option<TreePath>,
}

impl Layer {
    pub fn open(root: &Path) -> Result<Self, Error> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let descriptor = fs::open(root, flags, Mode::empty());
        descriptor
            .map(|it| Self(it, GitNames::LeftOut))
            .map_err(|errno| unreadable(root.as_os_str().as_encoded_bytes(), errno))
    }

    pub fn with_escaped_git_names(self) -> Self {
        Self(self.0, GitNames::Escaped)
    }

    /// Opens the layer's `.git` as a layer of its own, if that is a directory.
    pub fn git_dir(&self) -> Option<Self> {
        open_below(&self.0, b".git", OFlags::DIRECTORY).ok().map(|it| Self(it, self.1))
    }

    /// Opens the directory at `path`, or returns `None` if there is none.
    pub fn directory(&self, path: Option<TreePath>) -> Result<Option<Directory>, Error> {
        let bytes = path.as_ref().map_or(b".".as_slice(), TreePath::as_bytes);
        match open_below(&self.0, &self.1.on_disk(bytes), OFlags::DIRECTORY) {
            Ok(descriptor) => {
                Ok(Some(Directory { descriptor, git_names: self.1, marks: OnceCell::new(), path }))
            }
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(errno) => Err(unreadable(bytes, errno)),
        }
    }

    pub fn open_file(&self, path: &TreePath) -> Result<File, Error> {
        let descriptor = open_below(&self.0, &self.1.on_disk(path.as_bytes()), OFlags::NONBLOCK);
        descriptor.map(File::from).map_err(|errno| unreadable(path.as_bytes(), errno))
    }
}

impl Directory {
    /// Lists every name except `.git`.
    pub fn names(&self) -> Result<Vec<Vec<u8>>, Error> {
        Ok(self.all_names()?.into_iter().filter(|name| !is_git_dir(name)).collect())
    }

    pub fn all_names(&self) -> Result<Vec<Vec<u8>>, Error> {
        let mut names = Vec::new();
        for entry in Dir::read_from(&self.descriptor).map_err(|errno| self.error(b"", errno))? {
            let entry = entry.map_err(|errno| self.error(b"", errno))?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                names.push(self.git_names.in_tree(name));
            }
        }
        Ok(names)
    }

    pub fn stat(&self, name: &[u8]) -> Result<Option<Stat>, Error> {
        match fs::statat(
            &self.descriptor,
            &*self.git_names.on_disk(name),
            AtFlags::SYMLINK_NOFOLLOW,
        ) {
            Ok(stat) => Ok(Some(stat)),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(self.error(name, errno)),
        }
    }

    pub fn symlink_target(&self, name: &[u8]) -> Result<Vec<u8>, Error> {
        let target = fs::readlinkat(&self.descriptor, &*self.git_names.on_disk(name), Vec::new());
        target.map(|target| target.into_bytes()).map_err(|errno| self.error(name, errno))
    }

    /// Reads `name` if it is a regular file, and otherwise returns nothing. Git does not read an
    /// ignore file through a symlink either.
    pub fn ignore_file(&self, name: &[u8]) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        if self.stat(name)?.is_some_and(|stat| file_type(&stat) == FileType::RegularFile) {
            let descriptor = open_below(&self.descriptor, name, OFlags::NONBLOCK)
                .map_err(|errno| self.error(name, errno))?;
            File::from(descriptor)
                .take(MAX_IGNORE_FILE_BYTES)
                .read_to_end(&mut bytes)
                .map_err(|cause| self.error(name, cause))?;
        }
        Ok(bytes)
    }

    pub fn is_opaque(&self) -> Result<bool, Error> {
        Ok(self.marks()?.is_opaque)
    }

    pub fn redirect(&self) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.marks()?.redirect.as_ref().map(|path| self.git_names.in_tree(path)))
    }

    fn marks(&self) -> Result<&Marks, Error> {
        if let Some(marks) = self.marks.get() {
            return Ok(marks);
        }
        let marks = Marks::of(self.descriptor.as_fd()).map_err(|cause| self.error(b"", cause))?;
        Ok(self.marks.get_or_init(|| marks))
    }

    fn error(&self, name: &[u8], cause: impl Into<std::io::Error>) -> Error {
        let directory = self.path.as_ref().map_or(b".".as_slice(), TreePath::as_bytes);
        unreadable(&[directory, b"/", name].concat(), cause)
    }
}

pub(crate) fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Returns whether the entry is a whiteout, with which overlayfs marks a deleted name.
pub(crate) fn is_whiteout(stat: &Stat) -> bool {
    file_type(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

fn open_below(root: &OwnedFd, path: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
}

fn unreadable(path: &[u8], cause: impl Into<std::io::Error>) -> Error {
    Error::Read { path: escape(path), cause: cause.into() }
}
