//! The daemon's services: tenants, templates, tasks, sandboxes and their evidence. [`Engine`] puts
//! them together, and [`Backends`] names all that differs when there are many hosts.

mod authorizer;
mod bench;
mod collector;
mod daemon;
mod engine;
mod events;
mod evidence;
mod git;
mod keys;
mod live;
mod log_journal;
mod logs;
mod receipts;
mod replication;
mod rotation;
mod sandbox;
mod search;
mod service;
mod takeover;
mod task;
mod template;
mod tenancy;
mod uploads;
mod urls;
mod usage;
mod volumes;
mod webhooks;

pub use self::collector::UPLOAD_TIMEOUT;
pub use self::engine::{Backends, Engine};
pub use self::events::EventReader;
pub use self::evidence::Search;
pub use self::git::{Bundle, BundleSource, fetch_repository, make_bundle};
pub use self::logs::remove_logs;
pub use self::replication::Replication;
pub use self::sandbox::{
    ActiveSandbox, CommandJob, CreateSandbox, E2bOptions, ExpiryPause, FileReader, FileWriter,
    Files, RunningCommand, Sample, SandboxDirectory, SandboxJob, SandboxSearch, Sandboxes,
    Snapshot, Watcher, has_moved, is_same,
};
pub use self::service::{Admitted, HOST_SEPARATOR, LogCursor, RunningService};
pub use self::takeover::UnfinishedWork;
pub use self::task::{
    FinalResult, Latency, MAX_IDEMPOTENCY_KEY_BYTES, NewTask, Recorded, Submitted, TaskJob,
    TaskQueue, TaskSearch, Tasks,
};
pub use self::template::TaggedBuild;
pub use self::usage::UsageQuery;
