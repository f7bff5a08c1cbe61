//! Locks, counters and blocking work, as all of the daemon's crates use them.

mod counter;
mod keyed;

use std::sync::{Mutex, MutexGuard, PoisonError};

use hotcell_api::Result;
use tokio_util::sync::CancellationToken;

pub use self::counter::{ByteCounter, Charge};
pub use self::keyed::{Keyed, KeyedGuard, KeyedMutex};

/// Runs file and database work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)?
}

/// Locks `mutex` and ignores poisoning. Our mutexes guard plain collections, which stay usable
/// after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails if the client that asked for the work has disconnected.
pub fn require_client(has_left: &CancellationToken) -> std::io::Result<()> {
    if has_left.is_cancelled() { Err(std::io::Error::other("the client has left")) } else { Ok(()) }
}
