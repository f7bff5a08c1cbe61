//! Lets the clones of one checkpoint share its memory. A page server gives each VM its own copy of
//! every page that it reads. So once there are several clones, the layers are merged into one file,
//! which they all map.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Result, ensure};
use tempfile::{NamedTempFile, TempPath};

use crate::memory::MemoryChain;
use crate::seal::make_immutable;

/// Disk space that counts against a tenant until this is dropped.
pub struct Reservation {
    pub charge: Box<dyn Send + Sync>,
    /// Whether the tenant and the host can afford it for something that is optional.
    pub is_affordable: bool,
}

/// The memory of each checkpoint that has a running clone, by the device and inode of its top layer.
#[derive(Default)]
pub(crate) struct SharedMemories(Mutex<HashMap<(u64, u64), Weak<SharedMemory>>>);

/// Each clone holds one of these. The merged file is removed with the last.
pub(crate) struct SharedMemory {
    /// While this is open, no other checkpoint's layer can get its inode.
    _top_layer: File,
    merged: Mutex<Option<(TempPath, Reservation)>>,
}

impl SharedMemories {
    pub fn of(&self, top_layer: &Path) -> Result<Arc<SharedMemory>> {
        let _top_layer = File::open(top_layer)?;
        let key = _top_layer.metadata().map(|file| (file.dev(), file.ino()))?;
        let new = || Arc::new(SharedMemory { _top_layer, merged: Mutex::default() });
        let mut memories = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        memories.retain(|_, memory| memory.strong_count() > 0);
        let memory = memories.get(&key).and_then(Weak::upgrade).unwrap_or_else(new);
        memories.insert(key, Arc::downgrade(&memory));
        Ok(memory)
    }
}

impl SharedMemory {
    /// Returns the merged file of the `chain` in `dir`. The first call writes it in `scratch`.
    pub fn merged(
        &self,
        (chain, dir): (&MemoryChain, &Path),
        scratch: &Path,
        reserve: impl FnOnce(u64) -> Reservation,
        is_optional: bool,
    ) -> Result<PathBuf> {
        let mut merged = self.merged.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((path, _)) = &*merged {
            return Ok(path.to_path_buf());
        }
        let size_of = |name| Ok(File::open(dir.join(name))?.metadata()?.blocks() * 512);
        let reservation = reserve(chain.files().map(size_of).sum::<Result<u64>>()?);
        ensure!(reservation.is_affordable || !is_optional, "storage is short");
        let file = NamedTempFile::new_in(scratch)?;
        chain.write_whole(dir, file.as_file())?;
        make_immutable(file.path())?;
        Ok(merged.insert((file.into_temp_path(), reservation)).0.to_path_buf())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_layer_is_never_taken_for_a_removed_one() {
        let (dir, memories) = (tempfile::tempdir().unwrap(), SharedMemories::default());
        let (path, mut earlier) = (dir.path().join("layer"), Vec::new());
        for _ in 0..20 {
            File::create_new(&path).unwrap();
            let memory = memories.of(&path).unwrap();
            assert!(Arc::ptr_eq(&memory, &memories.of(&path).unwrap()));
            assert!(earlier.iter().all(|other| !Arc::ptr_eq(other, &memory)));
            earlier.push(memory);
            std::fs::remove_file(&path).unwrap();
        }
    }
}
