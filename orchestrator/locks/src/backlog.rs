//! Counts the requests that wait for a guest to be started, which tells whether the host is
//! overloaded.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Instant;

static WAITING: AtomicU32 = AtomicU32::new(0);
/// Until this many milliseconds of [`uptime`], somebody who has no part in the backlog is being served.
static HURRY_UNTIL: AtomicU64 = AtomicU64::new(0);
const HURRY_MILLISECONDS: u64 = 1000;

fn uptime() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as u64
}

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

    /// Has the backlog count as empty for a moment, so that nothing waits because of it.
    pub fn hurry() {
        HURRY_UNTIL.store(uptime() + HURRY_MILLISECONDS, Ordering::Relaxed);
    }

    /// How many starts wait for each core, besides the one that has it.
    pub(crate) fn depth() -> u32 {
        if uptime() < HURRY_UNTIL.load(Ordering::Relaxed) {
            return 0;
        }
        (WAITING.load(Ordering::Relaxed) / cores() as u32).saturating_sub(1)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        WAITING.fetch_sub(1, Ordering::Relaxed);
    }
}
