//! What the rules need to know of a task or a sandbox, besides its ledger.

use hotcell_api::{Diff, DiffNotes, Profile, Sandbox, Task};

#[derive(Default)]
pub struct Work {
    pub id: String,
    pub profile: Profile,
    pub notes: DiffNotes,
    pub has_decoys: bool,
    pub had_root: bool,
    /// Why Hotcell or the guest failed.
    pub failure: Option<String>,
    /// The guest stopped answering, so its last events are missing.
    pub is_salvaged: bool,
    pub has_misreported: bool,
}

impl Work {
    pub fn of_task(task: &Task) -> Self {
        Self {
            id: task.task.clone(),
            profile: task.profile,
            notes: task.notes.clone(),
            has_decoys: task.policy.decoys,
            had_root: task.root,
            failure: task.run.error.as_ref().map(ToString::to_string),
            is_salvaged: task.salvaged || (task.result.is_none() && task.start.is_some()),
            has_misreported: task.diff_verified == Some(false)
                && !task.salvaged
                && task.result.is_some(),
        }
    }

    pub fn of_sandbox(sandbox: &Sandbox, last: Option<&Diff>) -> Self {
        Self {
            id: sandbox.sandbox.clone(),
            profile: sandbox.profile,
            notes: last.map(|diff| diff.notes.clone()).unwrap_or_default(),
            failure: sandbox.error.as_ref().map(ToString::to_string),
            is_salvaged: last.is_some_and(|diff| diff.salvaged),
            ..Self::default()
        }
    }
}
