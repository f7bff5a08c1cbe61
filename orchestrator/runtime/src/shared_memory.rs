//! Lets the clones of one checkpoint share its memory. A page server gives each VM its own copy of
//! every page that it reads. So once there are several clones, the layers are merged into one file,
//! which they all map.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::Result;
use tempfile::{NamedTempFile, TempPath};

use crate::host::require_room;
use crate::memory::MemoryChain;
use crate::seal::make_immutable;

/// The memory of each checkpoint that has a running clone. The key is the device and inode of its
/// top layer, which stay unique because the clone's jail has a link to that file.
#[derive(Default)]
pub(crate) struct SharedMemories(Mutex<HashMap<(u64, u64), Weak<SharedMemory>>>);

/// Each clone holds one of these. The merged file is removed with the last.
#[derive(Default)]
pub(crate) struct SharedMemory {
    merged: Mutex<Option<TempPath>>,
}

impl SharedMemories {
    pub fn of(&self, top_layer: &Path) -> Result<Arc<SharedMemory>> {
        let key = top_layer.metadata().map(|file| (file.dev(), file.ino()))?;
        let mut memories = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        memories.retain(|_, memory| memory.strong_count() > 0);
        let memory = memories.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        memories.insert(key, Arc::downgrade(&memory));
        Ok(memory)
    }
}

impl SharedMemory {
    /// Returns the merged file of the `chain` in `dir`. The first call writes it in `scratch`.
    pub fn merged(&self, chain: &MemoryChain, dir: &Path, scratch: &Path) -> Result<PathBuf> {
        let mut merged = self.merged.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(path) = &*merged {
            return Ok(path.to_path_buf());
        }
        let size_of = |name| Ok(File::open(dir.join(name))?.metadata()?.blocks() * 512);
        require_room(scratch, chain.files().map(size_of).sum::<Result<u64>>()?)?;
        let file = NamedTempFile::new_in(scratch)?;
        chain.write_whole(dir, file.as_file())?;
        make_immutable(file.path())?;
        Ok(merged.insert(file.into_temp_path()).to_path_buf())
    }
}
