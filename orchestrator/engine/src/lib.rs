//! The daemon without its front: tenants, the queue, the pool, sandboxes, tasks and their records.

mod admission;
mod bench;
mod caches;
pub mod config;
mod containment;
mod disk;
mod drives;
mod engine;
mod error;
mod evidence;
mod execution;
mod finder;
mod fleet;
mod guest;
pub mod home;
mod maintenance;
mod metrics;
pub mod model;
mod pool;
mod records;
mod routing;
mod sandbox;
mod shutdown;
mod task;
mod template;
mod tenancy;
mod turns;

pub use containment::{Filters, serve_egress};
pub use engine::Engine;
pub use error::{Code, Error, Result};
pub use evidence::Search;
pub use execution::{Execution, Follower, MAX_INPUT_BYTES};
pub use fleet::{Peer, reachable_url};
pub use guest::{Exported, import};
pub use records::Paging;
pub use sandbox::{
    ActiveSandbox, CreateSandbox, E2bOptions, ExpiryPause, FileReader, FileWriter, Files,
    RunningCommand, Sample, Snapshot, Watcher, is_same,
};
pub use task::{
    Latency, MAX_IDEMPOTENCY_KEY_BYTES, Submitted, TaskLocation, TaskSearch, TaskWatcher,
};
pub use template::{DEFAULT_TEMPLATE, E2B_TEMPLATE, unpack};
pub use tenancy::{
    BodyKind, Caller, DEFAULT_TENANT, KEY_PREFIX, OpenRequest, Tenant, Unsent, WorkClass,
    check_name, new_key,
};
pub use turns::{KeyedGuard, KeyedMutex};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs file and database work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)?
}

/// Our mutexes guard plain collections, which a panic elsewhere leaves usable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An id that nobody can guess, which starts with a letter for its kind.
fn new_id(kind: char) -> Result<String> {
    Ok(format!("{kind}{}", hotcell_runtime::random_hex::<8>()?))
}
