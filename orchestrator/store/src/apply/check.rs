//! Compares the target with the changes and decides what is left to do, without writing anything.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::{fmt, io, iter};

use hotcell_protocol::{TreePath, escape};
use rustix::fs::{AtFlags, FileType, readlinkat, statat};
use rustix::io::Errno;

use super::cursor::{Cursor, Lookup, list_names, open_directory, open_file};
use super::list::{ChangeList, is_directory, is_within};
use super::names::is_reserved;
use crate::objects::copy_hashing;
use crate::{Change, Digest, IoContext, Item, Kind, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Conflict {
    pub path: TreePath,
    pub reason: Reason,
}

/// Why a path conflicts. Each message completes a sentence that starts with the path.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("exists already, with other content")]
    Exists,
    #[error("is missing")]
    Missing,
    #[error("differs from the base in content, type or executable bit")]
    Modified,
    #[error("has other changes to the same lines")]
    Lines,
    #[error("lies below \"{0}\", which is no directory here")]
    Blocked(TreePath),
    #[error("must make way for a file or symlink, but holds \"{}\", which is not in the base", escape(.0))]
    Occupied(Vec<u8>),
    #[error("has a name that is never written, because it may stand for .git or .hotcell-apply")]
    ReservedName,
    #[error("was edited while the changes were being applied")]
    EditedMeanwhile,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\" {}", self.path, self.reason)
    }
}

pub(super) struct Step {
    /// What the check found at the path.
    pub found: Option<FileState>,
    /// False if the path is already in its new state.
    pub pending: bool,
    /// True if the file found here is also deleted under another name, as with case folding.
    pub is_alias: bool,
}

impl Step {
    pub fn leaf_to_write(&self, change: &Change) -> Option<Item> {
        change.after.filter(|item| self.pending && !item.is_directory())
    }
}

/// The fields of `lstat` that are needed to detect an edit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FileState {
    pub mode: u32,
    pub owner: (u32, u32),
    size: u64,
    inode: (u64, u64),
    modified_at: (i64, u64),
    changed_at: (i64, u64),
}

impl FileState {
    pub fn at(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<Option<Self>> {
        match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Ok(Some(Self {
                mode: stat.st_mode,
                owner: (stat.st_uid, stat.st_gid),
                size: stat.st_size.cast_unsigned(),
                inode: (stat.st_dev, stat.st_ino),
                modified_at: (stat.st_mtime, stat.st_mtime_nsec),
                changed_at: (stat.st_ctime, stat.st_ctime_nsec),
            })),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns whether this is the same unmodified file. It ignores the ctime, which a rename
    /// changes.
    pub fn has_content_of(&self, other: &Self) -> bool {
        (self.inode, self.size, self.modified_at) == (other.inode, other.size, other.modified_at)
    }

    /// Returns `None` for a socket, FIFO or device.
    pub fn kind(&self) -> Option<Kind> {
        match FileType::from_raw_mode(self.mode) {
            FileType::RegularFile => Some(Kind::file(self.mode & 0o100 != 0)),
            FileType::Symlink => Some(Kind::Symlink),
            FileType::Directory => Some(Kind::Directory),
            _ => None,
        }
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == Some(Kind::Directory)
    }
}

/// Returns one step for each change, or else all the conflicts.
pub(super) fn check(
    root: BorrowedFd<'_>,
    changes: &ChangeList,
) -> Result<Result<Vec<Step>, Vec<Conflict>>> {
    let mut cursor = Cursor::new(root);
    let (mut steps, mut conflicts) = (Vec::with_capacity(changes.len()), Vec::new());
    let mut replaced_directory: Option<&TreePath> = None;
    for change in changes.iter() {
        if is_directory(change.before) && change.after.is_some() {
            replaced_directory = Some(&change.path);
        }
        let must_be_removed = replaced_directory.is_some_and(|top| is_within(&change.path, top));
        let verdict = check_change(&mut cursor, changes, change, must_be_removed);
        match verdict.cannot(|| format!("check \"{}\"", change.path))? {
            Ok(step) => steps.push(step),
            Err(reason) => conflicts.push(Conflict { path: change.path.clone(), reason }),
        }
    }
    if !conflicts.is_empty() {
        return Ok(Err(conflicts));
    }
    rewrite_aliases(changes, &mut steps);
    Ok(Ok(steps))
}

fn check_change(
    cursor: &mut Cursor<'_>,
    changes: &ChangeList,
    change: &Change,
    must_be_removed: bool,
) -> io::Result<Result<Step, Reason>> {
    let Change { path, before, after } = change;
    if path.names().any(is_reserved) {
        return Ok(Err(Reason::ReservedName));
    }
    let parent = match cursor.parent(path)? {
        Lookup::Directory(parent) => parent,
        Lookup::Missing => return Ok(check_absent(change)),
        Lookup::Blocked(depth) => {
            let ancestors = iter::successors(path.parent(), TreePath::parent);
            let mut blocker = ancestors.filter(|above| above.names().count() == depth + 1);
            // A blocker that is itself among the changes is checked separately.
            return Ok(match blocker.find(|blocker| !changes.contains(blocker)) {
                Some(unlisted) => Err(Reason::Blocked(unlisted)),
                None => check_absent(change),
            });
        }
    };
    let Some(found) = FileState::at(parent, path.name())? else { return Ok(check_absent(change)) };
    let pending = !matches_item(parent, path.name(), &found, *after)?;
    if pending && !matches_item(parent, path.name(), &found, *before)? {
        return Ok(Err(if before.is_some() { Reason::Modified } else { Reason::Exists }));
    }
    if must_be_removed && found.is_directory() {
        let is_listed =
            |name: &[u8]| TreePath::child(Some(path), name).is_ok_and(|it| changes.contains(&it));
        let names = list_names(open_directory(parent, path.name())?)?;
        if let Some(unlisted_name) = names.into_iter().filter(|name| !is_listed(name)).min() {
            return Ok(Err(Reason::Occupied(unlisted_name)));
        }
    }
    Ok(Ok(Step { found: Some(found), pending, is_alias: false }))
}

fn check_absent(change: &Change) -> Result<Step, Reason> {
    match (change.before, change.after) {
        // Swapping a file and a directory takes two steps, so an interrupted apply may have left
        // neither. Only a path that keeps its type must exist.
        (Some(old), Some(new)) if old.is_directory() == new.is_directory() => Err(Reason::Missing),
        (_, after) => Ok(Step { found: None, pending: after.is_some(), is_alias: false }),
    }
}

pub(super) fn matches_item(
    parent: BorrowedFd<'_>,
    name: &[u8],
    found: &FileState,
    side: Option<Item>,
) -> io::Result<bool> {
    let Some(item) = side.filter(|item| found.kind() == Some(item.kind)) else { return Ok(false) };
    Ok(match item.kind {
        Kind::Directory => true,
        Kind::Symlink => Digest::of_blob(readlinkat(parent, name, [])?.as_bytes()) == item.digest,
        Kind::File | Kind::Executable => {
            found.size == item.size
                && copy_hashing(&mut open_file(parent, name)?, &mut io::sink())?.0 == item.digest
        }
    })
}

/// Forces a rewrite of files that are also deleted under another name. On a case-insensitive file
/// system, a rename of `a` to `A` looks half done, and deleting `a` would lose the file.
fn rewrite_aliases(changes: &ChangeList, steps: &mut [Step]) {
    let deleted: HashSet<(u64, u64)> = iter::zip(changes.iter(), steps.iter())
        .filter(|(change, _)| change.after.is_none())
        .filter_map(|(_, step)| Some(step.found?.inode))
        .collect();
    for step in steps {
        step.is_alias =
            step.found.is_some_and(|found| !found.is_directory() && deleted.contains(&found.inode));
        step.pending |= step.is_alias;
    }
}

/// Checks again that no path has changed. Receiving the blobs takes time, and it is best to find an
/// edit from that time before anything is modified.
pub(super) fn confirm(
    root: BorrowedFd<'_>,
    changes: &ChangeList,
    steps: &[Step],
) -> Result<Vec<Conflict>> {
    let (mut cursor, mut conflicts) = (Cursor::new(root), Vec::new());
    for (Change { path, .. }, step) in iter::zip(changes.iter(), steps) {
        let checking = || format!("check \"{path}\"");
        let now = match cursor.parent(path).cannot(checking)? {
            Lookup::Directory(parent) => FileState::at(parent, path.name()).cannot(checking)?,
            _ => None,
        };
        let is_directory =
            |found: Option<FileState>| found.is_some_and(|found| found.is_directory());
        if now != step.found && !(is_directory(now) && is_directory(step.found)) {
            conflicts.push(Conflict { path: path.clone(), reason: Reason::EditedMeanwhile });
        }
    }
    Ok(conflicts)
}
