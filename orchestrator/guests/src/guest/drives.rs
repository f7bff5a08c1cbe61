//! Whether a guest's own drives can be trusted, and what becomes of them when it ends.

use hotcell_api::{Error, Result};
use hotcell_protocol::{Reply, Request};
use hotcell_runtime::Checkpoint;
use hotcell_sync::blocking;

use super::Guest;
use crate::agent::{ask, expect_done, write_failed};

impl Guest {
    /// Why the host has given it up, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.usage.failure.get().cloned()
    }

    /// A guest that has lost a write may read other bytes than it wrote, so it does not run on.
    pub fn check_for_drive_failure(&self, reply: Reply) -> Reply {
        if reply == Reply::DriveFailed {
            self.usage.give_up(write_failed());
        }
        reply
    }

    /// Ask after reading from it, and before believing what was read.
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

    /// From now on, `target` has what this guest has synced, whatever ends the guest or the host.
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

    /// Kills it. Its drives stay only where they are kept.
    pub async fn release(&self) -> Result<()> {
        // It fails for a guest that the host has given up already.
        let _ = self.note_root_changes().await;
        let drives = self.usage.drives.clone();
        blocking(move || Ok(drives.release()?)).await
    }
}
