//! The hot-attached drives, and the overlay that they make.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt, chown};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hotcell_protocol::{
    Access, Claim, DriveIdentity, ExportOptions, Slot, WORKSPACE_DIR, WORKSPACE_OWNER,
};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::sys;

const REPOSITORY: &str = "/run/hotcell/repository";
const DELTA: &str = "/run/hotcell/delta";
/// A read-only drive keeps its tree beside `lost+found`, not around it.
const REPOSITORY_TREE: &str = "/run/hotcell/repository/tree";
const DELTA_TREE: &str = "/run/hotcell/delta/tree";
/// The repository with its delta on top.
const BASE: &str = "/run/hotcell/base";
pub const DRIVE: &str = "/run/hotcell/drive";
const UPPER: &str = "/run/hotcell/drive/upper";
const WORK: &str = "/run/hotcell/drive/work";
const DISCARDED: &str = "/run/hotcell/drive/discarded";
const SWAP_PATIENCE: Duration = Duration::from_secs(30);

pub fn prepare() -> Result<()> {
    Ok([REPOSITORY, DELTA, BASE, DRIVE].into_iter().try_for_each(fs::create_dir)?)
}

#[derive(Clone)]
pub struct Workspace {
    /// In the order in which they were mounted.
    mounts: Vec<&'static str>,
    base: &'static str,
    /// Topmost first.
    layers: Vec<&'static Path>,
    read_only: bool,
}

impl Workspace {
    pub fn mount(claim: &Claim) -> Result<Self> {
        let mut workspace = Self {
            mounts: Vec::new(),
            base: REPOSITORY_TREE,
            layers: vec![Path::new(REPOSITORY_TREE)],
            read_only: claim.access == Access::ReadOnly,
        };
        workspace.mount_drive(Slot::Repository, claim.repository, REPOSITORY)?;
        if let Some(delta) = claim.delta {
            workspace.mount_drive(Slot::Delta, delta, DELTA)?;
            workspace.layers.insert(0, Path::new(DELTA_TREE));
            hotcell_overlay::mount_layers(&workspace.layers, Path::new(BASE))
                .context("cannot lay the delta on the repository")?;
            workspace.mounts.push(BASE);
            workspace.base = BASE;
        }
        workspace.mount_drive(Slot::Workspace, claim.workspace, DRIVE)?;
        // After a crash, even these may not have reached the drive.
        [UPPER, WORK].into_iter().try_for_each(fs::create_dir_all)?;
        if claim.access != Access::Inspect {
            workspace.mount_overlay()?;
            workspace.mounts.push(WORKSPACE_DIR);
        }
        Ok(workspace)
    }

    /// Throws every change away.
    pub fn reset(&self) -> Result<()> {
        // Detached, because a file may be on its way to the host, and root may have mounted there.
        while unmount(WORKSPACE_DIR, UnmountFlags::DETACH).is_ok() {}
        let discarded = Path::new(DISCARDED);
        // A full drive has no room for a new directory, so what is in this one goes first.
        for entry in fs::read_dir(UPPER)? {
            let path = entry?.path();
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
        // The old overlay may still hold the two directories, so the new one gets its own.
        fs::create_dir_all(discarded)?;
        for directory in [UPPER, WORK] {
            let name = fs::metadata(directory)?.ino().to_string();
            fs::rename(directory, discarded.join(name))?;
            fs::create_dir(directory)?;
        }
        let _ = fs::remove_dir_all(discarded);
        self.mount_overlay()
    }

    pub fn export(
        &self,
        options: &ExportOptions,
        target: &mut impl Write,
    ) -> Result<(), hotcell_overlay::Error> {
        hotcell_overlay::export(Path::new(UPPER), Path::new(self.base), options, target)
    }

    pub fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(File::open(DRIVE)?).context("cannot flush the workspace drive")
    }

    pub fn unmount(self) -> Result<()> {
        self.mounts.iter().rev().try_for_each(|&target| {
            unmount(target, UnmountFlags::empty())
                .with_context(|| format!("cannot unmount {target}"))
        })
    }

    fn mount_overlay(&self) -> Result<()> {
        chown(UPPER, Some(WORKSPACE_OWNER), Some(WORKSPACE_OWNER))?;
        let [upper, work, target] = [UPPER, WORK, WORKSPACE_DIR].map(Path::new);
        hotcell_overlay::mount_workspace(&self.layers, upper, work, target, self.read_only)
            .context("cannot mount the workspace")
    }

    fn mount_drive(
        &mut self,
        slot: Slot,
        drive: DriveIdentity,
        target: &'static str,
    ) -> Result<()> {
        mount_drive(slot, drive, Path::new(target))?;
        self.mounts.push(target);
        Ok(())
    }
}

pub fn mount_drive(slot: Slot, drive: DriveIdentity, target: &Path) -> Result<()> {
    await_drive(slot, drive)?;
    // A sparse drive reads as zeros, so its inode tables need no clearing. Nobody needs its
    // writes on the host's disk, so it needs no barriers either.
    let (access, options) = match slot.is_writable() {
        true => (MountFlags::empty(), c"noinit_itable,nobarrier,no_prefetch_block_bitmaps"),
        false => (MountFlags::RDONLY, c"noblock_validity,no_prefetch_block_bitmaps"),
    };
    mount(slot.device(), target, "ext4", access | MountFlags::NOATIME, options)
        .with_context(|| format!("cannot mount the {} drive", slot.name()))
}

/// The guest learns of a swapped drive some time after the host has swapped it, and keeps what it
/// had cached of the old one. Drives of equal size differ only by their UUID.
fn await_drive(slot: Slot, expected: DriveIdentity) -> Result<()> {
    let mut device = File::open(slot.device())?;
    let deadline = Instant::now() + SWAP_PATIENCE;
    while Instant::now() < deadline {
        if device.seek(SeekFrom::End(0))? == expected.bytes {
            sys::drop_block_cache(&device)?;
            // One block is enough; reading ahead would fetch many.
            rustix::fs::fadvise(&device, 0, None, rustix::fs::Advice::Random)?;
            let mut uuid = [0; 16];
            device.read_exact_at(&mut uuid, DriveIdentity::UUID_OFFSET)?;
            if uuid == expected.uuid {
                return Ok(());
            }
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    bail!("the {} drive did not arrive", slot.name())
}

/// Whether the filesystem of `path` is so full that writes have probably failed.
pub fn is_full(path: &str) -> bool {
    const SLACK_BYTES: u64 = 16 << 20;
    rustix::fs::statvfs(path).is_ok_and(|space| {
        let slack = (space.f_blocks * space.f_frsize / 32).min(SLACK_BYTES);
        space.f_bavail * space.f_frsize < slack || space.f_favail == 0
    })
}
