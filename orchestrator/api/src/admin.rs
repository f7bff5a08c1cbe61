use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::routing::Profile;
use crate::task::TaskRequest;
use crate::template::TemplateStatus;
use crate::tenancy::Scope;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    pub emulated: bool,
    /// The version of Firecracker. It is empty if the daemon runs no microVMs.
    pub firecracker: String,
    /// The profiles that the daemon keeps warm guests for.
    pub profiles: Vec<Profile>,
    /// This host's name in its fleet, if it is in one.
    #[serde(default)]
    pub host: Option<String>,
    /// The caller's tenant.
    pub tenant: String,
    pub scope: Scope,
    /// Whether the daemon is stopping, and so takes no new work.
    pub draining: bool,
    /// The warm pools of all templates, added up.
    pub pool: PoolStatus,
    pub templates: Vec<TemplateStatus>,
    /// The number of queued and running tasks. The tenant `default` sees the count for all tenants,
    /// and any other tenant sees its own.
    pub active_tasks: usize,
    pub active_sandboxes: usize,
    /// VMs that are being prepared or torn down.
    pub background_work: usize,
    /// The sets of network rules that `@NAME` can stand for.
    #[serde(default)]
    #[schema(value_type = std::collections::BTreeMap<String, Vec<String>>)]
    pub rule_sets: crate::containment::RuleSets,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct PoolStatus {
    pub ready: usize,
    pub target: usize,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShutdownRequest {
    /// How long running work may go on. By default `server.drain_timeout`.
    pub timeout_ms: Option<u64>,
    /// Stop at once, and leave tasks and sandboxes running for the next daemon.
    pub keep_running: bool,
}

/// The limits of a garbage collection. A missing one comes from the daemon's configuration.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GcRequest {
    pub max_age_ms: Option<u64>,
    /// How many bytes each tenant's finished tasks and ended sandboxes may take. The newest are
    /// kept.
    pub max_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct GcReport {
    pub tasks_removed: u64,
    pub sandboxes_removed: u64,
    pub objects_removed: u64,
    pub bytes_freed: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct FsckReport {
    pub objects: u64,
    pub bytes: u64,
    #[schema(value_type = Vec<String>)]
    pub damaged: Vec<Digest>,
    /// Tasks whose base, result or artifacts are damaged or lost.
    pub affected_tasks: Vec<String>,
    pub affected_sandboxes: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BareExecRequest {
    pub task: TaskRequest,
    #[schema(maximum = 65535)]
    pub runs: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BareExecReport {
    /// How long each run of the command took. All runs share one running guest.
    pub samples_ms: Vec<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PooledGuests {
    pub guests: Vec<PooledGuest>,
    /// The private memory of each of the caller's running sandboxes, by id.
    pub sandbox_private_bytes: std::collections::BTreeMap<String, u64>,
}

/// What a warm guest has cost the host so far.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PooledGuest {
    #[schema(value_type = String)]
    pub template: Digest,
    pub profile: Profile,
    /// The name of its snapshot's directory in the daemon's cache. A container has none.
    pub snapshot: Option<String>,
    /// The resident memory that the guest shares with no other process.
    pub private_bytes: u64,
    pub cpu_ns: u64,
    /// How often the host has scheduled one of the guest's threads.
    pub wakeups: u64,
}
