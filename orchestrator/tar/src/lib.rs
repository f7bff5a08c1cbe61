//! Reads untrusted tar archives in the ustar, GNU and pax formats, and writes them.
//!
//! The `tar` crate decodes single headers here, but its own reader is not used. That one reads a long
//! name of any size into memory, and takes an archive that was cut short for a whole one. It splits
//! pax records at line breaks, which names and file capabilities can hold, and it does not expand
//! sparse files in the pax format.

mod entry;
mod pax;
mod reader;
mod sparse;
mod writer;

use std::io;

pub use self::entry::{Entry, EntryKind};
pub use self::reader::Reader;
pub use self::writer::{Attributes, EMPTY_ARCHIVE_BYTES, NewEntry, Writer, Xattrs, read_xattr};

const BLOCK_BYTES: usize = 512;

type Result<T, E = Error> = std::result::Result<T, E>;

/// No message quotes the archive.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is cut short")]
    Truncated,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the headers of an entry are too large")]
    HeaderTooLarge,
    /// The input's own error.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}
