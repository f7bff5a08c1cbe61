//! Copies an image's layers from its source, and checks every blob on the way.

mod archive;
mod blobs;
mod cache;
mod challenge;
mod credentials;
mod download;
mod error;
mod http;
mod layout;
mod manifest;
mod mirror;
mod registry;
mod retry;
mod scratch;
mod source;

use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::cache::LayerCache;
pub use self::error::FetchError;
pub use self::mirror::Mirror;
use self::scratch::Scratch;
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
    pub labels: std::collections::BTreeMap<String, String>,
    /// The program and the options that run a Dockerfile's `RUN`, if the image names any.
    pub shell: Vec<String>,
    /// The instructions that a Dockerfile must run first if it starts from this image.
    pub on_build: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Each is `PORT/PROTOCOL`, or `PORT` for TCP.
    pub exposed_ports: Vec<String>,
    pub healthcheck: Healthcheck,
}

impl Config {
    /// The program and the options that run a script.
    pub fn shell(&self) -> Vec<String> {
        if self.shell.is_empty() { vec!["/bin/sh".into(), "-c".into()] } else { self.shell.clone() }
    }

    pub fn variables(&self) -> std::collections::BTreeMap<String, String> {
        let variables = self.env.iter().filter_map(|variable| variable.split_once('='));
        variables.map(|(name, value)| (name.into(), value.into())).collect()
    }
}

/// Docker's health check. Times are in nanoseconds, and 0 stands for a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Healthcheck {
    /// `CMD` and a program, `CMD-SHELL` and a script, or `NONE`.
    pub test: Vec<String>,
    pub interval: u64,
    pub timeout: u64,
    pub start_period: u64,
    pub retries: u32,
}

#[derive(Debug)]
pub struct Layer {
    /// A checked copy, positioned at its start.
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

#[derive(Clone)]
pub struct FetchOptions {
    /// The files of Docker or Podman in which to look for credentials, in this order.
    pub credential_files: Vec<PathBuf>,
    /// A user's name and password for the registry, in place of those files.
    pub login: Option<(String, String)>,
    /// The certificate authorities to trust, in DER. By default the system's.
    pub authorities: Option<Vec<Vec<u8>>>,
    /// The layers that the caller has. They are not copied, and their `file` is empty.
    pub known_layers: HashSet<Digest>,
    /// Holds the copies that are not cached. They are unlinked, so nothing is left behind.
    pub scratch_dir: PathBuf,
    /// Keeps the layers that come from registries.
    pub cache_dir: Option<PathBuf>,
    /// The wait before a failed request is first sent again. Each further wait is twice as long.
    pub first_retry: Duration,
}

impl FetchOptions {
    /// Returns the options that this user's environment gives, without a cache.
    pub fn from_environment() -> Self {
        Self {
            credential_files: credentials::default_files(),
            login: None,
            authorities: None,
            known_layers: HashSet::new(),
            scratch_dir: std::env::temp_dir(),
            cache_dir: None,
            first_retry: Duration::from_millis(500),
        }
    }
}

/// Tries each mirror of the image's registry, and then the registry itself, as Docker does.
/// `skipped` hears of each mirror that fails.
pub fn fetch_through(
    mirrors: &[Mirror],
    source: &Source,
    options: &FetchOptions,
    mut progress: impl FnMut(Progress),
    mut skipped: impl FnMut(&Mirror, FetchError),
) -> Result<Image, FetchError> {
    let without_login = FetchOptions { login: None, ..options.clone() };
    for mirror in mirrors {
        match mirror.locate(source).map(|source| fetch(&source, &without_login, &mut progress)) {
            Some(Ok(image)) => return Ok(image),
            Some(Err(error)) => skipped(mirror, error),
            None => {}
        }
    }
    fetch(source, options, progress)
}

/// Copies the image for linux/amd64. It blocks, and must not be called on a thread of an async
/// runtime.
pub fn fetch(
    source: &Source,
    options: &FetchOptions,
    mut progress: impl FnMut(Progress),
) -> Result<Image, FetchError> {
    let scratch = &mut Scratch {
        dir: &options.scratch_dir,
        known: &options.known_layers,
        cache: None,
        progress: &mut progress,
    };
    match source {
        Source::Registry(reference) => {
            // A home that is read-only, as in many CI jobs, only costs the cache.
            let open = |dir| LayerCache::open(dir, reference.registry()).ok();
            scratch.cache = options.cache_dir.as_deref().and_then(open);
            let image = registry::fetch(reference, options, scratch);
            scratch.cache.iter().for_each(LayerCache::trim);
            image
        }
        Source::Layout { dir, tag } => layout::fetch(dir, tag.as_deref(), scratch),
        Source::Archive { file, tag } => archive::fetch(file, tag.as_deref(), scratch),
    }
}
