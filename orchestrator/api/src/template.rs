use std::collections::BTreeMap;

use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::admin::PoolStatus;
use crate::encoding::from_base64;
use crate::error::Error;
use crate::names::E2B_TEMPLATE;
use crate::run::CommandSpec;

/// What a template is, besides its files. A template takes from its parent what it does not set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TemplateSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 32)]
    pub vcpus: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    /// These three are the defaults of every command.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
    /// The argv of a service, which is started before the snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready: Option<Ready>,
    /// The argv of a command that runs in each new clone before anything else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_claim: Option<Vec<String>>,
}

/// The service is ready when the port accepts and the command exits with 0.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ready {
    #[schema(maximum = 65535)]
    pub port: Option<u16>,
    pub command: Option<Vec<String>>,
    /// By default a minute.
    pub timeout_ms: Option<u64>,
}

/// One name of a template. One without a name goes by its digest.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TemplateStatus {
    pub name: String,
    #[schema(value_type = String)]
    pub digest: Digest,
    /// The host's, which every tenant may use.
    pub built_in: bool,
    /// What it was made from, in its maker's words.
    pub source: String,
    pub settings: TemplateSettings,
    /// The public keys that have signed it.
    pub signed_by: Vec<String>,
    pub stored_bytes: u64,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub pool: PoolStatus,
    /// The target follows demand between these two.
    pub min_pool: usize,
    pub max_pool: usize,
    /// Why its VMs do not start, with their console.
    pub error: Option<String>,
}

impl TemplateStatus {
    /// Without a pool, E2B's is not started until it is used, and so vouches for nothing.
    pub fn is_tried(&self) -> bool {
        self.name != E2B_TEMPLATE || self.min_pool > 0
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TemplatePage {
    /// In the order of their names.
    pub templates: Vec<TemplateStatus>,
    pub next_cursor: Option<String>,
}

/// Either `layers` or `parent`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TemplateRequest {
    /// Of an OCI image, lowest first.
    pub layers: Vec<ImageLayer>,
    /// A name or a digest. By default `base`.
    pub parent: Option<String>,
    pub steps: Vec<Step>,
    pub settings: TemplateSettings,
    #[schema(max_length = 500)]
    pub source: String,
    /// Run every step, even one that is cached.
    pub no_cache: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageLayer {
    /// A stored blob.
    #[schema(value_type = String)]
    pub blob: Digest,
    /// `none`, `gzip` or `zstd`.
    #[schema(value_type = String)]
    pub compression: hotcell_image::Compression,
    /// Of the layer once it is decompressed.
    #[schema(value_type = String)]
    pub diff_id: hotcell_image::Digest,
}

/// Either `run` or `copy`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    /// An argv.
    pub run: Option<Vec<String>>,
    pub copy: Option<CopyStep>,
    /// By default `root`.
    pub user: Option<String>,
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyStep {
    /// A stored tree.
    #[schema(value_type = String)]
    pub tree: Digest,
    /// A file or a directory in it.
    pub path: String,
    /// Absolute.
    pub to: String,
}

/// One line of a build. Kinds may be added: skip those that you do not know.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum BuildEvent {
    Stage {
        title: String,
        cached: bool,
    },
    Output {
        data_base64: String,
    },
    /// One of these two is the last event.
    Finished {
        result: Box<TemplateStatus>,
    },
    Failed {
        error: Error,
    },
    #[serde(other)]
    Keepalive,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NameRequest {
    /// A digest, or another name.
    pub template: String,
    /// How many warm VMs to keep. By default as many as the name had, or 1.
    #[serde(default)]
    #[schema(maximum = 65535)]
    pub pool: Option<u16>,
}

/// Ed25519, over [`Signature::message`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Signature {
    /// `ed25519:` and the key in base64.
    pub public_key: String,
    pub signature_base64: String,
}

impl Signature {
    pub fn message(template: Digest) -> String {
        format!("hotcell template {template}\n")
    }
}

impl TemplateSettings {
    pub fn over(self, parent: &Self) -> Self {
        let parent = parent.clone();
        // A new service is not ready when the old one is.
        let ready = self.ready.or(parent.ready.filter(|_| self.start.is_none()));
        Self {
            vcpus: self.vcpus.or(parent.vcpus),
            memory_mib: self.memory_mib.or(parent.memory_mib),
            env: parent.env.into_iter().chain(self.env).collect(),
            user: self.user.or(parent.user),
            directory: self.directory.or(parent.directory),
            start: self.start.or(parent.start),
            ready,
            on_claim: self.on_claim.or(parent.on_claim),
        }
    }

    /// Gives a command the template's variables, user and directory, where it has none.
    pub fn complete(&self, mut spec: CommandSpec) -> CommandSpec {
        spec.env = self.env.clone().into_iter().chain(spec.env).collect();
        spec.user = spec.user.or(self.user.clone());
        spec.directory = spec.directory.or(self.directory.clone());
        spec
    }
}

/// Reads a key that is written as `ed25519:BASE64`.
pub fn parse_public_key(text: &str) -> Option<[u8; 32]> {
    from_base64("", text.strip_prefix("ed25519:")?).ok()?.try_into().ok()
}
