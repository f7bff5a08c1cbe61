//! Templates: images and settings that never change, and are known by their digest.

mod build;
mod catalog;
mod names;
mod pools;
mod settings;
mod sharing;
mod signatures;
mod steps;
mod unpack;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use hotcell_api::{Result, Signature, TemplateSettings};
use hotcell_records::Record;
use hotcell_runtime::assets::{ROOT_FILE, STEPS_FILE};
use hotcell_runtime::seal::Sealed;
use hotcell_store::Digest;
use hotcell_sync::lock;
use serde::{Deserialize, Serialize};

pub(crate) use self::catalog::Catalog;
pub(crate) use self::settings::{SettingsExt, check_guest_size};
pub(crate) use self::sharing::template_dependencies;
pub(crate) use self::unpack::UnpackJob;
pub use self::unpack::{UNPACK_COMMAND, unpack_confined};

const MANIFEST_VERSION: u32 = 1;

/// All that a template is. Its digest is that of this JSON, and is kept, not worked out again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    /// The seals of the two images.
    root: String,
    steps: Option<String>,
    /// What the second was made of, and will be again for a child.
    layers: Vec<hotcell_image::Digest>,
    pub settings: TemplateSettings,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateRecord {
    /// The id of its tenant; empty if it is built in.
    owner: String,
    digest: Digest,
    manifest: Manifest,
    source: String,
    /// When it was made, or last lost a name.
    touched_at: String,
    stored_bytes: u64,
    /// Each with the least size of its pool.
    names: BTreeMap<String, u16>,
    signatures: Vec<Signature>,
}

impl Record for TemplateRecord {
    const TABLE: &str = "templates";

    fn key(&self) -> String {
        format!("{}-{}", self.owner, self.digest)
    }
}

pub struct Template {
    pub digest: Digest,
    pub manifest: Manifest,
    owner: String,
    root_image: PathBuf,
    /// Its images are on this host.
    is_here: AtomicBool,
    record: Mutex<TemplateRecord>,
}

impl Manifest {
    fn digest(&self) -> Result<Digest> {
        Ok(Digest::of_blob(&serde_json::to_vec(self)?))
    }
}

impl Template {
    fn new(record: TemplateRecord, root_image: PathBuf) -> Self {
        let TemplateRecord { digest, manifest, owner, .. } = record.clone();
        Self {
            digest,
            manifest,
            owner,
            root_image,
            is_here: true.into(),
            record: Mutex::new(record),
        }
    }

    pub fn is_built_in(&self) -> bool {
        self.owner.is_empty()
    }

    /// Its first name, or else its digest.
    pub fn title(&self) -> String {
        lock(&self.record).names.keys().next().cloned().unwrap_or_else(|| self.digest.to_string())
    }

    /// No build step wrote a file of it later than this.
    pub fn written_at(&self) -> SystemTime {
        let images = [self.root()].into_iter().chain(self.steps());
        let times = images.filter_map(|image| image.path.metadata().ok()?.modified().ok());
        times.fold(SystemTime::UNIX_EPOCH, SystemTime::max)
    }

    fn root(&self) -> Sealed {
        Sealed { path: self.root_image.clone(), digest: self.manifest.root.clone() }
    }

    fn steps(&self) -> Option<Sealed> {
        self.manifest
            .steps
            .clone()
            .map(|digest| Sealed { path: self.root_image.with_file_name(STEPS_FILE), digest })
    }

    fn directory(&self) -> &Path {
        self.root_image.parent().unwrap_or(Path::new(""))
    }
}

/// The name of a step's layer in a template's directory.
fn layer_file(layer: &hotcell_image::Digest) -> String {
    layer.to_string().replace(':', "-")
}
