//! Whatever ends a sandbox's guest, the sandbox keeps its files. While it runs, its guest's drives have
//! a second name among its checkpoints. When the guest is gone, they are its pause.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Instant, SystemTime};

use hotcell_api::{Code, Error, Result, Sandbox, timestamp};
use hotcell_guests::GRACE;
use hotcell_protocol::host::Link;
use hotcell_runtime::{Memory, remove_path};
use hotcell_sync::{blocking, lock};
use hotcell_tenant::Tenant;
use tokio::time::sleep;

use super::Sandboxes;
use super::checkpoints::CheckpointRef;
use super::live::{Attached, LiveSandbox, POLL};
use super::pause::{Cause, mark_paused};

impl LiveSandbox {
    /// Pauses it with its processes if it can, and else with its files alone.
    pub(super) async fn pause_anyhow(self: &Arc<Self>, cause: Cause<'_>) -> Result<()> {
        let memory = self.memory_to_keep(Memory::Diff, false);
        let mut paused = self.clone().pause(memory, cause).await;
        if memory.is_some() && paused.as_ref().is_err_and(|it| it.code != Code::GuestFailed) {
            paused = self.clone().pause(None, cause).await;
        }
        let has_drives = lock(&self.job).drives.is_some();
        match paused {
            Err(error) if has_drives && self.fall_back(&error).await => Ok(()),
            paused => paused.map(drop),
        }
    }

    /// Kills its processes, and keeps its drives. The caller holds `workspace`.
    pub(super) async fn pause_files(&self, cause: Cause<'_>) -> Result<Sandbox> {
        let no_drives = || {
            Code::Conflict.because("this host has no hold on the sandbox's drives; stop it instead")
        };
        lock(&self.job).drives.as_ref().ok_or_else(no_drives)?;
        self.is_winding_down.store(true, Ordering::Relaxed);
        let wound_down = async {
            self.guest()?.wind_down().await?;
            // The last output of its commands is on its way.
            let deadline = Instant::now() + GRACE;
            while !lock(&self.commands).is_empty() && Instant::now() < deadline {
                sleep(POLL).await;
            }
            self.take_drives().await.ok_or_else(no_drives)
        };
        let saved = wound_down.await;
        self.is_winding_down.store(false, Ordering::Relaxed);
        self.pause_at(saved?, cause).await
    }

    /// Leaves a sandbox whose guest has failed paused. Where its drives are on a host that is gone,
    /// its newest checkpoint takes their place. Returns false if there is neither.
    pub(super) async fn fall_back(&self, error: &Error) -> bool {
        let _alone = self.workspace.write().await;
        if self.ending.is_cancelled() {
            return false;
        }
        let (job, newest) = (lock(&self.job).clone(), self.record().checkpoints.pop());
        let saved = match job.paused {
            None => self.take_drives().await,
            paused => paused,
        };
        match saved.or_else(|| job.checkpoints.get(&newest?.name).cloned()) {
            Some(saved) => self.pause_at(saved, Cause::Failure(error)).await.is_ok(),
            None => false,
        }
    }

    /// Kills the guest, and returns its drives if this host has them. The caller holds `workspace`.
    async fn take_drives(&self) -> Option<CheckpointRef> {
        let mut saved = lock(&self.job).drives.clone()?;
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

    /// For one whose guest is gone, with its commands. The caller holds `workspace`.
    pub(super) async fn pause_at(&self, saved: CheckpointRef, cause: Cause<'_>) -> Result<Sandbox> {
        let notices =
            Vec::from_iter(self.checkpoint(&saved).resume_obstacle(&self.service.runtime));
        let mark = || {
            self.edit(|record, job| {
                self.require_not_ending()?;
                mark_paused(record, job, saved.clone(), cause);
                record.notices =
                    notices.iter().map(|why| format!("it will resume cold: {why}")).collect();
                Ok(())
            })
        };
        let paused = self.service.disk.retry_while_full(mark).await?;
        if let Cause::Failure(error) = cause {
            self.service.metrics.count_failure("sandbox", error);
            self.hang_up(&error.message);
        }
        self.hang_up("the sandbox was paused without its processes");
        *lock(&self.attached) = Attached { link: Link::default(), ..Attached::default() };
        self.sweep_checkpoints().await;
        Ok(paused)
    }

    /// What an adopted sandbox needs before it is used.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let (guest, job) = (lock(&self.attached).guest.clone(), lock(&self.job).clone());
        let drives = match guest.filter(|_| job.drives.is_none()) {
            Some(guest) => Some(CheckpointRef::drives_of(&self.recorder, &guest).await?),
            None if self.runs_out_while_paused() => None,
            None => return Ok(()),
        };
        let edited = self.edit(|record, job| {
            job.drives = drives;
            // Its lifetime has stood still while no daemon had it.
            if record.paused_at.is_some() {
                record.restart_clock(self.service.config.sandboxes.lifetime);
                record.paused_at = Some(timestamp(SystemTime::now()));
            }
            Ok(())
        });
        edited.await.map(drop)
    }

    /// One whose owner knows of no pause must still end by itself, as it would have.
    pub(super) fn runs_out_while_paused(&self) -> bool {
        let pauses_when_idle = self.record.borrow().pause_after_idle_ms.is_some();
        let job = lock(&self.job);
        job.is_interrupted
            && job.checkpoints.is_empty()
            && job.e2b_options.pause_on_expiry.is_none()
            && !pauses_when_idle
    }
}

impl Sandboxes {
    /// Removes the drives of sandboxes that a daemon had not yet recorded, or had just ended, when it died.
    pub(crate) fn sweep_drives(&self, tenant: &Tenant) -> Result<()> {
        let root = tenant.paths.checkpoints_of("");
        for entry in std::fs::read_dir(root).into_iter().flatten().flatten() {
            let id = entry.file_name().to_string_lossy().into_owned();
            let record = self.records.read_now(|it| it.find::<Sandbox>(&tenant.id, &id))?;
            if record.is_none_or(|record| record.ended_at.is_some()) {
                remove_path(&entry.path())?;
            }
        }
        Ok(())
    }
}
