//! Rewrites changes so that they fit a directory that has moved on since their base.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Read;
use std::iter::successors;
use std::os::fd::BorrowedFd;
use std::path::Path;

use hotcell_protocol::TreePath;

use super::check::{Conflict, FileState, Reason, check};
use super::cursor::{Cursor, Lookup, open_file};
use super::list::ChangeList;
use super::target::Target;
use crate::merge::{Sides, merge_file};
use crate::patch::MAX_TEXT_BYTES;
use crate::{Change, Digest, Error, IoContext, Item, Kind};

#[derive(Default)]
pub struct Merged {
    /// Changes that apply to the directory as it is now.
    pub changes: Vec<Change>,
    /// The blobs that the changes need, and that only this merge has.
    pub contents: HashMap<Digest, Vec<u8>>,
    /// The files whose lines have been merged without a conflict.
    pub merged: u64,
    /// The changes whose outcome the directory already has, beside its own edits.
    pub already_applied: u64,
    /// Each of these gets markers, or is left out of `changes`.
    pub conflicts: Vec<Conflict>,
}

/// Merges `changes` with the edits in `target`, and writes nothing. `fetch` gives a blob that they
/// name.
pub fn merge_into<E: From<Error>>(
    target: &Path,
    changes: Vec<Change>,
    labels: Sides<&str>,
    mut fetch: impl FnMut(Digest) -> Result<Vec<u8>, E>,
) -> Result<Merged, E> {
    let target = Target::lock(target)?;
    let mut pending = BTreeMap::from_iter(changes.into_iter().map(|it| (it.path.clone(), it)));
    let (mut outcome, mut tried) = (Merged::default(), HashSet::new());
    let renames = follow_renames(target.root(), &mut pending, &mut outcome)?;
    // A change that is left out can make the one above it conflict, hence the rounds.
    while let Err(conflicts) =
        check(target.root(), &ChangeList::new(pending.values().cloned().collect())?)?
    {
        let mut left_out = HashSet::new();
        for conflict in conflicts {
            let Some(change) = pending.get(&conflict.path).cloned() else { continue };
            let may_merge = matches!(conflict.reason, Reason::Modified | Reason::Exists)
                && tried.insert(change.path.clone());
            let local = may_merge.then(|| read(target.root(), &change.path)).transpose()?.flatten();
            let merge = |((ours, bytes), theirs): ((Item, Vec<u8>), Item)| {
                let read = |it: Item| if it == ours { Ok(bytes.clone()) } else { fetch(it.digest) };
                let merged = merge_file(change.before, Sides { ours, theirs }, labels, read);
                merged.map(|merged| Some((ours, bytes, merged?)))
            };
            let Some((ours, bytes, merged)) =
                local.zip(change.after).map(merge).transpose()?.flatten()
            else {
                left_out.insert(conflict.path.clone());
                outcome.conflicts.push(conflict);
                continue;
            };
            // The file is there, so its directories need not be made.
            successors(change.path.parent(), TreePath::parent)
                .for_each(|it| drop(pending.remove(&it)));
            if merged.item == ours {
                pending.remove(&change.path);
                outcome.already_applied += 1;
                continue;
            }
            match merged.has_markers {
                true => outcome.conflicts.push(Conflict { reason: Reason::Lines, ..conflict }),
                false => outcome.merged += 1,
            }
            let content = merged.content.or((merged.item.digest == ours.digest).then_some(bytes));
            outcome.contents.extend(content.map(|content| (merged.item.digest, content)));
            let rewritten = Change { before: Some(ours), after: Some(merged.item), ..change };
            pending.insert(rewritten.path.clone(), rewritten);
        }
        pending.retain(|path, _| {
            !successors(Some(path.clone()), TreePath::parent).any(|it| left_out.contains(&it))
        });
        // A file that cannot go to its new place stays in its old one.
        for (from, to) in &renames {
            if !pending.contains_key(to) {
                pending.remove(from);
            }
        }
    }
    Ok(Merged { changes: pending.into_values().collect(), ..outcome })
}

/// Lets a file that has been edited here take its edits along when the changes rename it. Returns those
/// renames.
fn follow_renames(
    root: BorrowedFd<'_>,
    pending: &mut BTreeMap<TreePath, Change>,
    outcome: &mut Merged,
) -> Result<Vec<(TreePath, TreePath)>, Error> {
    let file = |side: Option<Item>| {
        side.filter(|it| it.size > 0 && matches!(it.kind, Kind::File | Kind::Executable))
    };
    let mut by_content = HashMap::<Digest, [Vec<(TreePath, Item)>; 2]>::new();
    for Change { path, before, after } in
        pending.values().filter(|it| it.before.and(it.after).is_none())
    {
        if let Some(item) = file(before.or(*after)) {
            by_content.entry(item.digest).or_default()[usize::from(after.is_some())]
                .push((path.clone(), item));
        }
    }
    let mut renames = Vec::new();
    for [deleted, added] in by_content.into_values() {
        // Among several files of the same content, nothing says which went where.
        let ([(from, old)], [(to, new)]) = (&deleted[..], &added[..]) else { continue };
        let Some((ours, bytes)) = read(root, from)?.filter(|(ours, _)| ours != old) else {
            continue;
        };
        if read(root, to)?.is_none() {
            let moved =
                Item { kind: if new.kind == old.kind { ours.kind } else { new.kind }, ..ours };
            pending.insert(
                from.clone(),
                Change { path: from.clone(), before: Some(ours), after: None },
            );
            pending
                .insert(to.clone(), Change { path: to.clone(), before: None, after: Some(moved) });
            outcome.contents.insert(ours.digest, bytes);
            outcome.merged += 1;
            renames.push((from.clone(), to.clone()));
        }
    }
    Ok(renames)
}

/// Reads a regular file that is small enough to be merged.
fn read(root: BorrowedFd<'_>, path: &TreePath) -> Result<Option<(Item, Vec<u8>)>, Error> {
    let read = || {
        let mut cursor = Cursor::new(root);
        let Lookup::Directory(parent) = cursor.parent(path)? else { return Ok(None) };
        let kind = FileState::at(parent, path.name())?.and_then(|found| found.kind());
        let Some(kind @ (Kind::File | Kind::Executable)) = kind else { return Ok(None) };
        let mut bytes = Vec::new();
        let size = open_file(parent, path.name())?
            .take(MAX_TEXT_BYTES + 1)
            .read_to_end(&mut bytes)? as u64;
        let item = Item { kind, size, digest: Digest::of_blob(&bytes) };
        std::io::Result::Ok((size <= MAX_TEXT_BYTES).then_some((item, bytes)))
    };
    read().cannot(|| format!("read \"{path}\""))
}
