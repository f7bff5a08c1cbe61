//! Services: a template behind one address.

use std::collections::BTreeMap;

use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::containment::Policy;
use crate::error::Error;
use crate::routing::Profile;
use crate::task::SandboxSpec;
use crate::template::StartIn;

/// Every instance has this label, with the name of its service.
pub const SERVICE_LABEL: &str = "hotcell.service";
/// The variable in which an instance gets its key.
pub const KEY_VARIABLE: &str = "HOTCELL_SERVICE_KEY";

/// A new revision of a service. Only `public` is kept from the last one.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceRequest {
    /// The machine of each instance. It can have no tree, no caches and no writable volume.
    pub sandbox: SandboxSpec,
    /// The program and its arguments. It replaces the template's `start`, or else the image's `CMD`.
    pub command: Option<Vec<String>>,
    /// The port that requests go to. By default `ready.port`, or the one that the image exposes.
    #[schema(maximum = 65535)]
    pub port: Option<u16>,
    /// Speak HTTP/2 to the port, as gRPC needs. By default it gets HTTP/1.1.
    pub http2: bool,
    /// Where the service starts. A template's own service starts where the template says. Any other
    /// starts at the claim if it has variables, secrets, volumes or a network, and else in each clone.
    pub start_in: Option<StartIn>,
    /// How long the service may take to get ready. By default a minute.
    pub ready_timeout_ms: Option<u64>,
    pub env: BTreeMap<String, String>,
    /// Labels for the instances and their usage.
    pub labels: BTreeMap<String, String>,
    pub scaling: Scaling,
    /// Let a pause store an instance's memory although that holds secrets.
    pub allow_secrets: bool,
    /// Whether requests need no token. A new service is private.
    pub public: Option<bool>,
    /// Replace the token.
    pub new_token: bool,
    /// Remove the instances of all keys, with their state. Otherwise they stay on their revision.
    pub replace_keys: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServiceMode {
    /// Instances follow the requests in flight.
    #[default]
    Shared,
    /// Each value of a header or a cookie has an instance, which pauses when it is idle.
    Key,
    /// Each request gets a fresh instance.
    Request,
}

/// Which instance a request gets, and how long it may wait.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Scaling {
    pub mode: ServiceMode,
    /// The mode `key` needs this or `key_cookie`.
    pub key_header: Option<String>,
    pub key_cookie: Option<String>,
    /// These two do not apply to the mode `key`.
    pub min_instances: u32,
    pub max_instances: u32,
    /// How many requests an instance gets at once.
    pub concurrency: u32,
    /// After this long without need, an instance is removed or, in the mode `key`, paused.
    pub idle_ms: u64,
    pub max_keys: u32,
    /// Remove a key's instance, with its state, once it has been paused for this long.
    pub forget_after_ms: Option<u64>,
    /// How many requests may wait for an instance.
    pub max_waiting: u32,
    pub queue_timeout_ms: u64,
    /// How long an instance may take to begin its response.
    pub response_timeout_ms: u64,
    /// How many warm guests to keep for new instances.
    pub pool: u32,
}

impl Default for Scaling {
    fn default() -> Self {
        Self {
            mode: ServiceMode::Shared,
            key_header: None,
            key_cookie: None,
            min_instances: 0,
            max_instances: 8,
            concurrency: 64,
            idle_ms: 60_000,
            max_keys: 1000,
            forget_after_ms: None,
            max_waiting: 256,
            queue_timeout_ms: 120_000,
            response_timeout_ms: 300_000,
            pool: 1,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RollbackRequest {
    /// By default the one before the present one.
    pub revision: Option<u32>,
    /// Remove the instances of all keys, with their state.
    pub replace_keys: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Service {
    pub name: String,
    /// An HTTP request to the daemon with this `Host` goes to the service.
    pub host: String,
    pub public: bool,
    /// What a request to a private service needs. Only a deploy and a roll-back return it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    pub created_at: String,
    /// The last ten, newest first. The first one serves.
    pub revisions: Vec<ServiceRevision>,
    pub running_instances: u32,
    pub paused_instances: u32,
    /// The requests that instances are answering. In a fleet, this and the next two fields are those
    /// of one host.
    pub in_flight: u32,
    pub waiting: u32,
    /// Why the last instance did not start.
    pub error: Option<Error>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ServiceRevision {
    pub revision: u32,
    pub created_at: String,
    /// For a roll-back: the revision that it repeats.
    pub copy_of: Option<u32>,
    pub template: String,
    #[schema(value_type = Option<String>)]
    pub template_digest: Option<Digest>,
    pub command: Vec<String>,
    pub start_in: StartIn,
    pub port: u16,
    pub http2: bool,
    pub profile: Profile,
    pub policy: Policy,
    /// The names of its variables.
    pub variables: Vec<String>,
    pub scaling: Scaling,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct ServicePage {
    /// Newest first.
    pub services: Vec<Service>,
    pub next_cursor: Option<String>,
}

/// What makes a sandbox an instance of a service.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Instance {
    pub service: String,
    /// Tells the service from earlier ones of its name.
    pub service_id: String,
    pub revision: u32,
    /// A keyed hash of its key, which may be a secret.
    pub key_hash: Option<String>,
    pub port: u16,
    pub http2: bool,
    pub forget_after_ms: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HealthState {
    #[default]
    Ready,
    /// It has failed, and is not ready again yet.
    Restarting,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ServiceHealth {
    pub state: HealthState,
    pub restarts: u32,
    pub last_failure: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ServiceLogs {
    /// The oldest run comes first.
    pub runs: Vec<ServiceRun>,
    /// Pass this as `cursor` to get only what has been written since.
    pub cursor: String,
}

/// The end of the output of one run of a service.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ServiceRun {
    pub sandbox: String,
    pub command: String,
    pub revision: u32,
    pub stdout_base64: String,
    pub stderr_base64: String,
    /// The offsets at which the two end.
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
}
