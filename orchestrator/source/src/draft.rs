//! The shape of a tree before its files are hashed, so that limits are refused early.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use hotcell_protocol::TreePath;
use hotcell_protocol::limits::{
    MAX_DIRECTORY_ENTRIES, MAX_FILE_BYTES, MAX_TREE_BYTES, MAX_TREE_ENTRIES,
};

use crate::error::{Error, Result};

pub(crate) type Listing<L> = BTreeMap<Vec<u8>, Draft<L>>;

#[derive(PartialEq)]
pub(crate) enum Draft<L> {
    Leaf(L),
    Directory(Listing<L>),
}

/// How much of the size limits a tree has used so far. [`TreePath`] enforces the limits on paths.
#[derive(Default)]
pub(crate) struct Budget {
    entries: AtomicU64,
    bytes: AtomicU64,
}

impl Budget {
    /// Counts an entry of `size` bytes that joins `siblings` others in its directory.
    pub fn charge(&self, path: &TreePath, size: u64, siblings: usize) -> Result<()> {
        let entries = self.entries.fetch_add(1, Ordering::Relaxed) + 1;
        let bytes = self.bytes.fetch_add(size.min(MAX_FILE_BYTES), Ordering::Relaxed);
        for (value, limit, unit) in [
            (size, MAX_FILE_BYTES, "bytes in a file"),
            (bytes.saturating_add(size), MAX_TREE_BYTES, "bytes in a tree"),
            (entries, MAX_TREE_ENTRIES, "entries in a tree"),
            (siblings as u64 + 1, MAX_DIRECTORY_ENTRIES as u64, "entries in a directory"),
        ] {
            if value > limit {
                return Err(Error::Limit(format!("\"{path}\" passes the limit of {limit} {unit}")));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_limited_exactly() {
        let path = TreePath::new("a/b").unwrap();
        let budget = Budget::default();
        budget.charge(&path, 0, MAX_DIRECTORY_ENTRIES - 1).unwrap();
        let error = budget.charge(&path, 0, MAX_DIRECTORY_ENTRIES).unwrap_err().to_string();
        assert!(error.contains("\"a/b\" passes the limit of 500000 entries"), "{error}");

        let budget = Budget { entries: (MAX_TREE_ENTRIES - 1).into(), ..Budget::default() };
        budget.charge(&path, MAX_FILE_BYTES, 0).unwrap();
        let error = budget.charge(&path, 0, 0).unwrap_err().to_string();
        assert!(error.contains("4000000 entries in a tree"), "{error}");
    }
}
