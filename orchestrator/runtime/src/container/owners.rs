//! Each container has its own range of host uids and gids. Before a container can use a drive that
//! another one wrote, the files must be moved to its range.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Result;
use hotcell_protocol::container::IDS;
use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, Uid, chmodat, chownat, open, openat, statat,
};

use crate::confine::NOBODY;

/// Changes the owner of everything below `top` from the id range that starts at `from` to the one
/// that starts at `to`. Nothing else may use the tree meanwhile. Only one directory is open at a
/// time, however deep the tree is.
pub fn shift(top: &Path, from: u32, to: u32) -> Result<()> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let moved = |id: u32| id.checked_sub(from).filter(|it| *it < IDS).map_or(id, |it| to + it);
    let (mut directory, mut linked) = (open(top, flags, Mode::empty())?, HashSet::new());
    let mut levels = vec![names_in(&directory)?];
    while let Some(names) = levels.last_mut() {
        let Some(name) = names.pop() else {
            levels.pop();
            directory = openat(&directory, c"..", flags, Mode::empty())?;
            continue;
        };
        let found = statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(found.st_mode);
        // What ext4 and overlayfs make for themselves is the host's root's, and out of reach.
        let is_hosts = found.st_uid == NOBODY;
        let is_linked = kind != FileType::Directory && found.st_nlink > 1;
        if is_hosts || (is_linked && !linked.insert(found.st_ino)) {
            continue;
        }
        let (user, group) =
            (Uid::from_raw(moved(found.st_uid)), Gid::from_raw(moved(found.st_gid)));
        chownat(&directory, &name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
        let mode = Mode::from_raw_mode(found.st_mode);
        match kind {
            FileType::Directory => {
                directory = openat(&directory, &name, flags, Mode::empty())?;
                levels.push(names_in(&directory)?);
            }
            // chown has cleared the setuid and setgid bits, so restore them.
            FileType::RegularFile if mode.intersects(Mode::SUID | Mode::SGID) => {
                chmodat(&directory, &name, mode, AtFlags::empty())?
            }
            _ => {}
        }
    }
    Ok(())
}

fn names_in(directory: &OwnedFd) -> Result<Vec<CString>> {
    let names = Dir::read_from(directory)?.map(|entry| entry.map(|it| it.file_name().to_owned()));
    let is_dot_entry = |name: &CStr| matches!(name.to_bytes(), b"." | b"..");
    Ok(names.filter(|name| !name.as_deref().is_ok_and(is_dot_entry)).collect::<Result<_, _>>()?)
}
