//! The directory that changes go to, held by descriptor and locked against a second apply.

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

/// Innermost first. They are removed again unless the plan commits.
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
        // Any other failure means that the file system has no such locks, as on NFS.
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
        // Closing is not enough while a forked child holds a copy of the descriptor.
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
