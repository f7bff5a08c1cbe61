//! Applies changes to a directory in three steps: check every path, stage every blob, commit.
//! The list of changes is not trusted. `docs/store.md` states the guarantees.

mod check;
mod commit;
mod cursor;
mod list;
mod merging;
mod names;
mod staging;
mod swap;
mod symlinks;
mod target;

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::Path;

use check::Step;
pub use check::{Conflict, Reason};
use hotcell_protocol::TreePath;
use list::ChangeList;
pub use merging::{Merged, merge_into};
use staging::Staging;
pub use symlinks::escaping_symlinks;
use target::Target;

use crate::{Change, Digest, Error, Result};

pub enum Checked {
    Ready(Plan),
    Conflicts(Vec<Conflict>),
}

/// Changes that have been checked against their target. Dropping a plan leaves the target as it
/// was.
pub struct Plan {
    // This field comes before `target` so that it is dropped while the lock is still held.
    staging: Staging,
    target: Target,
    changes: ChangeList,
    /// One step for each change, in the same order.
    steps: Vec<Step>,
    /// The blobs that are still needed, each with the indices of the changes that write it.
    needed_blobs: HashMap<Digest, Vec<usize>>,
    staged: HashSet<Digest>,
}

/// The outcome of an apply. The counts are of files and symlinks, not directories.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Applied {
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
    /// The paths that were already in their new state.
    pub already_applied: u64,
    /// The symlinks among the changes that lead out of the target or into a `.git`.
    pub escaping_symlinks: Vec<TreePath>,
}

impl Plan {
    /// Checks every touched path. A `target` that does not exist counts as an empty directory.
    #[expect(clippy::new_ret_no_self, reason = "conflicts are an outcome, not an error")]
    pub fn new(target: &Path, changes: Vec<Change>) -> Result<Checked> {
        let changes = ChangeList::new(changes)?;
        let target = Target::lock(target)?;
        let steps = match check::check(target.root(), &changes)? {
            Ok(steps) => steps,
            Err(conflicts) => return Ok(Checked::Conflicts(conflicts)),
        };
        let mut needed_blobs = HashMap::<Digest, Vec<usize>>::new();
        for (index, (change, step)) in changes.iter().zip(&steps).enumerate() {
            if let Some(item) = step.leaf_to_write(change) {
                needed_blobs.entry(item.digest).or_default().push(index);
            }
        }
        let staging = Staging::new(target.root())?;
        Ok(Checked::Ready(Self {
            staging,
            target,
            changes,
            steps,
            needed_blobs,
            staged: HashSet::new(),
        }))
    }

    /// Returns the distinct blobs that have yet to be staged.
    pub fn needed(&self) -> Vec<Digest> {
        let mut digests: Vec<Digest> = self.needed_blobs.keys().copied().collect();
        digests.sort_unstable();
        digests
    }

    /// Stages one of the needed blobs by reading exactly `size` bytes. Blobs may come in any order.
    pub fn stage(&mut self, size: u64, content: &mut dyn Read) -> Result<()> {
        let blob = self.staging.receive(size, content)?;
        if self.staged.contains(&blob.digest) {
            return Ok(());
        }
        let indices = self.needed_blobs.get(&blob.digest).ok_or_else(|| {
            Error::Invalid(format!(
                "received {}, which the changes do not need; nothing was changed, so try again",
                blob.digest
            ))
        })?;
        let uses = indices.iter().map(|&index| (index, &self.changes[index], &self.steps[index]));
        self.staging.prepare(&blob, uses)?;
        self.needed_blobs.remove(&blob.digest);
        self.staged.insert(blob.digest);
        Ok(())
    }

    /// Modifies the target, unless a path has been edited since the check. If an error interrupts
    /// this, a new plan for the same changes finishes the job.
    pub fn commit(mut self) -> Result<Result<Applied, Vec<Conflict>>> {
        if let Some(digest) = self.needed_blobs.keys().min() {
            return Err(Error::Invalid(format!(
                "{digest} was not received; nothing was changed, so try again"
            )));
        }
        self.staging.open()?;
        self.staging.sync()?;
        let conflicts = check::confirm(self.target.root(), &self.changes, &self.steps)?;
        if !conflicts.is_empty() {
            return Ok(Err(conflicts));
        }
        self.target.keep();
        Ok(match commit::perform(&self, commit::operations(&self))? {
            Some(conflict) => Err(vec![conflict]),
            None => Ok(self.report()),
        })
    }

    fn report(&self) -> Applied {
        let escaping_symlinks = symlinks::escaping_on_disk(self.target.root(), &self.changes);
        let mut applied = Applied { escaping_symlinks, ..Applied::default() };
        for (change, step) in self.changes.iter().zip(&self.steps) {
            let leaves = [change.before, change.after]
                .map(|side| side.is_some_and(|item| !item.is_directory()));
            match leaves {
                [false, false] => {}
                _ if !step.pending => applied.already_applied += 1,
                [false, true] => applied.added += 1,
                [true, true] => applied.modified += 1,
                [true, false] => applied.deleted += 1,
            }
        }
        applied
    }
}
