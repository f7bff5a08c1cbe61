//! Reads what a container has written. The host believes nothing that its agent says of that.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use hotcell_protocol::report::Seen;
use hotcell_protocol::{ExportOptions, Slot};
use rustix::fs::{major, minor};

use super::mounts::{DRIVE, SCRATCH, base, cache_layer, upper_of};
use super::stage::Stage;

/// In the stage. It is made when the container is ready for its first command.
pub const READY_FILE: &str = "ready";

/// Its methods block.
#[derive(Clone)]
pub struct Workbench(pub(super) Arc<Stage>);

impl Workbench {
    /// Every process stands still meanwhile.
    pub fn export(
        &self,
        options: &ExportOptions,
        deadline: Instant,
        mut target: impl Write + Send,
    ) -> Result<()> {
        let _frozen = self.0.jail.cgroup().freeze()?;
        self.0.within(move || {
            hotcell_overlay::export_until(Some(deadline), &upper_of(DRIVE), &base(), options, &mut target)?;
            ensure!(
                !has_failed(DRIVE)?,
                "the host failed a write to the guest's drive, so its files cannot be trusted; is the host's disk full?"
            );
            Ok(())
        })
    }

    /// Outside the workspace, since the container was ready.
    pub fn root_changes(&self) -> Result<Vec<Seen>> {
        self.0.within(|| {
            let ready = fs::metadata(READY_FILE)?;
            Ok(hotcell_overlay::changed_since(
                &upper_of(SCRATCH),
                (ready.ctime(), ready.ctime_nsec() + 1),
            ))
        })
    }

    pub fn has_changed_cache(&self, index: u8) -> Result<bool> {
        let Some(&slot) = Slot::CACHES.get(usize::from(index)) else { return Ok(false) };
        self.0.within(|| Ok(fs::read_dir(upper_of(&cache_layer(slot)))?.next().is_some()))
    }
}

/// The kernel tells nobody of a failed write-back, but counts it.
fn has_failed(drive: &str) -> Result<bool> {
    let device = fs::metadata(drive)?.dev();
    let device = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device)))?;
    let counts = Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default());
    let [errors, warnings] =
        ["errors_count", "warning_count"].map(|name| fs::read_to_string(counts.join(name)));
    Ok(errors?.trim() != "0" || warnings?.trim() != "0")
}
