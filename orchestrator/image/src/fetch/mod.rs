//! Copies an image's layers from its source, and checks every blob on the way.

mod archive;
mod blobs;
mod challenge;
mod credentials;
mod error;
mod http;
mod layout;
mod manifest;
mod registry;
mod source;

use std::fs::File;
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::blobs::Scratch;
pub use self::error::FetchError;
pub use self::source::Source;
use crate::{Compression, Digest};

#[derive(Debug)]
pub struct Image {
    /// The digest of the manifest for linux/amd64. An old `docker save` archive has no manifest, so
    /// there it is the digest of the configuration, which Docker calls the image's id.
    pub digest: Digest,
    pub config: Config,
    /// The lowest layer comes first.
    pub layers: Vec<Layer>,
}

/// Settings from the image, which are neither validated nor escaped.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    /// `USER` or `USER:GROUP`, as names or numbers.
    pub user: Option<String>,
    pub working_dir: Option<String>,
}

#[derive(Debug)]
pub struct Layer {
    /// An unlinked temporary copy, positioned at its start.
    pub file: File,
    pub size: u64,
    pub compression: Compression,
    /// The digest of `file`.
    pub digest: Digest,
    /// The digest of `file` after decompression, which [`unpack`](crate::unpack) checks.
    pub diff_id: Digest,
}

/// So far, `bytes` of the current layer's `size` have been copied. `layer` counts from 1 to
/// `layers`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    pub layer: usize,
    pub layers: usize,
    pub bytes: u64,
    pub size: u64,
}

/// Copies the image for linux/amd64 into unlinked files in `scratch_dir`, so nothing is left
/// behind. Credentials come from `config.json` in `$DOCKER_CONFIG`, or else in `~/.docker`.
///
/// It blocks, and must not be called on a thread of an async runtime.
pub fn fetch(
    source: &Source,
    scratch_dir: &Path,
    progress: impl FnMut(Progress),
) -> Result<Image, FetchError> {
    fetch_with(source, credentials::default_file().as_deref(), scratch_dir, progress)
}

/// Like [`fetch`], with this credential file or none.
pub fn fetch_with(
    source: &Source,
    credential_file: Option<&Path>,
    scratch_dir: &Path,
    mut progress: impl FnMut(Progress),
) -> Result<Image, FetchError> {
    let scratch = &mut Scratch { dir: scratch_dir, progress: &mut progress };
    match source {
        Source::Registry(reference) => registry::fetch(reference, credential_file, scratch),
        Source::Layout { dir, tag } => layout::fetch(dir, tag.as_deref(), scratch),
        Source::Archive { file, tag } => archive::fetch(file, tag.as_deref(), scratch),
    }
}
