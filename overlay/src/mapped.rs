//! Files that programs share through memory mappings, such as SQLite's databases. A mapping that is
//! made before overlayfs copies a file up keeps showing the old file, so these are copied up before
//! any program runs. The host lists them on the delta drive.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use hotcell_protocol::{TreePath, escape};
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;

/// The list's name, at the top of the drive. Each path in it ends with a NUL.
pub const MAPPED_FILES: &str = "mapped";

pub fn encode_mapped_files<'a>(paths: impl Iterator<Item = &'a TreePath>) -> Vec<u8> {
    paths.flat_map(|path| path.as_bytes().iter().copied().chain([0])).collect()
}

/// `delta` is where the delta drive is mounted, if there is one. The files keep their times.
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
            // A workspace that has been used may have anything else there by now.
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
