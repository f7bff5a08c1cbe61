//! Checks a guest's writable drives for lost writes, and keeps or frees them when it ends.

use hotcell_api::{Error, Result};
use hotcell_protocol::{Reply, Request};
use hotcell_runtime::Checkpoint;
use hotcell_sync::blocking;

use super::Guest;
use crate::agent::{ask, expect_done, write_failed};

impl Guest {
    /// Returns why the host stopped the guest, if it did.
    pub fn failure(&self) -> Option<Error> {
        self.usage.failure.get().cloned()
    }

    /// Stops the guest if `reply` reports a lost write, because it could then read back wrong data.
    pub fn check_for_drive_failure(&self, reply: Reply) -> Reply {
        if reply == Reply::DriveFailed {
            self.usage.give_up(write_failed());
        }
        reply
    }

    /// Fails if the host has stopped the guest or its drives lost a write. Call this after reading
    /// from the drives and before trusting the data.
    pub async fn require_sound_drives(&self) -> Result<()> {
        let usage = self.usage.clone();
        let checked = blocking(move || {
            if usage.drives.have_failed()? {
                usage.give_up(write_failed());
            }
            usage.read();
            Ok(())
        });
        let checked = checked.await;
        self.failure().map_or(checked, Err)
    }

    /// Hard-links the drives into `target`, so that whatever the guest syncs survives a crash of
    /// the guest or the host.
    pub async fn keep_drives_in(&self, target: Checkpoint) -> Result<()> {
        let drives = self.usage.drives.clone();
        blocking(move || Ok(drives.link_as(&target)?)).await
    }

    /// Kills every process, and flushes what they wrote. Only [`Guest::release`] may follow.
    pub async fn wind_down(&self) -> Result<()> {
        expect_done(
            self.check_for_drive_failure(ask(self.link(), Request::Finish { sync: true }).await?),
        )?;
        self.recorder.await_last_report().await;
        Ok(())
    }

    /// Kills the guest and frees its drives, unless [`Guest::keep_drives_in`] has linked them.
    pub async fn release(&self) -> Result<()> {
        // This fails if the host has already stopped the guest, which is harmless.
        let _ = self.note_root_changes().await;
        let drives = self.usage.drives.clone();
        blocking(move || Ok(drives.release()?)).await
    }
}
