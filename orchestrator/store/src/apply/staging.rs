//! A private directory in the target, where every new file and symlink is finished before the
//! first one is put in place. So a full disk or a broken connection changes nothing.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use hotcell_protocol::limits::MAX_FILE_BYTES;
use rustix::fs::{AtFlags, Mode, mkdirat, renameat, symlinkat, unlinkat};
use rustix::io::Errno;

use super::check::{Found, Step};
use super::cursor::{create_file, list_names, open_directory};
use super::names::STAGING;
use crate::objects::copy_hashing;
use crate::{Change, Digest, Error, IoContext, Kind, Result};

/// The blob being received, which has no name until it is hashed.
const INCOMING: &[u8] = b"incoming";

pub(super) struct Staging {
    root: OwnedFd,
    /// Made on first use.
    directory: Option<OwnedFd>,
}

pub(super) struct Blob {
    pub digest: Digest,
    size: u64,
    file: File,
}

/// The name under which the change with this index is staged.
pub(super) fn staged_name(index: usize) -> Vec<u8> {
    index.to_string().into_bytes()
}

impl Staging {
    pub fn new(root: BorrowedFd<'_>) -> Result<Self> {
        Ok(Self { root: root.try_clone_to_owned().cannot(preparing)?, directory: None })
    }

    /// Makes the directory, in place of one that a killed run left.
    pub fn open(&mut self) -> Result<BorrowedFd<'_>> {
        if self.directory.is_none() {
            self.remove().cannot(|| format!("clear {STAGING} in the target; remove it by hand"))?;
            mkdirat(&self.root, STAGING, Mode::RWXU).cannot(preparing)?;
            self.directory =
                Some(open_directory(&self.root, STAGING.as_bytes()).cannot(preparing)?);
        }
        self.directory().cannot(preparing)
    }

    pub fn directory(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.directory.as_ref().ok_or(Errno::NOENT)?.as_fd())
    }

    pub fn receive(&mut self, size: u64, content: &mut dyn Read) -> Result<Blob> {
        if size > MAX_FILE_BYTES {
            return Err(Error::Limit(format!(
                "a blob of {size} bytes is past the limit of {MAX_FILE_BYTES}"
            )));
        }
        let receiving = || "receive a file into the target";
        let mut file = create_afresh(self.open()?, INCOMING, 0o777).cannot(receiving)?;
        let (digest, length) =
            copy_hashing(&mut content.take(size), &mut file).cannot(receiving)?;
        if length < size {
            return Err(io::ErrorKind::UnexpectedEof).cannot(receiving);
        }
        Ok(Blob { digest, size, file })
    }

    /// Makes the finished file or symlink for each change that writes `blob`.
    pub fn prepare<'a>(
        &self,
        blob: &Blob,
        uses: impl ExactSizeIterator<Item = (usize, &'a Change, &'a Step)>,
    ) -> Result<()> {
        let last = uses.len().saturating_sub(1);
        for (position, (index, change, step)) in uses.enumerate() {
            let staging = || format!("stage \"{}\"", change.path);
            let item = change.after.filter(|item| item.size == blob.size).ok_or_else(|| {
                Error::Invalid(format!(
                    "the changes give \"{}\" another size than its content has; fetch them again",
                    change.path
                ))
            })?;
            let name = staged_name(index);
            self.make(blob, &name, item.kind, step.found, position == last).cannot(staging)?;
        }
        Ok(())
    }

    fn make(
        &self,
        blob: &Blob,
        name: &[u8],
        kind: Kind,
        replaced: Option<Found>,
        is_last_use: bool,
    ) -> io::Result<()> {
        let (directory, mut source) = (self.directory()?, &blob.file);
        if kind == Kind::Symlink {
            let mut target = Vec::new();
            source.rewind()?;
            source.read_to_end(&mut target)?;
            remove_if_present(directory, name)?;
            return Ok(symlinkat(target, directory, name)?);
        }
        if is_last_use {
            set_attributes(source, kind, replaced)?;
            return Ok(renameat(directory, INCOMING, directory, name)?);
        }
        let mut copy = create_afresh(directory, name, 0o777)?;
        source.rewind()?;
        io::copy(&mut source, &mut copy)?;
        set_attributes(&copy, kind, replaced)
    }

    /// Removes only names that staging uses, so a directory of the user's is never emptied.
    fn remove(&self) -> io::Result<()> {
        let directory = match open_directory(&self.root, STAGING.as_bytes()) {
            Err(Errno::NOENT) => return Ok(()),
            opened => opened?,
        };
        for name in list_names(directory.try_clone()?)? {
            if name == INCOMING || name.iter().all(u8::is_ascii_digit) {
                remove_if_present(directory.as_fd(), &name)?;
            }
        }
        Ok(unlinkat(&self.root, STAGING, AtFlags::REMOVEDIR)?)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.directory.is_some() {
            // What stays is removed, or reported, by the next run.
            let _ = self.remove();
        }
    }
}

/// `file` was created with every permission that the umask allows.
fn set_attributes(file: &File, kind: Kind, replaced: Option<Found>) -> io::Result<()> {
    let is_file = |old: &Found| matches!(old.kind(), Some(Kind::File | Kind::Executable));
    let mode = match replaced.filter(is_file) {
        None if kind == Kind::Executable => return Ok(()),
        None => file.metadata()?.mode() & 0o666,
        Some(old) => {
            keep_owner(file, old.owner);
            match kind {
                _ if old.kind() == Some(kind) => old.mode,
                // Whoever may read it may run it.
                Kind::Executable => old.mode | 0o100 | ((old.mode & 0o444) >> 2),
                _ => old.mode & 0o666,
            }
        }
    };
    file.set_permissions(Permissions::from_mode(mode & 0o777))
}

/// As far as this user may: only root can give a file away.
pub(super) fn keep_owner(file: &File, (user, group): (u32, u32)) {
    let _ = fchown(file, Some(user), Some(group)).or_else(|_| fchown(file, None, Some(group)));
}

pub(super) fn create_afresh(parent: BorrowedFd<'_>, name: &[u8], mode: u32) -> io::Result<File> {
    match create_file(parent, name, mode) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            remove_if_present(parent, name)?;
            create_file(parent, name, mode)
        }
        created => created,
    }
}

pub(super) fn remove_if_present(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    match unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn preparing() -> String {
    format!("make {STAGING} in the target")
}
