//! Lets the daemon's user reach its files where they lie below a private directory, such as `/root`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, mount, mount_change, move_mount,
};

use crate::container::clone_mount;

/// Covers each private directory above one of `paths` with an empty one that holds only those paths.
/// That is done in a mount namespace of this process's own, so nothing changes for anybody else.
pub fn reveal(paths: impl Iterator<Item = PathBuf>, group: u32) -> Result<()> {
    let both = paths.flat_map(|path| path.canonicalize().map(|real| [real, path])).flatten();
    let hidden = BTreeSet::from_iter(both.filter(|path| private_ancestor(path, group).is_some()));
    if hidden.is_empty() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let clones = hidden.iter().map(|path| Ok((path, path.is_dir(), clone_mount(CWD, path)?)));
    for (path, is_directory, clone) in clones.collect::<Result<Vec<_>>>()? {
        let place = || {
            if let Some(private) = private_ancestor(path, group) {
                mount("hotcell", private, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
            }
            if !path.exists() {
                fs::create_dir_all(if is_directory {
                    path
                } else {
                    path.parent().unwrap_or(path)
                })?;
                if !is_directory {
                    File::create(path)?;
                }
                move_mount(clone, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            }
            anyhow::Ok(())
        };
        place().with_context(|| format!("cannot let the daemon reach {}", path.display()))?;
    }
    Ok(())
}

/// The topmost directory above `path` that a stranger in `group` may not enter.
fn private_ancestor(path: &Path, group: u32) -> Option<&Path> {
    let bit = |found: &fs::Metadata| if found.gid() == group { 0o010 } else { 0o001 };
    let is_private = |it: &&Path| fs::metadata(it).is_ok_and(|it| it.mode() & bit(&it) == 0);
    path.ancestors().skip(1).filter(is_private).last()
}
