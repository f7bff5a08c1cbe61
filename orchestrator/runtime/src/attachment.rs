//! Attaches a task's drives to a VM. As much as possible is attached and mounted while the VM waits
//! in the pool, so that the task does not wait for it.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotcell_api::Code;
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{
    Access, Claim, DriveIdentity, Provisions, Reply, Request, Slot, WORKSPACE_DIR,
};
use tokio::time::timeout;

use crate::drive::{Drive, copy_sparse};
use crate::firecracker::types::PartialDrive;
use crate::vm::{START_TIMEOUT, drive_file, renewal};
use crate::{Checkpoint, Vm, blocking, escape_for_message, expect_done};

/// The read-only drives of a claim, and what the guest may do with the workspace.
#[derive(Debug, Clone)]
pub struct Attachment {
    pub repository: Drive,
    pub delta: Option<Drive>,
    pub access: Access,
    /// One item for each cache in `provisions`: its drive, or `None` if the cache is still empty.
    pub caches: Vec<Option<PathBuf>>,
    pub provisions: Option<Provisions>,
    /// Where the guest sees the workspace.
    pub path: String,
}

impl Attachment {
    pub fn of(repository: Drive, access: Access) -> Self {
        let path = WORKSPACE_DIR.into();
        Self { repository, delta: None, access, caches: Vec::new(), provisions: None, path }
    }

    /// Tells the agent where the workspace is, unless that is the usual place.
    pub(crate) async fn place(&self, link: &Link) -> Result<()> {
        if self.path == WORKSPACE_DIR {
            return Ok(());
        }
        let call = link.call(Request::PlaceWorkspace(self.path.clone()));
        match call.reply().await? {
            Reply::Refused(reason) => {
                Err(Code::InvalidRequest.because(escape_for_message(&reason)).into())
            }
            _ => expect_done(&call).await,
        }
    }
}

/// The drives that have been prepared for a VM's next claim.
#[derive(Default)]
pub(crate) struct PreparedDrives {
    /// The workspace drive, once its file is in the jail's directory.
    workspace: Option<DriveIdentity>,
    /// Whether the guest has already mounted `workspace`, and `expected` if there is one.
    is_mounted: bool,
    /// A repository that was mounted ahead. The guest could have read it, so it never gets another.
    premounted: Option<Drive>,
}

impl Vm {
    /// Prepares a blank workspace drive of this size for the next claim, unless one is ready.
    pub async fn prepare_workspace(&mut self, bytes: u64) -> Result<DriveIdentity> {
        if let Some(ready) = self.drives.workspace.filter(|ready| ready.bytes == bytes) {
            return Ok(ready);
        }
        self.unmount().await?;
        let (runtime, jail) = (self.runtime().clone(), self.jail.clone());
        let format = move || {
            let file = jail.create_file(&drive_file(Slot::Workspace))?;
            runtime.blanks.format(&file, bytes)
        };
        Ok(*self.drives.workspace.insert(blocking(format).await?))
    }

    /// Stops `other` and takes its workspace drive for the next claim. The host reads no byte of it.
    pub async fn take_workspace_of(&mut self, other: &Self, drive: DriveIdentity) -> Result<()> {
        self.unmount().await?;
        let (from, to) = (other.jail.clone(), self.jail.clone());
        blocking(move || {
            from.stop()?;
            let name = drive_file(Slot::Workspace);
            // The old jail keeps its link too, so a new daemon can start over if this one dies now.
            to.link_into_dir(&from.dir().join(&name), &name)?;
            to.chown_to_guest(&File::open(to.dir().join(&name))?)
        })
        .await
        .context("cannot move the workspace drive")?;
        self.drives.workspace = Some(drive);
        Ok(())
    }

    /// Takes a copy of a checkpoint's workspace drive for the next claim.
    pub async fn copy_workspace_of(
        &mut self,
        checkpoint: &Checkpoint,
        drive: DriveIdentity,
    ) -> Result<()> {
        self.unmount().await?;
        let (name, jail) = (drive_file(Slot::Workspace), self.jail.clone());
        let source = checkpoint.dir.join(&name);
        blocking(move || copy_sparse(&File::open(source)?, &jail.create_file(&name)?))
            .await
            .context("cannot copy the workspace drive")?;
        self.drives.workspace = Some(drive);
        Ok(())
    }

    /// Mounts a repository ahead of the claim that is likely to need it. From then on, the VM can
    /// be claimed only for that repository.
    pub async fn premount(&mut self, repository: Drive) -> Result<()> {
        let repository = self.drives.premounted.insert(repository).clone();
        self.attach(Slot::Repository, &repository.path).await?;
        self.request_done(Request::Premount(repository.identity)).await
    }

    pub fn premounted(&self) -> Option<&Drive> {
        self.drives.premounted.as_ref()
    }

    /// Hot-attaches the drives and sends the claim. Requests may follow before its reply.
    pub async fn claim(&mut self, attachment: &Attachment) -> Result<Call> {
        let PreparedDrives { workspace, is_mounted, premounted } = std::mem::take(&mut self.drives);
        let workspace = workspace.context("the VM has no workspace drive")?;
        let Attachment { repository, delta, .. } = attachment;
        ensure!(
            premounted.as_ref().is_none_or(|premounted| premounted == repository),
            "the VM has seen another repository"
        );
        let workspace_path = self.jail.dir().join(drive_file(Slot::Workspace));
        let drives = [
            (Slot::Repository, (premounted.is_none() || !is_mounted).then_some(&repository.path)),
            (Slot::Delta, delta.as_ref().map(|delta| &delta.path)),
            (Slot::Workspace, (!is_mounted).then_some(&workspace_path)),
        ];
        let caches = Slot::CACHES.into_iter().zip(attachment.caches.iter().map(Option::as_ref));
        for (slot, path) in drives.into_iter().chain(caches).collect::<Vec<_>>() {
            if let Some(path) = path {
                self.attach(slot, path).await?;
            }
        }
        attachment.place(&self.link).await?;
        Ok(self.link.call(Request::Claim(Box::new(Claim {
            renewal: renewal(true)?,
            repository: repository.identity,
            delta: delta.as_ref().map(|delta| delta.identity),
            workspace,
            access: attachment.access,
            provisions: attachment.provisions.clone(),
        }))))
    }

    /// Ends the rehearsal's claim. The guest empties the `workspace` drive, and keeps it mounted
    /// for the real claim.
    pub(crate) async fn stand_by(&mut self, workspace: DriveIdentity) -> Result<()> {
        self.drives =
            PreparedDrives { workspace: Some(workspace), is_mounted: true, premounted: None };
        expect_done(&self.link.call(Request::StandBy)).await
    }

    /// Makes the guest unmount its workspace, since a drive must not be swapped while it is
    /// mounted.
    pub(crate) async fn unmount(&mut self) -> Result<()> {
        if self.drives.is_mounted {
            self.request_done(Request::Unmount).await?;
            (self.drives.workspace, self.drives.is_mounted) = (None, false);
        }
        Ok(())
    }

    /// Sends a request to the agent, and waits until it is done.
    pub(crate) async fn request_done(&self, request: Request) -> Result<()> {
        let call = self.link.call(request);
        timeout(START_TIMEOUT, expect_done(&call)).await.context("the guest does not answer")?
    }

    /// Swaps the file behind a slot. Each slot has a fixed file name, so a snapshot records the
    /// same path whatever was attached.
    async fn attach(&self, slot: Slot, path: &Path) -> Result<()> {
        self.jail.link_into_both(path, &drive_file(slot))?;
        let drive = PartialDrive { drive_id: slot.name(), path_on_host: drive_file(slot) };
        self.api.lock().await.send(drive).await
    }
}
