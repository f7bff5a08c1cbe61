//! What an image may cost in disk, memory and time.

use hotcell_protocol::limits::MAX_DEPTH;
use serde::{Deserialize, Serialize};

use super::LayerError;

/// Each limit applies to the total of all layers, including what a later layer removes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub layers: usize,
    /// The size of the layers after decompression.
    pub bytes: u64,
    /// This count includes whiteouts, and parent directories that have no entry of their own.
    pub entries: u64,
    /// The size of paths, link targets and extended attributes. A symlink counts again each time it
    /// is followed, so this bounds time as well as memory.
    pub metadata_bytes: u64,
    pub depth: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            layers: 256,
            bytes: 32 << 30,
            entries: 2_000_000,
            metadata_bytes: 256 << 20,
            depth: MAX_DEPTH,
        }
    }
}

pub struct Budget {
    limits: Limits,
    entries: u64,
    metadata_bytes: u64,
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, entries: 0, metadata_bytes: 0 }
    }

    pub fn spend_entry(&mut self, metadata_bytes: usize) -> Result<(), LayerError> {
        self.entries += 1;
        check_limit(self.entries, self.limits.entries, "entries")?;
        self.spend_metadata(metadata_bytes)
    }

    pub fn spend_metadata(&mut self, bytes: usize) -> Result<(), LayerError> {
        self.metadata_bytes += bytes as u64;
        check_limit(
            self.metadata_bytes,
            self.limits.metadata_bytes,
            "bytes of names and attributes",
        )
    }

    pub fn check_depth(&self, depth: usize) -> Result<(), LayerError> {
        check_limit(depth as u64, self.limits.depth as u64, "levels of directories")
    }
}

pub fn check_limit(amount: u64, limit: u64, of: &'static str) -> Result<(), LayerError> {
    if amount > limit { Err(LayerError::Limit { limit, of }) } else { Ok(()) }
}
