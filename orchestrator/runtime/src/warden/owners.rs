//! The ids that the daemon's user namespace maps, and the files that must have one of them.

use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use hotcell_protocol::container::IDS;
use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat, Uid, chownat, fstat, open, openat,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::JailConfig;
use crate::confine::NOBODY;

/// Only a guest makes deeper directories, and those have its ids already.
const MAX_DEPTH: u32 = 32;
static ARE_LINKS_PROTECTED: LazyLock<bool> = LazyLock::new(|| {
    std::fs::read("/proc/sys/fs/protected_hardlinks").is_ok_and(|it| it == b"1\n")
});

/// Whether a file has the owner and the mode that `hotcell setup` gives each asset.
pub fn is_asset(file: &Stat) -> bool {
    FileType::from_raw_mode(file.st_mode).is_file()
        && (file.st_uid, file.st_mode & 0o7777) == (0, 0o555)
}

/// Each is both a uid and a gid.
#[derive(Serialize, Deserialize)]
pub struct Ids {
    /// It is 0 inside the namespace. The next one is `nobody` there.
    pub daemon: u32,
    guests: [Range<u32>; 2],
}

impl Ids {
    pub fn of(config: &JailConfig) -> Self {
        let containers = config.first_container_id;
        Self {
            daemon: config.daemon_uid,
            guests: [
                config.first_uid..config.first_uid + config.uid_count,
                containers..containers + config.container_count * IDS,
            ],
        }
    }

    pub fn maps(&self, id: u32) -> bool {
        id == self.daemon || self.guests.iter().any(|range| range.contains(&id))
    }

    /// The content of `uid_map` and `gid_map`. A guest has the same id inside and outside.
    pub fn map(&self) -> String {
        let guests = self.guests.iter().map(|it| format!("{0} {0} {1}\n", it.start, it.len()));
        format!("0 {} 1\n{NOBODY} {} 1\n", self.daemon, self.daemon + 1)
            + &String::from_iter(guests)
    }

    /// Gives the daemon all below `directory` that its namespace could not use, such as a restored
    /// backup. Only with `is_first_time` does it look into directories that are the daemon's.
    pub fn take_over(&self, directory: &Path, is_first_time: bool) -> Result<()> {
        self.visit(
            &open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
            0,
            is_first_time,
        )
    }

    fn visit(&self, entry: &OwnedFd, depth: u32, is_first_time: bool) -> Result<()> {
        let found = fstat(entry)?;
        let is_usable = self.maps(found.st_uid) && self.maps(found.st_gid);
        let is_directory = FileType::from_raw_mode(found.st_mode).is_dir();
        if is_directory && depth < MAX_DEPTH && (is_first_time || depth == 0 || !is_usable) {
            let listed = openat(entry, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            // Here the daemon could have put a link to any file of the host's.
            let skips_files = self.maps(found.st_uid) && !*ARE_LINKS_PROTECTED;
            for child in Dir::new(listed)? {
                let Some(child) = open_child(entry, child?.file_name())? else { continue };
                if !skips_files || FileType::from_raw_mode(fstat(&child)?.st_mode).is_dir() {
                    self.visit(&child, depth + 1, is_first_time)?;
                }
            }
        }
        // A directory comes after its content, so an interrupted walk goes on at the next start.
        if !is_usable && !is_asset(&found) {
            let own = |id| if self.maps(id) { id } else { self.daemon };
            let (user, group) =
                (Uid::from_raw(own(found.st_uid)), Gid::from_raw(own(found.st_gid)));
            chownat(entry, "", Some(user), Some(group), AtFlags::EMPTY_PATH)?;
        }
        Ok(())
    }
}

fn open_child(parent: &OwnedFd, name: &CStr) -> Result<Option<OwnedFd>> {
    match openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
        _ if matches!(name.to_bytes(), b"." | b"..") => Ok(None),
        Err(Errno::NOENT) => Ok(None),
        child => Ok(Some(child?)),
    }
}
