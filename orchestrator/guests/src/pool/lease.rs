use hotcell_api::Start;
use hotcell_runtime::Cell;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::refill::StartingTask;

/// Exclusive ownership of a VM or container. Dropping the lease destroys it in the background.
pub struct Lease {
    vm: Option<Cell>,
    pub start: Start,
    background: TaskTracker,
    pub(super) in_use: Option<(watch::Receiver<()>, StartingTask)>,
}

impl Lease {
    pub fn of(vm: Cell, start: Start, background: &TaskTracker) -> Self {
        Self { vm: Some(vm), start, background: background.clone(), in_use: None }
    }

    /// Stops counting the guest as a running task, so that it no longer delays refills of the pool.
    pub fn mark_long_running(&mut self) {
        self.in_use = None;
    }
}

impl std::ops::Deref for Lease {
    type Target = Cell;

    fn deref(&self) -> &Cell {
        self.vm.as_ref().expect("a lease has its VM until it is dropped")
    }
}

impl std::ops::DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Cell {
        self.vm.as_mut().expect("a lease has its VM until it is dropped")
    }
}

impl Drop for Lease {
    /// On shutdown, the daemon waits for this background work and then sweeps up leftover jails.
    fn drop(&mut self) {
        let Some(vm) = self.vm.take() else { return };
        let task = self.in_use.take().map(|(_, task)| task);
        self.background.spawn(async move {
            if let Some(task) = task {
                task.hand_over().await;
            }
            vm.destroy().await;
        });
    }
}
