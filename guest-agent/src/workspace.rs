//! Mounts the hot-attached drives, and the workspace overlay on top of them.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use hotcell_overlay::HiddenPaths;
use hotcell_protocol::{Access, Claim, DriveIdentity, Slot, WORKSPACE_DIR};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::sys;

const REPOSITORY: &str = "/run/hotcell/repository";
const DELTA: &str = "/run/hotcell/delta";
/// A read-only drive has its tree in a subdirectory, which keeps `lost+found` out of the tree.
const REPOSITORY_TREE: &str = "/run/hotcell/repository/tree";
const DELTA_TREE: &str = "/run/hotcell/delta/tree";
/// The repository with its delta on top.
const BASE: &str = "/run/hotcell/base";
pub const DRIVE: &str = "/run/hotcell/drive";
const UPPER: &str = "/run/hotcell/drive/upper";
const WORK: &str = "/run/hotcell/drive/work";
const DISCARDED: &str = "/run/hotcell/drive/discarded";
/// An overlay of the base in which the files that a reset restored have new modification times. Its
/// upper directory exists from the first such reset on.
const RETIMED: &str = "/run/hotcell/retimed";
const RETIMED_UPPER: &str = "/run/hotcell/drive/times/upper";
const RETIMED_WORK: &str = "/run/hotcell/drive/times/work";
const DIRECTORIES_READ_AHEAD: usize = 16;
const ENTRIES_READ_AHEAD: usize = 256;
const SWAP_TIMEOUT: Duration = Duration::from_secs(30);

static DIRECTORY: OnceLock<String> = OnceLock::new();

pub fn directory() -> &'static str {
    DIRECTORY.get().map_or(WORKSPACE_DIR, String::as_str)
}

/// Moves the workspace of the coming claim to `path`. In a container, the host mounts it there.
pub fn place(path: String, premounted: &mut Mounts) -> Result<()> {
    premounted.unmount_after(2)?;
    let has_symlink = Path::new(&path).ancestors().any(Path::is_symlink);
    ensure!(
        !has_symlink && fs::create_dir_all(&path).is_ok(),
        "the workspace cannot be at {path}, as a file or a symlink is in the way; choose another path"
    );
    DIRECTORY.set(path).map_err(|_| anyhow::anyhow!("the workspace has its place already"))
}

/// Gives `path` to the owner of the workspace, who is the template's user.
pub fn give_to_owner(path: &Path) -> std::io::Result<()> {
    copy_owner(Path::new(directory()), path)
}

fn copy_owner(from: &Path, to: &Path) -> std::io::Result<()> {
    let owner_of = |path| fs::metadata(path).map(|found| (found.uid(), found.gid()));
    match owner_of(from)? {
        owner if owner == owner_of(to)? => Ok(()),
        (uid, gid) => chown(to, Some(uid), Some(gid)),
    }
}

pub fn prepare() -> Result<()> {
    Ok([REPOSITORY, DELTA, BASE, DRIVE, RETIMED].into_iter().try_for_each(fs::create_dir)?)
}

/// The workspace's mounts, in the order in which they were made. A pooled guest makes some of them
/// before its claim.
#[derive(Clone, Default)]
pub struct Mounts {
    targets: Vec<&'static str>,
    repository: Option<DriveIdentity>,
}

#[derive(Clone)]
pub struct Workspace {
    pub mounts: Mounts,
    base: &'static str,
    /// The lower layers of the overlay, topmost first.
    layers: Vec<&'static Path>,
    read_only: bool,
}

impl Mounts {
    /// Mounts a writable workspace on `repository` with no delta, so that such a claim need not.
    pub fn premount(&mut self, repository: DriveIdentity) -> Result<()> {
        ensure!(self.targets == [DRIVE], "the guest does not stand by");
        self.add_repository(repository)?;
        self.add(directory(), || mount_overlay(&[Path::new(REPOSITORY_TREE)], false))?;
        read_ahead();
        Ok(())
    }

    /// Unmounts everything but the workspace drive, and empties that drive.
    pub fn stand_by(&mut self) -> Result<()> {
        self.unmount_after(1)?;
        for directory in [UPPER, WORK] {
            fs::remove_dir_all(directory)?;
            fs::create_dir(directory)?;
        }
        Ok(())
    }

    pub fn unmount(&mut self) -> Result<()> {
        self.unmount_after(0)
    }

    fn unmount_after(&mut self, kept: usize) -> Result<()> {
        for target in self.targets.drain(kept.min(self.targets.len())..).rev() {
            unmount(target, UnmountFlags::empty())
                .with_context(|| format!("cannot unmount {target}"))?;
        }
        self.repository.take_if(|_| !self.targets.contains(&REPOSITORY));
        Ok(())
    }

    fn add(&mut self, target: &'static str, mount: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.targets.contains(&target) {
            mount()?;
            self.targets.push(target);
        }
        Ok(())
    }

    fn add_repository(&mut self, drive: DriveIdentity) -> Result<()> {
        ensure!(*self.repository.get_or_insert(drive) == drive, "another repository is mounted");
        self.add(REPOSITORY, || mount_drive(Slot::Repository, drive, Path::new(REPOSITORY)))
    }
}

impl Workspace {
    pub fn mount(claim: &Claim, mut mounts: Mounts) -> Result<Self> {
        mounts.add(DRIVE, || {
            mount_drive(Slot::Workspace, claim.workspace, Path::new(DRIVE))?;
            // After a crash, the drive may lack even these directories.
            Ok([UPPER, WORK].into_iter().try_for_each(fs::create_dir_all)?)
        })?;
        mounts.add_repository(claim.repository)?;
        if claim.delta.is_some() || claim.access != Access::ReadWrite {
            mounts.unmount_after(2)?;
        }
        let (mut base, mut layers) = (REPOSITORY_TREE, vec![Path::new(REPOSITORY_TREE)]);
        if let Some(delta) = claim.delta {
            mounts.add(DELTA, || mount_drive(Slot::Delta, delta, Path::new(DELTA)))?;
            layers.insert(0, Path::new(DELTA_TREE));
            mounts.add(BASE, || {
                hotcell_overlay::mount_layers(&layers, Path::new(BASE))
                    .context("cannot lay the delta on the repository")
            })?;
            base = BASE;
        }
        let read_only = claim.access == Access::ReadOnly;
        if claim.access != Access::Inspect {
            if Path::new(RETIMED_UPPER).exists() {
                mounts.add(RETIMED, || mount_retimed(&layers))?;
            }
            mounts.add(directory(), || mount_overlay(&layers, read_only))?;
        }
        Ok(Self { mounts, base, layers, read_only })
    }

    /// Discards every change to the workspace.
    pub fn reset(&self) -> Result<()> {
        // The unmount is lazy because a file may still be streaming to the host. It repeats because
        // a root command may have mounted over the workspace.
        while unmount(directory(), UnmountFlags::DETACH).is_ok() {}
        let hidden = HiddenPaths::find(Path::new(UPPER), Path::new(self.base));
        let discarded = Path::new(DISCARDED);
        // The files are removed first, because a full drive has no room for a new directory.
        for entry in fs::read_dir(UPPER)? {
            let path = entry?.path();
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
        // The old overlay may still hold both directories, so the new overlay gets new ones.
        fs::create_dir_all(discarded)?;
        for directory in [UPPER, WORK] {
            let name = fs::metadata(directory)?.ino().to_string();
            fs::rename(directory, discarded.join(name))?;
            fs::create_dir(directory)?;
        }
        let _ = fs::remove_dir_all(discarded);
        let retimed = hidden.map_err(Into::into).and_then(|hidden| self.retime(&hidden));
        mount_overlay(&self.layers, self.read_only).and(retimed)
    }

    /// Gives the restored files the current time. Build outputs outside the workspace survive a
    /// reset, and would otherwise look up to date.
    fn retime(&self, hidden: &HiddenPaths) -> Result<()> {
        if hidden.is_empty() {
            return Ok(());
        } else if !is_retimed() {
            mount_retimed(&self.layers)?;
        }
        // The wait reaches the next second, because some tools compare whole seconds, plus one
        // tick, because file times lag the clock.
        let later = Duration::new(hidden.changed_at.max(0).cast_unsigned() + 1, 10_000_000);
        if let Ok(wait) = (UNIX_EPOCH + later).duration_since(SystemTime::now()) {
            std::thread::sleep(wait.min(Duration::from_millis(1010)));
        }
        hidden.touch_in(Path::new(RETIMED)).context("cannot renew the times of restored files")
    }

    /// The upper directory, and the base that it is compared with.
    pub fn sides(&self) -> (PathBuf, PathBuf) {
        (UPPER.into(), self.base.into())
    }
}

/// Lists the topmost directories, so that a task finds their blocks in the page cache.
fn read_ahead() {
    let mut pending = VecDeque::from([PathBuf::from(REPOSITORY_TREE)]);
    for _ in 0..DIRECTORIES_READ_AHEAD {
        let Some(directory) = pending.pop_front() else { return };
        let entries =
            fs::read_dir(directory).into_iter().flatten().take(ENTRIES_READ_AHEAD).flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        pending.extend(directories.map(|entry| entry.path()));
    }
}

fn mount_overlay(layers: &[&Path], read_only: bool) -> Result<()> {
    copy_owner(Path::new(REPOSITORY_TREE), Path::new(UPPER))?;
    let [upper, work, target, retimed] = [UPPER, WORK, directory(), RETIMED].map(Path::new);
    let has_delta = layers.len() > 1;
    let layers = if is_retimed() { &[retimed] } else { layers };
    hotcell_overlay::mount_workspace(layers, upper, work, target, read_only)
        .context("cannot mount the workspace")?;
    if has_delta && !read_only {
        hotcell_overlay::copy_up_mapped_files(Path::new(DELTA), target)?;
    }
    Ok(())
}

fn mount_retimed(layers: &[&Path]) -> Result<()> {
    let [upper, work, target] = [RETIMED_UPPER, RETIMED_WORK, RETIMED].map(Path::new);
    [work, upper].into_iter().try_for_each(fs::create_dir_all)?;
    hotcell_overlay::mount_times(layers, upper, work, target)
        .context("cannot mount the times of restored files")
}

fn is_retimed() -> bool {
    const OVERLAYFS_MAGIC: rustix::fs::FsWord = 0x794c_7630;
    rustix::fs::statfs(RETIMED).is_ok_and(|found| found.f_type == OVERLAYFS_MAGIC)
}

pub fn mount_drive(slot: Slot, drive: DriveIdentity, target: &Path) -> Result<()> {
    await_drive(slot, drive)?;
    // A sparse drive reads as zeros, so its inode tables need no clearing.
    let (access, options) = match slot.is_writable() {
        true => (MountFlags::empty(), c"discard,noinit_itable,no_prefetch_block_bitmaps"),
        false => (MountFlags::RDONLY, c"noblock_validity,no_prefetch_block_bitmaps"),
    };
    mount(slot.device(), target, "ext4", access | MountFlags::NOATIME, options)
        .with_context(|| format!("cannot mount the {} drive", slot.name()))
}

/// Waits until `slot` holds the expected drive. The guest sees a swap some time after the host has
/// made it, and still has cached blocks of the old drive. Drives of equal size differ only by UUID.
fn await_drive(slot: Slot, expected: DriveIdentity) -> Result<()> {
    let mut device = File::open(slot.device())?;
    let deadline = Instant::now() + SWAP_TIMEOUT;
    while Instant::now() < deadline {
        if device.seek(SeekFrom::End(0))? == expected.bytes {
            sys::drop_block_cache(&device)?;
            // Only one block is needed, so read-ahead is turned off.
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

/// Returns whether the filesystem of `path` is so full that writes have probably failed.
pub fn is_full(path: &str) -> bool {
    const SLACK_BYTES: u64 = 16 << 20;
    rustix::fs::statvfs(path).is_ok_and(|space| {
        let slack = (space.f_blocks * space.f_frsize / 32).min(SLACK_BYTES);
        space.f_bavail * space.f_frsize < slack || space.f_favail == 0
    })
}
