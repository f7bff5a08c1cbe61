//! The mounts of `RUN --mount`. The agent of a container cannot mount anything, so in every profile
//! what is at the target is moved aside for the step, and moved back after it.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotcell_protocol::build::{Cover, Ownership};

/// This is in memory, and starts empty in each step, as it does in Docker.
const SHARED_MEMORY: &str = "/dev/shm";

#[derive(Default)]
pub struct Covers(Vec<Covered>);

struct Covered {
    path: PathBuf,
    aside: Option<PathBuf>,
    /// The parents that were made for it, innermost first.
    made: Vec<PathBuf>,
}

impl Covers {
    pub fn add(&mut self, path: &Path, cover: Cover) -> Result<()> {
        let failed = || format!("cannot mount anything at {}", path.display());
        let path = path.canonicalize().unwrap_or_else(|_| path.components().collect());
        let (parent, name) = path.parent().zip(path.file_name()).with_context(failed)?;
        let made = parent.ancestors().take_while(|it| !it.exists()).map(Into::into).collect();
        fs::create_dir_all(parent).with_context(failed)?;
        let aside = parent.join(OsString::from_iter([".hotcell-covered-".as_ref(), name]));
        let aside = match fs::rename(&path, &aside) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            moved => moved.map(|()| Some(aside)).with_context(failed)?,
        };
        self.0.push(Covered { path: path.clone(), aside, made });
        match cover {
            Cover::Nothing => Ok(()),
            Cover::Directory(ownership) => fs::create_dir(&path).and(hand_over(&path, ownership)),
            Cover::Secret(value, ownership) => {
                let file = Path::new(SHARED_MEMORY).join(format!(".secret-{}", self.0.len()));
                fs::write(&file, value).and(hand_over(&file, ownership)).and(symlink(file, &path))
            }
        }
        .with_context(failed)
    }

    pub fn remove_all(&mut self) -> Result<()> {
        while let Some(Covered { path, aside, made }) = self.0.pop() {
            let restore = |aside| fs::rename(aside, &path);
            let restored = remove(&path).and_then(|()| aside.map_or(Ok(()), restore));
            restored.with_context(|| format!("cannot unmount {}", path.display()))?;
            // A parent stays if the step has put something else into it.
            made.iter().for_each(|parent| _ = fs::remove_dir(parent));
        }
        Ok(fs::read_dir(SHARED_MEMORY)?.try_for_each(|entry| remove(&entry?.path()))?)
    }
}

fn hand_over(path: &Path, Ownership { uid, gid, mode }: Ownership) -> io::Result<()> {
    chown(path, Some(uid), Some(gid))?;
    fs::set_permissions(path, Permissions::from_mode(mode.into()))
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
