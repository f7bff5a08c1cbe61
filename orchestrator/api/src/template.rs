use std::collections::BTreeMap;

use hotcell_protocol::{DEFAULT_UID, WORKSPACE_DIR};
use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::admin::PoolStatus;
use crate::encoding::from_base64;
use crate::names::DEFAULT_TEMPLATE;
use crate::run::CommandSpec;

/// A template's settings. It inherits from its parent each one that it does not set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TemplateSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 32)]
    pub vcpus: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    /// Default environment variables for every command. `user` and `directory` are defaults too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
    /// The argv of a service, which runs in every guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready: Option<Ready>,
    /// Where the service starts. By default `snapshot` if there is an `on_claim`, and else `clone`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_in: Option<StartIn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// What the image says about its service. Only a deploy uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_service: Option<ImageService>,
    /// The argv of a command that runs in each new clone before anything else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_claim: Option<Vec<String>>,
    /// The argv of a command that runs once before the snapshot, on a read-only root. The files that
    /// it reads are then in the memory that all clones share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm_up: Option<Vec<String>>,
    /// The image's own working directory. It stands in for `directory` only where there is no
    /// repository: for the service, for steps, and for a request without an input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_directory: Option<String>,
    /// Where the workspace is. By default `/workspace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace: Option<String>,
    /// The uid and the gid of `user`, who owns the workspace. A build sets them, unless both are
    /// 1000.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>, min_items = 2, max_items = 2, read_only)]
    pub owner: Option<[u32; 2]>,
}

/// The service's readiness check: `port` must accept a connection, and `command` must exit with 0.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ready {
    #[schema(maximum = 65535)]
    pub port: Option<u16>,
    pub command: Option<Vec<String>>,
    /// How long to wait for the service to be ready. By default a minute.
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StartIn {
    /// Once, before the snapshot. Clones share what the service has made by then.
    Snapshot,
    /// In each clone, while it waits in the pool.
    Clone,
    /// At each claim, with its variables, secrets and network.
    Claim,
}

/// The check of a service that runs. After `retries` failures in a row, the service is restarted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    /// It must exit with 0. By default the check is `ready.port`, or else `ready.command`.
    pub command: Option<Vec<String>>,
    /// By default 10 seconds for a port, and 30 for a command.
    pub interval_ms: Option<u64>,
    /// By default 30 seconds.
    pub timeout_ms: Option<u64>,
    /// By default 3. With 0, there is no check.
    pub retries: Option<u32>,
}

/// An image's `ENTRYPOINT`, `CMD`, `EXPOSE` and `HEALTHCHECK`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ImageService {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// The TCP ports.
    #[schema(value_type = Vec<u32>)]
    pub ports: std::collections::BTreeSet<u16>,
    pub health: Option<Health>,
    pub start_period_ms: u64,
}

impl ImageService {
    pub fn unless_empty(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }
}

impl From<&hotcell_image::Config> for ImageService {
    fn from(config: &hotcell_image::Config) -> Self {
        let check = &config.healthcheck;
        let milliseconds =
            |nanoseconds: u64| (nanoseconds > 0).then(|| nanoseconds.div_ceil(1_000_000));
        let command = match check.test.split_first() {
            Some((kind, argv)) if kind == "CMD" => Some(argv.to_vec()),
            Some((kind, script)) if kind == "CMD-SHELL" => {
                Some([&config.shell()[..], script].concat())
            }
            _ => None,
        };
        Self {
            entrypoint: config.entrypoint.clone(),
            cmd: config.cmd.clone(),
            ports: config.exposed_ports.iter().filter_map(|port| tcp_port(port)).collect(),
            health: command.map(|command| Health {
                command: Some(command),
                interval_ms: milliseconds(check.interval),
                timeout_ms: milliseconds(check.timeout),
                retries: Some(check.retries).filter(|retries| *retries > 0),
            }),
            start_period_ms: milliseconds(check.start_period).unwrap_or(0),
        }
    }
}

/// Reads `PORT` or `PORT/tcp`. Ranges and other protocols name no port to serve.
pub fn tcp_port(exposed: &str) -> Option<u16> {
    exposed.to_ascii_lowercase().trim_end_matches("/tcp").parse().ok()
}

/// A template under one of its names. A template without a name is listed under its digest.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TemplateStatus {
    pub name: String,
    #[schema(value_type = String)]
    pub digest: Digest,
    /// Whether the template belongs to the host, so that every tenant may use it.
    pub built_in: bool,
    /// What the template was made from, as free text given by whoever built it.
    pub source: String,
    pub settings: TemplateSettings,
    /// The public keys that have signed the template.
    pub signed_by: Vec<String>,
    pub stored_bytes: u64,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub pool: PoolStatus,
    /// The pool's smallest target. The target follows demand between this and `max_pool`.
    pub min_pool: usize,
    pub max_pool: usize,
    /// Why the template's VMs fail to start, with their console output.
    pub error: Option<String>,
}

impl TemplateStatus {
    /// Whether the daemon starts this template unasked, so that a missing `error` means something.
    /// The other built-in templates start only on first use, unless they have a pool.
    pub fn is_tried(&self) -> bool {
        !self.built_in || self.name == DEFAULT_TEMPLATE || self.min_pool > 0
    }

    pub fn has_name(&self) -> bool {
        self.name.parse::<Digest>().is_err()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TemplatePage {
    /// The templates, sorted by name.
    pub templates: Vec<TemplateStatus>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NameRequest {
    /// The template to name: its digest, or a name that it already has.
    pub template: String,
    /// How many warm VMs to keep. By default as many as the name had, or 1.
    #[serde(default)]
    #[schema(maximum = 65535)]
    pub pool: Option<u16>,
}

/// An Ed25519 signature of the text `hotcell template DIGEST` followed by a line break.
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
        // A template that sets its own service does not inherit how the parent's is started or checked.
        let inherits = self.start.is_none();
        Self {
            vcpus: self.vcpus.or(parent.vcpus),
            memory_mib: self.memory_mib.or(parent.memory_mib),
            env: parent.env.into_iter().chain(self.env).collect(),
            user: self.user.or(parent.user),
            directory: self.directory.or(parent.directory),
            start: self.start.or(parent.start),
            ready: self.ready.or(parent.ready.filter(|_| inherits)),
            start_in: self.start_in.or(parent.start_in.filter(|_| inherits)),
            health: self.health.or(parent.health.filter(|_| inherits)),
            image_service: self.image_service.or(parent.image_service),
            on_claim: self.on_claim.or(parent.on_claim),
            warm_up: self.warm_up.or(parent.warm_up),
            image_directory: self.image_directory.or(parent.image_directory),
            workspace: self.workspace.or(parent.workspace),
            owner: None,
        }
    }

    /// Where the service starts, if there is one.
    pub fn service_start(&self) -> Option<StartIn> {
        let usual = if self.on_claim.is_some() { StartIn::Snapshot } else { StartIn::Clone };
        self.start.as_ref().map(|_| self.start_in.unwrap_or(usual))
    }

    pub fn workspace(&self) -> &str {
        self.workspace.as_deref().unwrap_or(WORKSPACE_DIR)
    }

    pub fn owner(&self) -> (u32, u32) {
        self.owner.unwrap_or([DEFAULT_UID; 2]).into()
    }

    /// Where commands start that have no repository.
    pub fn own_directory(&self) -> Option<String> {
        self.directory.clone().or_else(|| self.image_directory.clone())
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
