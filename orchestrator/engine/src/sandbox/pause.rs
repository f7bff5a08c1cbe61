//! Pausing, which trades a sandbox's VM for a checkpoint, and resuming.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_protocol::host::Link;
use hotcell_runtime::{Drives, Memory};
use tokio::time::sleep;

use super::checkpoints::Saved;
use super::live::Body;
use super::{ExpiryPause, Job, LiveSandbox};
use crate::admission::Ticket;
use crate::guest::{Exported, Guest, Workspace};
use crate::model::{
    ResumeRequest, Sandbox, SandboxState, SaveRequest, SnapshotKind, time_until, timestamp,
};
use crate::{Engine, Error, Result, Tenant, lock};

/// After a pause on idleness has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(30);

impl From<SnapshotKind> for Memory {
    fn from(kind: SnapshotKind) -> Self {
        if kind == SnapshotKind::Full { Self::Full } else { Self::Diff }
    }
}

impl Engine {
    /// Returns once it would survive the loss of the host. For one that is paused it does nothing.
    pub async fn pause_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        request: SaveRequest,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        live.require_leave_to_save(request.allow_secrets || live.is_paused())?;
        let paused =
            self.to_its_end(tenant, live.clone().pause(request.snapshot.into(), false)).await?;
        let _ = live.tell_fleet().await;
        self.settle(id).await.map(|()| paused)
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
        let resumed = self.to_its_end(tenant, live.resume(request.cold)).await?;
        if was_paused {
            self.settle(id).await?;
        }
        Ok(resumed)
    }
}

impl LiveSandbox {
    pub(super) async fn pause(
        self: Arc<Self>,
        memory: Memory,
        only_if_idle: bool,
    ) -> Result<Sandbox> {
        let _alone = self.workspace.write().await;
        self.require_not_ending()?;
        if self.is_paused() || (only_if_idle && self.is_in_use()) {
            return Ok(self.record());
        }
        let guest = self.guest()?;
        let paused = async {
            let saved = self.save(&guest, memory, Drives::Take).await?;
            self.make_durable(&saved).await?;
            self.edit(|record, job| {
                mark_paused(record, job, saved);
                Ok(())
            })
            .await
        };
        let paused = paused.await;
        if paused.is_ok() {
            guest.spare_link();
            *lock(&self.body) = Body { link: guest.link().clone(), ..Body::default() };
        } else {
            // Its drives are the guest's own, so it must be gone before that runs on.
            self.sweep_checkpoints().await;
            let _ = guest.go_on(false).await;
        }
        paused
    }

    /// With `cold`, only the workspace comes back, in a new guest.
    pub(super) async fn resume(self: Arc<Self>, cold: bool) -> Result<Sandbox> {
        let _alone = self.workspace.write().await;
        self.require_not_ending()?;
        let Job { paused: Some(saved), placement, .. } = lock(&self.job).clone() else {
            return Ok(self.record());
        };
        let (engine, checkpoint) = (&self.engine, self.gathered(&saved).await?);
        engine.disk.require_room(saved.bytes)?;
        let ticket = engine.admit(&self.tenant, placement.size.load()).await?;
        let guest = match cold {
            true => Guest::open_sandbox(&self.witness, &self.plan, Workspace::Saved(&checkpoint, &placement)).await?,
            false => Guest::thaw(&self.witness, &self.plan, &checkpoint, &placement, self.link()).await.map_err(|error| match error.code {
                crate::Code::SnapshotUnfit => error.code.because(format!(
                    "{error}; its workspace is whole, and `hotcell sandbox resume --cold {}` gives that a new guest", self.id
                )),
                _ => error,
            })?,
        };
        // Before the guest does anything: if the daemon died then, the pause would be an old state.
        let resumed = self
            .go_on_with(
                guest,
                ticket,
                cold.then_some("the sandbox was resumed without its processes"),
            )
            .await?;
        if !cold {
            self.guest()?.go_on(false).await?;
        }
        Ok(resumed)
    }

    /// Makes `guest` the sandbox's. With a `reason`, the commands that ran are not in it, and fail.
    pub(super) async fn go_on_with(
        &self,
        guest: Guest,
        ticket: Ticket,
        reason: Option<&str>,
    ) -> Result<Sandbox> {
        let record = self.edit(|record, job| {
            let left = humantime::parse_rfc3339(&record.expires_at)
                .ok()
                .and_then(|at| at.duration_since(record.own_now()).ok())
                // It fell back to a checkpoint after its time, when the host had long been down.
                .unwrap_or(self.engine.config.sandboxes.lifetime);
            (record.state, record.paused_at, record.error) = (SandboxState::Running, None, None);
            record.expires_at = timestamp(SystemTime::now() + left);
            (job.paused, job.placement) = (None, guest.placement.clone());
            Ok(())
        });
        let record = record.await?;
        reason.inspect(|reason| self.hang_up(reason));
        self.embody(guest, ticket);
        self.sweep_checkpoints().await;
        Ok(record)
    }

    /// A sandbox whose guest has failed is left paused at its newest checkpoint, if it has one, after
    /// a diff of what can be salvaged.
    pub(super) async fn fall_back(&self, error: &Error) -> bool {
        let _alone = self.workspace.write().await;
        let (job, newest) = (lock(&self.job).clone(), self.record().checkpoints.pop());
        let Some(saved) =
            job.paused.clone().or_else(|| job.checkpoints.get(&newest?.name).cloned())
        else {
            return false;
        };
        let _writes = self.tenant.hold_writes();
        if job.paused.is_none()
            && let Some((exported, salvaged)) = self.final_export(&mut None).await
        {
            let _ = self.record_diff(exported, salvaged).await;
        }
        let mark = || {
            self.edit(|record, job| {
                self.require_not_ending()?;
                record.error = Some(error.clone());
                mark_paused(record, job, saved.clone());
                Ok(())
            })
        };
        let is_paused = self.engine.disk.despite_fullness(mark).await.is_ok();
        if is_paused {
            self.engine.metrics.count_failure("sandbox", error);
            *lock(&self.body) = Body { link: Link::default(), ..Body::default() };
        }
        is_paused
    }

    /// A clean VM reads a copy of the drive, so this works even where the snapshot does not.
    pub(super) async fn export_paused(&self) -> Result<Exported> {
        let Job { paused, placement, .. } = lock(&self.job).clone();
        let checkpoint = self.gathered(&paused.ok_or_else(|| super::has_ended(&self.id))?).await?;
        let _turn = self.tenant.inspecting.lock().await;
        let workspace = Workspace::Inspected(&checkpoint, &placement);
        Guest::open_sandbox(&self.witness, &self.plan, workspace).await?.export().await
    }

    pub(super) async fn pause_when_idle(self: &Arc<Self>) -> Infallible {
        let Some(limit) = self.record().pause_after_idle_ms.map(Duration::from_millis) else {
            return std::future::pending().await;
        };
        loop {
            if self.is_in_use() || self.is_paused() {
                self.activity.send_replace(std::time::Instant::now());
            }
            let left = limit.saturating_sub(self.activity.borrow().elapsed());
            if !left.is_zero() {
                sleep(left.min(RETRY_PAUSE).min(limit / 4)).await;
            } else if let Err(error) =
                self.engine.to_its_end(&self.tenant, self.clone().pause(Memory::Diff, true)).await
            {
                tracing::warn!(
                    sandbox = self.id,
                    code = crate::model::word(error.code),
                    "cannot pause an idle sandbox"
                );
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    pub(super) async fn pause_as_expired(self: &Arc<Self>, how: ExpiryPause) -> Result<()> {
        let live = self.clone();
        let paused = self.engine.to_its_end(&self.tenant, async move {
            live.engine.require_room_for(&live.tenant)?;
            if !how.keeps_processes {
                live.clone().restart_processes().await?;
            }
            live.pause(Memory::Diff, false).await
        });
        let Err(error) = paused.await else { return Ok(()) };
        tracing::warn!(sandbox = self.id, %error, "cannot pause an expired sandbox");
        if self.is_paused() { Ok(()) } else { Err(error) }
    }

    fn is_in_use(&self) -> bool {
        self.activity.receiver_count() > 0 || self.is_followed()
    }
}

fn mark_paused(record: &mut Sandbox, job: &mut Job, saved: Saved) {
    record.paused_at.get_or_insert_with(|| timestamp(SystemTime::now()));
    if let Some(pause) = job.manner.pause_on_expiry
        && time_until(&record.expires_at).is_zero()
    {
        record.expires_at = timestamp(record.own_now() + pause.next_lifetime);
    }
    (record.state, job.paused) = (SandboxState::Paused, Some(saved));
}
