//! A sandbox's life as a state machine: its pauses, resumes, copies and end. It does no I/O. Each
//! state names the one step that the driver takes next, and owns what that step needs.
//!
//! A sandbox keeps its files because of one order: a directory is durable before the record names
//! it, the record names a guest's drives before that guest runs a command, and a sweep removes only
//! what the record does not name.

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod world;

use hotcell_api::{Code, EndReason, Error, Result};

/// What the states own. The simulation has models in their place.
pub trait Resources {
    type Checkpoint: Clone;
    type Guest;
    /// An exported workspace. Garbage collection spares its objects until it is dropped.
    type Diff;
    /// A new sandbox, which is removed if this is dropped before a client has it.
    type Fork;
}

pub enum State<R: Resources> {
    /// Freeze the guest, and write its memory beside links to its drives.
    SavingMemory(OnFailure),
    /// Make that checkpoint durable.
    Syncing(R::Checkpoint, OnFailure),
    /// Record the checkpoint as the sandbox's pause, and then destroy the guest.
    RecordingPause(R::Checkpoint, OnFailure),
    /// Remove the checkpoint, which shares the guest's drives, and only then unfreeze the guest.
    Undoing(Error, OnFailure),
    /// Kill the guest's processes, and flush what they wrote.
    WindingDown(OnFailure),
    /// Kill the guest, and find its drives. The error is why, if the guest has failed.
    KillingGuest(Option<Error>),
    /// Record the checkpoint as the pause of a sandbox whose guest is gone, with its commands.
    RecordingLoss(R::Checkpoint, Option<Error>),

    /// Boot a guest from copies of the checkpoint's drives.
    Booting(R::Checkpoint),
    /// Restore a guest from the checkpoint's memory, with its commands still frozen.
    Restoring(R::Checkpoint),
    /// Start a guest as it was at a named checkpoint.
    RollingBack(R::Checkpoint),
    /// Give a new guest's drives a durable name. A restored guest has its checkpoint here.
    LinkingDrives(R::Guest, Option<R::Checkpoint>),
    /// Record the new guest and its drives, and make it the sandbox's.
    RecordingGuest { guest: R::Guest, drives: R::Checkpoint, restored_from: Option<R::Checkpoint> },
    /// Let a restored guest's commands run.
    Unfreezing(R::Checkpoint),

    /// Freeze the guest, copy its memory and drives, and let it run on.
    Copying(Purpose),
    /// Make a copy durable.
    SyncingCopy(R::Checkpoint),
    /// Record a copy as a named checkpoint or as a snapshot.
    RecordingCopy(R::Checkpoint),
    /// Start and record one more sandbox from `source`.
    Forking { source: R::Checkpoint, made: Vec<R::Fork>, wanted: usize },

    /// Try an export while the processes still run, so that a diff past the limits costs nothing.
    CheckingDiff,
    /// Kill the guest's processes, and export its workspace.
    Exporting(End),
    /// Export the workspace of a paused sandbox.
    ExportingPause(R::Checkpoint, End),
    /// Wait for the last output of its commands, and close its ledger.
    ClosingLedger(End, Option<R::Diff>),
    /// Record the end together with the last diff.
    RecordingEnd(End, Option<R::Diff>),
    /// Remove all its checkpoints and drives.
    RemovingFiles,

    /// Remove the directories that the record does not name. The sandbox lives on. Final.
    Sweeping(Result<Vec<R::Fork>>),
    /// Let go of the sandbox. If its end could not be recorded, the next daemon has it. Final.
    Leaving(Result<()>),
}

/// What a pause does when a step fails.
#[derive(Clone, Copy, PartialEq)]
pub enum OnFailure {
    /// The sandbox runs on, and the client gets the error.
    Report,
    /// It keeps less: the files without the memory, or at least the synced files.
    KeepLess,
}

/// What a copy of a sandbox is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Keep,
    Forks(usize),
}

#[derive(Clone)]
pub struct End {
    pub reason: EndReason,
    pub error: Option<Error>,
    pub last_diff: LastDiff,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LastDiff {
    /// Without it the sandbox does not end, and keeps its files.
    Required,
    IfPossible,
    Unwanted,
}

/// What came of a state's step.
pub enum Event<R: Resources> {
    Done,
    Failed(Error),
    Checkpoint(R::Checkpoint),
    Guest(R::Guest),
    Fork(R::Fork),
    /// The error is that of a guest which has failed, and whose workspace was salvaged.
    Diff(R::Diff, Option<Error>),
}

impl End {
    pub fn new(reason: EndReason, error: Option<Error>, last_diff: LastDiff) -> Self {
        Self { reason, error, last_diff }
    }

    /// Whether the guest flushes its drives before the export, in case they become its pause.
    pub fn must_flush(&self) -> bool {
        self.last_diff == LastDiff::Required
    }

    /// Keeps the first error, which is the cause of any later one.
    fn noting(self, error: Option<Error>) -> Self {
        Self { error: self.error.or(error), ..self }
    }
}

/// The first steps. `paused` is the sandbox's pause, if it has one.
impl<R: Resources> State<R> {
    /// Pauses a running sandbox.
    pub fn pause(keeps_memory: bool, on_failure: OnFailure) -> Self {
        if keeps_memory { Self::SavingMemory(on_failure) } else { Self::WindingDown(on_failure) }
    }

    /// Keeps the files of a guest that has failed.
    pub fn recover(paused: Option<R::Checkpoint>, error: Error) -> Self {
        match paused {
            Some(checkpoint) => Self::RecordingLoss(checkpoint, Some(error)),
            None => Self::KillingGuest(Some(error)),
        }
    }

    /// Uses `source` as the copy, or else copies the running guest.
    pub fn copy(source: Option<R::Checkpoint>, purpose: Purpose) -> Self {
        match (source, purpose) {
            (None, _) => Self::Copying(purpose),
            (Some(source), Purpose::Keep) => Self::SyncingCopy(source),
            (Some(source), Purpose::Forks(wanted)) => {
                Self::Forking { source, made: Vec::new(), wanted }
            }
        }
    }

    pub fn end(paused: Option<R::Checkpoint>, end: End) -> Self {
        match (paused, end.last_diff) {
            (_, LastDiff::Unwanted) => Self::ClosingLedger(end, None),
            (Some(checkpoint), _) => Self::ExportingPause(checkpoint, end),
            (None, LastDiff::Required) => Self::CheckingDiff,
            (None, LastDiff::IfPossible) => Self::Exporting(end),
        }
    }
}

impl<R: Resources> State<R> {
    pub fn next(self, event: Event<R>) -> Self {
        use Event::{Checkpoint, Diff, Done, Failed, Fork, Guest};
        use OnFailure::KeepLess;
        match (self, event) {
            (Self::SavingMemory(then), Checkpoint(saved)) => Self::Syncing(saved, then),
            (Self::Syncing(saved, then), Done) => Self::RecordingPause(saved, then),
            (
                Self::SavingMemory(then) | Self::Syncing(_, then) | Self::RecordingPause(_, then),
                Failed(error),
            ) => Self::Undoing(error, then),
            (Self::Undoing(error, KeepLess), _) if error.code == Code::GuestFailed => {
                Self::KillingGuest(Some(error))
            }
            (Self::Undoing(_, KeepLess), _) => Self::WindingDown(KeepLess),
            (Self::Undoing(error, _), _) => Self::Sweeping(Err(error)),
            (Self::WindingDown(_), Done) => Self::KillingGuest(None),
            (Self::WindingDown(KeepLess), Failed(error)) => Self::KillingGuest(Some(error)),
            (Self::KillingGuest(error), Checkpoint(drives)) => Self::RecordingLoss(drives, error),
            // This host has none of its files, so there is nothing to keep.
            (Self::KillingGuest(Some(error)), Failed(_)) => {
                Self::Exporting(End::new(EndReason::Failed, Some(error), LastDiff::IfPossible))
            }

            (Self::Booting(_) | Self::RollingBack(_), Guest(guest)) => {
                Self::LinkingDrives(guest, None)
            }
            (Self::Restoring(saved), Guest(guest)) => Self::LinkingDrives(guest, Some(saved)),
            (Self::LinkingDrives(guest, restored_from), Checkpoint(drives)) => {
                Self::RecordingGuest { guest, drives, restored_from }
            }
            (Self::RecordingGuest { restored_from: Some(saved), .. }, Done) => {
                Self::Unfreezing(saved)
            }
            // No command has run, so the checkpoint is still the sandbox's latest state.
            (Self::Unfreezing(saved), Failed(error)) => Self::RecordingLoss(saved, Some(error)),

            (Self::Copying(purpose), Checkpoint(copy)) => Self::copy(Some(copy), purpose),
            (Self::SyncingCopy(copy), Done) => Self::RecordingCopy(copy),
            (Self::Forking { source, mut made, wanted }, Fork(fork)) => {
                made.push(fork);
                match made.len() < wanted {
                    true => Self::Forking { source, made, wanted },
                    false => Self::Sweeping(Ok(made)),
                }
            }

            (Self::CheckingDiff, Failed(error)) if error.code == Code::LimitExceeded => {
                Self::Sweeping(Err(error))
            }
            (Self::CheckingDiff, _) => {
                Self::Exporting(End::new(EndReason::Stopped, None, LastDiff::Required))
            }
            (Self::Exporting(end) | Self::ExportingPause(_, end), Diff(diff, error)) => {
                Self::ClosingLedger(end.noting(error), Some(diff))
            }
            (Self::Exporting(End { last_diff: LastDiff::Required, .. }), Failed(error)) => {
                Self::KillingGuest(Some(error))
            }
            (Self::Exporting(end) | Self::ExportingPause(_, end), Failed(error))
                if end.last_diff != LastDiff::Required =>
            {
                Self::ClosingLedger(end.noting(Some(error)), None)
            }
            (Self::ClosingLedger(end, diff), Done) => Self::RecordingEnd(end, diff),
            (Self::ClosingLedger(end, diff), Failed(error)) => {
                Self::RecordingEnd(end.noting(Some(error)), diff)
            }
            (Self::RecordingEnd(..), Done) => Self::RemovingFiles,
            (Self::RecordingEnd(..), Failed(error)) => Self::Leaving(Err(error)),
            // The next daemon removes what is left.
            (Self::RemovingFiles, _) => Self::Leaving(Ok(())),

            (_, Failed(error)) => Self::Sweeping(Err(error)),
            _ => Self::Sweeping(Ok(Vec::new())),
        }
    }
}
