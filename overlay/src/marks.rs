//! The attributes that overlayfs keeps on a directory.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use hotcell_protocol::limits::MAX_PATH_BYTES;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub(crate) const OPAQUE: &str = "trusted.overlay.opaque";
const REDIRECT: &str = "trusted.overlay.redirect";

type Reader = fn(BorrowedFd<'_>) -> io::Result<Marks>;

static READER: OnceLock<Reader> = OnceLock::new();

#[derive(Serialize, Deserialize)]
pub struct Marks {
    /// The directory hides all that the lower layers have at its path.
    pub(crate) is_opaque: bool,
    /// The name or the absolute path that the directory had before it was moved.
    pub(crate) redirect: Option<Vec<u8>>,
}

impl Marks {
    /// The kernel tells anybody but root that there are no such attributes. So a process that is not
    /// root must name a `reader` that asks one that is.
    pub fn read_with(reader: Reader) {
        let _ = READER.set(reader);
    }

    pub fn read_as_root(directory: BorrowedFd<'_>) -> io::Result<Self> {
        let read = |name| {
            let mut value = [0; MAX_PATH_BYTES + 1];
            match rustix::fs::fgetxattr(directory, name, &mut value) {
                Ok(length) => Ok(Some(value[..length].to_vec())),
                Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
                Err(errno) => Err(errno),
            }
        };
        Ok(Self {
            is_opaque: read(OPAQUE)?.is_some_and(|it| it == b"y"),
            redirect: read(REDIRECT)?,
        })
    }

    pub(crate) fn of(directory: BorrowedFd<'_>) -> io::Result<Self> {
        READER.get().copied().unwrap_or(Self::read_as_root)(directory)
    }
}
