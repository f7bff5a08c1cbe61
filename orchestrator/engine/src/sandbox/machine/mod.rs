//! How a sandbox trades a guest for a checkpoint and back, as a state machine. It does no I/O: each
//! state names the one step that the driver takes next, and owns what that step needs.
//!
//! A sandbox keeps its files because of one order: a directory is durable before the record names
//! it, the record names a guest's drives before that guest runs a command, and a sweep removes only
//! what the record does not name.

#[cfg(test)]
mod simulation;

use hotcell_api::{Code, Error, Result};

/// What the states own. The simulation has plain numbers in their place.
pub trait Resources {
    type Checkpoint: Clone;
    type Guest;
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
    /// Give a new guest's drives a durable name. A restored guest has its checkpoint here.
    LinkingDrives(R::Guest, Option<R::Checkpoint>),
    /// Record the new guest and its drives, and make it the sandbox's.
    RecordingGuest { guest: R::Guest, drives: R::Checkpoint, restored_from: Option<R::Checkpoint> },
    /// Let a restored guest's commands run.
    Unfreezing(R::Checkpoint),
    /// Remove the directories that the record does not name. This state is final.
    Sweeping(Result<()>),
}

/// What a pause does when a step fails.
#[derive(Clone, Copy, PartialEq)]
pub enum OnFailure {
    /// The sandbox runs on, and the client gets the error.
    Report,
    /// It keeps less: the files without the memory, or at least the synced files.
    KeepLess,
}

/// What came of a state's step.
pub enum Event<R: Resources> {
    Done,
    Failed(Error),
    Checkpoint(R::Checkpoint),
    Guest(R::Guest),
}

impl<R: Resources> State<R> {
    /// The first step of a running sandbox's pause.
    pub fn pause(keeps_memory: bool, on_failure: OnFailure) -> Self {
        if keeps_memory { Self::SavingMemory(on_failure) } else { Self::WindingDown(on_failure) }
    }

    /// The first step after the guest has failed. `paused` is the sandbox's pause, if it has one.
    pub fn recover(paused: Option<R::Checkpoint>, error: Error) -> Self {
        match paused {
            Some(checkpoint) => Self::RecordingLoss(checkpoint, Some(error)),
            None => Self::KillingGuest(Some(error)),
        }
    }

    pub fn next(self, event: Event<R>) -> Self {
        use OnFailure::KeepLess;
        match (self, event) {
            (Self::SavingMemory(then), Event::Checkpoint(saved)) => Self::Syncing(saved, then),
            (Self::Syncing(saved, then), Event::Done) => Self::RecordingPause(saved, then),
            (
                Self::SavingMemory(then) | Self::Syncing(_, then) | Self::RecordingPause(_, then),
                Event::Failed(error),
            ) => Self::Undoing(error, then),
            (Self::Undoing(error, KeepLess), _) if error.code == Code::GuestFailed => {
                Self::KillingGuest(Some(error))
            }
            (Self::Undoing(_, KeepLess), _) => Self::WindingDown(KeepLess),
            (Self::Undoing(error, _), _) => Self::Sweeping(Err(error)),
            (Self::WindingDown(_), Event::Done) => Self::KillingGuest(None),
            (Self::WindingDown(KeepLess), Event::Failed(error)) => Self::KillingGuest(Some(error)),
            (Self::KillingGuest(error), Event::Checkpoint(drives)) => {
                Self::RecordingLoss(drives, error)
            }
            (Self::Booting(_), Event::Guest(guest)) => Self::LinkingDrives(guest, None),
            (Self::Restoring(saved), Event::Guest(guest)) => {
                Self::LinkingDrives(guest, Some(saved))
            }
            (Self::LinkingDrives(guest, restored_from), Event::Checkpoint(drives)) => {
                Self::RecordingGuest { guest, drives, restored_from }
            }
            (Self::RecordingGuest { restored_from: Some(saved), .. }, Event::Done) => {
                Self::Unfreezing(saved)
            }
            // No command has run, so the checkpoint is still the sandbox's latest state.
            (Self::Unfreezing(saved), Event::Failed(error)) => {
                Self::RecordingLoss(saved, Some(error))
            }
            (_, Event::Failed(error)) => Self::Sweeping(Err(error)),
            _ => Self::Sweeping(Ok(())),
        }
    }
}
