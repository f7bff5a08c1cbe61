//! Builds a container's filesystem on the host, with the same mounts that the agent makes in a
//! microVM.

use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotcell_protocol::container::{AGENT_FILE, LINK_DIR, LINK_OWNER};
use hotcell_protocol::{Access, DriveIdentity, SECRETS_DIR, Slot};
use rustix::fs::syncfs;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use super::images::mount_writable;
use super::owners;
use super::staging::{DIR, Ids, ROOT, ROOT_IDS, Staging, clone_mount};
use crate::drive::copy_sparse;
use crate::vm::drive_file;
use crate::warden::{self, Request};
use crate::writable_drives::WRITABLE;
use crate::{Attachment, Checkpoint, Machine, Runtime};

/// The names of directories in the staging directory.
pub const LINK: &str = "link";
pub const SCRATCH: &str = "scratch";
pub const DRIVE: &str = "drive";
pub const STEPS: &str = "steps";
pub const WORKSPACE: &str = "workspace";
const WORK: &str = "work";
const BASE: &str = "base";
const REPOSITORY_TREE: &str = "repository/tree";

/// A directory in the staging directory that is bind-mounted at `path` in the container.
pub struct BindMount {
    pub name: &'static str,
    pub path: String,
    pub is_read_only: bool,
}

impl Staging {
    /// Mounts everything that does not depend on the task. The scratch drive must be mounted
    /// already.
    pub fn mount_root(&self, runtime: &Runtime, machine: &Machine) -> Result<Vec<BindMount>> {
        let mut layers = Vec::new();
        for (image, slot, name) in [
            (machine.steps_image.as_ref(), Slot::Steps, STEPS),
            (Some(&machine.root_image), Slot::Root, "template"),
        ] {
            if let Some(image) = image {
                layers.push(self.mount_image(runtime, &image.path, slot, name)?);
            }
        }
        self.overlay(&layers, SCRATCH, ROOT, ROOT_IDS, false)
            .context("cannot mount the root overlay")?;

        let link = self.directory(LINK, LINK_OWNER)?;
        fs::set_permissions(&link, Permissions::from_mode(0o700))?;
        File::create(link.join(AGENT_FILE))?;
        mount_bind(&runtime.agent, link.join(AGENT_FILE))?;
        mount_remount(
            link.join(AGENT_FILE),
            MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID,
            "",
        )?;
        // Without a mount of its own here, gVisor would keep /tmp in memory.
        self.attach(&clone_mount(self.find_in_root("/tmp", ROOT_IDS)?, ".")?, "tmp")?;
        let tmp = BindMount { name: "tmp", path: "/tmp".into(), is_read_only: false };
        Ok(vec![tmp, self.add_bind_mount(LINK, LINK_DIR, ROOT_IDS, false)?])
    }

    /// Formats and mounts a blank drive, replacing any that the slot has.
    pub fn mount_blank(&self, runtime: &Runtime, slot: Slot, bytes: u64) -> Result<DriveIdentity> {
        let name = mount_point_of(slot);
        let _ = unmount(name, UnmountFlags::DETACH);
        let file = self.jail.create_file(&drive_file(slot))?;
        let identity = runtime.blanks.format(&file, bytes)?;
        self.attach(&mount_writable(&file)?, name).map(|_| identity)
    }

    /// Mounts copies of a saved container's drives. That is safe because only the host's kernel has
    /// written them.
    pub fn mount_copies(&self, saved: &Checkpoint) -> Result<()> {
        WRITABLE.into_iter().try_for_each(|slot| {
            let file = self.jail.create_file(&drive_file(slot))?;
            copy_sparse(&File::open(saved.dir.join(drive_file(slot)))?, &file)?;
            let top = self.attach(&mount_writable(&file)?, mount_point_of(slot))?;
            // No container can reach the overlay's work directory, so its owner is still the first
            // id of the earlier container's range.
            let earlier = fs::metadata(top.join(WORK))?.uid();
            owners::shift(&top, earlier, self.jail.uid()).context("cannot hand the files over")
        })
    }

    /// Mounts a read-only image, and links it into the jail's directory for checkpoints to find.
    fn mount_image(
        &self,
        runtime: &Runtime,
        path: &Path,
        slot: Slot,
        name: &str,
    ) -> Result<PathBuf> {
        self.jail.link_into_dir(path, &drive_file(slot))?;
        self.attach_image(&runtime.images, path, name)
    }

    pub fn mount_claim(
        &self,
        runtime: &Runtime,
        attachment: &Attachment,
    ) -> Result<Vec<BindMount>> {
        let image = |path: &Path, slot: Slot| self.mount_image(runtime, path, slot, slot.name());
        let repository = image(&attachment.repository.path, Slot::Repository)?.join("tree");
        if let Some(delta) = &attachment.delta {
            let delta = image(&delta.path, Slot::Delta)?.join("tree");
            self.attach_overlay(&[delta, repository.clone()], None, BASE, true)
                .context("cannot lay the delta on the repository")?;
        }
        let provisions = attachment.provisions.clone().unwrap_or_default();
        let owner = self.owner_of(&repository)?;
        // The mount points of caches go in a lower layer, so that they do not appear in the diff.
        let mount_points = self.directory_of("places", owner)?;
        let inside = provisions
            .caches
            .iter()
            .flat_map(|cache| Path::new(&cache.path).strip_prefix(&attachment.path));
        for mount_point in inside.flat_map(Path::ancestors) {
            self.directory_of(mount_points.join(mount_point), owner)?;
        }
        let is_read_only = attachment.access != Access::ReadWrite;
        self.overlay(&[base(), mount_points], DRIVE, WORKSPACE, owner, is_read_only)
            .context("cannot mount the workspace")?;
        if attachment.delta.is_some() && !is_read_only {
            hotcell_overlay::copy_up_mapped_files(Path::new("delta"), Path::new(WORKSPACE))?;
        }
        let mut bind_mounts =
            vec![self.add_bind_mount(WORKSPACE, &attachment.path, ROOT_IDS, is_read_only)?];

        for ((slot, cache), drive) in
            Slot::CACHES.into_iter().zip(&provisions.caches).zip(&attachment.caches)
        {
            let name = cache_drive(slot);
            let top = match drive {
                Some(path) => self.mount_image(runtime, path, slot, &name)?,
                None => self.directory(name, 0)?,
            };
            let lower = if cache.volume.is_some() { top.join("tree") } else { top.clone() };
            let is_read_only = cache.volume == Some(Access::ReadOnly);
            self.overlay(&[lower], &cache_layer(slot), slot.name(), owner, is_read_only)
                .context("cannot mount a cache or a volume")?;
            if cache.volume == Some(Access::ReadWrite) {
                hotcell_overlay::copy_up_mapped_files(&top, Path::new(slot.name()))?;
            }
            bind_mounts.push(self.add_bind_mount(slot.name(), &cache.path, owner, is_read_only)?);
        }
        // Secrets are mounted last, so that no other mount can cover them or expose them elsewhere.
        if !provisions.secrets.is_empty() {
            let directory = self.attach_tmpfs("secrets", MountFlags::NOEXEC, "555", "1m")?;
            provisions
                .secrets
                .iter()
                .try_for_each(|(name, value)| fs::write(directory.join(name), value))?;
            mount_remount(
                directory,
                MountFlags::RDONLY | MountFlags::NOEXEC | MountFlags::NODEV | MountFlags::NOSUID,
                "",
            )?;
            bind_mounts.push(self.add_bind_mount("secrets", SECRETS_DIR, ROOT_IDS, true)?);
        }
        Ok(bind_mounts)
    }

    /// Mounts an overlay at `name`. Writes to it go to the directory `upper` in `layer`.
    fn overlay(
        &self,
        lower: &[PathBuf],
        layer: &str,
        name: &str,
        owner: Ids,
        is_read_only: bool,
    ) -> Result<()> {
        let (upper, work) = (
            self.directory_of(upper_of(layer), owner)?,
            self.directory(Path::new(layer).join(WORK), 0)?,
        );
        self.attach_overlay(lower, Some([upper, work]), name, is_read_only)
    }

    fn add_bind_mount(
        &self,
        name: &'static str,
        path: &str,
        owner: Ids,
        is_read_only: bool,
    ) -> Result<BindMount> {
        self.bind_into_root(name, path, owner).map(|()| BindMount {
            name,
            path: path.into(),
            is_read_only,
        })
    }
}

/// Where a writable drive is mounted.
pub fn mount_point_of(slot: Slot) -> &'static str {
    if slot == Slot::Scratch { SCRATCH } else { DRIVE }
}

/// Lets flushes through to the host's disk, and sends the first.
pub fn make_durable() -> Result<()> {
    WRITABLE.map(mount_point_of).into_iter().try_for_each(|mount_point| {
        let drive = File::open(mount_point)?;
        warden::ask(&Request::EnableBarriers, &[drive.as_fd()])?;
        Ok(syncfs(drive)?)
    })
}

/// The directory with the workspace's original contents.
pub fn base() -> PathBuf {
    Path::new(DIR).join(if Path::new(BASE).exists() { BASE } else { REPOSITORY_TREE })
}

/// Where the read-only drive of a cache or a volume is mounted.
pub fn cache_drive(slot: Slot) -> String {
    format!("{}-drive", slot.name())
}

pub fn cache_layer(slot: Slot) -> String {
    format!("{DRIVE}/{}", slot.name())
}

pub fn upper_of(layer: &str) -> PathBuf {
    Path::new(layer).join("upper")
}
