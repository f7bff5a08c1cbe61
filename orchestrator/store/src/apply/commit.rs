//! Changes the target, one atomic operation after another. The check accepts every state between
//! two of them.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, RenameFlags, readlinkat, renameat, renameat_with, symlinkat, unlinkat};
use rustix::io::Errno;

use super::Plan;
use super::cursor::{Cursor, Reached, make_directory, open_file};
use super::list::is_directory;
use super::names::STAGING;
use super::staging::{create_afresh, keep_owner, remove_if_present, staged_name};
use crate::{IoContext, Result};

/// Each holds the index of its change.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Remove(usize),
    Create(usize),
    Replace(usize),
}

/// Removals go first, children before parents; then the rest, parents before children.
pub(super) fn operations(plan: &Plan) -> Vec<Operation> {
    let (mut removals, mut writes) = (Vec::new(), Vec::new());
    for (index, (change, step)) in plan.changes.iter().zip(&plan.steps).enumerate() {
        match (step.found, change.after) {
            _ if !step.pending => {}
            (_, None) => removals.push(Operation::Remove(index)),
            (None, Some(_)) => writes.push(Operation::Create(index)),
            (Some(old), Some(new)) if old.is_directory() || new.is_directory() => {
                removals.push(Operation::Remove(index));
                writes.push(Operation::Create(index));
            }
            (Some(_), Some(_)) => writes.push(Operation::Replace(index)),
        }
    }
    removals.into_iter().rev().chain(writes).collect()
}

pub(super) fn perform(plan: &Plan, operations: Vec<Operation>) -> Result<()> {
    let mut cursor = Cursor::new(plan.target.root());
    for operation in operations {
        let (index, verb, outcome) = match operation {
            Operation::Remove(index) => (index, "remove", remove(plan, &mut cursor, index)),
            Operation::Create(index) => (index, "create", write(plan, &mut cursor, index, false)),
            Operation::Replace(index) => (index, "replace", write(plan, &mut cursor, index, true)),
        };
        let with_next_step = |cause: io::Error| {
            io::Error::new(cause.kind(), format!("{cause}; fix that, then apply again to finish"))
        };
        let path = &plan.changes[index].path;
        outcome.map_err(with_next_step).cannot(|| format!("{verb} \"{path}\""))?;
    }
    Ok(())
}

fn remove(plan: &Plan, cursor: &mut Cursor<'_>, index: usize) -> io::Result<()> {
    let change = &plan.changes[index];
    let Reached::Directory(parent) = cursor.parent(&change.path)? else { return Ok(()) };
    if !is_directory(change.before) {
        return remove_if_present(parent, change.path.name());
    }
    match unlinkat(parent, change.path.name(), AtFlags::REMOVEDIR) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        // It holds files that the base did not know, or is a mount point.
        Err(Errno::NOTEMPTY | Errno::EXIST | Errno::BUSY) if change.after.is_none() => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn write(plan: &Plan, cursor: &mut Cursor<'_>, index: usize, replace: bool) -> io::Result<()> {
    let change = &plan.changes[index];
    let (parent, name) = (cursor.make_parent(&change.path)?, change.path.name());
    if is_directory(change.after) {
        return Ok(make_directory(parent, name)?);
    }
    let put_in_place = |from: BorrowedFd<'_>, staged: &[u8]| {
        if !replace {
            match renameat_with(from, staged, parent, name, RenameFlags::NOREPLACE) {
                // Not every file system knows the flag.
                Err(Errno::INVAL | Errno::NOSYS) => {}
                outcome => return outcome,
            }
        }
        renameat(from, staged, parent, name)
    };
    let (staging, staged) = (plan.staging.directory()?, staged_name(index));
    match put_in_place(staging, &staged) {
        // The parent is on another mount. The fixed name lets the next run replace a leftover.
        Err(Errno::XDEV) => {
            let copy = STAGING.as_bytes();
            let outcome = copy_across(staging, &staged, parent, copy)
                .and_then(|()| Ok(put_in_place(parent, copy)?));
            outcome.and(remove_if_present(parent, copy))
        }
        outcome => Ok(outcome?),
    }
}

fn copy_across(
    from: BorrowedFd<'_>,
    name: &[u8],
    to: BorrowedFd<'_>,
    new_name: &[u8],
) -> io::Result<()> {
    if let Ok(target) = readlinkat(from, name, []) {
        remove_if_present(to, new_name)?;
        return Ok(symlinkat(target, to, new_name)?);
    }
    let (mut source, mut copy) = (open_file(from, name)?, create_afresh(to, new_name, 0o600)?);
    io::copy(&mut source, &mut copy)?;
    let metadata = source.metadata()?;
    keep_owner(&copy, (metadata.uid(), metadata.gid()));
    copy.set_permissions(metadata.permissions())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::fd::AsFd;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::path::Path;

    use hotcell_protocol::TreePath;

    use super::*;
    use crate::apply::Checked;
    use crate::{Change, Digest, Item, Kind};

    /// A path with its kinds before and after. Old content is "old", and new content "new".
    const CHANGES: [(&str, Option<Kind>, Option<Kind>); 14] = {
        use Kind::*;
        [
            ("dir-to-file", Some(Directory), Some(File)),
            ("dir-to-file/sub", Some(Directory), None),
            ("dir-to-file/sub/f", Some(File), None),
            ("dir-to-link", Some(Directory), Some(Symlink)),
            ("dir-to-link/f", Some(File), None),
            ("edited", Some(File), Some(Executable)),
            ("file-to-dir", Some(File), Some(Directory)),
            ("file-to-dir/f", None, Some(File)),
            ("file-to-link", Some(File), Some(Symlink)),
            ("gone", Some(Symlink), None),
            ("link-to-dir", Some(Symlink), Some(Directory)),
            ("link-to-dir/sub", None, Some(Directory)),
            ("link-to-dir/sub/f", None, Some(File)),
            ("link-to-file", Some(Symlink), Some(File)),
        ]
    };

    fn changes() -> Vec<Change> {
        let item = |kind, content: &str| match kind {
            Kind::Directory => Item::empty_directory(),
            _ => Item { kind, size: 3, digest: Digest::of_blob(content.as_bytes()) },
        };
        let change = |(path, before, after): (&str, Option<Kind>, Option<Kind>)| Change {
            path: TreePath::new(path).unwrap(),
            before: before.map(|kind| item(kind, "old")),
            after: after.map(|kind| item(kind, "new")),
        };
        CHANGES.map(change).into()
    }

    fn staged(target: &Path, changes: Vec<Change>, content: &str) -> Plan {
        let mut plan = match Plan::new(target, changes).unwrap() {
            Checked::Ready(plan) => plan,
            Checked::Conflicts(conflicts) => panic!("{conflicts:?}"),
        };
        if !plan.needed().is_empty() {
            plan.stage(3, &mut content.as_bytes()).unwrap();
        }
        plan
    }

    #[test]
    fn a_copy_for_another_mount_keeps_the_mode_and_follows_no_leftover_link() {
        let dir = tempfile::tempdir().unwrap();
        let (root, at) = (fs::File::open(&dir).unwrap(), |name| dir.path().join(name));
        fs::write(at("file"), "x").unwrap();
        fs::set_permissions(at("file"), fs::Permissions::from_mode(0o751)).unwrap();
        symlink("elsewhere", at("link")).unwrap();

        copy_across(root.as_fd(), b"link", root.as_fd(), b"copy").unwrap();
        assert_eq!(fs::read_link(at("copy")).unwrap(), Path::new("elsewhere"));
        copy_across(root.as_fd(), b"file", root.as_fd(), b"copy").unwrap();
        assert_eq!(fs::read(at("copy")).unwrap(), b"x");
        assert_eq!(fs::symlink_metadata(at("copy")).unwrap().mode(), 0o100751);
        assert!(!at("elsewhere").exists());
    }

    #[test]
    fn an_apply_cut_after_any_operation_can_be_finished() {
        let swaps = 4;
        for cut in 0..=CHANGES.len() + swaps {
            let dir = tempfile::tempdir().unwrap();
            let base = changes().into_iter().filter(|change| change.before.is_some());
            let base = base.map(|change| Change { before: None, after: change.before, ..change });
            staged(dir.path(), base.collect(), "old").commit().unwrap();

            let plan = staged(dir.path(), changes(), "new");
            let all = operations(&plan);
            assert_eq!(all.len(), CHANGES.len() + swaps);
            perform(&plan, all[..cut].to_vec()).unwrap();
            // A killed process unlocks the target and cleans nothing up.
            std::mem::forget(plan.staging);
            drop(plan.target);
            assert!(dir.path().join(STAGING).exists());

            staged(dir.path(), changes(), "new").commit().unwrap();
            assert!(operations(&staged(dir.path(), changes(), "new")).is_empty(), "cut {cut}");
            assert_eq!(fs::read(dir.path().join("link-to-dir/sub/f")).unwrap(), b"new");
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 7, "cut {cut}");
        }
    }
}
