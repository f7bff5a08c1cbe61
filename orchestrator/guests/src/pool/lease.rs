use hotcell_api::Start;
use hotcell_runtime::Cell;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

/// A VM that is ours alone. Dropping the lease destroys it, off the caller's path.
pub struct Lease {
    vm: Option<Cell>,
    pub start: Start,
    background: TaskTracker,
    pub(super) in_use: Option<watch::Receiver<()>>,
}

impl Lease {
    pub fn of(vm: Cell, start: Start, background: &TaskTracker) -> Self {
        Self { vm: Some(vm), start, background: background.clone(), in_use: None }
    }

    /// From now on, refills do not yield to it.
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
    /// The engine awaits its background work when it stops, and sweeps after that.
    fn drop(&mut self) {
        if let Some(vm) = self.vm.take() {
            self.background.spawn(vm.destroy());
        }
    }
}
