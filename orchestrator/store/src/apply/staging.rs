//! The staging directory inside the target. Every new file and symlink is completed there before
//! the first is moved into place, so a full disk or a broken connection changes nothing.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use hotcell_protocol::limits::MAX_FILE_BYTES;
use rustix::fs::{
    AtFlags, Mode, XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr, mkdirat, renameat,
    symlinkat, syncfs, unlinkat,
};
use rustix::io::Errno;

use super::check::{FileState, Step, matches_item};
use super::cursor::{Cursor, Lookup, create_file, list_names, open_directory, open_file};
use super::names::{EXCHANGE_TEMP, STAGING};
use crate::objects::copy_hashing;
use crate::{Change, Digest, Error, IoContext, Kind, Result};

/// The temporary name of the blob being received, whose digest is not known yet.
const INCOMING: &[u8] = b"incoming";
/// Up to this many files are synced one by one, because `syncfs` also waits for other programs'
/// writes.
const MAX_SINGLE_SYNCS: usize = 64;
/// Linux's limit on the list of a file's extended attributes, and on one value.
const XATTR_BYTES: usize = 64 << 10;
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";

pub(super) struct Staging {
    root: OwnedFd,
    /// The staging directory, which is created on first use.
    directory: Option<OwnedFd>,
}

pub(super) struct Blob {
    pub digest: Digest,
    size: u64,
    file: File,
}

/// The existing file that a new one replaces.
struct Replaced {
    found: FileState,
    file: Option<File>,
}

/// The name under which the change with this index is staged.
pub(super) fn staged_name(index: usize) -> Vec<u8> {
    index.to_string().into_bytes()
}

impl Staging {
    pub fn new(root: BorrowedFd<'_>) -> Result<Self> {
        Ok(Self { root: root.try_clone_to_owned().cannot(preparing)?, directory: None })
    }

    /// Creates the staging directory, after removing any that a killed run left behind.
    pub fn open(&mut self) -> Result<BorrowedFd<'_>> {
        if self.directory.is_none() {
            self.remove()
                .cannot(|| format!("clear {STAGING} in the target; move away what is in it"))?;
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
        let mut file = recreate_file(self.open()?, INCOMING, 0o777).cannot(receiving)?;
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
            self.make(blob, &name, item.kind, self.replaced(change, step), position == last)
                .cannot(staging)?;
        }
        Ok(())
    }

    fn replaced(&self, change: &Change, step: &Step) -> Option<Replaced> {
        let is_file = |old: &FileState| matches!(old.kind(), Some(Kind::File | Kind::Executable));
        let found = step.found.filter(is_file)?;
        let file = match Cursor::new(self.root.as_fd()).parent(&change.path) {
            Ok(Lookup::Directory(parent)) => open_file(parent, change.path.name()).ok(),
            _ => None,
        };
        Some(Replaced { found, file })
    }

    /// Syncs the staged files. Without this, a power loss could replace an old file with an empty
    /// one.
    pub fn sync(&self) -> Result<()> {
        let sync = || -> io::Result<()> {
            let directory = self.directory()?;
            let names = list_names(open_directory(directory, b".")?)?;
            if names.len() > MAX_SINGLE_SYNCS {
                return Ok(syncfs(directory)?);
            }
            // Symlinks fail to open and are skipped, since they have no content to sync.
            let mut files = names.iter().flat_map(|name| open_file(directory, name));
            files.try_for_each(|file| file.sync_data())
        };
        sync().cannot(|| "write the new files to the disk")
    }

    /// Preserves a user's edit that an error has left in the staging slot of a change, by renaming
    /// it to a name that cleanup never removes.
    pub fn preserve_edit(&self, index: usize, change: &Change) {
        let (Ok(directory), name) = (self.directory(), staged_name(index)) else { return };
        if let Ok(Some(found)) = FileState::at(directory, &name)
            && ![change.before, change.after]
                .into_iter()
                .any(|side| matches_item(directory, &name, &found, side).unwrap_or(false))
        {
            let kept = [b"edited-", name.as_slice()].concat();
            let _ = renameat(directory, name, directory, kept);
        }
    }

    fn make(
        &self,
        blob: &Blob,
        name: &[u8],
        kind: Kind,
        replaced: Option<Replaced>,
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
        let mut copy = recreate_file(directory, name, 0o777)?;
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
            if name == INCOMING
                || name == EXCHANGE_TEMP.as_bytes()
                || name.iter().all(u8::is_ascii_digit)
            {
                remove_if_present(directory.as_fd(), &name)?;
            }
        }
        Ok(unlinkat(&self.root, STAGING, AtFlags::REMOVEDIR)?)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.directory.is_some() {
            // The next run removes or reports whatever is left.
            let _ = self.remove();
        }
    }
}

/// Sets a new file's mode, owner and extended attributes. `file` must have been created with every
/// permission that the umask allows.
fn set_attributes(file: &File, kind: Kind, replaced: Option<Replaced>) -> io::Result<()> {
    let mode = match replaced {
        None if kind == Kind::Executable => return Ok(()),
        None => file.metadata()?.mode() & 0o666,
        Some(Replaced { found: old, file: old_file }) => {
            keep_owner(file, old.owner);
            old_file.inspect(|old_file| copy_extended_attributes(old_file, file));
            match kind {
                _ if old.kind() == Some(kind) => old.mode,
                // Everyone who may read the file may also execute it.
                Kind::Executable => old.mode | 0o100 | ((old.mode & 0o444) >> 2),
                _ => old.mode & 0o666,
            }
        }
    };
    file.set_permissions(Permissions::from_mode(mode & 0o777))
}

/// Copies the owner as far as this user is permitted to. Only root can give a file away.
pub(super) fn keep_owner(file: &File, (user, group): (u32, u32)) {
    let _ = fchown(file, Some(user), Some(group)).or_else(|_| fchown(file, None, Some(group)));
}

/// Copies the extended attributes that this user may set. Capabilities and signatures are not
/// copied, because they belong to the old content.
pub(super) fn copy_extended_attributes(from: &File, to: &File) {
    // The new file may have inherited an ACL that the old one does not have.
    let _ = fremovexattr(to, ACCESS_ACL);
    if flistxattr(from, &mut [0_u8; 1]) == Ok(0) {
        return;
    }
    let (mut names, mut value) = (vec![0; XATTR_BYTES], vec![0; XATTR_BYTES]);
    let length = flistxattr(from, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|&byte| byte == 0) {
        if (name.starts_with(b"user.") || name == ACCESS_ACL || name == b"security.selinux")
            && let Ok(length) = fgetxattr(from, name, &mut value[..])
        {
            let _ = fsetxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
}

pub(super) fn recreate_file(parent: BorrowedFd<'_>, name: &[u8], mode: u32) -> io::Result<File> {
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
