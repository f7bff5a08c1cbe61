//! A cache or a volume is a read-only drive below a writable layer on the workspace drive.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use hotcell_protocol::{Access, CacheMount, Slot};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::boot::PRIVATE_DIR;
use crate::{layer, workspace};

/// Marks an error as caused by the cache path that the user chose.
#[derive(Debug)]
pub struct BadCachePath(pub String);

impl std::fmt::Display for BadCachePath {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "no cache or volume can be at {}; choose another path", self.0)
    }
}

#[derive(Clone)]
pub struct Cache {
    pub path: PathBuf,
    /// A private mount of the same overlay, which no command can cover or move.
    view: Arc<File>,
    /// The overlay's upper and lower directory, or `None` in a container, where the host mounts it.
    pub layers: Option<(PathBuf, PathBuf)>,
    /// The directories that were created for the mount point, outermost first.
    created_dirs: Vec<PathBuf>,
}

impl Cache {
    pub fn mount(index: usize, cache: &CacheMount) -> Result<Self> {
        let slot = *Slot::CACHES.get(index).context("there are too many caches")?;
        let created_dirs = make_mount_point(Path::new(&cache.path))
            .with_context(|| BadCachePath(cache.path.clone()))?;
        let [lower, view] =
            ["lower", "view"].map(|name| Path::new(PRIVATE_DIR).join(slot.name()).join(name));
        let layer = Path::new(workspace::DRIVE).join(slot.name());
        let [upper, work] = ["upper", "work"].map(|name| layer.join(name));
        [&lower, &view, &upper, &work].into_iter().try_for_each(fs::create_dir_all)?;
        workspace::give_to_owner(&upper)?;
        if let Some(drive) = cache.drive {
            workspace::mount_drive(slot, drive, &lower)?;
        }
        let files = if cache.volume.is_some() { lower.join("tree") } else { lower.clone() };
        let is_read_only = cache.volume == Some(Access::ReadOnly);
        hotcell_overlay::mount_workspace(&[&files], &upper, &work, &view, is_read_only)
            .context("cannot mount a cache or a volume")?;
        if cache.volume == Some(Access::ReadWrite) {
            hotcell_overlay::copy_up_mapped_files(&lower, &view)?;
        }
        mount_bind(&view, &cache.path)?;
        hide_lost_and_found(cache);
        Ok(Self {
            path: cache.path.clone().into(),
            view: File::open(view)?.into(),
            layers: Some((upper, files)),
            created_dirs,
        })
    }

    pub fn find(cache: &CacheMount) -> Result<Self> {
        hide_lost_and_found(cache);
        let view = File::open(&cache.path)?.into();
        Ok(Self { path: cache.path.clone().into(), view, layers: None, created_dirs: Vec::new() })
    }

    pub fn tear_down(&self) {
        let _ = unmount(&self.path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        self.created_dirs.iter().rev().for_each(|directory| _ = fs::remove_dir(directory));
    }

    pub fn export(&self, target: impl Write) -> Result<()> {
        if let Some((upper, lower)) = &self.layers
            && !hotcell_overlay::changes_content(upper, lower)
        {
            return Ok(());
        }
        layer::export_directory(
            Path::new(&format!("/proc/self/fd/{}/", self.view.as_raw_fd())),
            target,
        )
    }
}

/// A cache is a whole drive, whose own directory would trip up a tool that empties the cache.
fn hide_lost_and_found(cache: &CacheMount) {
    if cache.volume.is_none() {
        let _ = fs::remove_dir(Path::new(&cache.path).join("lost+found"));
    }
}

/// Creates the missing directories of `path` and returns them. Symlinks are refused, because a
/// repository could use one to redirect the mount.
fn make_mount_point(path: &Path) -> Result<Vec<PathBuf>> {
    let (mut created_dirs, mut directory) = (Vec::new(), PathBuf::new());
    for name in path {
        directory.push(name);
        match fs::symlink_metadata(&directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir(&directory)?;
                workspace::give_to_owner(&directory)?;
                created_dirs.push(directory.clone());
            }
            found => {
                anyhow::ensure!(found?.is_dir(), "{} is a file or a symlink", directory.display())
            }
        }
    }
    Ok(created_dirs)
}
