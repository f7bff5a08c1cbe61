//! A workspace is an overlay: the base tree below, the task's writes above. This crate mounts one,
//! and reads the changes from its upper directory alone, so a diff costs what the change costs.

mod compare;
mod export;
mod hidden;
mod layer;
mod mapped;
mod marks;
mod mount;
mod recent;
mod root;
mod rules;
mod walk;

use std::io;

use hotcell_protocol::PathError;

pub use crate::compare::changes_content;
pub use crate::export::{export, export_part};
pub use crate::hidden::HiddenPaths;
pub use crate::mapped::{MAPPED_FILES, copy_up_mapped_files, encode_mapped_files};
pub use crate::marks::Marks;
pub use crate::mount::{WORKSPACE_OPTIONS, mount_layers, mount_times, mount_workspace};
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
