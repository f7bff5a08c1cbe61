//! The daemon without its front: tenants, the queue, the pool, sandboxes, tasks and their records.

mod admission;
mod bench;
mod caches;
mod containment;
mod drives;
mod engine;
mod evidence;
mod execution;
mod finder;
mod fleet;
mod guest;
mod maintenance;
mod metrics;
mod pool;
mod routing;
mod sandbox;
mod shutdown;
mod task;
mod template;
mod tenancy;

pub use self::containment::{Filters, serve_egress};
pub use self::engine::Engine;
pub use self::evidence::Search;
pub use self::execution::{Execution, Follower};
pub use self::fleet::{Peer, reachable_url};
pub use self::guest::import;
pub use self::sandbox::{
    ActiveSandbox, CreateSandbox, E2bOptions, ExpiryPause, FileReader, FileWriter, Files,
    RunningCommand, Sample, Snapshot, Watcher, is_same,
};
pub use self::task::{
    Latency, MAX_IDEMPOTENCY_KEY_BYTES, Submitted, TaskLocation, TaskSearch, TaskWatcher,
};
pub use self::template::{UNPACK_COMMAND, unpack_confined};
pub use self::tenancy::{BodyKind, Caller, OpenRequest, Tenant, Unsent, WorkClass};
