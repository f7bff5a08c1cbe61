//! Pausing, which trades a sandbox's VM for a checkpoint, and resuming.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Code, Error, Result, ResumeRequest, Sandbox, SaveRequest, word};
use hotcell_guests::{Exported, Guest};
use hotcell_runtime::Memory;
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::time::sleep;

use super::Sandboxes;
use super::checkpoints::{CheckpointRef, memory_of_kind};
use super::driver::{Cause, Transition};
use super::e2b::ExpiryPause;
use super::live::{LiveSandbox, SandboxJob};
use super::machine::{OnFailure, State};

/// After a pause on idleness has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(30);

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
        let paused = tenant
            .run_detached(live.clone().pause(memory, Cause::Request, OnFailure::Report))
            .await?;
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
        cause: Cause,
        on_failure: OnFailure,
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
        self.store_artifacts_if_possible().await;
        // A guest of the last release has no drives on record, and to kill it would lose its files.
        let has_drives = lock(&self.job).drives.is_some();
        let first =
            State::pause(memory.is_some(), if has_drives { on_failure } else { OnFailure::Report });
        self.change(first, Transition { cause, memory, ..Default::default() }).await
    }

    /// Pauses it with its processes if it can, and else with its files alone.
    pub(super) async fn pause_anyhow(self: &Arc<Self>, cause: Cause) -> Result<()> {
        let memory = self.memory_to_keep(Memory::Diff, false);
        self.clone().pause(memory, cause, OnFailure::KeepLess).await.map(drop)
    }

    /// With `cold`, or where its memory is of no use, its files get a new guest.
    pub(super) async fn resume(self: Arc<Self>, cold: bool) -> Result<Sandbox> {
        let _alone = self.workspace.write().await;
        self.require_not_ending()?;
        let SandboxJob { paused: Some(saved), placement, is_interrupted, .. } =
            lock(&self.job).clone()
        else {
            return Ok(self.record());
        };
        let (service, checkpoint) = (&self.service, self.fetch_checkpoint(&saved).await?);
        let failure = self.record().error;
        if failure.as_ref().is_some_and(|it| it.code == Code::QuotaExceeded) {
            // Or each resume would let it write a little more.
            self.tenant.require_storage(self.tenant.stored_bytes())?;
        }
        service.disk.require_room(saved.bytes)?;
        let admit = || async {
            Ok::<_, Error>(Transition {
                tickets: vec![service.admit(&self.tenant, placement.size.load()).await?],
                was_interrupted: Some(is_interrupted),
                ..Default::default()
            })
        };
        let why_cold = match checkpoint.resume_obstacle(&service.runtime) {
            Some(why) => failure.map_or(why, |failure| failure.message),
            None if cold => "that was asked for".into(),
            None => {
                // After a failure its link is a new one, as a clone's is.
                let transition = Transition { is_clone: failure.is_some(), ..admit().await? };
                let restored = self.restore(saved.clone(), transition).await;
                match restored.as_ref().err().and_then(Guest::lasting_obstacle) {
                    Some(why) => why.into(),
                    None => return restored,
                }
            }
        };
        let ends_commands = Some("the sandbox was resumed without its processes");
        let transition = Transition { why_cold, ends_commands, ..admit().await? };
        self.change(State::Booting(saved), transition).await
    }

    async fn restore(&self, saved: CheckpointRef, transition: Transition) -> Result<Sandbox> {
        let resumed = self.change(State::Restoring(saved), transition).await;
        // A guest that could not be unfrozen has left it paused again, with that error.
        let resumed = resumed.and_then(|record| record.error.clone().map_or(Ok(record), Err));
        resumed.map_err(|error| match error.code {
            Code::SnapshotUnfit | Code::GuestFailed => error.code.because(format!(
                "{error}; its files are whole, and `hotcell sandbox resume --cold {}` gives them a new guest",
                self.id
            )),
            _ => error,
        })
    }

    /// It reads a copy of the drive, so this works even where the snapshot does not. Also returns
    /// whether that drive is what a guest left when it failed.
    pub(super) async fn export_paused(&self, saved: &CheckpointRef) -> Result<(Exported, bool)> {
        let placement = lock(&self.job).placement.clone();
        let checkpoint = self.fetch_checkpoint(saved).await?;
        let is_salvaged = self.record().error.is_some() && !checkpoint.has_memory();
        let _turn = self.service.inspecting.lock(&self.tenant.id).await;
        let exported = Guest::export_saved(
            &self.service.guests,
            &self.recorder,
            &self.plan,
            &checkpoint,
            &placement,
            saved.upstream_of(&self.plan).base,
        );
        Ok((exported.await?, is_salvaged))
    }

    pub(super) async fn pause_when_idle(self: &Arc<Self>) -> Infallible {
        let Some(limit) = self.record().pause_after_idle_ms.map(Duration::from_millis) else {
            return std::future::pending().await;
        };
        let pause = || {
            self.clone().pause(
                self.memory_to_keep(Memory::Diff, false),
                Cause::Idleness,
                OnFailure::Report,
            )
        };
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
            match how.keeps_processes {
                true => live.pause_anyhow(Cause::Request).await,
                false => live.pause(None, Cause::Request, OnFailure::KeepLess).await.map(drop),
            }
        });
        let Err(error) = paused.await else { return Ok(()) };
        tracing::warn!(sandbox = self.id, %error, "cannot pause an expired sandbox");
        if self.is_paused() { Ok(()) } else { Err(error) }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.activity.receiver_count() > 0 || self.is_followed()
    }
}
