//! Three-way merges of files and of trees. Renames are not followed.

mod text;

use std::collections::{BTreeMap, BTreeSet};

use hotcell_protocol::TreePath;

pub use self::text::Sides;
use crate::patch::{MAX_TEXT_BYTES, is_text};
use crate::{Batch, Digest, Item, Kind, Node, Nodes, Result, Store, supervision};

pub struct MergedFile {
    pub item: Item,
    /// The content, unless it is that of one side.
    pub content: Option<Vec<u8>>,
    /// Whether conflicting lines have been put between markers.
    pub has_markers: bool,
}

/// Merges two versions of a file. Returns `None` if both have changed, and one is no text.
pub fn merge_file<E>(
    base: Option<Item>,
    Sides { ours, theirs }: Sides<Item>,
    labels: Sides<&str>,
    mut read: impl FnMut(Item) -> Result<Vec<u8>, E>,
) -> Result<Option<MergedFile>, E> {
    let all = || base.into_iter().chain([ours, theirs]);
    if !all().all(|item| matches!(item.kind, Kind::File | Kind::Executable)) {
        return Ok(None);
    }
    let kind =
        if base.is_some_and(|base| base.kind == ours.kind) { theirs.kind } else { ours.kind };
    let is_base = |side: Item| base.is_some_and(|base| base.digest == side.digest);
    let one_side =
        |side| Some(MergedFile { item: Item { kind, ..side }, content: None, has_markers: false });
    if is_base(ours) || is_base(theirs) || ours.digest == theirs.digest {
        return Ok(one_side(if is_base(ours) { theirs } else { ours }));
    } else if all().any(|item| item.size > MAX_TEXT_BYTES) {
        return Ok(None);
    }
    let (base, ours, theirs) =
        (base.map_or(Ok(Vec::new()), &mut read)?, read(ours)?, read(theirs)?);
    if ![&base, &ours, &theirs].into_iter().all(|bytes| is_text(bytes)) {
        return Ok(None);
    }
    let (content, has_markers) = text::merge(&base, Sides { ours: &ours, theirs: &theirs }, labels);
    let item = Item { kind, size: content.len() as u64, digest: Digest::of_blob(&content) };
    Ok(Some(MergedFile { item, content: Some(content), has_markers }))
}

/// Stores the merge of two trees, and returns it with the paths that conflict. Such a path has
/// markers if it is text, and is otherwise as in `ours`.
pub fn merge_trees(
    store: &Store,
    base: Digest,
    trees: Sides<Digest>,
    labels: Sides<&str>,
) -> Result<(Digest, Vec<TreePath>)> {
    let mut merge = TreeMerge { store, batch: store.batch(), labels, conflicts: Vec::new() };
    let [base, ours, theirs] = [base, trees.ours, trees.theirs].map(|it| Some(Item::directory(it)));
    let merged = merge.directory(None, base, Sides { ours, theirs })?;
    merge.batch.commit()?;
    Ok((merged.digest, merge.conflicts))
}

struct TreeMerge<'a> {
    store: &'a Store,
    batch: Batch<'a>,
    labels: Sides<&'a str>,
    conflicts: Vec<TreePath>,
}

impl TreeMerge<'_> {
    fn directory(
        &mut self,
        path: Option<&TreePath>,
        base: Option<Item>,
        sides: Sides<Option<Item>>,
    ) -> Result<Item> {
        let entries = |item: Option<Item>| match item.filter(Item::is_directory) {
            Some(directory) => self.store.node(directory.digest).map(Node::into_entries),
            None => Ok(BTreeMap::new()),
        };
        let (base, ours, theirs) = (entries(base)?, entries(sides.ours)?, entries(sides.theirs)?);
        let mut merged = BTreeMap::new();
        for name in BTreeSet::from_iter(ours.keys().chain(theirs.keys())) {
            let [base, ours, theirs] = [&base, &ours, &theirs].map(|side| side.get(name).copied());
            let item = if ours == base {
                theirs
            } else if theirs == base || theirs == ours {
                ours
            } else {
                self.entry(TreePath::child(path, name)?, base, Sides { ours, theirs })?
            };
            merged.extend(item.map(|item| (name.clone(), item)));
        }
        Ok(Item::directory(self.batch.put_node(Node::new(merged)?)?))
    }

    /// Merges a path that both sides have changed, each in its own way.
    fn entry(
        &mut self,
        path: TreePath,
        base: Option<Item>,
        sides @ Sides { ours, theirs }: Sides<Option<Item>>,
    ) -> Result<Option<Item>> {
        let all = || base.iter().chain(&ours).chain(&theirs);
        supervision::before_step(2 * all().map(|it| it.size.min(MAX_TEXT_BYTES)).sum::<u64>())?;
        if ours.iter().chain(&theirs).all(Item::is_directory) {
            let merged = self.directory(Some(&path), base, sides)?;
            let is_deleted = ours.and(theirs).is_none() && merged == Item::empty_directory();
            return Ok((!is_deleted).then_some(merged));
        }
        let read = |item: Item| {
            let mut bytes = Vec::new();
            self.store.copy_blob(item.digest, &mut bytes).map(|()| bytes)
        };
        let merge = |(ours, theirs)| merge_file(base, Sides { ours, theirs }, self.labels, read);
        let merged = ours.zip(theirs).map(merge).transpose()?.flatten();
        if merged.as_ref().is_none_or(|merged| merged.has_markers) {
            self.conflicts.push(path);
        }
        let Some(MergedFile { item, content, .. }) = merged else { return Ok(ours) };
        content.map(|bytes| self.batch.put_blob(bytes.as_slice(), item.size)).transpose()?;
        Ok(Some(item))
    }
}
