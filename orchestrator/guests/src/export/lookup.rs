//! Looks up many paths of one stored tree, and reads each directory once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Node, Nodes, Result, Store};

pub struct PathLookup<'a> {
    pub store: &'a Store,
    root: Digest,
    nodes: HashMap<Digest, Node>,
}

impl<'a> PathLookup<'a> {
    pub fn new(store: &'a Store, root: Digest) -> Self {
        Self { store, root, nodes: HashMap::new() }
    }

    pub fn find(&mut self, path: &TreePath) -> Result<Option<Item>> {
        let mut item = Some(Item::directory(self.root));
        for name in path.names() {
            let Some(Item { digest, .. }) = item.filter(Item::is_directory) else {
                return Ok(None);
            };
            let node = match self.nodes.entry(digest) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert(self.store.node(digest)?),
            };
            item = node.entries().get(name).copied();
        }
        Ok(item)
    }
}
