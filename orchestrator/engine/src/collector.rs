//! Deletion, garbage collection and the check of the store.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_api::{FsckReport, GcReport, GcRequest, Result, Sandbox, Task, is_build_id, timestamp};
use hotcell_guests::{DriveProvider, GuestServices, HostResources, Pools, UNUSED_LIFE};
use hotcell_home::config::Config;
use hotcell_records::{ADMINISTRATION, Durability, REMOVALS, Records, VolumeRecord, position_at};
use hotcell_runtime::remove_path;
use hotcell_store::{Digest, Retention};
use hotcell_sync::{KeyedMutex, blocking, lock};
use hotcell_tenant::{Caller, Tenant, TenantRegistry, bytes_below, unshared_bytes_below};

use crate::logs::{log_paths, remove_logs};
use crate::replication::Replication;
use crate::sandbox::{Snapshot, roots_of_sandbox};
use crate::task::Tasks;
use crate::template::Templates;

/// How long uploaded objects are kept while no task refers to them.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_hours(1);

/// A task or a sandbox, with the objects that its records name.
struct Work {
    id: String,
    is_task: bool,
    finished_at: Option<String>,
    roots: Vec<Digest>,
}

/// Deletes tasks, collects garbage and checks the stores.
pub struct Collector {
    config: Arc<Config>,
    records: Records,
    registry: Arc<TenantRegistry>,
    pools: Arc<Pools>,
    drives: Arc<DriveProvider>,
    tasks: Arc<Tasks>,
    templates: Arc<Templates>,
    replication: Arc<dyn Replication>,
    /// A lock for each tenant, taken before `collecting`. A collection thus waits here for a
    /// running `fsck`, without blocking new work.
    maintaining: KeyedMutex,
}

impl Collector {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        tasks: &Arc<Tasks>,
        templates: &Arc<Templates>,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            records: host.records.clone(),
            registry: below.registry.clone(),
            pools: below.pools.clone(),
            drives: below.drives.clone(),
            tasks: tasks.clone(),
            templates: templates.clone(),
            replication: replication.clone(),
            maintaining: KeyedMutex::default(),
        })
    }

    /// Removes finished tasks and ended sandboxes that are too old or past the size budget, oldest
    /// first, and then the objects that nothing needs. A tenant's new work waits meanwhile.
    pub async fn gc(self: &Arc<Self>, caller: &Caller, request: GcRequest) -> Result<GcReport> {
        let report = self.collect_all(self.administered_by(caller), request).await?;
        if report.tasks_removed + report.sandboxes_removed + report.objects_removed > 0 {
            caller.audit_best_effort("gc", serde_json::to_string(&report)?).await;
        }
        Ok(report)
    }

    /// Hashes every object again. Damaged ones are marked, so that uploads replace them.
    pub async fn fsck(self: &Arc<Self>, caller: &Caller) -> Result<FsckReport> {
        let mut report = FsckReport::default();
        for tenant in self.administered_by(caller) {
            let (service, owner) = (self.clone(), tenant.clone());
            let maintaining = self.maintaining.lock(&tenant.id).await;
            let check = tenant.run_detached(async move {
                let _maintaining = maintaining;
                blocking(move || service.check(&owner, report)).await
            });
            report = check.await?;
        }
        Ok(report)
    }

    /// Cancels the task, and deletes its record, its logs and the objects that only it needs. A task
    /// that may run on another host must have been cancelled by the caller.
    pub async fn delete_task(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<()> {
        let (id, actor) = (self.tasks.finish(&caller.tenant, id).await?, caller.clone());
        self.while_collecting(&caller.tenant, move |service, tenant| {
            service.forget_task(tenant, &id, &actor)
        })
        .await?;
        self.replication.collect(&caller.tenant, GcReport::default()).await?;
        self.replication.publish_batch(ADMINISTRATION).await
    }

    /// Deletes one task without scanning other work, so new tasks wait only in proportion to its
    /// size.
    fn forget_task(&self, tenant: &Tenant, id: &str, actor: &Caller) -> Result<()> {
        // Pins are read before records, because a pin is dropped only once a record has replaced
        // it.
        let (held, written_before) = tenant.pinned();
        tenant.discount_bytes(remove_logs(&tenant.paths, id)?);
        let (roots, bytes) = self.records.write_now(Durability::PowerLoss, |tables| {
            let named = (tables.roots_of(id)?, tables.bytes_of_task(id)?);
            tables.delete_work(&tenant.id, id)?;
            actor.audit(tables, "task.delete", (&tenant.id, &tenant.name), id).map(|()| named)
        })?;
        tenant.discount_bytes(bytes);
        // The journal of logs may have written them again before its rows went.
        remove_logs(&tenant.paths, id)?;
        self.records.read_now(|tables| tables.forget_deleted())?;
        let is_needed = |digest| match held.contains(&digest) {
            true => Ok(true),
            false => self.records.peek(|tables| tables.is_root(&tenant.id, digest)),
        };
        if tenant.store.release(&roots, written_before, is_needed)?.objects > 0 {
            self.drives.forget_lost_trees(tenant)?;
        }
        // Objects that a running task has just rewritten, or that a leftover tree refers to, are
        // left to a later collection.
        lock(&tenant.released).extend(roots);
        Ok(())
    }

    pub(crate) async fn collect_regularly(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.config.gc.interval).await;
            if !self.replication.begin_periodic_gc().await {
                continue;
            }
            match self.collect_all(self.registry.all(), GcRequest::default()).await {
                Ok(report) => tracing::info!(?report, "collected garbage"),
                Err(error) => tracing::error!(%error, "cannot collect garbage"),
            }
            if let Err(error) = self.expire_history().await {
                tracing::error!(%error, "cannot remove old usage and events");
            }
        }
    }

    async fn expire_history(&self) -> Result<()> {
        let [usage, events] = [self.config.gc.usage_max_age, self.config.gc.events_max_age]
            .map(|age| position_at(ago(age)));
        while self
            .records
            .write(Durability::DaemonCrash, move |it| it.expire_history(usage, events))
            .await?
        {
            // Other deletions share this batch, and must not wait long behind it.
            self.replication.publish(REMOVALS).await?;
        }
        Ok(())
    }

    fn administered_by(&self, caller: &Caller) -> Vec<Arc<Tenant>> {
        if caller.is_operator() { self.registry.all() } else { vec![caller.tenant.clone()] }
    }

    /// Collects each tenant's garbage. A failure in one tenant does not stop the others.
    async fn collect_all(
        self: &Arc<Self>,
        tenants: Vec<Arc<Tenant>>,
        request: GcRequest,
    ) -> Result<GcReport> {
        let (mut total, mut failure) = (GcReport::default(), None);
        for tenant in tenants {
            let collected = self.while_collecting(&tenant, move |service, tenant| {
                let max_age = request.max_age_ms.map_or(UNUSED_LIFE, Duration::from_millis);
                let cached = remove_unused_caches(tenant, max_age)?;
                let report =
                    service.collect(tenant, |all| service.choose_old(tenant, all, request))?;
                Ok(GcReport { bytes_freed: report.bytes_freed + cached, ..report })
            });
            let collected = async {
                let templates = self.templates.collect_idle_templates(&tenant).await?;
                let report = collected.await?;
                self.replication
                    .collect(
                        &tenant,
                        GcReport { bytes_freed: report.bytes_freed + templates, ..report },
                    )
                    .await
            };
            match collected.await {
                Ok(report) => {
                    total.tasks_removed += report.tasks_removed;
                    total.sandboxes_removed += report.sandboxes_removed;
                    total.objects_removed += report.objects_removed;
                    total.bytes_freed += report.bytes_freed;
                }
                Err(error) if !tenant.deleted.is_cancelled() => failure = Some(error),
                Err(_) => {}
            }
        }
        failure.map_or(Ok(total), Err)
    }

    /// Evicts this host's cached objects after a sweep of S3. `begin` is called once the locks are
    /// held.
    pub async fn collect_cache(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        begin: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        self.while_collecting(tenant, |service, tenant| {
            begin();
            remove_unused_caches(tenant, UNUSED_LIFE)?;
            service.collect(tenant, |all| Ok(vec![false; all.len()])).map(drop)
        })
        .await
    }

    async fn while_collecting<T: Send + 'static>(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        work: impl FnOnce(&Self, &Tenant) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (service, owner) = (self.clone(), tenant.clone());
        // This waits outside the detached task, so a caller who leaves early causes no work.
        let maintaining = self.maintaining.lock(&tenant.id).await;
        tenant
            .run_detached(async move {
                let _maintaining = maintaining;
                let (_collecting, owner) = (owner.collecting.write().await, owner.clone());
                blocking(move || work(&service, &owner)).await
            })
            .await
    }

    fn choose_old(&self, tenant: &Tenant, all: &[Work], request: GcRequest) -> Result<Vec<bool>> {
        let oldest = timestamp(ago(request
            .max_age_ms
            .map_or(self.config.gc.max_age, Duration::from_millis)));
        let roots_if_over =
            |work: &Work| work.finished_at.iter().flat_map(|_| work.roots.clone()).collect();
        let sizes =
            tenant.store.marginal_bytes(&all.iter().map(roots_if_over).collect::<Vec<_>>())?;
        let mut room = Some(request.max_bytes.unwrap_or(self.config.gc.max_size.0));
        let is_old = |(work, bytes): (&Work, u64)| {
            let Some(finished_at) = &work.finished_at else { return false };
            let log_bytes: u64 =
                log_paths(&tenant.paths, &work.id).iter().map(|path| bytes_below(path)).sum();
            room = room.and_then(|room| room.checked_sub(bytes + log_bytes));
            room.is_none() || *finished_at < oldest
        };
        Ok(all.iter().zip(sizes).map(is_old).collect())
    }

    /// Deletes the work that `choose` marks, and the objects that nothing needs.
    fn collect(
        &self,
        tenant: &Tenant,
        choose: impl FnOnce(&[Work]) -> Result<Vec<bool>>,
    ) -> Result<GcReport> {
        // Pins are read before records, because a pin is dropped only once a record has replaced
        // it.
        let (keep, written_before) = tenant.pinned();
        let released = std::mem::take(&mut *lock(&tenant.released));
        let mut retention =
            Retention { keep, released, written_before, abandoned_before: ago(UPLOAD_TIMEOUT) };
        let all = self.work_of(tenant)?;
        // Snapshots are read after sandboxes, since a sandbox keeps its tree until its snapshot is
        // recorded.
        for snapshot in self.records.all::<Snapshot>(Some(&tenant.id), "") {
            let id = snapshot?.id;
            retention.keep.extend(self.records.peek(|tables| tables.roots_of(&id))?);
        }
        for volume in self.records.all::<VolumeRecord>(Some(&tenant.id), "") {
            retention.keep.push(volume?.volume.tree);
        }
        let cached_since = self.replication.evictable_before()?;
        let (mut doomed, mut report) = (Vec::new(), GcReport::default());
        for (is_doomed, work) in choose(&all)?.into_iter().zip(all) {
            if is_doomed {
                report.bytes_freed += remove_logs(&tenant.paths, &work.id)?;
                *if work.is_task {
                    &mut report.tasks_removed
                } else {
                    &mut report.sandboxes_removed
                } += 1;
                retention.released.extend(work.roots);
                doomed.push(work.id);
            } else if work.finished_at.is_none() || work.finished_at >= cached_since {
                retention.keep.extend(work.roots);
            }
        }
        self.records.write_now(Durability::PowerLoss, |tables| {
            doomed.iter().try_for_each(|id| tables.delete_work(&tenant.id, id))
        })?;
        // As in `forget_task`.
        doomed.iter().try_for_each(|id| remove_logs(&tenant.paths, id).map(drop))?;
        if !doomed.is_empty() {
            self.records.read_now(|tables| tables.forget_deleted())?;
        }
        let collected = tenant.store.collect(&retention)?;
        tenant.count_other_bytes()?;
        report.objects_removed = collected.objects;
        self.pools.release_snapshots(tenant);
        report.bytes_freed += collected.bytes + self.drives.forget_lost_trees(tenant)?;

        Ok(report)
    }

    fn check(&self, tenant: &Tenant, mut report: FsckReport) -> Result<FsckReport> {
        let found = tenant.store.fsck()?;
        report.objects += found.objects;
        report.bytes += found.bytes;
        report.damaged.extend(found.damaged);
        for work in self.work_of(tenant)? {
            let lost = tenant.objects().lost(tenant, tenant.store.missing(&work.roots)?);
            let missing = tokio::runtime::Handle::current().block_on(lost)?;
            if !missing.is_empty() {
                if work.is_task {
                    &mut report.affected_tasks
                } else {
                    &mut report.affected_sandboxes
                }
                .push(work.id);
            }
        }
        Ok(report)
    }

    /// Lists the tenant's tasks and sandboxes, most recently finished first.
    fn work_of(&self, tenant: &Tenant) -> Result<Vec<Work>> {
        let tasks = self.records.all(Some(&tenant.id), "").map(|task| {
            let task: Task = task?;
            Ok(Work {
                roots: task.roots(),
                id: task.task,
                is_task: true,
                finished_at: task.run.finished_at,
            })
        });
        let sandboxes = self
            .records
            .all(Some(&tenant.id), "")
            .map(|sandbox| self.work_of_sandbox(tenant, sandbox?));
        let mut all = tasks.chain(sandboxes).collect::<Result<Vec<_>>>()?;
        all.sort_by(|one, other| other.finished_at.cmp(&one.finished_at));
        Ok(all)
    }

    fn work_of_sandbox(&self, tenant: &Tenant, sandbox: Sandbox) -> Result<Work> {
        let roots = roots_of_sandbox(&self.records, tenant, &sandbox.sandbox)?;
        Ok(Work { id: sandbox.sandbox, is_task: false, finished_at: sandbox.ended_at, roots })
    }
}

fn ago(age: Duration) -> SystemTime {
    SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH)
}

fn remove_unused_caches(tenant: &Tenant, max_age: Duration) -> Result<u64> {
    let paths = &tenant.paths;
    let is_ledger_of_build = |name: &str| name.strip_suffix(".ledger").is_some_and(is_build_id);
    Ok(remove_unused(&paths.cached_steps(), max_age, |_| true)?
        + remove_unused(&paths.caches(), max_age, |_| true)?
        + remove_unused(&paths.logs(), max_age, is_ledger_of_build)?)
}

/// Removes files not modified within `max_age`, and returns the bytes freed. Each use of a cached
/// step or cache updates its file's modification time.
fn remove_unused(directory: &Path, max_age: Duration, may_go: fn(&str) -> bool) -> Result<u64> {
    let mut freed = 0;
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
        if may_go(&entry.file_name().to_string_lossy())
            && let Ok(file) = entry.metadata()
            && file.modified()? < ago(max_age)
        {
            freed += unshared_bytes_below(&entry.path());
            remove_path(&entry.path())?;
        }
    }
    Ok(freed)
}
