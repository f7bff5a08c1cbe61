//! The daemon's services: tenants, templates, tasks, sandboxes and their evidence. [`Engine`] puts
//! them together, and [`Backends`] names all that differs when there are many hosts.

mod authorizer;
mod bench;
mod collector;
mod daemon;
mod engine;
mod evidence;
mod keys;
mod live;
mod log_journal;
mod logs;
mod replication;
mod sandbox;
mod takeover;
mod task;
mod template;
mod tenancy;

pub use self::collector::UPLOAD_TIMEOUT;
pub use self::engine::{Backends, Engine};
pub use self::evidence::Search;
pub use self::logs::remove_logs;
pub use self::replication::Replication;
pub use self::sandbox::{
    ActiveSandbox, CommandJob, CreateSandbox, E2bOptions, ExpiryPause, FileReader, FileWriter,
    Files, RunningCommand, Sample, SandboxDirectory, SandboxJob, Sandboxes, Snapshot, Watcher,
    has_moved, is_same,
};
pub use self::takeover::UnfinishedWork;
pub use self::task::{
    FinalResult, Latency, MAX_IDEMPOTENCY_KEY_BYTES, NewTask, Recorded, Submitted, TaskJob,
    TaskQueue, TaskSearch, Tasks,
};
pub use self::template::TaggedBuild;
