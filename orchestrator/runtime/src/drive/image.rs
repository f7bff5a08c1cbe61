//! Writes a tree straight into a read-only ext4 image, in one sequential pass. Unlike `mke2fs -d`,
//! this needs no copy of the tree on the host, so root never creates a name that a tenant chose.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use hotcell_ext4::{Attributes, Device, Inode, Kind, Plan, ROOT};
use hotcell_protocol::{TreePath, WORKSPACE_OWNER};

use super::Drive;
use crate::host::require_room;

/// `C` names a content, which is fetched only while the image is written.
pub enum ImageEntry<C> {
    Directory,
    File {
        executable: bool,
        size: u64,
        content: C,
    },
    Symlink {
        size: u64,
        content: C,
    },
    /// Hides a name of the drive below, in an overlay.
    Whiteout,
}

impl<C> ImageEntry<C> {
    fn into_inode(self) -> Inode<C> {
        let (kind, mode) = match self {
            Self::Directory => (Kind::Directory(BTreeMap::new()), 0o755),
            Self::File { executable, size, content } => {
                (Kind::File { size, content }, if executable { 0o755 } else { 0o644 })
            }
            Self::Symlink { size, content } => (Kind::Symlink { size, content }, 0o777),
            Self::Whiteout => (Kind::CharacterDevice(Device::default()), 0),
        };
        let (uid, gid) = (WORKSPACE_OWNER, WORKSPACE_OWNER);
        Inode { kind, attributes: Attributes { mode, uid, gid, ..Attributes::default() } }
    }
}

/// The image has `/lost+found`, and the entries below `/tree`. All belong to the workspace's owner,
/// and all have the time at which the image was written.
pub struct Image<C> {
    inodes: Vec<Inode<C>>,
}

impl<C> Default for Image<C> {
    fn default() -> Self {
        let mut image = Self { inodes: vec![ImageEntry::Directory.into_inode()] };
        image.child(ROOT, b"lost+found");
        image.child(ROOT, b"tree");
        image
    }
}

impl<C> Image<C> {
    /// Adds an entry and its missing parents. One below something that is no directory is hidden
    /// by that, so it is left out.
    pub fn add(&mut self, path: &TreePath, entry: ImageEntry<C>) {
        self.add_below(&[b"tree"], path, entry);
    }

    /// Like [`Image::add`], below `.git`, which no tree can hold.
    pub fn add_to_git_dir(&mut self, path: &TreePath, entry: ImageEntry<C>) {
        self.add_below(&[b"tree", b".git"], path, entry);
    }

    fn add_below(&mut self, top: &[&[u8]], path: &TreePath, entry: ImageEntry<C>) {
        let mut names = top.iter().copied().chain(path.names());
        let Some(index) = names.try_fold(ROOT, |index, name| self.child(index, name)) else {
            return;
        };
        if self.inodes[index].children().is_none_or(BTreeMap::is_empty) {
            self.inodes[index] = entry.into_inode();
        }
    }

    /// Writes the image, which appears at `path` only when it is whole. `fetch` writes a content.
    pub fn write(
        &self,
        path: &Path,
        fetch: impl FnMut(&C, &mut dyn Write) -> Result<()>,
    ) -> Result<Drive> {
        let plan = Plan::new(&self.inodes)?;
        require_room(path, plan.bytes()).context("cannot write a drive")?;
        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        let mut target = BufWriter::with_capacity(1 << 20, file.as_file());
        let time = SystemTime::now().duration_since(UNIX_EPOCH)?;
        plan.write(&mut target, uuid::Uuid::new_v4().into_bytes(), time, fetch)?;
        target.flush().context("cannot write a drive")?;
        drop(target);
        file.as_file().set_len(plan.bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(0o444))?;
        file.persist(path)?;
        Drive::open(path)
    }

    /// The child of that name, made a directory if it is new. Only a directory has one.
    fn child(&mut self, parent: usize, name: &[u8]) -> Option<usize> {
        let new = self.inodes.len();
        let children = self.inodes[parent].children_mut()?;
        if let Some(&child) = children.get(name) {
            return Some(child);
        }
        children.insert(name.to_vec(), new);
        self.inodes.push(ImageEntry::Directory.into_inode());
        Some(new)
    }
}
