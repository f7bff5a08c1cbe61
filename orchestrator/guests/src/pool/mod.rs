//! The warm guests of one template and profile. Each leaves the pool once and never returns.

mod allowance;
mod demand;
mod lease;
mod pools;
mod target;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hotcell_api::{Code, Error, PoolStatus, Profile, Result, Start};
use hotcell_home::Disk;
use hotcell_home::config::drive_bytes;
use hotcell_runtime::drive::Drive;
use hotcell_runtime::{Cell, Container, Machine, OciRuntime, Priority, Runtime, Snapshot, Vm};
use hotcell_sync::lock;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::demand::Demand;
pub use self::lease::Lease;
pub use self::pools::Pools;
use self::target::Target;
use crate::template::Template;

const LONGEST_BACKOFF: Duration = Duration::from_mins(5);
/// After this many failed restores in a row, the snapshot is assumed to be broken and is rebuilt.
const RESTORE_ATTEMPTS: u32 = 3;
/// While warm VMs remain, a refill waits up to this long for running tasks to end.
const REFILL_YIELD: Duration = Duration::from_millis(500);

pub struct Pool {
    pub template: Arc<Template>,
    pub machine: Machine,
    pub profile: Profile,
    max_processes: u32,
    target: Mutex<Target>,
    /// The most warm VMs that there is memory for.
    allowed: AtomicUsize,
    demand: Mutex<Demand<Drive>>,
    workspace_bytes: u64,
    runtime: Arc<Runtime>,
    disk: Arc<Disk>,
    background: TaskTracker,
    ready: Mutex<VecDeque<Cell>>,
    /// The lock is held while the snapshot is built, so that it is built only once.
    snapshot: tokio::sync::Mutex<Option<Arc<Snapshot>>>,
    backoff: Mutex<Option<Backoff>>,
    shrunk: Notify,
    retired: CancellationToken,
    /// Each guest that runs a task holds one receiver of this channel.
    in_use: watch::Sender<()>,
}

#[derive(Default)]
pub struct PoolState {
    pub status: PoolStatus,
    pub least: usize,
    pub most: usize,
    pub error: Option<Error>,
}

#[derive(Clone)]
struct Backoff {
    error: Error,
    pause: Duration,
    until: Instant,
}

impl Pool {
    /// Creates an empty pool, which stays empty until [`Pool::retarget`] is called.
    pub(super) fn new(
        pools: &Pools,
        template: Arc<Template>,
        machine: Machine,
        profile: Profile,
    ) -> Arc<Self> {
        Arc::new(Self {
            allowed: AtomicUsize::new(if template.is_built_in() { usize::MAX } else { 0 }),
            template,
            machine,
            profile,
            max_processes: pools.config.tasks.max_processes,
            target: Mutex::new(Target::new(0, 0, pools.config.host.pool_idle)),
            workspace_bytes: drive_bytes(pools.config.tasks.disk.0),
            runtime: pools.runtime.clone(),
            disk: pools.disk.clone(),
            background: pools.lifecycle.background.clone(),
            retired: CancellationToken::new(),
            ready: Mutex::default(),
            demand: Mutex::default(),
            snapshot: tokio::sync::Mutex::default(),
            backoff: Mutex::default(),
            shrunk: Notify::new(),
            in_use: watch::Sender::new(()),
        })
    }

    /// Takes a warm guest or starts a new one. Do not cancel this future: a half-started VM is
    /// removed only by the next sweep.
    pub async fn claim(&self, wanted: Start, repository: &Drive) -> Result<Lease> {
        let in_use = self.in_use.subscribe();
        let pooled = if wanted == Start::Pool { self.take_ready(repository) } else { None };
        let (vm, start) = match pooled {
            Some(vm) => (vm, Start::Pool),
            None if self.profile != Profile::Microvm => {
                (self.make(Priority::Serving).await?, Start::Boot)
            }
            None if wanted == Start::Boot => {
                (Cell::Vm(Vm::boot(&self.runtime, &self.machine).await?.into()), wanted)
            }
            None => (self.make(Priority::Serving).await?, Start::Restore),
        };
        let mut lease = Lease::of(vm, start, &self.background);
        lease.in_use = Some(in_use);
        lease.set_priority(Priority::Serving)?;
        match (start, self.profile) {
            (Start::Boot, Profile::Microvm) => self.machine.service.start(lease.link()).await?,
            (Start::Restore, _) => self.machine.service.start_in_clone(lease.link()).await?,
            _ => {}
        }
        Ok(lease)
    }

    pub fn state(&self) -> PoolState {
        let ready = lock(&self.ready).iter().filter(|vm| vm.is_alive()).count();
        let error = lock(&self.backoff).as_ref().map(|backoff| backoff.error.clone());
        let target = lock(&self.target);
        PoolState {
            status: PoolStatus { ready, target: self.within_allowance(target.now) },
            least: target.least,
            most: target.most,
            error,
        }
    }

    pub fn retarget(&self, target: Target) {
        *lock(&self.target) = target;
        self.shrunk.notify_one();
    }

    /// Returns the current target of warm VMs, and its maximum.
    pub fn wanted(&self) -> (usize, usize) {
        let target = lock(&self.target);
        (target.now, target.most)
    }

    pub fn allow(&self, vms: usize) {
        if self.allowed.swap(vms, Ordering::Relaxed) != vms {
            self.keep_only(vms);
            self.shrunk.notify_one();
        }
    }

    fn within_allowance(&self, vms: usize) -> usize {
        vms.min(self.allowed.load(Ordering::Relaxed))
    }

    /// Returns whether the pool is building its snapshot or one of its guests runs a task.
    pub fn is_busy(&self) -> bool {
        self.snapshot.try_lock().is_err() || self.in_use.receiver_count() > 0
    }

    /// Returns the snapshot's size on disk, or `None` if it is not built yet.
    pub fn snapshot_bytes(&self) -> Option<u64> {
        Some(self.snapshot.try_lock().ok()?.as_ref()?.bytes())
    }

    /// Shuts the pool down, which removes its warm VMs and its snapshot. A claim in progress may
    /// still get a VM.
    pub fn retire(&self) {
        self.retired.cancel();
        self.retarget(Target::new(0, 0, Duration::ZERO));
    }

    /// Checks that the template starts. For a microVM, this also builds the snapshot if it is
    /// missing.
    pub async fn self_test(&self) -> Result<()> {
        if let Some(oci) = OciRuntime::of(self.profile) {
            return Ok(self.prepare_container(oci, Priority::Serving).await?.self_test().await?);
        }
        let mut slot = self.snapshot.lock().await;
        *slot = Some(
            Snapshot::ensure(&self.runtime, &self.machine)
                .await
                .map_err(|error| self.disk.blame(error))?
                .into(),
        );
        *lock(&self.backoff) = None;
        drop(slot);
        if self.machine.service.starts_in_each_clone {
            let vm =
                Lease::of(self.make(Priority::Serving).await?, Start::Restore, &self.background);
            self.machine.service.start_in_clone(vm.link()).await?;
        }
        Ok(())
    }

    /// Returns the process ids of each warm guest.
    pub fn processes(&self) -> Vec<Vec<i32>> {
        lock(&self.ready).iter().map(Cell::processes).collect()
    }

    /// Keeps the pool at its target, one VM at a time, until it is retired.
    pub async fn keep_filled(self: Arc<Self>) {
        while !self.retired.is_cancelled() {
            self.remove_dead();
            self.remove_stale();
            let most = lock(&self.target).most;
            self.keep_only(self.within_allowance(most));
            let ready = lock(&self.ready).len();
            if ready >= self.within_allowance(lock(&self.target).now) {
                self.shrunk.notified().await;
                continue;
            }
            if ready > 0 {
                let _ = timeout(REFILL_YIELD, self.in_use.closed()).await;
            }
            if let Err(error) = self.background.track_future(self.add_one()).await {
                let until = self.back_off(error).until;
                self.retired
                    .run_until_cancelled(sleep(until.saturating_duration_since(Instant::now())))
                    .await;
            }
        }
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

    pub fn empty(&self) {
        self.keep_only(0);
    }

    fn keep_only(&self, count: usize) {
        let mut ready = lock(&self.ready);
        let surplus = ready.len().saturating_sub(count);
        for vm in ready.drain(..surplus) {
            self.background.spawn(vm.destroy());
        }
    }

    async fn add_one(self: &Arc<Self>) -> Result<()> {
        let mut vm = self.make(Priority::Refill).await?;
        let prepared = async {
            if let Cell::Vm(restored) = &mut vm {
                restored.rehearse(self.workspace_bytes).await?;
                self.machine.service.warm_up(restored.link()).await?;
                if let Some(repository) = self.likely_repository() {
                    restored.premount(repository).await?;
                }
            }
            vm.prepare_workspace(self.workspace_bytes).await
        };
        if let Err(error) = prepared.await {
            let error = self.disk.blame(error);
            vm.destroy().await;
            return Err(error);
        }
        let (pool, link) = (self.clone(), vm.link().clone());
        tokio::spawn(async move {
            link.closed().await;
            pool.shrunk.notify_one();
        });
        lock(&self.ready).push_back(vm);
        *lock(&self.backoff) = None;
        Ok(())
    }

    /// Picks a repository to pre-mount. A template with a service gets none, because the service
    /// could read the workspace before the ledger records anything.
    fn likely_repository(&self) -> Option<Drive> {
        let premounted: Vec<_> =
            lock(&self.ready).iter().filter_map(Cell::premounted).cloned().collect();
        let size = lock(&self.target).now;
        let likely = lock(&self.demand).next(&premounted, size);
        likely.filter(|drive| self.machine.service.start.is_none() && drive.path.exists())
    }

    /// Takes the oldest warm guest that has this repository pre-mounted, or else the oldest that
    /// has none.
    fn take_ready(&self, repository: &Drive) -> Option<Cell> {
        self.remove_dead();
        let (found, vm) = {
            let mut ready = lock(&self.ready);
            let oldest = |premounted| ready.iter().position(|vm| vm.premounted() == premounted);
            let chosen = oldest(Some(repository)).or_else(|| oldest(None));
            (chosen.map_or(0, |_| ready.len()), chosen.and_then(|index| ready.remove(index)))
        };
        let mut target = lock(&self.target);
        target.note_claim(found);
        lock(&self.demand).note_claim(repository.clone(), target.now);
        self.shrunk.notify_one();
        vm
    }

    /// Destroys warm VMs whose pre-mounted repository is no longer requested or no longer cached.
    pub fn remove_stale(&self) {
        let is_stale = |vm: &Cell| {
            vm.premounted()
                .is_some_and(|drive| !lock(&self.demand).remembers(drive) || !drive.path.exists())
        };
        if self.remove_where(is_stale) > 0 {
            self.shrunk.notify_one();
        }
    }

    fn remove_dead(&self) {
        self.remove_where(|vm| {
            let is_dead = !vm.is_alive();
            if is_dead {
                let template = self.template.title();
                tracing::warn!(template, vm = vm.id(), "replacing a dead pooled VM");
            }
            is_dead
        });
    }

    /// Destroys the warm guests that match `is_unfit`, and returns their number.
    fn remove_where(&self, is_unfit: impl Fn(&Cell) -> bool) -> usize {
        let mut ready = lock(&self.ready);
        let (unfit, fit): (VecDeque<_>, _) = ready.drain(..).partition(is_unfit);
        *ready = fit;
        let removed = unfit.len();
        for vm in unfit {
            self.background.spawn(vm.destroy());
        }
        removed
    }

    async fn make(&self, priority: Priority) -> Result<Cell> {
        Ok(match OciRuntime::of(self.profile) {
            Some(oci) => Cell::Container(self.prepare_container(oci, priority).await?.into()),
            None => Cell::Vm(self.restore(priority).await?.into()),
        })
    }

    async fn prepare_container(&self, oci: OciRuntime, priority: Priority) -> Result<Container> {
        let prepared =
            Container::prepare(&self.runtime, oci, &self.machine, self.max_processes, priority);
        prepared.await.map_err(|error| self.disk.blame(error))
    }

    async fn restore(&self, priority: Priority) -> Result<Vm> {
        let mut failures = 0;
        loop {
            let snapshot = self.snapshot().await?;
            let error = match Vm::restore(&self.runtime, &snapshot, priority).await {
                Ok(vm) => return Ok(vm),
                Err(error) => self.disk.blame(error),
            };
            failures += 1;
            if failures > RESTORE_ATTEMPTS
                || error.code == Code::HostDiskFull
                || self.background.is_closed()
            {
                return Err(error);
            }
            tracing::warn!(template = self.template.title(), %error, "a restore failed");
            if failures == RESTORE_ATTEMPTS {
                // Another caller may have built a new one already.
                let mut slot = self.snapshot.lock().await;
                if slot.take_if(|current| Arc::ptr_eq(current, &snapshot)).is_some() {
                    snapshot.discard()?;
                }
            }
        }
    }

    /// Returns the snapshot, and builds it if needed. During a backoff, it returns the last error
    /// at once instead of building.
    async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let mut slot = self.snapshot.lock().await;
        if let Some(snapshot) = &*slot {
            return Ok(snapshot.clone());
        }
        if let Some(backoff) = lock(&self.backoff).as_ref().filter(|it| Instant::now() < it.until) {
            return Err(backoff.error.clone());
        }
        match Snapshot::ensure(&self.runtime, &self.machine).await {
            Ok(snapshot) => {
                *lock(&self.backoff) = None;
                Ok(slot.insert(Arc::new(snapshot)).clone())
            }
            Err(error) => Err(self.back_off(self.disk.blame(error)).error),
        }
    }

    /// Records a failure and doubles the backoff, unless one is already running.
    fn back_off(&self, mut error: Error) -> Backoff {
        let mut slot = lock(&self.backoff);
        if let Some(running) = slot.as_ref().filter(|backoff| Instant::now() < backoff.until) {
            return running.clone();
        }
        let pause = slot.as_ref().map_or(Duration::from_secs(2), |last| last.pause * 2);
        // A full disk is no fault of the template, which should serve as soon as there is room.
        let pause = if error.code == Code::HostDiskFull {
            Duration::from_secs(2)
        } else {
            pause.min(LONGEST_BACKOFF)
        };
        if !matches!(error.code, Code::HostDiskFull | Code::TemplateBroken) {
            let advice = match self.template.is_built_in() {
                true => {
                    "check it with `hotcell doctor`, or build it again with `hotcell setup --refresh`"
                }
                false => "build or import it again",
            };
            let name = self.template.title();
            error = Code::TemplateBroken.because(format!(
                "the template \"{name}\" does not start, and rests for {pause:?}; {advice}: {error}"
            ));
        }
        tracing::error!(template = self.template.title(), %error, "the template rests");
        slot.insert(Backoff { error, pause, until: Instant::now() + pause }).clone()
    }
}
