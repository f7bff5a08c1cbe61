//! Starts the engine, and holds what its parts share.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hotcell_api::{Code, Command, Error, PoolStatus, Profile, Result, Sandbox, Status, Task};
use hotcell_evidence::HostKeys;
use hotcell_home::config::Config;
use hotcell_home::{Disk, Home, create_dir};
use hotcell_records::{Durability, Records, Table, Tables};
use hotcell_runtime::assets::Assets;
use hotcell_runtime::{Jails, Runtime, host};
use hotcell_sync::lock;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admission::{Admission, Load, Ticket};
use crate::drives::DriveCache;
use crate::fleet::{Fleet, HostCapabilities, Joined};
use crate::guest::DiskMonitor;
use crate::metrics::Metrics;
use crate::routing::AvailableProfiles;
use crate::sandbox::{self, CommandJob, LiveSandbox, SandboxJob};
use crate::task::{TaskJob, TaskRunner};
use crate::template::Catalog;
use crate::tenancy::{Caller, Keys, OpenRequest, Tenant, Tenants};

const SMALL_SCRATCH_BYTES: u64 = 8 << 20;
const HOST_CHECK: Duration = Duration::from_secs(1);

pub struct Engine {
    pub config: Config,
    pub(crate) home: Home,
    pub(crate) emulated: bool,
    pub(crate) host_boot: String,
    pub(crate) records: Records,
    pub(crate) tenants: Tenants,
    pub(crate) keys: Keys,
    pub(crate) host_keys: Arc<HostKeys>,
    pub(crate) fleet: Option<Arc<Fleet>>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) disk: Arc<Disk>,
    pub(crate) drives: DriveCache,
    pub(crate) meter: DiskMonitor,
    pub(crate) metrics: Metrics,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) offer: AvailableProfiles,
    pub(crate) catalog: Catalog,
    /// Tasks, sandboxes and whatever else a drain waits for.
    pub(crate) work: TaskTracker,
    /// VMs that are being prepared or torn down.
    pub(crate) background: TaskTracker,
    /// The three steps of stopping: new work is refused; running work is cut short; the pools rest.
    pub(crate) draining: CancellationToken,
    pub(crate) stopping: CancellationToken,
    pub(crate) halted: CancellationToken,
}

impl Engine {
    /// Takes over the work of an earlier daemon, removes the rest of what that left, and starts
    /// filling the pools. If it fails, no guest is harmed. The caller holds the home's lock. It
    /// also blocks.
    pub async fn start(
        home: &Home,
        config: Config,
        assets: &Assets,
        agent: &[u8],
    ) -> anyhow::Result<Arc<Self>> {
        create_dir(&home.data(), 0o700)?;
        create_dir(&home.cache(), 0o700)?;
        let device =
            |path| std::fs::metadata(path).map(|found| std::os::unix::fs::MetadataExt::dev(&found));
        let [top, data, cache] = [home.0.clone(), home.data(), home.cache()].map(device);
        let top = top?;
        anyhow::ensure!(
            top == data? && top == cache?,
            "jails are made of hard links, so all of {} must be on one filesystem",
            home.0.display()
        );
        let disk = Arc::new(Disk::new(home, config.host.min_free_disk));
        disk.tend_ballast();
        let jails = Jails::new(&home.0, config.jail()?)?;
        let offer = AvailableProfiles::new(&config.host, &home.0);
        let has_microvms = offer.strictest() == Profile::Microvm;
        let runtime = Arc::new(Runtime::open(jails, assets, &home.cache(), agent, has_microvms)?);
        let key_file = home.data().join("host-keys.json");
        let host_keys = HostKeys::open(&key_file);
        let mut host_keys =
            Arc::new(host_keys.with_context(|| format!("cannot use {}", key_file.display()))?);
        let records = Records::open(&home.data().join("records.db"), host_keys.clone())?;
        let admission = Admission::new(&config.host, disk.clone());
        let (profiles, machine) = (offer.warm.clone(), runtime.host_fingerprint.clone());
        let capabilities = HostCapabilities { profiles, machine, capacity: admission.capacity() };
        let joined =
            Fleet::join(home, &config.fleet, &records, &mut host_keys, capabilities).await?;
        let fleet = joined.as_ref().map(|joined| joined.fleet.clone());
        let tenants = Tenants::open(home, &records, config.quotas.quota(), &fleet)?;
        let engine = Arc::new(Self {
            host_keys,
            fleet,
            home: home.clone(),
            emulated: host::is_emulated(),
            host_boot: host::boot_id()?,
            keys: Keys::load(&records, &tenants)?,
            records,
            tenants,
            admission,
            drives: DriveCache::open(&home.cache(), config.drives.cache_size, disk.clone())?,
            disk,
            meter: DiskMonitor::default(),
            metrics: Metrics::new()?,
            runtime,
            offer,
            catalog: Catalog::default(),
            work: TaskTracker::new(),
            background: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            halted: CancellationToken::new(),
            config,
        });
        engine.load_templates()?;
        for tenant in engine.tenants.all() {
            engine.sweep_snapshots(&tenant)?;
            engine.sweep_drives(&tenant)?;
        }
        if let Some(Joined { fleet, .. }) = &joined {
            engine.tenants.all().iter().try_for_each(|tenant| engine.refresh_tenant(&tenant.id))?;
            engine.take_over(joined.as_ref())?;
            fleet.serve(&engine);
        } else {
            engine.take_over(None)?;
        }
        engine.fill_pools();
        engine.spawn_until_halted(engine.clone().collect_regularly());
        engine.spawn_until_halted(engine.clone().watch_host());
        engine.spawn_until_halted(engine.clone().meter_guests());
        Ok(engine)
    }

    /// Only the host's own tenant sees the work of others counted.
    pub fn status(&self, caller: &Caller) -> Status {
        let templates = self.templates(Some(&caller.tenant));
        let pools: BTreeMap<_, _> =
            templates.iter().map(|template| (template.digest, template.pool)).collect();
        let tenants =
            if caller.belongs_to_host() { self.tenants.all() } else { vec![caller.tenant.clone()] };
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            emulated: self.emulated,
            firecracker: self.runtime.firecracker_version().into(),
            profiles: self.offer.warm.clone(),
            host: self.host_name(),
            tenant: caller.tenant.name.clone(),
            scope: caller.scope,
            draining: self.draining.is_cancelled(),
            pool: PoolStatus {
                ready: pools.values().map(|pool| pool.ready).sum(),
                target: pools.values().map(|pool| pool.target).sum(),
            },
            templates,
            active_tasks: tenants.iter().map(|tenant| lock(&tenant.tasks).len()).sum(),
            active_sandboxes: tenants.iter().map(|tenant| lock(&tenant.sandboxes).len()).sum(),
            background_work: if caller.belongs_to_host() { self.background.len() } else { 0 },
        }
    }

    pub(crate) fn host_name(&self) -> Option<String> {
        self.fleet.as_ref().map(|fleet| fleet.host.clone())
    }

    /// Fails with the reason why new work would fail.
    pub fn readiness(&self) -> Result<()> {
        if self.draining.is_cancelled() {
            return Err(Error::stopping());
        }
        self.disk.require_room(0)?;
        self.fleet.iter().try_for_each(|fleet| fleet.readiness())?;
        let tried = self.templates(None).into_iter().filter(|template| template.is_tried());
        let errors: Option<Vec<_>> = tried.map(|template| template.error).collect();
        errors.map_or(Ok(()), |errors| Err(Code::TemplateBroken.because(errors.join("\n"))))
    }

    /// Returns once other hosts can know of the changes in a batch, if there are other hosts.
    pub(crate) async fn publish_batch(&self, batch: &str) -> Result<()> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        fleet.publish_batch(batch).await.map_err(|error| {
            error.code.because(format!(
                "the change is made on this host, and waits there for the others: {error}"
            ))
        })
    }

    /// A place for a guest that must not wait for its tenant's others to end.
    pub(crate) async fn ticket_within_quota(&self, tenant: &Tenant, load: Load) -> Result<Ticket> {
        self.admission.require_quota(tenant, load)?;
        let request = || self.admission.request(tenant, load, 1);
        match &self.fleet {
            Some(fleet) => fleet.reserve(tenant, load, request).await,
            None => request(),
        }
    }

    /// Fails if the host's disk has no room for a temporary file. Small ones may use the reserve, so
    /// that results can be read while new work is refused.
    pub fn require_scratch(&self, bytes: u64) -> Result<()> {
        if bytes <= SMALL_SCRATCH_BYTES { Ok(()) } else { self.disk.require_room(bytes) }
    }

    pub(crate) fn require_room_for(&self, tenant: &Tenant) -> Result<()> {
        self.disk.require_room(0)?;
        tenant.require_storage(tenant.stored_bytes())
    }

    /// How many bytes of layers the tenant's quota and the disk have room for: once as they wait,
    /// and once in the image.
    pub(crate) fn room_for_layers(&self, tenant: &Tenant) -> u64 {
        let quota = tenant.quota().stored_bytes.saturating_sub(tenant.stored_bytes());
        quota.min(self.disk.spare_bytes() / 2).min(hotcell_image::Limits::default().bytes)
    }

    /// Fails unless the tenant may start something new.
    pub(crate) fn require_open_for(&self, tenant: &Tenant) -> Result<()> {
        if self.draining.is_cancelled() {
            return Err(Error::stopping());
        }
        self.require_room_for(tenant)
    }

    /// A drain waits for it, and so does the deletion of the tenant.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.work.spawn(tenant.work.track_future(work))
    }

    /// Runs `work` to its end, so that a caller who leaves strands nothing half done.
    pub(crate) async fn run_detached<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let deleted = tenant.deleted.clone();
        let unless_deleted = async move {
            match deleted.is_cancelled() {
                true => Err(Code::Unauthenticated.because("the tenant has been deleted")),
                false => work.await,
            }
        };
        let work = OpenRequest::extend_over(unless_deleted);
        self.spawn(tenant, work).await.map_err(anyhow::Error::from)?
    }

    /// For a write that accepted work cannot do without: it waits for room on a full disk.
    pub(crate) async fn persist(
        &self,
        durability: Durability,
        change: impl Fn(&Tables<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let change = Arc::new(change);
        let attempt = || {
            let change = change.clone();
            self.records.write(durability, move |tables| change(tables))
        };
        self.disk.retry_while_full(attempt).await.map_err(|error| {
            tracing::error!(%error, "cannot write a record");
            Code::Internal.because(format!("its record could not be saved: {error}"))
        })
    }

    /// All that can fail comes first: a guest that is dropped is destroyed.
    fn take_over(self: &Arc<Self>, joined: Option<&Joined>) -> anyhow::Result<()> {
        // What another host has written must not keep this one from starting.
        let is_foreign = |id: &str| {
            joined.is_some_and(|it| {
                it.fleet.work_index.get(id).is_none_or(|it| it.holder != self.host_name())
            })
        };
        let (mut sandboxes, commands, mut tasks, mut cancelled) =
            self.records.read_now(|tables| {
                Ok((
                    tables.readable_unfinished::<Sandbox, SandboxJob>(None, is_foreign)?,
                    tables.readable_unfinished::<Command, CommandJob>(None, is_foreign)?,
                    tables.readable_unfinished::<Task, TaskJob>(None, is_foreign)?,
                    tables.cancelled_tasks()?,
                ))
            })?;
        if let Some(Joined { fleet, is_rebuilt, .. }) = joined {
            let holds =
                |id: &str| fleet.work_index.get(id).is_some_and(|it| it.holder == self.host_name());
            let is_unpublished = |id: &str| {
                let replica = self.records.read_now(|tables| tables.replica(Table::Sandbox, id));
                replica.is_ok_and(|it| it.change.is_some() && it.holder == self.host_name())
            };
            sandboxes.retain(|it| holds(&it.record.sandbox) || is_unpublished(&it.record.sandbox));
            cancelled.extend(
                fleet.work_index.filter_map(|id, it| it.task()?.is_cancelled.then(|| id.into())),
            );
            // The others are settled like those of a lost host.
            tasks.retain(|it| {
                holds(&it.record.task) && !it.job.is_lost_in(&self.host_boot) && !is_rebuilt
            });
        }
        let placements = tasks.iter().flat_map(|task| &task.job.placement);
        let placements = placements.chain(
            sandboxes
                .iter()
                .filter(|sandbox| sandbox.job.paused.is_none())
                .map(|sandbox| &sandbox.job.placement),
        );
        let alive = placements.filter(|placement| placement.is_of_this_boot(&self.host_boot));
        self.runtime.jails.open(&alive.map(|placement| placement.vm.clone()).collect())?;

        tracing::info!(sandboxes = sandboxes.len(), tasks = tasks.len(), "taking over");
        let mut commands_of = HashMap::<_, Vec<_>>::new();
        for command in commands {
            commands_of
                .entry(command.record.sandbox.clone())
                .or_default()
                .push((command.record, command.job));
        }
        for sandbox in sandboxes {
            let commands = commands_of.remove(&sandbox.record.sandbox).unwrap_or_default();
            if let Some(tenant) = self.tenants.with_id(&sandbox.tenant) {
                LiveSandbox::adopt(self, &tenant, (sandbox.record, sandbox.job), commands, None);
            }
        }
        // Those that run take their room before the queue asks for any.
        tasks.sort_by_key(|task| task.job.placement.is_none());
        for task in tasks {
            if let Some(tenant) = self.tenants.with_id(&task.tenant) {
                let is_cancelled = cancelled.contains(&task.record.task);
                TaskRunner::resume(self, &tenant, task.record, task.job, is_cancelled);
            }
        }
        Ok(())
    }

    async fn watch_host(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HOST_CHECK).await;
            self.disk.tend_ballast();
            self.admission.look_again();
            let engine = self.clone();
            let tend = move || {
                engine.tend_pools();
                engine.drives.trim();
                engine.runtime.images.tend();
            };
            let _ = tokio::task::spawn_blocking(tend).await;
        }
    }

    pub(crate) fn spawn_until_halted(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.halted.clone().run_until_cancelled_owned(work));
    }
}
