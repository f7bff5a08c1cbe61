//! Reads what a guest sends back: its changes, its artifacts, and archives of its directories.

pub mod archive;
pub mod artifacts;
mod commits;
mod import;
mod importer;
mod lookup;
mod reader;

pub use self::import::{Exported, import};
pub(crate) use self::import::{MAX_TIMED_PATHS, refused};
pub(crate) use self::importer::Importer;
pub(crate) use self::lookup::PathLookup;
pub use self::reader::guest_fault;
pub(crate) use self::reader::{StreamReader, malformed};
