//! Finds the symlinks that lead out of their tree or into a `.git`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::BorrowedFd;

use hotcell_protocol::TreePath;
use rustix::fs::readlinkat;
use rustix::io::Errno;

use super::cursor::{Cursor, Lookup};
use super::names::folds_to_git;
use crate::{Change, Digest, Item, Kind, Node, Nodes, Result, Store};

/// The most path components that are followed for one link. A link that needs more counts as
/// escaping, because it was not shown to stay inside.
const MAX_NAMES: usize = 512;

/// The work budget for all the links of one list, where each component costs its depth. Without it,
/// many links into one long chain would take quadratic time.
const MAX_STEPS: usize = 20_000_000;

/// The components of a path, starting at the root.
type Position = Vec<Vec<u8>>;

/// Returns the symlinks written by `changes` whose target is absolute, leaves the tree `result` or
/// enters a `.git`, directly or through other links.
pub fn escaping_symlinks(
    store: &Store,
    result: Digest,
    changes: &[Change],
) -> Result<Vec<TreePath>> {
    let mut tree =
        StoredTree { store, root: result, nodes: HashMap::new(), targets: HashMap::new() };
    let (mut escaping, mut steps) = (Vec::new(), MAX_STEPS);
    for path in written_links(changes) {
        if escapes(path, &mut steps, |position| tree.read_link(position))? {
            escaping.push(path.clone());
        }
    }
    Ok(escaping)
}

/// Like [`escaping_symlinks`], but resolves the links in a real directory, through its existing
/// links too. A link that cannot be resolved because of an error counts as escaping.
pub(super) fn escaping_on_disk(root: BorrowedFd<'_>, changes: &[Change]) -> Vec<TreePath> {
    let mut cursor = Cursor::new(root);
    let mut read_link = |position: &Position| -> io::Result<Option<Vec<u8>>> {
        let Some((name, above)) = position.split_last() else { return Ok(None) };
        let Lookup::Directory(parent) = cursor.enter(above.iter().map(Vec::as_slice))? else {
            return Ok(None);
        };
        match readlinkat(parent, name.as_slice(), []) {
            Ok(target) => Ok(Some(target.into_bytes())),
            Err(Errno::INVAL | Errno::NOENT | Errno::NAMETOOLONG) => Ok(None),
            Err(error) => Err(error.into()),
        }
    };
    let (links, mut steps) = (written_links(changes), MAX_STEPS);
    links
        .filter(|path| escapes(path, &mut steps, &mut read_link).unwrap_or(true))
        .cloned()
        .collect()
}

fn written_links(changes: &[Change]) -> impl Iterator<Item = &TreePath> {
    let is_link = |change: &&Change| change.after.is_some_and(|item| item.kind == Kind::Symlink);
    changes.iter().filter(is_link).map(|change| &change.path)
}

enum Move {
    Name(Vec<u8>),
    /// The innermost link's target has been walked to its end.
    LeaveLink,
}

/// Resolves `link` as the kernel would, except that a missing name counts as a directory, since one
/// may be created there later.
fn escapes<E>(
    link: &TreePath,
    steps_left: &mut usize,
    mut read_link: impl FnMut(&Position) -> Result<Option<Vec<u8>>, E>,
) -> Result<bool, E> {
    let mut position: Position = link.parent_names().map(<[u8]>::to_vec).collect();
    let mut moves = vec![Move::Name(link.name().to_vec())];
    let mut links_being_followed: Vec<Position> = Vec::new();
    let mut names = 0;
    while let Some(next) = moves.pop() {
        let Move::Name(name) = next else {
            links_being_followed.pop();
            continue;
        };
        match name.as_slice() {
            b"" | b"." => continue,
            b".." if position.pop().is_some() => continue,
            b".." => return Ok(true),
            _ if folds_to_git(&name) => return Ok(true),
            _ => position.push(name),
        }
        match steps_left.checked_sub(position.len() + links_being_followed.len()) {
            Some(left) => *steps_left = left,
            None => return Ok(true),
        }
        let Some(target) = read_link(&position)? else { continue };
        if links_being_followed.contains(&position) {
            // A symlink loop never resolves, so it cannot escape.
            return Ok(false);
        }
        let parts = target.rsplit(|&byte| byte == b'/');
        names += parts.clone().count();
        if target.starts_with(b"/") || names > MAX_NAMES {
            return Ok(true);
        }
        links_being_followed.push(position.clone());
        position.pop();
        moves.push(Move::LeaveLink);
        moves.extend(parts.map(|name| Move::Name(name.to_vec())));
    }
    Ok(false)
}

struct StoredTree<'a> {
    store: &'a Store,
    root: Digest,
    /// Caches decoded nodes, so that a directory with many links is decoded only once.
    nodes: HashMap<Digest, Node>,
    targets: HashMap<Digest, Vec<u8>>,
}

impl StoredTree<'_> {
    fn read_link(&mut self, position: &Position) -> Result<Option<Vec<u8>>> {
        let mut item = Item::directory(self.root);
        for name in position {
            if !item.is_directory() {
                return Ok(None);
            }
            let node = match self.nodes.entry(item.digest) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(slot) => slot.insert(self.store.node(item.digest)?),
            };
            let Some(child) = node.entries().get(name) else { return Ok(None) };
            item = *child;
        }
        if item.kind != Kind::Symlink {
            return Ok(None);
        }
        if let Entry::Vacant(slot) = self.targets.entry(item.digest) {
            self.store.copy_blob(item.digest, slot.insert(Vec::new()))?;
        }
        Ok(self.targets.get(&item.digest).cloned())
    }
}
