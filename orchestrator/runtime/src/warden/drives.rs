//! The mounts of a container that only root can make: ext4, and an overlay that can rename
//! directories. Each goes back to the daemon detached, with `nodev` and `nosuid` locked.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotcell_overlay::WORKSPACE_OPTIONS;
use nix::sched::{CloneFlags, setns};
use rustix::fs::{AtFlags, Gid, Uid, chownat, fstat, major, minor};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, fsconfig_create, fsconfig_reconfigure,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, fspick,
};

use super::Ids;
use super::dock::Dock;
use crate::jail::sys;

#[derive(Default)]
pub struct Drives {
    dock: Dock,
}

impl Drives {
    pub fn mount(&self, image: &OwnedFd, is_writable: bool, ids: &Ids) -> Result<OwnedFd> {
        let (device, _open) = sys::attach_loop(image).context("cannot attach a loop device")?;
        let mount = mount_device(&device, is_writable)?;
        if is_writable {
            let (user, group) = (Uid::from_raw(ids.daemon), Gid::from_raw(ids.daemon));
            chownat(&mount, "", Some(user), Some(group), AtFlags::EMPTY_PATH)?;
        }
        self.dock.lock(|| Ok(mount))
    }

    pub fn share(&self, mount: &OwnedFd, users: &OwnedFd) -> Result<OwnedFd> {
        let mount = mount_device(&own_device_of(mount)?, false)?;
        sys::map_owners(&mount, users).context("cannot map the owners of an image")?;
        self.dock.lock(|| Ok(mount))
    }

    pub fn enable_barriers(mount: &OwnedFd) -> Result<()> {
        own_device_of(mount)?;
        let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
        let settings = fspick(mount, "", flags)?;
        fsconfig_set_flag(&settings, "barrier")?;
        Ok(fsconfig_reconfigure(&settings)?)
    }

    /// An overlay reads and writes its layers as root. So it may read only what is the daemon's or a
    /// guest's, and write only to a container's drive.
    pub fn overlay(
        &self,
        namespace: &OwnedFd,
        layers: &[OwnedFd],
        (has_upper, is_read_only): (bool, bool),
        ids: &Ids,
    ) -> Result<OwnedFd> {
        let count = layers.len().checked_sub(if has_upper { 2 } else { 0 });
        let (lower, written) = layers.split_at(count.context("the overlay lacks a layer")?);
        for layer in lower {
            let is_allowed = ids.maps(fstat(layer)?.st_uid) || own_device_of(layer).is_ok();
            ensure!(is_allowed, "a layer is not the daemon's");
        }
        written.iter().try_for_each(|directory| own_device_of(directory).map(drop))?;
        let descriptors = File::open("/proc/self/fd")?;
        self.dock.lock(|| {
            // Layers must be mounted in the namespace of whoever mounts the overlay. The daemon
            // decides what paths mean there, so the layers are named by their descriptors.
            setns(namespace, CloneFlags::CLONE_NEWNS)?;
            rustix::process::fchdir(&descriptors)?;
            let name = |layer: &OwnedFd| layer.as_raw_fd().to_string();
            let context = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
            let set = |key: &str, value: &str| fsconfig_set_string(&context, key, value);
            set("source", "overlay")?;
            set("lowerdir", &Vec::from_iter(lower.iter().map(name)).join(":"))?;
            if let [upper, work] = written {
                set("upperdir", &name(upper)).and(set("workdir", &name(work)))?;
                WORKSPACE_OPTIONS.into_iter().try_for_each(|(key, value)| set(key, value))?;
            }
            finish(&context, !is_read_only)
        })
    }
}

/// The loop device that holds `file`. It must be one that a warden has attached.
fn own_device_of(file: &OwnedFd) -> Result<PathBuf> {
    let find = || {
        let number = fstat(file).ok()?.st_dev;
        let entry = format!("/sys/dev/block/{}:{}", major(number), minor(number));
        let name = fs::read_link(entry).ok()?.file_name()?.to_str()?.to_owned();
        let device = Path::new("/dev").join(&name);
        (name.starts_with("loop") && sys::is_own_loop(&File::open(&device).ok()?)).then_some(device)
    };
    find().context("it is on no container's drive")
}

fn mount_device(device: &Path, is_writable: bool) -> Result<OwnedFd> {
    let context = fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", device)?;
    // The inode tables of a sparse drive are zeros already. Barriers start off, because only a
    // sandbox needs its writes on the host's disk.
    let flags = if is_writable { &["noinit_itable", "nobarrier"][..] } else { &[] };
    flags
        .iter()
        .chain(&["no_prefetch_block_bitmaps"])
        .try_for_each(|flag| fsconfig_set_flag(&context, *flag))?;
    // An image may ask for a panic of the kernel instead.
    fsconfig_set_string(&context, "errors", "continue")?;
    finish(&context, is_writable)
}

fn finish(context: &OwnedFd, is_writable: bool) -> Result<OwnedFd> {
    let mut attributes = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NOATIME;
    if !is_writable {
        attributes |= MountAttrFlags::MOUNT_ATTR_RDONLY;
        fsconfig_set_flag(context, "ro")?;
    }
    fsconfig_create(context)?;
    Ok(fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::JailConfig;

    #[test]
    fn no_directory_of_the_hosts_becomes_a_layer() {
        let mut ids = Ids::of(&JailConfig::with_overrides(toml::Table::new()).unwrap());
        let open = || OwnedFd::from(File::open("/etc").unwrap());
        let refusal = |ids: &Ids, has_upper| {
            let layers = [open(), open(), open()];
            Drives::default()
                .overlay(&open(), &layers, (has_upper, false), ids)
                .unwrap_err()
                .to_string()
        };
        assert_eq!(refusal(&ids, false), "a layer is not the daemon's");
        ids.daemon = 0;
        assert_eq!(refusal(&ids, true), "it is on no container's drive");
        assert!(Drives::enable_barriers(&open()).is_err());
    }
}
