//! Modifies the target, one atomic operation at a time. The check accepts every intermediate state,
//! so an interrupted apply can be run again. Old files stay in the staging directory until the end,
//! so that everything can be rolled back if a concurrent edit is found.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use rustix::fs::{AtFlags, unlinkat};
use rustix::io::Errno;

use super::Plan;
use super::check::{Conflict, FileState, Reason, matches_item};
use super::cursor::{Cursor, Lookup, make_directory, open_directory};
use super::list::is_directory;
use super::staging::{keep_owner, staged_name};
use super::swap::{DirEntry, Move};
use crate::{IoContext, Result};

/// One operation on the target. Each variant holds the index of its change.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Remove(usize),
    Create(usize),
    Replace(usize),
}

/// Orders the operations: removals first, children before parents, and then the writes, parents
/// before children.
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

impl Operation {
    fn index(self) -> usize {
        let (Self::Remove(index) | Self::Create(index) | Self::Replace(index)) = self;
        index
    }
}

enum Outcome {
    Done(Done),
    NothingToDo,
    /// The path is no longer as the check found it.
    Edited,
}

#[derive(Clone, Copy)]
enum Done {
    Moved(Move),
    MadeDirectory,
    RemovedDirectory,
}

/// Performs the operations. If it returns a conflict, all of them have been rolled back.
pub(super) fn perform(
    plan: &Plan,
    operations: impl IntoIterator<Item = Operation>,
) -> Result<Option<Conflict>> {
    let (mut cursor, mut journal) = (Cursor::new(plan.target.root()), Vec::new());
    let mut edited = None;
    for operation in operations {
        let index = operation.index();
        let with_next_step = |cause: io::Error| {
            plan.staging.preserve_edit(index, &plan.changes[index]);
            io::Error::new(cause.kind(), format!("{cause}; fix that, then apply again to finish"))
        };
        let outcome = perform_one(plan, &mut cursor, operation).map_err(with_next_step);
        match outcome.cannot(|| format!("change \"{}\"", plan.changes[index].path))? {
            Outcome::Done(done) => journal.push((index, done)),
            Outcome::NothingToDo => {}
            Outcome::Edited => {
                edited = Some(index);
                break;
            }
        }
    }
    let Some(edited) = edited.or_else(|| find_late_write(plan, &journal)) else { return Ok(None) };
    let mut failure = Ok(());
    for &(index, done) in journal.iter().rev() {
        let with_state = |cause: io::Error| {
            plan.staging.preserve_edit(index, &plan.changes[index]);
            let edited = &plan.changes[edited].path;
            io::Error::new(
                cause.kind(),
                format!("{cause}; \"{edited}\" was edited during the apply"),
            )
        };
        let undone = roll_back(plan, &mut cursor, index, done).map_err(with_state);
        failure =
            failure.and(undone.cannot(|| format!("restore \"{}\"", plan.changes[index].path)));
    }
    let path = plan.changes[edited].path.clone();
    failure.map(|()| Some(Conflict { path, reason: Reason::EditedMeanwhile }))
}

fn perform_one(plan: &Plan, cursor: &mut Cursor<'_>, operation: Operation) -> io::Result<Outcome> {
    let index = operation.index();
    let (change, step) = (&plan.changes[index], &plan.steps[index]);
    let is_removal = matches!(operation, Operation::Remove(_));
    let directory = match is_removal {
        true => match cursor.parent(&change.path)? {
            Lookup::Directory(parent) => parent,
            _ => return Ok(Outcome::NothingToDo),
        },
        false => match cursor.make_parent(&change.path) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
                return Ok(Outcome::Edited);
            }
            parent => parent?,
        },
    };
    let path = DirEntry { directory, name: change.path.name() };
    if is_removal && is_directory(change.before) {
        return remove_directory(path, change.after.is_some());
    } else if !is_removal && is_directory(change.after) {
        return match make_directory(directory, path.name) {
            Err(Errno::EXIST) => Ok(Outcome::Edited),
            made => Ok(made.map(|()| Outcome::Done(Done::MadeDirectory))?),
        };
    }
    let is_as_checked = |place: DirEntry<'_>| {
        let Some(now) = FileState::at(place.directory, place.name)? else { return Ok(false) };
        let has = |side| matches_item(place.directory, place.name, &now, side);
        Ok(step.found.is_some_and(|found| found.mode == now.mode)
            && (has(change.before)? || has(change.after)?))
    };
    let movement = match (operation, FileState::at(directory, path.name)?) {
        (Operation::Create(_), _) => Move::In,
        (Operation::Remove(_), None) => return Ok(Outcome::NothingToDo),
        (_, None) if step.is_alias => Move::In,
        // This check catches most edits before the file is moved at all.
        (_, now) if now != step.found && !is_as_checked(path)? => return Ok(Outcome::Edited),
        (Operation::Remove(_), _) => Move::Out,
        (Operation::Replace(_), _) => Move::Exchange,
    };
    let slot = DirEntry { directory: plan.staging.directory()?, name: &staged_name(index) };
    let moved = movement.make(slot, path, is_as_checked)?;
    Ok(if moved { Outcome::Done(Done::Moved(movement)) } else { Outcome::Edited })
}

fn remove_directory(path: DirEntry<'_>, must_be_removed: bool) -> io::Result<Outcome> {
    match unlinkat(path.directory, path.name, AtFlags::REMOVEDIR) {
        Ok(()) => Ok(Outcome::Done(Done::RemovedDirectory)),
        Err(Errno::NOENT) => Ok(Outcome::NothingToDo),
        // The directory holds files that the base does not have, or is a mount point.
        Err(Errno::NOTEMPTY | Errno::EXIST | Errno::BUSY) if !must_be_removed => {
            Ok(Outcome::NothingToDo)
        }
        Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR) => Ok(Outcome::Edited),
        Err(error) => Err(error.into()),
    }
}

/// Looks for an old file that was written after its move to staging, which a program that had it
/// open can still do.
fn find_late_write(plan: &Plan, journal: &[(usize, Done)]) -> Option<usize> {
    let is_intact = |index: usize| -> io::Result<bool> {
        let (staging, name) = (plan.staging.directory()?, staged_name(index));
        let (change, now) =
            (&plan.changes[index], FileState::at(staging, &name)?.ok_or(Errno::NOENT)?);
        Ok(plan.steps[index].found.is_some_and(|found| found.has_content_of(&now))
            || matches_item(staging, &name, &now, change.before)?
            || matches_item(staging, &name, &now, change.after)?)
    };
    let displaced = journal.iter().filter_map(|&(index, done)| {
        matches!(done, Done::Moved(Move::Out | Move::Exchange)).then_some(index)
    });
    displaced.into_iter().find(|&index| !is_intact(index).unwrap_or(false))
}

/// Undoes one operation. If the new file has been edited meanwhile, it stays, and this fails.
fn roll_back(plan: &Plan, cursor: &mut Cursor<'_>, index: usize, done: Done) -> io::Result<()> {
    let change = &plan.changes[index];
    let path = DirEntry { directory: cursor.make_parent(&change.path)?, name: change.path.name() };
    match done {
        Done::MadeDirectory => remove_directory(path, false).map(drop),
        Done::RemovedDirectory => {
            make_directory(path.directory, path.name)?;
            let made = File::from(open_directory(path.directory, path.name)?);
            plan.steps[index].found.map_or(Ok(()), |found| {
                keep_owner(&made, found.owner);
                made.set_permissions(Permissions::from_mode(found.mode & 0o7777))
            })
        }
        Done::Moved(movement) => {
            let is_ours = |DirEntry { directory, name }: DirEntry<'_>| match FileState::at(
                directory, name,
            )? {
                Some(now) => matches_item(directory, name, &now, change.after),
                None => Ok(false),
            };
            let slot = DirEntry { directory: plan.staging.directory()?, name: &staged_name(index) };
            match movement.reverse().make(slot, path, is_ours)? {
                true => Ok(()),
                false => {
                    Err(io::Error::other("it has been edited since it was written, and stays"))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;
    use std::path::Path;
    use std::process::Command;
    use std::time::UNIX_EPOCH;

    use hotcell_protocol::TreePath;

    use super::*;
    use crate::apply::Checked;
    use crate::apply::names::STAGING;
    use crate::{Change, Digest, Item, Kind};

    /// Each path with its kind before and after. The old content is "old", and the new is "new".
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

    fn base() -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        let base = changes().into_iter().filter(|change| change.before.is_some());
        let base = base.map(|change| Change { before: None, after: change.before, ..change });
        staged(dir.path(), base.collect(), "old").commit().unwrap().unwrap();
        dir
    }

    /// Lists every path with its type, mode, link target and content.
    fn describe(dir: &Path) -> String {
        let script = "find . -name .hotcell-apply -prune -o -printf '%p %y %m %l\\n' \
                      -type f -exec grep -H '' {} + | sort";
        let output = Command::new("sh").args(["-c", script]).current_dir(dir).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn an_edit_at_any_moment_survives_and_all_else_is_rolled_back() {
        // An edit by name is possible until the file is replaced, and one through an open
        // descriptor until the very end.
        for (victim, by_name) in
            [("edited", true), ("edited", false), ("file-to-dir", false), ("dir-to-link/f", true)]
        {
            let expected = base();
            fs::write(expected.path().join(victim), "own").unwrap();
            for moment in 0.. {
                let dir = base();
                let (plan, file) = (staged(dir.path(), changes(), "new"), dir.path().join(victim));
                let all = operations(&plan);
                let own = all
                    .iter()
                    .position(|it| plan.changes[it.index()].path.as_path() == Path::new(victim));
                if moment > if by_name { own.unwrap() } else { all.len() } {
                    break;
                }
                let mut open = fs::OpenOptions::new().write(true).open(&file).unwrap();
                let edit = std::iter::from_fn(|| {
                    match by_name {
                        true => fs::remove_file(&file).and_then(|()| fs::write(&file, "own")),
                        false => {
                            open.write_all(b"own").and_then(|()| open.set_modified(UNIX_EPOCH))
                        }
                    }
                    .unwrap();
                    None
                });
                let (early, late) = all.split_at(moment);
                let steps = early.iter().copied().chain(edit).chain(late.iter().copied());
                let conflict = perform(&plan, steps).unwrap().unwrap();
                assert_eq!(conflict.path.as_bytes(), victim.as_bytes());
                assert_eq!(describe(dir.path()), describe(expected.path()), "{victim} at {moment}");
            }
        }
    }

    #[test]
    fn an_apply_cut_after_any_operation_can_be_finished() {
        let swaps = 4;
        for cut in 0..=CHANGES.len() + swaps {
            let dir = base();
            let plan = staged(dir.path(), changes(), "new");
            let all = operations(&plan);
            assert_eq!(all.len(), CHANGES.len() + swaps);
            perform(&plan, all[..cut].to_vec()).unwrap();
            // This imitates a killed process, which releases the lock and cleans nothing up.
            std::mem::forget(plan.staging);
            drop(plan.target);
            assert!(dir.path().join(STAGING).exists());

            staged(dir.path(), changes(), "new").commit().unwrap().unwrap();
            assert!(operations(&staged(dir.path(), changes(), "new")).is_empty(), "cut {cut}");
            assert_eq!(fs::read(dir.path().join("link-to-dir/sub/f")).unwrap(), b"new");
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 7, "cut {cut}");
        }
    }
}
