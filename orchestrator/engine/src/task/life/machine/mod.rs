//! A task's life as a state machine. It does no I/O: each state names the one step that the driver
//! takes next, and owns what that step needs.
//!
//! A command runs at most once because of one order: the job names the guest before the guest gets
//! the command, and stops naming it only once that guest is known not to have it.

#[cfg(test)]
mod simulation;

use hotcell_api::Error;

/// What the states own. The simulation has plain numbers in their place.
pub trait Resources {
    type Guest;
    /// A guest that has been sent the command.
    type Started;
    type Diff;
    type Result;
}

pub enum State<R: Resources> {
    /// Wait for room on the host.
    Queued,
    /// Take over the guest that the job names.
    Adopting,
    /// Ask that guest whether it has the command.
    Reconnecting(R::Guest),
    /// Remove the guest from the job.
    Unplacing,
    /// Claim a guest, note it in the job, and then send it the command.
    Launching,
    /// Wait for what kept the launch from working.
    Blocked(Obstacle),
    /// Follow the command to its end, and take the diff that the guest reports.
    Running(R::Started),
    /// Note in the job that the guest is about to be killed, with the diff that it reported.
    EnteringCleanRoom(R::Guest, Option<R::Diff>),
    /// Have a fresh guest read the diff from the drive.
    InCleanRoom(R::Guest, Option<R::Diff>),
    /// Close the ledger, and sign the receipt.
    Concluding(Conclusion<R>),
    /// Put the result on record.
    Recording(R::Result),
    /// Keep the result on this host's disk, and wait a while.
    Deferred(R::Result, Error),
    /// Show clients the result or, if it could not be recorded, that error. This state is final.
    Finished(R::Result, Option<Error>),
    /// A later daemon or another host goes on with the task. This state is final.
    Left,
}

pub enum Obstacle {
    FullDisk,
    Outage,
}

pub enum Conclusion<R: Resources> {
    /// With the guest's own diff, unless the clean room has had its say.
    Ran(Option<R::Diff>),
    Cancelled,
    Failed(Error),
}

/// What came of a state's step.
pub enum Event<R: Resources> {
    Done,
    Failed(Error),
    Cancelled,
    /// This daemon is stopping, or another host has the task.
    Abandoned,
    Adopted(R::Guest),
    /// The earlier daemon had begun the clean room.
    AdoptedForCleanRoom(R::Guest, Option<R::Diff>),
    Started(R::Started),
    NeverStarted,
    Blocked(Obstacle),
    /// The command has ended. A guest that has failed or hung reports no diff.
    Ended {
        guest: R::Guest,
        diff: Option<R::Diff>,
        must_verify: bool,
    },
    Concluded(R::Result),
    Deferred(Error),
}

impl<R: Resources> State<R> {
    /// Where a task starts or, after a restart, goes on, by what its job holds.
    pub fn first(result: Option<R::Result>, is_placed: bool) -> Self {
        match result {
            Some(result) => Self::Recording(result),
            None if is_placed => Self::Adopting,
            None => Self::Queued,
        }
    }

    /// An event that a state's step cannot give leaves the task to the next daemon.
    pub fn next(self, event: Event<R>) -> Self {
        match (self, event) {
            (Self::Queued | Self::Unplacing | Self::Blocked(_), Event::Done) => Self::Launching,
            (Self::Queued | Self::Launching, Event::Cancelled) => {
                Self::Concluding(Conclusion::Cancelled)
            }
            (Self::Adopting, Event::Adopted(guest)) => Self::Reconnecting(guest),
            (Self::Adopting, Event::AdoptedForCleanRoom(guest, diff)) => {
                Self::InCleanRoom(guest, diff)
            }
            (Self::Reconnecting(_), Event::NeverStarted) => Self::Unplacing,
            (Self::Reconnecting(_) | Self::Launching, Event::Started(started)) => {
                Self::Running(started)
            }
            (Self::Launching, Event::Blocked(obstacle)) => Self::Blocked(obstacle),
            (Self::Running(_), Event::Ended { diff: Some(diff), must_verify: false, .. }) => {
                Self::Concluding(Conclusion::Ran(Some(diff)))
            }
            (Self::Running(_), Event::Ended { guest, diff, .. }) => {
                Self::EnteringCleanRoom(guest, diff)
            }
            (Self::EnteringCleanRoom(guest, diff), Event::Done) => Self::InCleanRoom(guest, diff),
            (Self::InCleanRoom(..), Event::Done) => Self::Concluding(Conclusion::Ran(None)),
            (Self::Concluding(_), Event::Concluded(result)) => Self::Recording(result),
            (Self::Recording(result), Event::Done) => Self::Finished(result, None),
            (Self::Recording(result), Event::Failed(error)) => Self::Finished(result, Some(error)),
            (Self::Recording(result), Event::Deferred(error)) => Self::Deferred(result, error),
            (Self::Deferred(result, _), Event::Done) => Self::Recording(result),
            (_, Event::Failed(error)) => Self::Concluding(Conclusion::Failed(error)),
            _ => Self::Left,
        }
    }
}
