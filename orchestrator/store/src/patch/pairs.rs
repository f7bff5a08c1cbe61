//! Turns changes into what git calls file pairs: no directories, git's order, exact renames.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use hotcell_protocol::TreePath;

use crate::{Change, Digest, Item, Kind};

#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    /// The path before the change, which differs from `path` only in a rename.
    pub old_path: &'a TreePath,
    pub path: &'a TreePath,
    pub before: Option<Item>,
    pub after: Option<Item>,
    /// Whether this deletion may be the source of a rename. It may not if a directory replaces a
    /// symlink: a rename states no mode, so `git apply` would miss that the link is gone and refuse
    /// the files below it.
    pub may_be_renamed: bool,
}

impl Pair<'_> {
    pub fn is_rename(&self) -> bool {
        self.old_path != self.path
    }

    pub fn keeps_content(&self) -> bool {
        self.before.map(|item| item.digest) == self.after.map(|item| item.digest)
    }

    pub fn changes_type(&self) -> bool {
        self.before.zip(self.after).is_some_and(|(old, new)| is_symlink(old) != is_symlink(new))
    }
}

pub(super) fn pair_up(changes: &[Change]) -> Vec<Pair<'_>> {
    let leaf = |side: Option<Item>| side.filter(|item| !item.is_directory());
    let mut pairs: Vec<Pair<'_>> = changes
        .iter()
        .map(|Change { path, before, after }| Pair {
            old_path: path,
            path,
            before: leaf(*before),
            after: leaf(*after),
            may_be_renamed: !(before.is_some_and(is_symlink) && after.is_some()),
        })
        .collect();
    pairs.sort_by_key(|pair| pair.path);
    // Files that kept their name are matched first, so that identical files of a moved directory
    // are not paired with each other's old paths.
    join_renames(&mut pairs, |path, item| (identity(item), path.name()));
    join_renames(&mut pairs, |_, item| identity(item));
    pairs.retain(|pair| pair.is_rename() || pair.before != pair.after);
    pairs
}

/// Turns each addition into a rename of the first unused deletion that has the same key.
fn join_renames<'a, K: Hash + Eq>(pairs: &mut [Pair<'a>], key: impl Fn(&'a TreePath, Item) -> K) {
    let mut deletions = HashMap::<K, VecDeque<usize>>::new();
    for (index, pair) in pairs.iter().enumerate() {
        if let Pair { before: Some(item), after: None, may_be_renamed: true, .. } = *pair {
            deletions.entry(key(pair.path, item)).or_default().push_back(index);
        }
    }
    for index in 0..pairs.len() {
        if let Pair { path, before: None, after: Some(item), .. } = pairs[index]
            && let Some(source) = deletions.get_mut(&key(path, item)).and_then(VecDeque::pop_front)
        {
            pairs[index].old_path = pairs[source].path;
            pairs[index].before = pairs[source].before.take();
        }
    }
}

fn identity(item: Item) -> (Digest, bool) {
    (item.digest, is_symlink(item))
}

fn is_symlink(item: Item) -> bool {
    item.kind == Kind::Symlink
}
