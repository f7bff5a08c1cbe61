//! The description of inodes from which an image is written.

use std::collections::BTreeMap;

use crate::Xattrs;
use crate::disk::FileType;

/// The index of the root directory in a list of inodes.
pub const ROOT: usize = 0;

/// Maps each name to the index of its inode. Two names with the same index are hard links.
pub type Children = BTreeMap<Vec<u8>, usize>;

/// `C` identifies a file's content, which is fetched only while the image is written.
pub struct Inode<C> {
    pub kind: Kind<C>,
    pub attributes: Attributes,
}

pub enum Kind<C> {
    Directory(Children),
    File { size: u64, content: C },
    Symlink { size: u64, content: C },
    CharacterDevice(Device),
    BlockDevice(Device),
    Fifo,
}

#[derive(Default)]
pub struct Attributes {
    /// The permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// By default, the time of the image.
    pub time: Option<Time>,
    pub xattrs: Xattrs,
}

/// A time since 1970. It is clamped to the years 1901 to 2310 when it is written.
#[derive(Clone, Copy)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

impl Device {
    /// `None` for numbers that Linux cannot hold.
    pub fn new(major: u32, minor: u32) -> Option<Self> {
        (major < 1 << 12 && minor < 1 << 20).then_some(Self { major, minor })
    }
}

impl<C> Inode<C> {
    pub fn children(&self) -> Option<&Children> {
        if let Kind::Directory(children) = &self.kind { Some(children) } else { None }
    }

    pub fn children_mut(&mut self) -> Option<&mut Children> {
        if let Kind::Directory(children) = &mut self.kind { Some(children) } else { None }
    }

    pub(crate) fn file_type(&self) -> FileType {
        match self.kind {
            Kind::Directory(_) => FileType::Directory,
            Kind::File { .. } => FileType::Regular,
            Kind::Symlink { .. } => FileType::Symlink,
            Kind::CharacterDevice(_) => FileType::CharacterDevice,
            Kind::BlockDevice(_) => FileType::BlockDevice,
            Kind::Fifo => FileType::Fifo,
        }
    }
}
