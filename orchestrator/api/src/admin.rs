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
    /// Empty if it runs no microVMs.
    pub firecracker: String,
    /// Those that it keeps warm.
    pub profiles: Vec<Profile>,
    /// Its name in its fleet, if it is in one.
    #[serde(default)]
    pub host: Option<String>,
    /// Who asked.
    pub tenant: String,
    pub scope: Scope,
    /// It is stopping, and takes no new work.
    pub draining: bool,
    /// Summed over the templates.
    pub pool: PoolStatus,
    pub templates: Vec<TemplateStatus>,
    /// Tasks that are queued or running: of all tenants for `default`, and otherwise the caller's.
    pub active_tasks: usize,
    pub active_sandboxes: usize,
    /// VMs that are being prepared or torn down.
    pub background_work: usize,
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

/// What is not given comes from the daemon's configuration.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GcRequest {
    pub max_age_ms: Option<u64>,
    /// For each tenant's finished tasks and ended sandboxes, newest first.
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
    /// Each run of the command in one running guest.
    pub samples_ms: Vec<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PooledGuests {
    pub guests: Vec<PooledGuest>,
}

/// What a warm guest has cost the host so far.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PooledGuest {
    #[schema(value_type = String)]
    pub template: Digest,
    pub profile: Profile,
    /// Resident, and shared with no other process.
    pub private_bytes: u64,
    pub cpu_ns: u64,
    /// How often one of its threads has been given a core.
    pub wakeups: u64,
}
