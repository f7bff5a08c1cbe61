//! Takes the steps that a sandbox's state machine names.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use hotcell_api::{Code, Error, Result, Sandbox, SandboxState, time_until, timestamp};
use hotcell_evidence::ledger::Head;
use hotcell_guests::{GRACE, Guest, Ticket};
use hotcell_runtime::{Clones, Drives, Memory};
use hotcell_sync::{blocking, lock};
use tokio::time::sleep;

use super::checkpoints::CheckpointRef;
use super::create::RemoveOnDrop;
use super::end::FinalExport;
use super::fork::ForkOptions;
use super::live::{Attached, LiveSandbox, POLL, SandboxJob};
use super::machine::{Event, Resources, State};
use super::snapshots::Snapshot;
use super::sync::Upstream;

pub const HAS_ENDED: &str = "the sandbox has ended";
const WAS_PAUSED_COLD: &str = "the sandbox was paused without its processes";

/// Why a sandbox pauses.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Cause {
    /// Also a request that was made ahead, for the end of its lifetime.
    #[default]
    Request,
    Idleness,
    Shutdown,
}

/// What the steps of one run of the machine need to know.
#[derive(Default)]
pub struct Transition {
    pub cause: Cause,
    /// The kind of snapshot that a pause or a copy takes.
    pub memory: Option<Memory>,
    /// The room on the host for each new guest.
    pub tickets: Vec<Ticket>,
    /// Why a resume is cold, for the sandbox's owner.
    pub why_cold: String,
    /// What the running commands fail with, if the new guest does not have them.
    pub ends_commands: Option<&'static str>,
    /// A restored guest has a new link, as a fork has.
    pub is_clone: bool,
    /// Whether the pause that a resume starts from was an interruption. A resume that fails keeps that.
    pub was_interrupted: Option<bool>,
    /// What diffs count from in the new guest, if that changes.
    pub upstream: Option<Upstream>,
    pub keep_as: Option<KeepAs>,
    pub fork: ForkOptions,
    /// The head of its ledger, once that is closed.
    pub ledger: Option<Head>,
}

/// How a copy of a sandbox is recorded.
pub enum KeepAs {
    Checkpoint(String),
    Snapshot(Snapshot),
}

impl Transition {
    /// For a new guest in place of the present one, whose commands fail with `reason`.
    pub fn replacing(ticket: Ticket, reason: &'static str, upstream: Upstream) -> Self {
        Self {
            tickets: vec![ticket],
            ends_commands: Some(reason),
            upstream: Some(upstream),
            ..Self::default()
        }
    }
}

impl Resources for LiveSandbox {
    type Checkpoint = CheckpointRef;
    /// The guest is in here until the sandbox takes it.
    type Guest = Option<Box<Guest>>;
    type Diff = FinalExport;
    type Fork = RemoveOnDrop;
}

impl LiveSandbox {
    /// Runs the machine from `state` to a final state, and returns the forks that it has made. The
    /// caller holds `workspace`, so that there is one run at a time.
    pub(super) fn drive(
        &self,
        first: State<Self>,
        transition: Transition,
    ) -> Pin<Box<dyn Future<Output = Result<Vec<RemoveOnDrop>>> + Send + '_>> {
        // Boxed, because a fork starts a sandbox that runs the machine in turn.
        Box::pin(self.take_steps(first, transition))
    }

    async fn take_steps(
        &self,
        mut state: State<Self>,
        mut transition: Transition,
    ) -> Result<Vec<RemoveOnDrop>> {
        loop {
            let event = self.step(&mut state, &mut transition).await;
            match state.next(event.unwrap_or_else(Event::Failed)) {
                State::Sweeping(outcome) => {
                    *lock(&self.kill_notice) = None;
                    self.sweep_checkpoints().await;
                    return outcome;
                }
                State::Leaving(outcome) => {
                    self.leave().await;
                    return outcome.map(|()| Vec::new());
                }
                next => state = next,
            }
        }
    }

    /// Runs the machine, and returns the record that it leaves.
    pub(super) async fn change(
        &self,
        first: State<Self>,
        transition: Transition,
    ) -> Result<Sandbox> {
        self.drive(first, transition).await.map(|_| self.record())
    }

    async fn step(
        &self,
        state: &mut State<Self>,
        transition: &mut Transition,
    ) -> Result<Event<Self>> {
        let (guests, recorder, plan) = (&self.service.guests, &self.recorder, &self.plan);
        let placement = lock(&self.job).placement.clone();
        let taken = || Code::Internal.because("a step lacks what it needs");
        let memory = transition.memory.unwrap_or(Memory::Diff);
        match state {
            State::SavingMemory(_) => {
                return self
                    .save(&*self.attached_guest()?, memory, Drives::Take)
                    .await
                    .map(Event::Checkpoint);
            }
            State::Syncing(saved, _) => self.make_durable(saved).await?,
            State::RecordingPause(saved, _) => self.record_pause(saved, transition.cause).await?,
            State::Undoing(..) => {
                self.sweep_checkpoints().await;
                let guest = lock(&self.attached).guest.clone();
                if let Some(guest) = guest {
                    // A guest that cannot go on closes its link, which starts its recovery.
                    let _ = guest.unfreeze(false).await;
                }
            }
            State::WindingDown(_) => self.wind_down().await?,
            State::KillingGuest(_) => {
                // Where its drives are on a host that is gone, its newest checkpoint takes their place.
                let newest = self.record().checkpoints.pop().filter(|_| self.link().is_closed());
                let newest =
                    newest.and_then(|it| lock(&self.job).checkpoints.get(&it.name).cloned());
                return self
                    .take_drives()
                    .await
                    .or(newest)
                    .map(Event::Checkpoint)
                    .ok_or_else(no_drives);
            }
            State::RecordingLoss(saved, failure) => {
                self.record_loss(saved, transition, failure.as_ref()).await?;
            }
            State::Booting(saved) => {
                let source = (&self.checkpoint(saved), &placement);
                let guest = Guest::start_cold(guests, recorder, plan, source, &transition.why_cold);
                return Ok(Event::Guest(Some(guest.await?.into())));
            }
            State::Restoring(saved) => {
                let checkpoint = self.checkpoint(saved);
                let guest = Guest::thaw(
                    guests,
                    recorder,
                    plan,
                    (&checkpoint, &placement),
                    self.link(),
                    Clones::One,
                );
                return Ok(Event::Guest(Some(guest.await?.into())));
            }
            State::RollingBack(saved) => {
                return Ok(Event::Guest(Some(
                    self.clone_of(saved, recorder, Clones::One).await?.into(),
                )));
            }
            State::LinkingDrives(guest, _) => {
                let guest = guest.as_ref().ok_or_else(taken)?;
                return CheckpointRef::drives_of(recorder, guest).await.map(Event::Checkpoint);
            }
            State::RecordingGuest { guest, drives, .. } => {
                let (guest, ticket) =
                    guest.take().zip(transition.tickets.pop()).ok_or_else(taken)?;
                self.record_guest(&guest, drives, transition.upstream).await?;
                transition.ends_commands.inspect(|reason| self.hang_up(reason));
                self.attach_guest(*guest, ticket);
            }
            State::Unfreezing(_) => self.attached_guest()?.unfreeze(transition.is_clone).await?,
            State::Copying(_) => {
                let guest = self.guest()?;
                let saved = self.save(&guest, memory, Drives::Copy).await;
                return guest.unfreeze(false).await.and(saved).map(Event::Checkpoint);
            }
            State::SyncingCopy(saved) => {
                self.fetch_checkpoint(saved).await?;
                self.make_durable(saved).await?;
            }
            State::RecordingCopy(saved) => match transition.keep_as.as_ref().ok_or_else(taken)? {
                KeepAs::Checkpoint(name) => self.record_checkpoint(name, saved).await?,
                KeepAs::Snapshot(snapshot) => self.record_snapshot(snapshot, saved).await?,
            },
            State::Forking { source, .. } => {
                let ticket = transition.tickets.pop().ok_or_else(taken)?;
                return self.fork_from(source, &transition.fork, ticket).await.map(Event::Fork);
            }
            State::CheckingDiff => _ = self.attached_guest()?.export(self.upstream().base).await?,
            State::Exporting(end) => {
                *lock(&self.kill_notice) = Some(HAS_ENDED);
                return self.export_at_end(end.must_flush()).await;
            }
            State::ExportingPause(saved, _) => return self.export_pause_at_end(saved).await,
            State::ClosingLedger(_, last) => {
                transition.ledger = Some(self.close_ledger(last.as_ref()).await?);
            }
            State::RecordingEnd(end, last) => {
                self.record_end(end, last.as_ref(), transition.ledger.take()).await?;
            }
            State::RemovingFiles => self.remove_files().await?,
            State::Sweeping(_) | State::Leaving(_) => {}
        }
        Ok(Event::Done)
    }

    /// Unlike [`LiveSandbox::guest`], it works while the end waits for this run of the machine.
    pub(super) fn attached_guest(&self) -> Result<Arc<Guest>> {
        let attached = lock(&self.attached);
        let why_not = || attached.lost.clone().unwrap_or_else(|| super::has_ended(&self.id));
        attached.guest.clone().ok_or_else(why_not)
    }

    /// Its commands wait on the link, which outlives the guest.
    async fn record_pause(&self, saved: &CheckpointRef, cause: Cause) -> Result<()> {
        let recorded = self.edit(|record, job| {
            mark_paused(record, job, saved.clone(), cause == Cause::Shutdown);
            Ok(())
        });
        recorded.await?;
        let mut attached = lock(&self.attached);
        attached.guest.iter().for_each(|guest| guest.keep_link_open());
        *attached = Attached { link: attached.link.clone(), ..Attached::default() };
        Ok(())
    }

    async fn wind_down(&self) -> Result<()> {
        lock(&self.job).drives.as_ref().ok_or_else(no_drives)?;
        *lock(&self.kill_notice) = Some(WAS_PAUSED_COLD);
        self.attached_guest()?.wind_down().await?;
        // The last output of its commands is on its way.
        let deadline = Instant::now() + GRACE;
        while !lock(&self.commands).is_empty() && Instant::now() < deadline {
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Kills the guest, and returns its drives if this host has them.
    async fn take_drives(&self) -> Option<CheckpointRef> {
        let mut saved = lock(&self.job).drives.clone()?;
        saved.upstream = Some(self.upstream());
        let checkpoint = Some(self.checkpoint(&saved)).filter(|it| it.dir.exists())?;
        let guest = lock(&self.attached).guest.clone();
        let settled = async {
            if let Some(guest) = guest {
                guest.release().await?;
            }
            blocking(move || Ok(checkpoint.sync_drives()?)).await
        };
        match settled.await {
            Ok(bytes) => saved.bytes = bytes,
            // They are all that there is, and a resume tries again.
            Err(error) => tracing::error!(sandbox = self.id, %error, "cannot flush its drives"),
        }
        Some(saved)
    }

    async fn record_loss(
        &self,
        saved: &CheckpointRef,
        transition: &Transition,
        failure: Option<&Error>,
    ) -> Result<()> {
        let is_interrupted = transition
            .was_interrupted
            .unwrap_or(transition.cause == Cause::Shutdown || failure.is_some());
        let notices = Vec::from_iter(self.checkpoint(saved).resume_obstacle(&self.service.runtime));
        let mark = || {
            self.edit(|record, job| {
                // An expiry that is waiting takes its last diff from this pause.
                if self.is_given_up() {
                    self.require_not_ending()?;
                }
                mark_paused(record, job, saved.clone(), is_interrupted);
                record.error = failure.cloned().or(record.error.take());
                record.notices =
                    notices.iter().map(|why| format!("it will resume cold: {why}")).collect();
                Ok(())
            })
        };
        self.service.disk.retry_while_full(mark).await?;
        if let Some(error) = failure {
            self.service.metrics.count_failure("sandbox", error);
            self.hang_up(&error.message);
        }
        self.hang_up(WAS_PAUSED_COLD);
        *lock(&self.attached) = Attached::default();
        Ok(())
    }

    async fn record_guest(
        &self,
        guest: &Guest,
        drives: &CheckpointRef,
        upstream: Option<Upstream>,
    ) -> Result<()> {
        let recorded = self.edit(|record, job| {
            upstream.inspect(|upstream| upstream.put_in(record));
            // Its time may have run out while the host was down.
            record.restart_clock(self.service.config.sandboxes.lifetime);
            (record.state, record.paused_at, record.error) = (SandboxState::Running, None, None);
            record.notices = guest.notices.clone();
            (job.paused, job.is_interrupted) = (None, false);
            (job.drives, job.placement) = (Some(drives.clone()), guest.placement.clone());
            Ok(())
        });
        recorded.await.map(drop)
    }
}

fn no_drives() -> Error {
    Code::Conflict.because("this host has no hold on the sandbox's drives; stop it instead")
}

/// `is_interrupted` means that its owner did not ask for the pause.
fn mark_paused(
    record: &mut Sandbox,
    job: &mut SandboxJob,
    saved: CheckpointRef,
    is_interrupted: bool,
) {
    if job.paused.is_none() {
        job.is_interrupted = is_interrupted;
    }
    saved.upstream_of(&job.plan).put_in(record);
    (job.drives, record.notices) = (None, Vec::new());
    record.paused_at.get_or_insert_with(|| timestamp(SystemTime::now()));
    if let Some(pause) = job.e2b_options.pause_on_expiry
        && time_until(&record.expires_at).is_zero()
    {
        record.expires_at = timestamp(record.own_now() + pause.next_lifetime);
    }
    (record.state, job.paused) = (SandboxState::Paused, Some(saved));
}
