//! Makes a tree from another by editing paths. Only the directories on those paths are read.

use std::collections::BTreeMap;

use hotcell_protocol::TreePath;

use crate::{Digest, Error, Item, Node, Nodes, Result};

enum Draft {
    Untouched(Item),
    Open(BTreeMap<Vec<u8>, Draft>),
}

pub struct TreeBuilder<'a, N> {
    nodes: &'a N,
    root: Draft,
}

impl<'a, N: Nodes> TreeBuilder<'a, N> {
    /// Starts from `base`; use [`Node::empty_digest`] to start from nothing.
    pub fn new(nodes: &'a N, base: Digest) -> Self {
        Self { nodes, root: Draft::Untouched(Item::directory(base)) }
    }

    /// Puts `item` at `path` in place of whatever is there, and makes missing parents.
    pub fn insert(&mut self, path: &TreePath, item: Item) -> Result<()> {
        self.open_parent(path)?.insert(path.name().to_vec(), Draft::Untouched(item));
        Ok(())
    }

    /// Makes `path` a directory. An existing directory keeps its entries.
    pub fn ensure_directory(&mut self, path: &TreePath) -> Result<()> {
        let slot = self.open_parent(path)?.entry(path.name().to_vec()).or_insert_with(Draft::empty);
        if matches!(slot, Draft::Untouched(item) if !item.is_directory()) {
            *slot = Draft::empty();
        }
        Ok(())
    }

    /// Removes `path` and everything below it, if it exists. Missing parents are created.
    pub fn remove(&mut self, path: &TreePath) -> Result<()> {
        self.open_parent(path)?.remove(path.name());
        Ok(())
    }

    /// Returns the file or symlink that is now at `path`, if there is one.
    pub fn leaf(&mut self, path: &TreePath) -> Result<Option<Item>> {
        let mut draft = &mut self.root;
        for name in path.names() {
            match draft.open(self.nodes)?.and_then(|entries| entries.get_mut(name)) {
                Some(child) => draft = child,
                None => return Ok(None),
            }
        }
        Ok(match draft {
            Draft::Untouched(item) if !item.is_directory() => Some(*item),
            _ => None,
        })
    }

    /// Hands each edited directory to `put`, children first, and returns the root's digest.
    pub fn finish(self, mut put: impl FnMut(Node) -> Result<Digest>) -> Result<Digest> {
        Ok(self.root.seal(&mut put)?.digest)
    }

    fn open_parent(&mut self, path: &TreePath) -> Result<&mut BTreeMap<Vec<u8>, Draft>> {
        let below_a_file =
            || Error::Invalid(format!("\"{path}\" lies below something that is no directory"));
        let mut draft = &mut self.root;
        for name in path.parent_names() {
            let entries = draft.open(self.nodes)?.ok_or_else(below_a_file)?;
            draft = entries.entry(name.to_vec()).or_insert_with(Draft::empty);
        }
        draft.open(self.nodes)?.ok_or_else(below_a_file)
    }
}

impl Draft {
    fn empty() -> Self {
        Self::Open(BTreeMap::new())
    }

    /// Loads a directory's entries for editing. Returns `None` if this is not a directory.
    fn open(&mut self, nodes: &impl Nodes) -> Result<Option<&mut BTreeMap<Vec<u8>, Self>>> {
        if let Self::Untouched(item) = self
            && item.is_directory()
        {
            let entries = nodes.node(item.digest)?.into_entries().into_iter();
            *self = Self::Open(entries.map(|(name, item)| (name, Self::Untouched(item))).collect());
        }
        Ok(match self {
            Self::Open(entries) => Some(entries),
            Self::Untouched(_) => None,
        })
    }

    fn seal(self, put: &mut impl FnMut(Node) -> Result<Digest>) -> Result<Item> {
        match self {
            Self::Untouched(item) => Ok(item),
            Self::Open(drafts) => {
                let entries = drafts
                    .into_iter()
                    .map(|(name, draft)| Ok((name, draft.seal(put)?)))
                    .collect::<Result<_>>()?;
                Ok(Item::directory(put(Node::new(entries)?)?))
            }
        }
    }
}
