//! Writes read-only ext4 images, from a list of inodes or from a tree that is read on the way. It
//! opens no path, runs no program and needs no privilege.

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
