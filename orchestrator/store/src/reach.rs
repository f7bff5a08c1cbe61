//! Finds the objects that are reachable from a set of roots, and their total size.

use std::collections::HashSet;

use rusqlite::Connection;

use crate::objects::{Header, header, readable_node};
use crate::{Digest, Node, Result, Store, Totals};

#[derive(Default)]
pub(crate) struct Reachable {
    objects: HashSet<Digest>,
    bytes: u64,
    /// The largest totals among the reachable trees whose entries cannot be read because of damage.
    unreadable: Option<Totals>,
}

/// An object's header, and its node if it is a tree that can be read.
type Inspected = Option<(Header, Option<Node>)>;

impl Store {
    /// Returns, for each set of roots in turn, the bytes that are reachable from it and from no
    /// earlier set. Roots that are not in the store count as zero.
    pub fn marginal_bytes(&self, root_sets: &[Vec<Digest>]) -> Result<Vec<u64>> {
        let mut reach = Reachable::default();
        let measure = |roots: &Vec<Digest>| {
            let earlier = reach.bytes;
            reach.add(self, roots.iter().copied())?;
            Ok(reach.bytes - earlier)
        };
        root_sets.iter().map(measure).collect()
    }
}

impl Reachable {
    /// Marks everything reachable from `roots`, locking the database for one object at a time.
    pub fn add(&mut self, store: &Store, roots: impl IntoIterator<Item = Digest>) -> Result<()> {
        self.walk(roots, |digest| inspect(&store.database(), digest))
    }

    pub fn add_while_locked(&mut self, database: &Connection, roots: Vec<Digest>) -> Result<()> {
        self.walk(roots, |digest| inspect(database, digest))
    }

    pub fn contains(&self, digest: Digest) -> bool {
        self.objects.contains(&digest)
    }

    /// Like `contains`, but also true for any object that is small enough to be inside an
    /// unreadable tree. If this holds for a tree, it holds for all its children.
    pub fn may_contain(&self, digest: Digest, header: &Header) -> bool {
        let fits = |outer: Totals| {
            let inner = header.totals;
            if !header.is_tree {
                return header.size <= outer.bytes;
            }
            inner.depth < outer.depth && inner.entries < outer.entries && inner.bytes <= outer.bytes
        };
        self.contains(digest) || self.unreadable.is_some_and(fits)
    }

    fn walk(
        &mut self,
        roots: impl IntoIterator<Item = Digest>,
        inspect: impl Fn(Digest) -> Result<Inspected>,
    ) -> Result<()> {
        // Each pending object comes with the totals of its parent tree.
        let mut waiting: Vec<(Digest, Option<Totals>)> =
            roots.into_iter().map(|root| (root, None)).collect();
        while let Some((digest, parent)) = waiting.pop() {
            if self.contains(digest) {
                continue;
            }
            // A missing object stays unmarked, so that it is walked if it is written later.
            let Some((header, node)) = inspect(digest)? else {
                parent.into_iter().for_each(|totals| self.note_unreadable(totals));
                continue;
            };
            self.mark(digest, header.size);
            if header.is_tree && node.is_none() && header.totals.entries > 0 {
                self.note_unreadable(header.totals);
            }
            for item in node.iter().flat_map(|node| node.entries().values()) {
                if item.is_directory() {
                    waiting.push((item.digest, Some(header.totals)));
                } else {
                    self.mark(item.digest, item.size);
                }
            }
        }
        Ok(())
    }

    fn mark(&mut self, digest: Digest, size: u64) {
        if self.objects.insert(digest) {
            self.bytes = self.bytes.saturating_add(size);
        }
    }

    fn note_unreadable(&mut self, totals: Totals) {
        let largest = self.unreadable.get_or_insert(totals);
        largest.depth = largest.depth.max(totals.depth);
        largest.entries = largest.entries.max(totals.entries);
        largest.bytes = largest.bytes.max(totals.bytes);
    }
}

fn inspect(database: &Connection, digest: Digest) -> Result<Inspected> {
    let Some(header) = header(database, digest)? else { return Ok(None) };
    Ok(Some((header, if header.is_tree { readable_node(database, digest)? } else { None })))
}
