//! A Dockerfile's `COPY`, in two halves. The client packs files of the build context, and a guest
//! packs those of its stage. Another guest extracts them.
//!
//! Between the two is a tar archive, whose paths are relative to the destination. An entry `.`
//! shows that a directory was copied, so that the destination is a directory whatever its name.

mod chmod;
mod extract;
mod pack;
mod patterns;

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use self::chmod::Chmod;
pub use self::extract::{Destination, extract, make_directories};
pub use self::pack::{Match, Source};
pub use self::patterns::{Patterns, matches};

/// The name of the entry that stands for the destination itself.
pub const TOP: &[u8] = b".";

/// Adds the path to an error's message.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let path = hotcell_protocol::escape_start(path.as_os_str().as_bytes(), 200);
        io::Error::new(error.kind(), format!("\"{path}\": {error}"))
    }
}
