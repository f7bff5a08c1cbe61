//! Writes a list of inodes as a read-only ext4 image, in one sequential pass. It needs no path, no
//! program and no privilege.

mod disk;
mod inode;
mod plan;
mod xattrs;

pub use self::inode::{Attributes, Children, Device, Inode, Kind, ROOT, Time};
pub use self::plan::Plan;
pub use self::xattrs::Xattrs;

fn invalid(message: &str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidInput, message)
}
