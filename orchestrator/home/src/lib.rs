//! A daemon's home directory: its layout, its configuration, its disk, and how clients find it.

pub mod config;
mod disk;
pub mod endpoint;
mod layout;

pub use self::disk::Disk;
pub use self::layout::{Home, create_dir};
