//! The warm guests of one template and profile. Each leaves the pool once and never returns.

mod allowance;
mod demand;
mod lease;
mod pools;
mod refill;
mod target;
mod tracking;

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hotcell_api::{Code, Error, PoolStatus, Profile, Result, Start};
use hotcell_home::Disk;
use hotcell_home::config::drive_bytes;
use hotcell_locks::{Lock, MeteredMutex};
use hotcell_runtime::drive::Drive;
use hotcell_runtime::{
    Cell, Container, Machine, OciRuntime, Priority, Runtime, Snapshot, Tracking, Vm,
};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::demand::Demand;
pub use self::lease::Lease;
pub use self::pools::{PoolHold, Pools};
pub use self::refill::{SpareCores, StartingTask};
use self::target::Target;
use self::tracking::TrackingDemand;
use crate::template::Template;

const LONGEST_BACKOFF: Duration = Duration::from_mins(5);
/// After this many failed restores in a row, the snapshot is assumed to be broken and is rebuilt.
const RESTORE_ATTEMPTS: u32 = 3;

pub struct Pool {
    pub template: Arc<Template>,
    /// The id of the tenant whose memory its warm guests count against. It is empty for the host's.
    owner: String,
    /// Whether it runs another service than its template names.
    has_own_service: bool,
    pub machine: Machine,
    pub profile: Profile,
    max_processes: u32,
    target: Mutex<Target>,
    /// The most warm VMs that there is memory for.
    allowed: AtomicUsize,
    demand: Mutex<Demand<Drive>>,
    tracking_demand: Mutex<TrackingDemand>,
    workspace_bytes: u64,
    runtime: Arc<Runtime>,
    disk: Arc<Disk>,
    background: TaskTracker,
    spare_cores: Arc<SpareCores>,
    ready: MeteredMutex<VecDeque<Cell>>,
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
        service_of: Option<&Tenant>,
    ) -> Arc<Self> {
        let owner = service_of.map_or(&template.owner, |tenant| &tenant.id).clone();
        Arc::new(Self {
            allowed: AtomicUsize::new(if owner.is_empty() { usize::MAX } else { 0 }),
            owner,
            has_own_service: service_of.is_some(),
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
            spare_cores: pools.spare_cores.clone(),
            ready: MeteredMutex::new(Lock::Pool, VecDeque::new()),
            demand: Mutex::default(),
            tracking_demand: Mutex::default(),
            snapshot: tokio::sync::Mutex::default(),
            backoff: Mutex::default(),
            shrunk: Notify::new(),
            in_use: watch::Sender::new(()),
        })
    }

    /// Takes a warm guest or starts a new one. Do not cancel this future: a half-started VM is
    /// removed only by the next sweep.
    pub async fn claim(
        &self,
        tenant: &Tenant,
        wanted: Start,
        repository: &Drive,
        tracking: Tracking,
    ) -> Result<Lease> {
        let in_use = (self.in_use.subscribe(), self.spare_cores.take_one());
        let pooled =
            if wanted == Start::Pool { self.take_ready(repository, tracking) } else { None };
        // To wait for a snapshot takes no CPU, so it is no part of the backlog.
        if pooled.is_none() && self.profile == Profile::Microvm && wanted != Start::Boot {
            self.snapshot().await?;
        }
        let waiting = if pooled.is_none() { Some(tenant.turn_to_start().await) } else { None };
        let (vm, start) = match pooled {
            Some(vm) => (vm, Start::Pool),
            None if self.profile != Profile::Microvm => {
                (self.make(Priority::Serving, tracking).await?, Start::Boot)
            }
            None if wanted == Start::Boot => {
                (Cell::Vm(Vm::boot(&self.runtime, &self.machine).await?.into()), wanted)
            }
            None => (self.make(Priority::Serving, tracking).await?, Start::Restore),
        };
        drop(waiting);
        let mut lease = Lease::of(vm, start, &self.background);
        lease.in_use = Some(in_use);
        lease.cpu_share().set(Priority::Serving)?;
        match (start, self.profile) {
            (Start::Boot, Profile::Microvm) => self.machine.service.start(lease.link()).await?,
            (Start::Restore, _) => self.machine.service.start_in_clone(lease.link()).await?,
            _ => {}
        }
        Ok(lease)
    }

    pub fn state(&self) -> PoolState {
        let ready = self.ready.lock().iter().filter(|vm| !vm.link().is_closed()).count();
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

    pub fn snapshot_name(&self) -> Option<String> {
        self.snapshot.try_lock().ok()?.as_ref()?.name()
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
            return Ok(self.prepare_container(oci).await?.self_test().await?);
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
            let vm = Lease::of(
                self.make(Priority::Serving, Tracking::Off).await?,
                Start::Restore,
                &self.background,
            );
            self.machine.service.start_in_clone(vm.link()).await?;
        }
        Ok(())
    }

    /// Returns the process ids of each warm guest.
    pub fn processes(&self) -> Vec<Vec<i32>> {
        self.ready.lock().iter().map(Cell::processes).collect()
    }

    pub fn empty(&self) {
        self.keep_only(0);
        self.shrunk.notify_one();
    }

    fn keep_only(&self, count: usize) {
        let mut ready = self.ready.lock();
        let surplus = ready.len().saturating_sub(count);
        for vm in ready.drain(..surplus) {
            self.background.spawn(vm.destroy());
        }
    }

    /// Takes the oldest warm guest that has this repository pre-mounted, or else the oldest that
    /// has none. Tracked VMs are left to the claims that need them, as long as there are others.
    fn take_ready(&self, repository: &Drive, tracking: Tracking) -> Option<Cell> {
        lock(&self.tracking_demand).note_claim(tracking);
        let (found, vm) = loop {
            let mut ready = self.ready.lock();
            let oldest = |premounted| {
                let with = |tracking| {
                    ready
                        .iter()
                        .position(|vm| vm.premounted() == premounted && vm.tracking() == tracking)
                };
                with(tracking).or_else(|| with(Tracking::DirtyPages))
            };
            // A container has no checkpoints of its memory, so it serves any claim.
            let any = || (self.profile != Profile::Microvm).then_some(0);
            let chosen = any().or_else(|| oldest(Some(repository))).or_else(|| oldest(None));
            let (found, vm) = (ready.len(), chosen.and_then(|index| ready.remove(index)));
            drop(ready);
            match vm {
                Some(vm) if !vm.is_alive() => self.replace_dead(vm),
                vm => break (vm.as_ref().map_or(0, |_| found), vm),
            }
        };
        let mut target = lock(&self.target);
        target.note_claim(found);
        lock(&self.demand).note_claim(repository.clone(), target.now);
        self.shrunk.notify_one();
        vm
    }

    /// Destroys warm VMs whose pre-mounted repository is no longer requested or no longer cached.
    pub fn remove_stale(&self) {
        let mut stale = HashSet::<Drive>::new();
        stale.extend(self.ready.lock().iter().filter_map(Cell::premounted).cloned());
        stale.retain(|drive| !lock(&self.demand).remembers(drive) || !drive.path.exists());
        if !stale.is_empty() {
            let is_stale = |vm: &Cell| vm.premounted().is_some_and(|drive| stale.contains(drive));
            self.take_where(is_stale).for_each(|vm| _ = self.background.spawn(vm.destroy()));
            self.shrunk.notify_one();
        }
    }

    /// A guest's link closes when the guest dies, so this needs no system call.
    fn remove_dead(&self) {
        self.take_where(|vm| vm.link().is_closed()).for_each(|vm| self.replace_dead(vm));
    }

    fn replace_dead(&self, vm: Cell) {
        tracing::warn!(
            template = self.template.title(),
            vm = vm.id(),
            "replacing a dead pooled VM"
        );
        self.background.spawn(vm.destroy());
    }

    fn take_where(&self, is_unfit: impl Fn(&Cell) -> bool) -> impl Iterator<Item = Cell> {
        let mut ready = self.ready.lock();
        let (unfit, fit): (VecDeque<_>, _) = ready.drain(..).partition(is_unfit);
        *ready = fit;
        unfit.into_iter()
    }

    /// A container starts at the usual priority, because its runtime takes kernel locks that all
    /// other starts wait for.
    async fn make(&self, priority: Priority, tracking: Tracking) -> Result<Cell> {
        Ok(match OciRuntime::of(self.profile) {
            Some(oci) => Cell::Container(self.prepare_container(oci).await?.into()),
            None => Cell::Vm(self.restore(priority, tracking).await?.into()),
        })
    }

    async fn prepare_container(&self, oci: OciRuntime) -> Result<Container> {
        let prepared = Container::prepare(&self.runtime, oci, &self.machine, self.max_processes);
        prepared.await.map_err(|error| self.disk.blame(error))
    }

    async fn restore(&self, priority: Priority, tracking: Tracking) -> Result<Vm> {
        let mut failures = 0;
        loop {
            let snapshot = self.snapshot().await?;
            let error = match Vm::restore(&self.runtime, &snapshot, priority, tracking).await {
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
        if !self.has_own_service && !matches!(error.code, Code::HostDiskFull | Code::TemplateBroken)
        {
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
