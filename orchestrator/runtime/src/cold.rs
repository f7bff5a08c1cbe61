//! A cold start boots a new guest on copies of a checkpoint's drives. The guest has all the files
//! of the old one but none of its processes, and may run on another CPU or kernel.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use hotcell_protocol::{Access, DriveIdentity, Slot};

use crate::drive::Drive;
use crate::seal::Sealed;
use crate::vm::drive_file;
use crate::{
    Attachment, Cell, Checkpoint, Container, DriveRate, Machine, OciRuntime, Runtime, Service, Vm,
    blocking,
};

/// The settings of a cold start that cannot be read from the drives.
#[derive(Clone, Copy)]
pub struct ColdStart {
    /// `None` for a microVM. This must match the saved guest, because the host mounts a container's
    /// drives and must never mount those that a VM wrote.
    pub oci: Option<OciRuntime>,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub max_processes: u32,
    pub drive_rate: DriveRate,
    pub workspace: DriveIdentity,
}

impl Cell {
    /// Starts a guest, which the caller then claims with [`Checkpoint::attachment`]. The checkpoint
    /// is not changed.
    pub async fn start_cold(
        runtime: &Arc<Runtime>,
        checkpoint: &Checkpoint,
        start: ColdStart,
    ) -> Result<Self> {
        let saved = checkpoint.clone();
        let machine =
            blocking(move || saved.sync_drives().and_then(|_| saved.machine(start))).await?;
        if let Some(oci) = start.oci {
            let container = Container::start_cold(runtime, oci, &machine, start, checkpoint);
            return Ok(Self::Container(container.await?.into()));
        }
        let scratch = File::open(checkpoint.dir.join(drive_file(Slot::Scratch)))?;
        let mut vm = Vm::boot_on(runtime, &machine, Some(scratch)).await?;
        match vm.copy_workspace_of(checkpoint, start.workspace).await {
            Ok(()) => Ok(Self::Vm(vm.into())),
            Err(error) => {
                vm.destroy().await;
                Err(error)
            }
        }
    }
}

impl Checkpoint {
    /// Returns the attachment that the saved guest was claimed with, and the drive of each cache
    /// slot.
    pub fn attachment(&self, access: Access) -> Result<(Attachment, Vec<Option<Drive>>)> {
        let repository = Drive::open(&self.dir.join(drive_file(Slot::Repository)))?;
        let caches = Slot::CACHES.map(|slot| self.drive(slot));
        let caches = caches.into_iter().collect::<Result<Vec<_>>>()?;
        let attachment = Attachment {
            delta: self.drive(Slot::Delta)?,
            caches: caches.iter().map(|drive| Some(drive.as_ref()?.path.clone())).collect(),
            ..Attachment::of(repository, access)
        };
        Ok((attachment, caches))
    }

    /// A slot that is not in use has no file, or an empty one.
    fn drive(&self, slot: Slot) -> Result<Option<Drive>> {
        let path = self.dir.join(drive_file(slot));
        let is_used = path.metadata().is_ok_and(|file| file.len() > 0);
        is_used.then(|| Drive::open(&path)).transpose()
    }

    /// The digests stay empty. The images were verified for the first guest, and no template
    /// snapshot is taken of this machine.
    fn machine(&self, start: ColdStart) -> Result<Machine> {
        let image = |slot| Sealed { path: self.dir.join(drive_file(slot)), digest: String::new() };
        Ok(Machine {
            vcpus: start.vcpus,
            memory_mib: start.memory_mib,
            scratch_bytes: self.dir.join(drive_file(Slot::Scratch)).metadata()?.len(),
            root_image: image(Slot::Root),
            steps_image: self.drive(Slot::Steps)?.map(|_| image(Slot::Steps)),
            service: Service::default(),
            working_set: Default::default(),
            owner: String::new(),
            drive_rate: start.drive_rate,
            is_for_build: false,
        })
    }
}
