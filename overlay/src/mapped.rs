//! Handles files that programs share through memory mappings, such as SQLite databases. A mapping
//! made before overlayfs copies a file up keeps showing the old file, so these files are copied up
//! before any program runs. The host lists them on the delta drive.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use hotcell_protocol::{TreePath, escape};
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;

/// The name of the list, in the root of the delta drive. Each path in the list ends with a NUL.
pub const MAPPED_FILES: &str = "mapped";

pub fn encode_mapped_files<'a>(paths: impl Iterator<Item = &'a TreePath>) -> Vec<u8> {
    paths.flat_map(|path| path.as_bytes().iter().copied().chain([0])).collect()
}

/// Copies up the files that are listed on the drive mounted at `delta`, if there is a list. The
/// files keep their times.
pub fn copy_up_mapped_files(delta: &Path, workspace: &Path) -> io::Result<()> {
    let list = match fs::read(delta.join(MAPPED_FILES)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        list => list?,
    };
    let root = open(workspace, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    for path in list.split(|&byte| byte == 0).filter(|path| !path.is_empty()) {
        match openat2(&root, path, flags, Mode::empty(), resolve) {
            // In a workspace that has been used, the path may be gone or be something else by now.
            Ok(_)
            | Err(Errno::NOENT | Errno::NOTDIR | Errno::ISDIR | Errno::LOOP)
            | Err(Errno::NXIO | Errno::ACCESS | Errno::PERM) => {}
            Err(errno) => {
                let message = format!("cannot copy \"{}\": {errno}", escape(path));
                return Err(io::Error::new(errno.kind(), message));
            }
        }
    }
    Ok(())
}
