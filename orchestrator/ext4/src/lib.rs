//! Writes read-only ext4 images: of a list of inodes, or of a tree that is read as it is written. It
//! needs no path, no program and no privilege.

mod disk;
mod inode;
mod plan;
mod removal;
mod tree;
mod xattrs;

pub use self::inode::{Attributes, Children, Device, Inode, Kind, ROOT, Time};
pub use self::plan::Plan;
pub use self::removal::Removals;
pub use self::tree::{Entries, Entry, EntryKind, Source, TreePlan};
pub use self::xattrs::Xattrs;

fn invalid(message: &str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidInput, message)
}
