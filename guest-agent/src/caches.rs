//! A cache is a read-only drive below a writable layer on the workspace drive.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use hotcell_protocol::{CacheMount, Slot};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::boot::PRIVATE_DIR;
use crate::{layer, workspace};

/// Marks an error as caused by the cache path that the user chose.
#[derive(Debug)]
pub struct BadCachePath(pub String);

impl std::fmt::Display for BadCachePath {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "no cache can be at {}; choose another path", self.0)
    }
}

#[derive(Clone)]
pub struct Cache {
    pub path: PathBuf,
    /// A private mount of the same overlay, which no command can cover or move.
    view: Arc<File>,
    /// The overlay's upper directory, or `None` in a container, where the host mounts the cache.
    upper: Option<PathBuf>,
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
        hotcell_overlay::mount_workspace(&[&lower], &upper, &work, &view, false)
            .context("cannot mount a cache")?;
        mount_bind(&view, &cache.path)?;
        Ok(Self {
            path: cache.path.clone().into(),
            view: File::open(view)?.into(),
            upper: Some(upper),
            created_dirs,
        })
    }

    pub fn find(cache: &CacheMount) -> Result<Self> {
        let view = File::open(&cache.path)?.into();
        Ok(Self { path: cache.path.clone().into(), view, upper: None, created_dirs: Vec::new() })
    }

    pub fn tear_down(&self) {
        let _ = unmount(&self.path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        self.created_dirs.iter().rev().for_each(|directory| _ = fs::remove_dir(directory));
    }

    pub fn export(&self, target: impl Write) -> Result<()> {
        if let Some(upper) = &self.upper
            && fs::read_dir(upper)?.next().is_none()
        {
            return Ok(());
        }
        layer::export_directory(
            Path::new(&format!("/proc/self/fd/{}/", self.view.as_raw_fd())),
            target,
        )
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
