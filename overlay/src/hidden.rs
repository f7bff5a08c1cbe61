//! Finds the files of the base that a reset of the workspace restores. They must look newer than
//! anything built from their edited versions, or `make` would keep those outputs.

use std::io;
use std::path::Path;

use hotcell_protocol::{TreePath, escape};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, open, utimensat,
};

use crate::Error;
use crate::layer::{Layer, file_type};

/// The paths of the base that an upper directory hides.
#[derive(Default)]
pub struct HiddenPaths {
    paths: Vec<TreePath>,
    /// When the last of these paths was changed, in Unix seconds.
    pub changed_at: i64,
}

impl HiddenPaths {
    pub fn find(upper: &Path, base: &Path) -> Result<Self, Error> {
        let (upper, base, mut hidden) = (Layer::open(upper)?, Layer::open(base)?, Self::default());
        // Each item is a directory of the base, and whether the upper directory hides all of it.
        let mut pending = vec![(None, false)];
        while let Some((path, is_replaced)) = pending.pop() {
            let Some(below) = base.directory(path.clone())? else { continue };
            let above = if is_replaced { None } else { upper.directory(path.clone())? };
            let is_merged = match &above {
                Some(above) => !above.is_opaque()? && above.redirect()?.is_none(),
                None => false,
            };
            for name in above.as_ref().filter(|_| is_merged).unwrap_or(&below).names()? {
                let Some(original) = below.stat(&name)? else { continue };
                let edited = above.as_ref().map(|above| above.stat(&name)).transpose()?.flatten();
                hidden.changed_at = hidden.changed_at.max(edited.map_or(0, |it| it.st_ctime));
                let child = TreePath::child(path.as_ref(), &name)?;
                if file_type(&original) == FileType::Directory {
                    pending.push((Some(child.clone()), !is_merged));
                }
                hidden.paths.push(child);
            }
        }
        Ok(hidden)
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// Sets each path's times to now in `view`, which is a writable view of the base.
    pub fn touch_in(&self, view: &Path) -> io::Result<()> {
        let root = open(view, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        self.paths.iter().try_for_each(|path| {
            utimensat(&root, path.as_bytes(), &times, AtFlags::SYMLINK_NOFOLLOW).map_err(|errno| {
                let path = escape(path.as_bytes());
                io::Error::new(errno.kind(), format!("cannot set the time of \"{path}\": {errno}"))
            })
        })
    }
}
