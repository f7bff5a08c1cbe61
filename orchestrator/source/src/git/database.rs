//! Keeps a repository open for as long as a capture may need to send its blobs.

use std::sync::{Arc, Mutex, PoisonError};

use gix::ObjectId;
use hotcell_store::Digest;
use tempfile::TempDir;

use super::lfs::Pointer;
use super::repository::GitContext;
use crate::error::{Error, Result, show};

pub(crate) struct Database {
    repository: Mutex<gix::Repository>,
    /// The directory of a fetched repository, which is removed with the last of its blobs.
    _temporary: Option<TempDir>,
}

impl Database {
    pub fn new(repository: &gix::Repository, temporary: Option<TempDir>) -> Arc<Self> {
        Arc::new(Self { repository: Mutex::new(repository.clone()), _temporary: temporary })
    }

    /// Returns a blob's digest, and whether the blob is a Git LFS pointer.
    pub fn digest(&self, id: ObjectId) -> Result<(Digest, bool)> {
        self.with_blob(id, |_, bytes| Ok((Digest::of_blob(bytes), Pointer::parse(bytes).is_some())))
    }

    /// Hands the blob to `write`, if it has this digest.
    pub fn send(
        &self,
        id: ObjectId,
        digest: Digest,
        write: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.with_blob(id, |repository, bytes| {
            if Digest::of_blob(bytes) != digest {
                return Err(Error::Changed { path: show(repository.git_dir()) });
            }
            write(bytes)
        })
    }

    fn with_blob<T>(
        &self,
        id: ObjectId,
        use_bytes: impl FnOnce(&gix::Repository, &[u8]) -> Result<T>,
    ) -> Result<T> {
        // The repository is only read, so a poisoned lock is harmless.
        let repository = self.repository.lock().unwrap_or_else(PoisonError::into_inner);
        let blob = repository.find_blob(id).reading(&repository, "a file")?;
        use_bytes(&repository, &blob.data)
    }
}
