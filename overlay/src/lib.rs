//! A workspace is an overlay: the base tree below, the task's writes above. This crate mounts one,
//! and reads the changes from its upper directory alone, so a diff costs what the change costs.

mod hidden;
mod layer;
mod mapped;
mod mount;
mod recent;
mod root;
mod rules;
mod walk;

use std::io::{self, Write};
use std::path::Path;

use hotcell_protocol::export::{Entry, write_content, write_record};
use hotcell_protocol::{ExportOptions, PathError};

pub use crate::hidden::HiddenPaths;
use crate::layer::Layer;
pub use crate::mapped::{MAPPED_FILES, copy_up_mapped_files, encode_mapped_files};
pub use crate::mount::{mount_layers, mount_times, mount_workspace};
pub use crate::recent::changed_since;
pub use crate::root::{Baseline, RootOverlay};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The changes exceed a documented limit.
    #[error("{0}")]
    Limit(String),
    #[error("cannot read \"{path}\": {cause}")]
    Read { path: String, cause: io::Error },
    #[error("cannot send the changes: {0}")]
    Send(io::Error),
}

impl From<PathError> for Error {
    fn from(error: PathError) -> Self {
        Self::Limit(error.to_string())
    }
}

/// Writes the changes that `upper` holds over `base`, as [`hotcell_protocol::export`] describes.
/// Nothing may write to the workspace meanwhile. Symlinks are never followed.
pub fn export(
    upper: &Path,
    base: &Path,
    options: &ExportOptions,
    target: &mut impl Write,
) -> Result<(), Error> {
    export_until(None, upper, base, options, target)
}

/// Like [`export`], but gives up at `deadline`. The daemon needs this when it walks a container's
/// workspace itself, because there is no VM that it could kill.
pub fn export_until(
    deadline: Option<std::time::Instant>,
    upper: &Path,
    base: &Path,
    options: &ExportOptions,
    target: &mut impl Write,
) -> Result<(), Error> {
    let (upper, base) = (Layer::open(upper)?, Layer::open(base)?);
    let manifest = walk::manifest(&upper, &base, options, deadline)?;
    for entry in manifest.iter().chain([&Entry::End]) {
        write_record(target, entry).map_err(Error::Send)?;
    }
    target.flush().map_err(Error::Send)?;
    for entry in &manifest {
        if let Entry::File { path, size, .. } = entry {
            write_content(target, upper.open_file(path)?, *size).map_err(Error::Send)?;
        }
    }
    target.flush().map_err(Error::Send)
}
