//! Reads what a container has written directly from the host, because its agent is not trusted.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use hotcell_overlay::{Baseline, RootOverlay};
use hotcell_protocol::report::Observation;
use hotcell_protocol::{ExportPart, Slot};
use rustix::fs::{major, minor, statvfs};
use rustix::mount::{UnmountFlags, unmount};

use super::mounts::{
    DRIVE, SCRATCH, STEPS, base, cache_drive, cache_layer, mount_point_of, upper_of,
};
use super::staging::{DIR, ROOT, Staging};

/// This file appears in the staging directory once the container is ready for its first command.
pub const READY_FILE: &str = "ready";

/// A handle on a container's mounted drives. Its methods block.
#[derive(Clone)]
pub struct ContainerDrives(pub(super) Arc<Staging>);

/// What earlier exports of a container's root have seen.
pub type RootBaseline = Arc<Mutex<Baseline>>;

impl ContainerDrives {
    /// Writes the changes outside the workspace as a layer. The container is frozen meanwhile.
    pub fn export_root(&self, baseline: &RootBaseline, target: impl Write + Send) -> Result<()> {
        let _frozen = self.0.jail.cgroup().freeze()?;
        self.0.run_inside(move || {
            let root = RootOverlay {
                upper: &upper_of(SCRATCH),
                merged: Path::new(ROOT),
                steps: Some(Path::new(STEPS)),
                first_id: self.0.jail.uid(),
            };
            Ok(root.export(&mut baseline.lock().unwrap_or_else(PoisonError::into_inner), target)?)
        })
    }

    /// Writes the changes of the workspace or of a volume to `target`. The container is frozen meanwhile.
    pub fn export(
        &self,
        part: &ExportPart,
        deadline: Instant,
        mut target: impl Write + Send,
    ) -> Result<()> {
        let _frozen = self.0.jail.cgroup().freeze()?;
        self.0.run_inside(move || {
            let (upper, base) = match *part {
                ExportPart::Workspace { .. } => (upper_of(DRIVE), base()),
                ExportPart::Volume(index) => {
                    let slot = Slot::Cache(index);
                    (upper_of(&cache_layer(slot)), Path::new(&cache_drive(slot)).join("tree"))
                }
            };
            Ok(hotcell_overlay::export_part(Some(deadline), (&upper, &base), part, &mut target)?)
        })
    }

    /// The changes outside the workspace since the container became ready.
    pub fn root_changes(&self) -> Result<Vec<Observation>> {
        self.0.run_inside(|| {
            let ready = fs::metadata(READY_FILE)?;
            Ok(hotcell_overlay::changed_since(
                &upper_of(SCRATCH),
                (ready.ctime(), ready.ctime_nsec() + 1),
            ))
        })
    }

    pub fn has_changed_cache(&self, index: u8) -> Result<bool> {
        let Some(&slot) = Slot::CACHES.get(usize::from(index)) else { return Ok(false) };
        let (upper, lower) = (upper_of(&cache_layer(slot)), cache_drive(slot));
        self.0.run_inside(|| Ok(hotcell_overlay::changes_content(&upper, lower.as_ref())))
    }

    pub(crate) fn has_failed(&self) -> Result<bool> {
        let has_failed = |drive| Ok::<_, anyhow::Error>(fs::exists(drive)? && has_failed(drive)?);
        self.0.run_inside(|| Ok(has_failed(SCRATCH)? || has_failed(DRIVE)?))
    }

    /// The space in use on a drive, including data that the kernel has not yet written back.
    pub(crate) fn used_bytes(&self, slot: Slot) -> u64 {
        let space = statvfs(self.0.path_from_host(mount_point_of(slot)));
        space.map_or(0, |space| (space.f_blocks - space.f_bfree) * space.f_frsize)
    }

    /// Unmounts everything, after which nothing can be read. Calling it twice is harmless.
    pub(crate) fn unmount(&self) -> Result<()> {
        self.0.run_inside(|| match fs::exists(SCRATCH)? {
            true => Ok(unmount(DIR, UnmountFlags::DETACH)?),
            false => Ok(()),
        })
    }
}

/// The kernel reports a failed write-back to no caller, so this reads ext4's error counters.
fn has_failed(drive: &str) -> Result<bool> {
    let device = fs::metadata(drive)?.dev();
    let device = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device)))?;
    let counts = Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default());
    let [errors, warnings] =
        ["errors_count", "warning_count"].map(|name| fs::read_to_string(counts.join(name)));
    Ok(errors?.trim() != "0" || warnings?.trim() != "0")
}
