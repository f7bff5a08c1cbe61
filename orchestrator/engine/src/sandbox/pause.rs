//! Pausing, which trades a sandbox's VM for a checkpoint, and resuming.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{
    Code, Error, Result, ResumeRequest, Sandbox, SandboxState, SaveRequest, time_until, timestamp,
    word,
};
use hotcell_guests::{Exported, Guest, Ticket};
use hotcell_runtime::{Drives, Memory};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::time::sleep;

use super::Sandboxes;
use super::checkpoints::{CheckpointRef, memory_of_kind};
use super::e2b::ExpiryPause;
use super::live::{Attached, LiveSandbox, SandboxJob};

/// After a pause on idleness has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Why a sandbox pauses.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause<'a> {
    /// Also one that was made ahead, for the end of its lifetime.
    Request,
    Idleness,
    Shutdown,
    Failure(&'a Error),
}

impl Sandboxes {
    /// Returns once it would survive the loss of the host. For one that is paused it does nothing.
    pub async fn pause_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        request: SaveRequest,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        let memory = live.memory_to_keep(memory_of_kind(request.snapshot), request.allow_secrets);
        let paused = tenant.run_detached(live.clone().pause(memory, Cause::Request)).await?;
        let _ = live.publish().await;
        self.replication.publish_batch(id).await.map(|()| paused)
    }

    /// For one that runs it does nothing.
    pub async fn resume_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        request: ResumeRequest,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        let was_paused = live.is_paused();
        let resumed = tenant.run_detached(live.resume(request.cold)).await?;
        if was_paused {
            self.replication.publish_batch(id).await?;
        }
        Ok(resumed)
    }
}

impl LiveSandbox {
    /// Without `memory`, its processes end.
    pub(super) async fn pause(
        self: Arc<Self>,
        memory: Option<Memory>,
        cause: Cause<'_>,
    ) -> Result<Sandbox> {
        let _alone = self.workspace.write().await;
        self.require_not_ending()?;
        if cause == Cause::Request && lock(&self.job).is_interrupted {
            // From now on, the pause is its owner's.
            let adopted = self.edit(|_, job| {
                job.is_interrupted = false;
                Ok(())
            });
            return adopted.await;
        }
        if self.is_paused() || (cause == Cause::Idleness && self.is_in_use()) {
            return Ok(self.record());
        }
        let Some(memory) = memory else { return self.pause_files(cause).await };
        let guest = self.guest()?;
        let paused = async {
            let saved = self.save(&guest, memory, Drives::Take).await?;
            self.make_durable(&saved).await?;
            self.edit(|record, job| {
                mark_paused(record, job, saved, cause);
                Ok(())
            })
            .await
        };
        let paused = paused.await;
        if paused.is_ok() {
            guest.keep_link_open();
            *lock(&self.attached) = Attached { link: guest.link().clone(), ..Attached::default() };
            self.sweep_checkpoints().await;
        } else {
            // Its drives are the guest's own, so it must be gone before that runs on.
            self.sweep_checkpoints().await;
            let _ = guest.unfreeze(false).await;
        }
        paused
    }

    /// With `cold`, or where its memory is of no use, its files get a new guest.
    pub(super) async fn resume(self: Arc<Self>, cold: bool) -> Result<Sandbox> {
        let _alone = self.workspace.write().await;
        self.require_not_ending()?;
        let SandboxJob { paused: Some(saved), placement, .. } = lock(&self.job).clone() else {
            return Ok(self.record());
        };
        let (service, checkpoint) = (&self.service, self.fetch_checkpoint(&saved).await?);
        let failure = self.record().error;
        if failure.as_ref().is_some_and(|it| it.code == Code::QuotaExceeded) {
            // Or each resume would let it write a little more.
            self.tenant.require_storage(self.tenant.stored_bytes())?;
        }
        service.disk.require_room(saved.bytes)?;
        let ticket = service.admit(&self.tenant, placement.size.load()).await?;
        let why_cold = match checkpoint.resume_obstacle(&service.runtime) {
            Some(why) => Some(failure.clone().map_or(why, |failure| failure.message)),
            None => cold.then(|| "that was asked for".into()),
        };
        let resumed = match why_cold {
            Some(why) => {
                let saved = (&checkpoint, &placement);
                let guest = Guest::start_cold(
                    &self.service.guests,
                    &self.recorder,
                    &self.plan,
                    saved,
                    &why,
                )
                .await?;
                let reason = Some("the sandbox was resumed without its processes");
                self.switch_guest(guest, ticket, reason).await
            }
            // After a failure its link is a new one, as a clone's is.
            None => self.thaw(saved, ticket, failure.is_some()).await,
        };
        self.sweep_checkpoints().await;
        resumed
    }

    /// If it fails, the sandbox is paused as before.
    async fn thaw(&self, saved: CheckpointRef, ticket: Ticket, is_clone: bool) -> Result<Sandbox> {
        let (checkpoint, placement) = (self.checkpoint(&saved), lock(&self.job).placement.clone());
        let advise = |error: Error| {
            match error.code {
            Code::SnapshotUnfit | Code::GuestFailed => error.code.because(format!(
                "{error}; its files are whole, and `hotcell sandbox resume --cold {}` gives them a new guest",
                self.id
            )),
            _ => error,
        }
        };
        let guest = Guest::thaw(
            &self.service.guests,
            &self.recorder,
            &self.plan,
            &checkpoint,
            &placement,
            self.link(),
        );
        // Before the guest does anything: if the daemon died then, the pause would be an old state.
        let resumed = self.switch_guest(guest.await.map_err(advise)?, ticket, None).await?;
        let Err(error) = self.guest()?.unfreeze(is_clone).await else { return Ok(resumed) };
        self.pause_at(saved, Cause::Failure(&error)).await?;
        Err(advise(error))
    }

    /// Makes `guest` the sandbox's. With a `reason`, the commands that ran are not in it, and fail.
    /// The caller then sweeps.
    pub(super) async fn switch_guest(
        &self,
        guest: Guest,
        ticket: Ticket,
        reason: Option<&str>,
    ) -> Result<Sandbox> {
        let drives = CheckpointRef::drives_of(&self.recorder, &guest).await?;
        let record = self.edit(|record, job| {
            // Its time may have run out while the host was down.
            record.restart_clock(self.service.config.sandboxes.lifetime);
            (record.state, record.paused_at, record.error) = (SandboxState::Running, None, None);
            record.notices = guest.notices.clone();
            (job.paused, job.is_interrupted) = (None, false);
            (job.drives, job.placement) = (Some(drives), guest.placement.clone());
            Ok(())
        });
        let record = record.await?;
        reason.inspect(|reason| self.hang_up(reason));
        self.attach_guest(guest, ticket);
        Ok(record)
    }

    /// It reads a copy of the drive, so this works even where the snapshot does not. Also returns
    /// whether that drive is what a guest left when it failed.
    pub(super) async fn export_paused(&self) -> Result<(Exported, bool)> {
        let SandboxJob { paused, placement, .. } = lock(&self.job).clone();
        let checkpoint =
            self.fetch_checkpoint(&paused.ok_or_else(|| super::has_ended(&self.id))?).await?;
        let is_salvaged = self.record().error.is_some() && !checkpoint.has_memory();
        let _turn = self.service.inspecting.lock(&self.tenant.id).await;
        let exported = Guest::export_saved(
            &self.service.guests,
            &self.recorder,
            &self.plan,
            &checkpoint,
            &placement,
        );
        Ok((exported.await?, is_salvaged))
    }

    pub(super) async fn pause_when_idle(self: &Arc<Self>) -> Infallible {
        let Some(limit) = self.record().pause_after_idle_ms.map(Duration::from_millis) else {
            return std::future::pending().await;
        };
        let pause =
            || self.clone().pause(self.memory_to_keep(Memory::Diff, false), Cause::Idleness);
        loop {
            if self.is_in_use() || self.is_paused() {
                self.activity.send_replace(std::time::Instant::now());
            }
            let left = limit.saturating_sub(self.activity.borrow().elapsed());
            if !left.is_zero() {
                sleep(left.min(RETRY_PAUSE).min(limit / 4)).await;
            } else if let Err(error) = self.tenant.run_detached(pause()).await {
                tracing::warn!(
                    sandbox = self.id,
                    code = word(error.code),
                    "cannot pause an idle sandbox"
                );
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    pub(super) async fn pause_as_expired(self: &Arc<Self>, how: ExpiryPause) -> Result<()> {
        let live = self.clone();
        let paused = self.tenant.run_detached(async move {
            if !how.keeps_processes && live.clone().restart_processes().await.is_err() {
                let _ = live.clone().pause(None, Cause::Request).await;
            }
            live.pause_anyhow(Cause::Request).await
        });
        let Err(error) = paused.await else { return Ok(()) };
        tracing::warn!(sandbox = self.id, %error, "cannot pause an expired sandbox");
        if self.is_paused() { Ok(()) } else { Err(error) }
    }

    fn is_in_use(&self) -> bool {
        self.activity.receiver_count() > 0 || self.is_followed()
    }
}

pub(super) fn mark_paused(
    record: &mut Sandbox,
    job: &mut SandboxJob,
    saved: CheckpointRef,
    cause: Cause<'_>,
) {
    if job.paused.is_none() {
        job.is_interrupted = matches!(cause, Cause::Shutdown | Cause::Failure(_));
    }
    if let Cause::Failure(error) = cause {
        record.error = Some(error.clone());
    }
    (job.drives, record.notices) = (None, Vec::new());
    record.paused_at.get_or_insert_with(|| timestamp(SystemTime::now()));
    if let Some(pause) = job.e2b_options.pause_on_expiry
        && time_until(&record.expires_at).is_zero()
    {
        record.expires_at = timestamp(record.own_now() + pause.next_lifetime);
    }
    (record.state, job.paused) = (SandboxState::Paused, Some(saved));
}
