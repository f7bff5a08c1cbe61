//! Keeps a pool at its target. Refills run in parallel, and give way to tasks only while the CPU is
//! short and the pool can afford it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hotcell_api::{Profile, Result};
use hotcell_locks::cores;
use hotcell_runtime::drive::Drive;
use hotcell_runtime::{Cell, Priority, Tracking};
use hotcell_sync::lock;
use tokio::sync::{Semaphore, watch};
use tokio::task::{Id, JoinSet};
use tokio::time::{sleep, sleep_until, timeout};

use super::Pool;

/// A task counts as starting for this long. One that runs longer holds no refill back.
const START_TIME: Duration = Duration::from_millis(500);
/// About how long a client takes to fetch the diff and the receipt of a task that has ended.
const HAND_OVER_TIME: Duration = Duration::from_millis(100);

/// Counts the host's cores that no starting task needs.
pub struct SpareCores(Arc<Semaphore>);

/// Takes a core from [`SpareCores`] until it is dropped, or its time has passed.
pub struct StartingTask {
    _running: watch::Receiver<()>,
    spare_cores: Arc<Semaphore>,
}

impl Default for SpareCores {
    fn default() -> Self {
        Self(Semaphore::new(cores()).into())
    }
}

impl SpareCores {
    pub fn take_one(&self) -> StartingTask {
        self.take_one_for(START_TIME)
    }

    pub fn take_one_for(&self, longest: Duration) -> StartingTask {
        let (ended, _running) = watch::channel(());
        if let Ok(core) = self.0.clone().try_acquire_owned() {
            tokio::spawn(async move { (timeout(longest, ended.closed()).await, core).0 });
        }
        StartingTask { _running, spare_cores: self.0.clone() }
    }

    async fn await_one(&self) {
        let _ = self.0.acquire().await;
    }
}

impl StartingTask {
    /// If no core is spare, lets the task's client go first: a teardown and a refill would delay it.
    pub async fn hand_over(self) {
        if self.spare_cores.available_permits() == 0 {
            sleep(HAND_OVER_TIME).await;
        }
    }
}

/// The guests that are being prepared.
struct Refills {
    running: JoinSet<Result<()>>,
    /// The repository that each will pre-mount, if any.
    premounts: HashMap<Id, Drive>,
    /// Those that will track the pages that they write.
    tracked: HashSet<Id>,
    priority: watch::Sender<Priority>,
}

impl Pool {
    /// Keeps the pool at its target until it is retired.
    pub async fn keep_filled(self: Arc<Self>) {
        let (running, premounts, tracked) = Default::default();
        let mut refills =
            Refills { running, premounts, tracked, priority: watch::Sender::new(Priority::Refill) };
        while !self.retired.is_cancelled() {
            self.remove_dead();
            self.remove_stale();
            let most = lock(&self.target).most;
            self.keep_only(self.within_allowance(most));
            if self.missing() > refills.running.len() {
                self.spare_cores.await_one().await;
            }
            self.start_refills(&mut refills);
            let ended = tokio::select! {
                () = self.shrunk.notified() => continue,
                Some(ended) = refills.running.join_next_with_id() => ended,
            };
            let (id, added) =
                ended.unwrap_or_else(|it| (it.id(), Err(anyhow::Error::from(it).into())));
            refills.premounts.remove(&id);
            refills.tracked.remove(&id);
            if let Err(error) = added {
                self.retired
                    .run_until_cancelled(sleep_until(self.back_off(error).until.into()))
                    .await;
            }
        }
        while refills.running.join_next().await.is_some() {}
        self.empty();
        *self.snapshot.lock().await = None;
        if self.profile == Profile::Microvm
            && let Err(error) = self.runtime.discard_snapshot(&self.machine)
        {
            tracing::error!("cannot remove a snapshot: {error:#}");
        }
    }

    pub async fn shrink_when_idle(self: Arc<Self>) {
        let period = lock(&self.target).period;
        while self.retired.run_until_cancelled(sleep(period)).await.is_some() {
            lock(&self.target).end_period();
            let kept = lock(&self.target).now;
            self.keep_only(kept);
            self.shrunk.notify_one();
        }
    }

    fn missing(&self) -> usize {
        let target = self.within_allowance(lock(&self.target).now);
        target.saturating_sub(self.ready.lock().len())
    }

    fn start_refills(self: &Arc<Self>, refills: &mut Refills) {
        // On a busy host, a refill at the lowest priority would never end. Once the pool runs low,
        // it is only doing what the next task would otherwise have to do for itself.
        let missing = self.missing();
        let is_low = missing > self.ready.lock().len();
        refills.priority.send_replace(if is_low { Priority::Serving } else { Priority::Refill });
        let has_failed = lock(&self.backoff).is_some();
        let most = if has_failed { 1 } else { cores() * (1 + usize::from(is_low)) };
        while refills.running.len() < missing.min(most) {
            let (tracking, may_premount) = self.next_tracking(refills.tracked.len());
            let repository =
                self.likely_repository(refills.premounts.values()).filter(|_| may_premount);
            let added =
                self.clone().add_one(repository.clone(), tracking, refills.priority.subscribe());
            let id = refills.running.spawn(self.background.track_future(added)).id();
            refills.premounts.extend(repository.map(|repository| (id, repository)));
            refills.tracked.extend((tracking == Tracking::DirtyPages).then_some(id));
        }
    }

    /// Also returns whether the VM may pre-mount a repository. While tracked VMs are few, they are kept
    /// free for any sandbox.
    fn next_tracking(&self, coming: usize) -> (Tracking, bool) {
        let size = self.within_allowance(lock(&self.target).now);
        let wanted = lock(&self.tracking_demand).wanted(size);
        let is_tracked = |vm: &&Cell| vm.tracking() == Tracking::DirtyPages;
        match coming + self.ready.lock().iter().filter(is_tracked).count() < wanted {
            true => (Tracking::DirtyPages, wanted == size),
            false => (Tracking::Off, true),
        }
    }

    async fn add_one(
        self: Arc<Self>,
        repository: Option<Drive>,
        tracking: Tracking,
        mut priority: watch::Receiver<Priority>,
    ) -> Result<()> {
        let (first, started) = (*priority.borrow(), Instant::now());
        self.disk.require_no_loss_since(started)?;
        let mut vm = self.make(first, tracking).await?;
        let share = vm.cpu_share();
        let promote = async {
            if priority.wait_for(|priority| *priority == Priority::Serving).await.is_ok() {
                let _ = share.set(Priority::Serving);
            }
            std::future::pending().await
        };
        let prepared = tokio::select! {
            prepared = self.prepare(&mut vm, repository) => prepared,
            never = promote => never,
        };
        let prepared = prepared.and_then(|()| share.set(Priority::Refill));
        let prepared = prepared.map_err(|error| self.disk.blame(error));
        if let Err(error) = prepared.and_then(|()| self.disk.require_no_loss_since(started)) {
            vm.destroy().await;
            return Err(error);
        }
        let (pool, link) = (self.clone(), vm.link().clone());
        tokio::spawn(async move {
            link.closed().await;
            pool.shrunk.notify_one();
        });
        // The VM can be claimed meanwhile, and until then it uses only idle cores.
        if let Cell::Vm(restored) = &vm
            && self.machine.working_set.max_bytes > 0
        {
            self.background.spawn(restored.touch_working_set());
        }
        self.ready.lock().push_back(vm);
        *lock(&self.backoff) = None;
        Ok(())
    }

    async fn prepare(&self, vm: &mut Cell, repository: Option<Drive>) -> anyhow::Result<()> {
        if let Cell::Vm(restored) = vm {
            restored.rehearse(self.workspace_bytes).await?;
            self.machine.service.warm_up(restored.link()).await?;
            // The drive cache may have evicted it since it was chosen.
            if let Some(repository) = repository.filter(|drive| drive.path.exists()) {
                restored.premount(repository).await?;
            }
        }
        vm.prepare_workspace(self.workspace_bytes).await.map(drop)
    }

    /// Picks a repository to pre-mount. A template with a service gets none, because the service
    /// could read the workspace before the ledger records anything.
    fn likely_repository<'a>(&self, coming: impl Iterator<Item = &'a Drive>) -> Option<Drive> {
        if self.profile != Profile::Microvm || self.machine.service.start.is_some() {
            return None;
        }
        let mut premounted = Vec::from_iter(coming.cloned());
        premounted.extend(self.ready.lock().iter().filter_map(Cell::premounted).cloned());
        let size = lock(&self.target).now;
        lock(&self.demand).next(&premounted, size)
    }
}
