//! Opens and reads what lies below a directory without following a symlink.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use hotcell_protocol::TreePath;
use hotcell_store::Digest;
use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::error::{Error, Result, show};
use crate::objects::hash_stream;

/// The metadata that changes whenever a file is written or replaced. Times are nanoseconds since
/// the epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified: i128,
    pub changed: i128,
}

impl From<&Stat> for Stamp {
    fn from(stat: &Stat) -> Self {
        const NANOS: i128 = 1_000_000_000;
        Self {
            inode: stat.st_ino,
            size: stat.st_size.cast_unsigned(),
            modified: i128::from(stat.st_mtime) * NANOS + i128::from(stat.st_mtime_nsec),
            changed: i128::from(stat.st_ctime) * NANOS + i128::from(stat.st_ctime_nsec),
        }
    }
}

pub(crate) struct Root {
    path: PathBuf,
    directory: OwnedFd,
    cache_file: Option<PathBuf>,
}

impl Root {
    pub fn open(path: &Path, cache_file: Option<PathBuf>) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(path, flags, Mode::empty())
            .map_err(|cause| Error::unreadable(path, cause))?;
        Ok(Self { path: path.to_owned(), directory, cache_file })
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }

    pub fn join(&self, path: Option<&TreePath>) -> PathBuf {
        path.map_or_else(|| self.path.clone(), |path| self.path.join(path.as_path()))
    }

    /// Hashes a file, and fails unless it has `stamp` both before and after.
    pub(super) fn hash(&self, path: &TreePath, stamp: Stamp) -> Result<Digest> {
        let (file, before) = self.open_file(path)?;
        if before == stamp {
            let failed = |cause| self.failure(Some(path), cause);
            let digest = hash_stream(&file, stamp.size, failed, |_| Ok(()))?;
            let after = rustix::fs::fstat(&file).map_err(|cause| failed(cause.into()))?;
            if Stamp::from(&after) == stamp {
                return Ok(digest);
            }
        }
        Err(self.changed(Some(path)))
    }

    /// The digest and the size of a file that was not listed.
    pub fn measure(&self, path: &TreePath) -> Result<(Digest, u64)> {
        let (_, stamp) = self.open_file(path)?;
        Ok((self.hash(path, stamp)?, stamp.size))
    }

    /// Hands the file to `write`, and fails unless it has this size and digest.
    pub fn send(
        &self,
        path: &TreePath,
        digest: Digest,
        size: u64,
        write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (file, stamp) = self.open_file(path)?;
        let failed = |cause| self.failure(Some(path), cause);
        if stamp.size == size && hash_stream(file, size, failed, write)? == digest {
            return Ok(());
        }
        // A write through a memory map may not change the timestamps, which would leave the cache
        // wrong forever.
        if let Some(cache_file) = &self.cache_file {
            let _ = fs::remove_file(cache_file);
        }
        Err(self.changed(Some(path)))
    }

    pub(super) fn changed(&self, path: Option<&TreePath>) -> Error {
        Error::Changed { path: show(&self.join(path)) }
    }

    /// Explains a failure on a path that was listed a moment ago. If the path is gone, the input
    /// has changed.
    pub(super) fn failure(&self, path: Option<&TreePath>, cause: impl Into<io::Error>) -> Error {
        let cause = cause.into();
        let gone_or_replaced = matches!(
            Errno::from_io_error(&cause),
            Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO)
        );
        if gone_or_replaced || cause.kind() == io::ErrorKind::UnexpectedEof {
            self.changed(path)
        } else {
            Error::unreadable(&self.join(path), cause)
        }
    }

    fn open_file(&self, path: &TreePath) -> Result<(File, Stamp)> {
        let failed = |cause: Errno| self.failure(Some(path), cause);
        let mut parent: Option<OwnedFd> = None;
        for name in path.parent_names() {
            let at = parent.as_ref().map_or(self.fd(), AsFd::as_fd);
            parent = Some(open_entry(at, name, OFlags::DIRECTORY).map_err(failed)?);
        }
        let at = parent.as_ref().map_or(self.fd(), AsFd::as_fd);
        let file = open_entry(at, path.name(), OFlags::empty()).map_err(failed)?;
        let stat = rustix::fs::fstat(&file).map_err(failed)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(self.changed(Some(path)));
        }
        Ok((file.into(), Stamp::from(&stat)))
    }
}

/// Opens a directory entry without following a symlink, or blocking on a FIFO that has replaced it.
pub(super) fn open_entry(at: BorrowedFd, name: &[u8], extra: OFlags) -> Result<OwnedFd, Errno> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::openat(at, name, OFlags::RDONLY | flags | extra, Mode::empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_changed_since_it_was_listed_is_not_hashed() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("file"), "listed").unwrap();
        let (root, path) = (Root::open(dir.path(), None).unwrap(), TreePath::new("file").unwrap());
        let (_, stamp) = root.open_file(&path).unwrap();
        assert_eq!(root.hash(&path, stamp).unwrap(), Digest::of_blob(b"listed"));
        fs::write(dir.path().join("file"), "listed, then written").unwrap();
        assert!(matches!(root.hash(&path, stamp), Err(Error::Changed { .. })));
        fs::remove_file(dir.path().join("file")).unwrap();
        assert!(matches!(root.hash(&path, stamp), Err(Error::Changed { .. })));
    }
}
