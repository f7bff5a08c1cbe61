//! The directory that changes are applied to. It is held open and locked against a second apply.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags, flock, open};
use rustix::io::Errno;

use crate::{Error, IoContext, Result};

pub(super) struct Target {
    root: File,
    made: CreatedDirectories,
}

/// The directories that were created for the target, innermost first. They are removed again unless
/// the plan commits.
struct CreatedDirectories(Vec<PathBuf>);

impl Target {
    pub fn lock(path: &Path) -> Result<Self> {
        let opening = || format!("open the directory {}", path.display());
        let missing = path.ancestors().take_while(|dir| matches!(dir.try_exists(), Ok(false)));
        let mut made = CreatedDirectories(missing.map(Path::to_owned).collect());
        if !made.0.is_empty() {
            fs::create_dir_all(path).cannot(opening)?;
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = File::from(open(path, flags, Mode::empty()).cannot(opening)?);
        // Any other error means that the file system has no such locks, as on NFS, and is ignored.
        if flock(&root, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            made.0.clear();
            return Err(Error::Invalid(format!(
                "another apply is at work in {}; wait for it to end",
                path.display()
            )));
        }
        Ok(Self { root, made })
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    pub fn keep(&mut self) {
        self.made.0.clear();
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // Closing would not release the lock while a forked child has a copy of the descriptor.
        let _ = flock(&self.root, FlockOperation::Unlock);
    }
}

impl Drop for CreatedDirectories {
    fn drop(&mut self) {
        for directory in &self.0 {
            let _ = fs::remove_dir(directory);
        }
    }
}
