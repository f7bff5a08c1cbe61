//! Whatever ends a sandbox's guest, the sandbox keeps its files. While it runs, its guest's drives have
//! a second name among its checkpoints. When the guest is gone, they are its pause.

use std::time::SystemTime;

use hotcell_api::{Error, Result, Sandbox, timestamp};
use hotcell_runtime::remove_path;
use hotcell_sync::lock;
use hotcell_tenant::Tenant;

use super::Sandboxes;
use super::checkpoints::CheckpointRef;
use super::driver::Transition;
use super::live::LiveSandbox;
use super::machine::State;

impl LiveSandbox {
    /// Pauses a sandbox whose guest has failed, or ends it if this host has none of its files.
    pub(super) async fn recover(&self, error: Error) -> Result<()> {
        let _alone = self.workspace.write().await;
        self.require_not_ending()?;
        let first = State::recover(lock(&self.job).paused.clone(), error);
        self.drive(first, Transition::default()).await.map(drop)
    }

    /// Brings the record of an adopted sandbox up to date, before the sandbox is used.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let (guest, job) = (lock(&self.attached).guest.clone(), lock(&self.job).clone());
        let is_lost = lock(&self.attached).lost.is_some();
        // Nobody noted when the host went down, so the guest's last write stands for that.
        let lost_at =
            job.drives.as_ref().filter(|_| is_lost).and_then(|it| self.checkpoint(it).last_write());
        // The last release kept no second name for a guest's drives.
        let new_drives = match guest.filter(|_| job.drives.is_none()) {
            Some(guest) => Some(CheckpointRef::drives_of(&self.recorder, &guest).await?),
            None if lost_at.is_some() || self.runs_out_while_paused() => None,
            None => return Ok(()),
        };
        let edited = self.edit(|record, job| {
            job.drives = new_drives.or(job.drives.take());
            // Its lifetime has stood still while no daemon had it.
            let was_paused = record.paused_at.is_some();
            record.paused_at = record.paused_at.take().or(lost_at.map(timestamp));
            if record.paused_at.is_some() {
                record.restart_clock(self.service.config.sandboxes.lifetime);
                record.paused_at = was_paused.then(|| timestamp(SystemTime::now()));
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
