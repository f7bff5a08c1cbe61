//! Templates: images and settings that never change, and are known by their digest.

mod catalog;
mod optional;
mod settings;
mod size;
mod workspace;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use hotcell_api::{DEFAULT_TAG, Result, Signature, TemplateSettings, split_tag, timestamp};
use hotcell_records::Record;
use hotcell_runtime::BuiltIn;
use hotcell_runtime::assets::{ROOT_FILE, STEPS_FILE};
use hotcell_runtime::seal::Sealed;
use hotcell_store::Digest;
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};

pub use self::catalog::Catalog;
pub(crate) use self::optional::OptionalTemplates;
pub use self::settings::{HealthCheck, SettingsExt};
pub use self::size::Size;
pub(crate) use self::size::check_guest_size;
pub(crate) use self::workspace::check_workspace_path;

pub const MANIFEST_VERSION: u32 = 1;
/// A build's id is a UUID.
const BUILD_ID_BYTES: usize = 36;

/// The definition of a template. The template's digest is the hash of this JSON, which is stored
/// and never recomputed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    /// The digest of the sealed root image. `steps` is that of the image with the build steps'
    /// changes.
    pub root: String,
    pub steps: Option<String>,
    /// The layers of the `steps` image, which a child template reuses to build its own.
    pub layers: Vec<hotcell_image::Digest>,
    pub settings: TemplateSettings,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateRecord {
    /// The id of the owning tenant, or empty for a built-in template.
    pub owner: String,
    pub digest: Digest,
    pub manifest: Manifest,
    pub source: String,
    /// When the template was created, or last lost a name.
    pub touched_at: String,
    pub stored_bytes: u64,
    /// The template's names, each with its minimum pool size.
    pub names: BTreeMap<String, u16>,
    pub signatures: Vec<Signature>,
    /// The diff ids of the layers that the root image was made from, if they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub root_layers: Vec<hotcell_image::Digest>,
    /// The size of the root image, if it is shared and another template is charged for it.
    #[serde(default)]
    pub borrowed_bytes: u64,
    /// The latest builds with an id of their own that gave this template, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub builds: Vec<BuildStamp>,
}

/// E2B's clients know a template by its builds. `NAME:ID` finds the template of one.
#[derive(Clone, Serialize, Deserialize)]
pub struct BuildStamp {
    pub id: String,
    pub name: String,
    pub created_at: String,
    /// The tags that were given to this build. Some may have moved to another template since.
    pub tags: Vec<String>,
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
    pub owner: String,
    root_image: PathBuf,
    /// Whether the template's images are on this host.
    pub is_here: AtomicBool,
    pub record: Mutex<TemplateRecord>,
}

impl Manifest {
    pub fn digest(&self) -> Result<Digest> {
        Ok(Digest::of_blob(&serde_json::to_vec(self)?))
    }
}

impl Template {
    /// Opens a tenant's template from its record. In a fleet, its images may still have to be
    /// fetched.
    pub fn of(tenant: &Tenant, record: TemplateRecord) -> Self {
        let image = tenant.paths.templates().join(record.digest.hex()).join(ROOT_FILE);
        Self { is_here: tenant.objects().is_complete().into(), ..Self::new(record, image) }
    }

    fn built_in(BuiltIn { name, root, steps, layers, settings }: &BuiltIn) -> anyhow::Result<Self> {
        let layers = layers.iter().map(|file| file.replacen('-', ":", 1).parse());
        let manifest = Manifest {
            version: MANIFEST_VERSION,
            root: root.digest.clone(),
            steps: steps.clone(),
            layers: layers.collect::<Result<_, _>>().map_err(anyhow::Error::msg)?,
            settings: settings.clone(),
        };
        let record = TemplateRecord::new("", manifest, "built in".into(), 0)?;
        Ok(Self::new(
            TemplateRecord { names: [(name.clone(), 0)].into(), ..record },
            root.path.clone(),
        ))
    }

    pub fn is_here(&self) -> bool {
        self.is_here.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub fn key(&self) -> TemplateKey {
        (self.owner.clone(), self.digest)
    }

    pub fn new(record: TemplateRecord, root_image: PathBuf) -> Self {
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

    /// Returns the template's first name, or its digest if it has none.
    pub fn title(&self) -> String {
        lock(&self.record).names.keys().next().cloned().unwrap_or_else(|| self.digest.to_string())
    }

    /// Returns when the images were written. No build step wrote a file later than this.
    pub fn written_at(&self) -> SystemTime {
        let images = [self.root()].into_iter().chain(self.steps());
        let times = images.filter_map(|image| image.path.metadata().ok()?.modified().ok());
        times.fold(SystemTime::UNIX_EPOCH, SystemTime::max)
    }

    pub fn root(&self) -> Sealed {
        Sealed { path: self.root_image.clone(), digest: self.manifest.root.clone() }
    }

    pub fn steps(&self) -> Option<Sealed> {
        self.manifest
            .steps
            .clone()
            .map(|digest| Sealed { path: self.root_image.with_file_name(STEPS_FILE), digest })
    }

    pub fn directory(&self) -> &Path {
        self.root_image.parent().unwrap_or(Path::new(""))
    }
}

/// The name of a step's layer in a template's directory.
pub fn layer_file(layer: &hotcell_image::Digest) -> String {
    layer.to_string().replace(':', "-")
}

impl TemplateRecord {
    pub fn new(owner: &str, manifest: Manifest, source: String, stored_bytes: u64) -> Result<Self> {
        let (digest, touched_at) = (manifest.digest()?, timestamp(SystemTime::now()));
        let (names, signatures) = Default::default();
        Ok(Self {
            owner: owner.into(),
            digest,
            manifest,
            source,
            touched_at,
            stored_bytes,
            names,
            signatures,
            root_layers: Vec::new(),
            borrowed_bytes: 0,
            builds: Vec::new(),
        })
    }

    /// Whether `text` is `NAME`, `NAME:TAG` or `NAME:BUILD` of this template.
    pub fn goes_by(&self, text: &str) -> bool {
        let (name, tag) = split_tag(text);
        self.names.contains_key(if tag == DEFAULT_TAG { name } else { text })
            || (tag.len() == BUILD_ID_BYTES
                && self.builds_of(name).iter().any(|build| build.id == tag))
    }

    /// Returns the builds of `name` that gave this template, with the tags that they have now. Tags
    /// that no such build has, count as a build whose id follows from the digest.
    pub fn builds_of(&self, name: &str) -> Vec<BuildStamp> {
        let names = self.names.keys().map(|it| split_tag(it)).filter(|(own, _)| *own == name);
        let mut tags = Vec::from_iter(names.map(|(_, tag)| tag.to_owned()));
        let mut builds = Vec::from_iter(self.builds.iter().filter(|it| it.name == name).cloned());
        for build in builds.iter_mut().rev() {
            build.tags = tags.extract_if(.., |tag| build.tags.contains(tag)).collect();
        }
        if !tags.is_empty() {
            let hex = self.digest.hex();
            let id = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-");
            builds.push(BuildStamp {
                id,
                name: name.into(),
                created_at: self.touched_at.clone(),
                tags,
            });
        }
        builds
    }

    pub fn without_name(mut self, name: &str) -> Self {
        self.names.remove(name);
        Self { touched_at: timestamp(SystemTime::now()), ..self }
    }
}

/// The id of the owner, and the digest.
pub(super) type TemplateKey = (String, Digest);
