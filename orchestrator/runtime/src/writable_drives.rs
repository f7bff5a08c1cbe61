//! The two drives that a guest writes, scratch and workspace. The host measures them, and can keep
//! them after the guest has ended.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hotcell_protocol::Slot;

use crate::jail::Jail;
use crate::vm::drive_file;
use crate::warden::hard_link;
use crate::{Checkpoint, ContainerDrives, remove_path};

pub(crate) const WRITABLE: [Slot; 2] = [Slot::Scratch, Slot::Workspace];
const UNMOUNT_TIMEOUT: Duration = Duration::from_mins(2);

/// A handle on a guest's writable drives. Its methods block.
#[derive(Clone)]
pub struct WritableDrives {
    pub(crate) jail: Jail,
    /// `None` for a VM.
    pub(crate) container: Option<ContainerDrives>,
}

impl WritableDrives {
    /// Returns the disk space that the drives take now, and what they will take after write-back.
    pub fn bytes(&self) -> (u64, u64) {
        WRITABLE.into_iter().fold((0, 0), |(now, soon), slot| {
            let used = self.container.as_ref().map_or(0, |container| container.used_bytes(slot));
            let image = fs::metadata(self.jail.dir().join(drive_file(slot)));
            let on_disk = image.map_or(0, |image| image.blocks() * 512);
            (now + on_disk, soon + on_disk.max(used))
        })
    }

    /// Whether a write to a container's drives has failed. A VM's agent reports such failures
    /// itself.
    pub fn have_failed(&self) -> Result<bool> {
        self.container.as_ref().map_or(Ok(false), ContainerDrives::has_failed)
    }

    /// Hard-links every drive into `target`, durably. The guest keeps writing the same files, so
    /// however it ends, `target` is a checkpoint of its files without memory.
    pub fn link_as(&self, target: &Checkpoint) -> Result<()> {
        let link = || {
            fs::create_dir_all(&target.dir)?;
            for slot in Slot::ALL {
                let source = self.jail.dir().join(drive_file(slot));
                if source.exists() || slot == Slot::Root {
                    hard_link(source, target.dir.join(drive_file(slot)))?;
                }
            }
            target.sync()
        };
        link().inspect_err(|_| _ = remove_path(&target.dir)).context("cannot keep the drives")
    }

    /// Kills the guest, and frees its drives unless a checkpoint has them too.
    pub fn release(&self) -> Result<()> {
        self.jail.stop()?;
        self.container.iter().try_for_each(ContainerDrives::unmount)?;
        WRITABLE.into_iter().try_for_each(|slot| {
            remove_path(&self.jail.root().join(drive_file(slot)))?;
            remove_path(&self.jail.dir().join(drive_file(slot)))
        })
    }
}

impl Checkpoint {
    /// When its guest last wrote to its drives. `None` if they are not on this host.
    pub fn last_write(&self) -> Option<std::time::SystemTime> {
        let modified = |slot| fs::metadata(self.dir.join(drive_file(slot)))?.modified();
        WRITABLE.into_iter().flat_map(modified).max()
    }

    /// Waits until a killed guest's drives are unmounted, syncs them, and returns their size on
    /// disk.
    pub fn sync_drives(&self) -> Result<u64> {
        let deadline = Instant::now() + UNMOUNT_TIMEOUT;
        for slot in WRITABLE {
            let drive = File::open(self.dir.join(drive_file(slot)))?;
            // A container's loop device holds this lock until the kernel has written its last block.
            while let Err(TryLockError::WouldBlock) = drive.try_lock() {
                ensure!(Instant::now() < deadline, "the {} drive stays mounted", slot.name());
                std::thread::sleep(Duration::from_millis(5));
            }
            drive.sync_all()?;
        }
        Ok(self.drive_bytes())
    }

    /// The disk space of the drives, without those of the template and the caches, which are
    /// accounted for elsewhere.
    pub(crate) fn drive_bytes(&self) -> u64 {
        let own = WRITABLE.into_iter().chain([Slot::Repository, Slot::Delta]);
        own.flat_map(|slot| fs::metadata(self.dir.join(drive_file(slot))))
            .map(|drive| drive.blocks() * 512)
            .sum()
    }
}
