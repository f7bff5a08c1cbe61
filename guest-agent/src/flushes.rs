//! Flushes what commands have written to the drives, and from there to the host's disk.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use hotcell_protocol::Slot;

use crate::{Platform, layer, workspace};

pub fn sync_drives(platform: Platform) -> Result<()> {
    match platform {
        Platform::MicroVm => {
            let [root, _] = layer::root_layers()?;
            for drive in [PathBuf::from(workspace::DRIVE), root] {
                rustix::fs::syncfs(File::open(drive)?).context("cannot flush a drive")?;
            }
        }
        // gVisor buffers writes in its own memory.
        Platform::Runsc => rustix::fs::sync(),
        // Under runc, writes go straight to the host's kernel.
        Platform::Runc => {}
    }
    Ok(())
}

/// Sets whether `fsync` in a microVM waits for the host's disk, a cost that only sandboxes need.
/// This works because the kernel sends no flush to a device that it believes has no write cache.
pub fn set_durable(is_durable: bool) -> Result<()> {
    let mode = if is_durable { "write back" } else { "write through" };
    Slot::ALL.into_iter().filter(|slot| slot.is_writable()).try_for_each(|slot| {
        let setting = slot.device().replace("/dev", "/sys/block") + "/queue/write_cache";
        fs::write(&setting, mode).with_context(|| format!("cannot set {setting}"))
    })
}
