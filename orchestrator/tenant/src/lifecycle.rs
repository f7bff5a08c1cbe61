//! The daemon's background work, and the steps in which the daemon stops.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Clone, Default)]
pub struct Lifecycle {
    /// Tasks, sandboxes and whatever else a drain waits for.
    pub work: TaskTracker,
    /// Guests that are being prepared or torn down.
    pub background: TaskTracker,
    /// The first step of stopping: new work is refused.
    pub draining: CancellationToken,
    /// The second step: running work is cut short.
    pub stopping: CancellationToken,
    /// The last step: pools and periodic jobs stop.
    pub halted: CancellationToken,
}

impl Lifecycle {
    pub fn spawn_until_halted(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.halted.clone().run_until_cancelled_owned(work));
    }
}
