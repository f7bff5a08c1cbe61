//! Recognises database files that programs share through memory mappings. They are copied to the
//! writable drive in advance; see [`hotcell_runtime::drive::Image::list_mapped_files`].

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use hotcell_api::{Code, Result};
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Kind, Node, Store, visit_changes};

use super::delta::memory_of;

/// The most memory that the paths may take by [`memory_of`], which allows about 20,000 files.
const MAX_MEMORY: u64 = 4 << 20;
/// These databases consist of whole pages of at least this size, so other files need not be read.
const LEAST_PAGE_BYTES: u64 = 512;
const BLOCK_BYTES: u64 = 4096;
const HEAD_BYTES: usize = 32;
/// The offset and bytes of each format's magic number.
const MARKS: [(usize, &[u8]); 5] = [
    (0, b"SQLite format 3\0"),
    // LMDB's lock file and its data.
    (0, &0xbeef_c0de_u32.to_le_bytes()),
    (16, &0xbeef_c0de_u32.to_le_bytes()),
    // Berkeley DB's B-tree and its hash.
    (12, &0x0005_3162_u32.to_le_bytes()),
    (12, &0x0006_1561_u32.to_le_bytes()),
];

#[derive(Default, Clone)]
pub struct MappedFiles {
    sizes: BTreeMap<TreePath, u64>,
    pub memory: u64,
    /// The last blob checked, and the result. A tree can refer to one blob very many times.
    last_look: Option<(Digest, bool)>,
}

impl MappedFiles {
    pub fn of_tree(store: &Store, tree: Digest) -> Result<Self> {
        let (mut mapped, mut outcome) = (Self::default(), Ok(()));
        let _ = visit_changes(store, Node::empty_digest(), tree, |change| {
            outcome = change.after.map_or(Ok(()), |it| mapped.consider(store, &change.path, it));
            Ok(if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        outcome.map(|()| mapped)
    }

    /// Adds the entry if it is a memory-mapped database file.
    pub fn consider(&mut self, store: &Store, path: &TreePath, item: Item) -> Result<()> {
        let is_mapped = matches!(item.kind, Kind::File | Kind::Executable)
            && (has_telling_name(path.name(), item.size) || self.has_mark(store, item)?);
        if is_mapped && self.sizes.insert(path.clone(), item.size).is_none() {
            self.memory += memory_of(path);
        }
        if self.memory > MAX_MEMORY {
            return Err(Code::LimitExceeded.because(format!(
                "the tree has too many database files (about 20,000) at \"{path}\"; leave some out"
            )));
        }
        Ok(())
    }

    pub fn except(&self, is_gone: impl Fn(&TreePath) -> bool) -> Self {
        let mut sizes = self.sizes.clone();
        sizes.retain(|path, _| !is_gone(path));
        Self { memory: sizes.keys().map(memory_of).sum(), sizes, last_look: None }
    }

    pub fn is_empty(&self) -> bool {
        self.sizes.is_empty()
    }

    pub fn paths(&self) -> impl Iterator<Item = &TreePath> {
        self.sizes.keys()
    }

    /// Returns the space that the files take on a drive.
    pub fn bytes(&self) -> u64 {
        self.sizes.values().map(|size| size.next_multiple_of(BLOCK_BYTES)).sum()
    }

    fn has_mark(&mut self, store: &Store, item: Item) -> Result<bool> {
        if item.size == 0 || !item.size.is_multiple_of(LEAST_PAGE_BYTES) {
            return Ok(false);
        } else if let Some((_, answer)) = self.last_look.filter(|last| last.0 == item.digest) {
            return Ok(answer);
        }
        let mut head = [0; HEAD_BYTES];
        let mut room = &mut head[..];
        // The copy fails once `head` is full, which avoids reading the rest of the blob.
        let copied = store.copy_blob(item.digest, &mut room);
        if !room.is_empty() {
            copied?;
        }
        let answer = MARKS.iter().any(|(offset, mark)| head[*offset..].starts_with(mark));
        self.last_look = Some((item.digest, answer));
        Ok(answer)
    }
}

/// Matches by name SQLite's WAL index, Berkeley DB's region files, and databases that are still
/// empty.
fn has_telling_name(name: &[u8], size: u64) -> bool {
    let is_database = [".db", ".sqlite", ".sqlite3"].iter().any(|it| name.ends_with(it.as_bytes()));
    name.ends_with(b"-shm") || name.starts_with(b"__db.") || (size == 0 && is_database)
}
