//! Runs guests. This crate has templates, admission, pools and drives, and each guest's start,
//! commands, checkpoints and export.

mod admission;
mod agent;
mod child;
mod command;
mod containment;
mod drives;
mod execution;
mod export;
mod guest;
mod host_size;
mod metrics;
mod plan;
mod planner;
mod pool;
mod profiles;
mod pull;
mod recorder;
mod resources;
mod services;
mod template;
mod unpack;

pub use self::admission::{Admission, Ticket, places_taken, require_within_quota};
pub use self::agent::{GRACE, REQUEST_TIMEOUT, ask, expect_done, unexpected, with_timeout};
pub use self::child::{ARCHIVE_COMMAND, Child, INFLATE_COMMAND};
pub use self::command::{check_env, may_be_root, plan_command, wire_command};
pub use self::containment::{Filters, check_rule_count, expand_sets, require_within_ceiling};
pub use self::drives::{DriveProvider, UNUSED_LIFE};
pub use self::execution::{Ending, Execution, ExitContext, Follower, Log, RunExt, sync_files};
pub use self::export::{Exported, archive, artifacts, guest_fault, import};
pub use self::guest::{Builder, Guest, Guests, Placement, Workspace, synced_paths};
pub use self::host_size::guest_limits;
pub use self::metrics::Metrics;
pub use self::plan::Plan;
pub use self::planner::{HelperJob, Planner};
pub use self::pool::{Lease, PoolHold, PoolState, Pools, StartingTask};
pub use self::profiles::AvailableProfiles;
pub use self::pull::{PULL_COMMAND, PullJob, PulledImage, pull_confined};
pub use self::recorder::{LedgerRecorder, ProblemLog, serve_egress};
pub use self::resources::HostResources;
pub use self::services::GuestServices;
pub use self::template::{
    BuildStamp, Catalog, HealthCheck, MANIFEST_VERSION, Manifest, SettingsExt, Size, Template,
    TemplateRecord, layer_file,
};
pub use self::unpack::{Product, UNPACK_COMMAND, UnpackJob, unpack_confined};
