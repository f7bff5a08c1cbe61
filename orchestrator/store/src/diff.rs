//! The difference of two trees. Directories with equal digests are not read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use hotcell_protocol::TreePath;
use hotcell_protocol::limits::MAX_LISTED_PATH_BYTES;

use crate::patch::MAX_TEXT_BYTES;
use crate::{Digest, Error, Item, Nodes, Result, supervision};

const MAX_BATCH_CHANGES: usize = 100_000;
const MAX_BATCH_BYTES: usize = 32 << 20;

/// One path that differs. At least one side is present, and at most one is a directory: a
/// directory in both trees appears only through the changes inside it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub path: TreePath,
    pub before: Option<Item>,
    pub after: Option<Item>,
}

/// Returns every change, depth first in name order. A directory that is added or removed is
/// followed by all its contents.
pub fn diff(nodes: &impl Nodes, before: Digest, after: Digest) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    list_changes(nodes, before, after, |change| {
        changes.push(change);
        Ok(())
    })?;
    Ok(changes)
}

/// Like [`diff`], with the same limit, but passes each change to `receive` instead of collecting
/// them.
pub fn list_changes(
    nodes: &impl Nodes,
    before: Digest,
    after: Digest,
    mut receive: impl FnMut(Change) -> Result<()>,
) -> Result<()> {
    let mut path_bytes = 0;
    let _ = visit_changes(nodes, before, after, |change| {
        // The limit is needed because a few shared nodes can expand to millions of long paths.
        path_bytes += change.path.as_bytes().len();
        if path_bytes > MAX_LISTED_PATH_BYTES {
            return Err(Error::Limit(format!(
                "the changed paths pass the limit of {MAX_LISTED_PATH_BYTES} bytes at \"{}\"",
                change.path
            )));
        }
        supervision::before_step(0)?;
        receive(change).map(ControlFlow::Continue)
    })?;
    Ok(())
}

/// Like [`diff`], but passes the changes in batches of bounded size. Only a huge diff needs
/// several.
pub fn diff_in_batches(
    nodes: &impl Nodes,
    before: Digest,
    after: Digest,
    mut receive: impl FnMut(&[Change]) -> Result<()>,
) -> Result<()> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    list_changes(nodes, before, after, |change| {
        bytes += size_of::<Change>() + change.path.as_bytes().len();
        let sides = change.before.iter().chain(&change.after);
        // This estimates the memory for a line diff, which holds both texts and its own tables.
        let texts = sides.map(|item| item.size).filter(|size| *size <= MAX_TEXT_BYTES);
        supervision::before_step((bytes as u64).max(2 * texts.sum::<u64>()))?;
        batch.push(change);
        if batch.len() == MAX_BATCH_CHANGES || bytes > MAX_BATCH_BYTES {
            receive(&batch)?;
            batch.clear();
            bytes = 0;
        }
        Ok(())
    })?;
    if batch.is_empty() { Ok(()) } else { receive(&batch) }
}

/// Like [`list_changes`], but has no limit, and stops when `visit` breaks.
pub fn visit_changes(
    nodes: &impl Nodes,
    before: Digest,
    after: Digest,
    mut visit: impl FnMut(Change) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    if before == after {
        return Ok(ControlFlow::Continue(()));
    }
    let (before, after) = (Item::directory(before), Item::directory(after));
    visit_inside(nodes, None, Some(before), Some(after), &mut visit)
}

fn visit_inside(
    nodes: &impl Nodes,
    parent: Option<&TreePath>,
    before: Option<Item>,
    after: Option<Item>,
    visit: &mut impl FnMut(Change) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    let entries = |item: Option<Item>| match item.filter(Item::is_directory) {
        Some(directory) => nodes.node(directory.digest).map(|node| node.into_entries()),
        None => Ok(BTreeMap::new()),
    };
    let (old, new) = (entries(before)?, entries(after)?);
    let names: BTreeSet<&Vec<u8>> =
        old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).collect();
    for name in names {
        let (before, after) = (old.get(name).copied(), new.get(name).copied());
        let path = TreePath::child(parent, name)?;
        let directories = before.iter().chain(&after).filter(|item| item.is_directory()).count();
        if directories < 2 && visit(Change { path: path.clone(), before, after })?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        if directories > 0 && visit_inside(nodes, Some(&path), before, after, visit)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MemoryNodes, Node};

    #[test]
    fn a_few_nodes_that_stand_for_too_many_paths_are_refused() {
        let mut nodes = MemoryNodes::default();
        let mut tree = Node::empty_digest();
        for width in [1000, 1000].into_iter().chain([1; 13]) {
            let entry = |index| (format!("{index:0255}").into_bytes(), Item::directory(tree));
            tree = nodes.insert(Node::new((0..width).map(entry).collect()).unwrap());
        }
        assert!(matches!(diff(&nodes, Node::empty_digest(), tree), Err(Error::Limit(_))));
    }
}
