//! Counts the requests that wait for a guest to be started, which tells whether the host is
//! overloaded.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

static WAITING: AtomicU32 = AtomicU32::new(0);

/// The number of hardware threads that this process may use.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// A place in the backlog, until it is dropped.
pub struct Backlog(());

impl Backlog {
    pub fn join() -> Self {
        WAITING.fetch_add(1, Ordering::Relaxed);
        Self(())
    }

    /// How many starts wait for each core, besides the one that has it.
    pub(crate) fn depth() -> u32 {
        (WAITING.load(Ordering::Relaxed) / cores() as u32).saturating_sub(1)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, Ordering::Relaxed);
    }
}
