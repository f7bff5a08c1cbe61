//! Deletion, garbage collection and the check of the store.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_api::{Diff, FsckReport, GcReport, GcRequest, Result, Sandbox, Task, timestamp};
use hotcell_records::{ADMINISTRATION, Durability, Tables};
use hotcell_runtime::remove_path;
use hotcell_store::{Digest, Retention};
use hotcell_sync::{blocking, lock};

use crate::caches::UNUSED_LIFE;
use crate::engine::Engine;
use crate::execution::Log;
use crate::guest::spool_file;
use crate::sandbox::Snapshot;
use crate::tenancy::{Caller, Tenant, TenantPaths, bytes_below};

/// How long an upload may wait for its task.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_hours(1);
/// How long a host of a fleet keeps its copy of the objects of finished work.
const CACHE_LIFE: Duration = Duration::from_hours(24);

/// A task or a sandbox, with the objects that its records name.
struct Work {
    id: String,
    is_task: bool,
    finished_at: Option<String>,
    roots: Vec<Digest>,
}

impl Engine {
    /// Removes finished tasks and ended sandboxes that are too old or past the size budget, oldest
    /// first, and then the objects that nothing needs. A tenant's new work waits meanwhile.
    pub async fn gc(self: &Arc<Self>, caller: &Caller, request: GcRequest) -> Result<GcReport> {
        let report = self.collect_all(self.administered_by(caller), request).await?;
        if report.tasks_removed + report.sandboxes_removed + report.objects_removed > 0 {
            self.audit_best_effort(caller, "gc", serde_json::to_string(&report)?).await;
        }
        Ok(report)
    }

    /// Hashes every object again. Damaged ones are marked, so that uploads replace them.
    pub async fn fsck(self: &Arc<Self>, caller: &Caller) -> Result<FsckReport> {
        let mut report = FsckReport::default();
        for tenant in self.administered_by(caller) {
            let (engine, owner) = (self.clone(), tenant.clone());
            let maintaining = tenant.maintaining.clone().lock_owned().await;
            let check = self.run_detached(&tenant, async move {
                let _maintaining = maintaining;
                blocking(move || engine.check(&owner, report)).await
            });
            report = check.await?;
        }
        Ok(report)
    }

    /// Cancels the task, and deletes its record, its logs and the objects that only it needs. In a
    /// fleet, the caller has cancelled it.
    pub async fn delete_task(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<()> {
        if let Some(mut watcher) = self.watch_task(&caller.tenant, id) {
            watcher.over().await;
        }
        let execution = self.task(&caller.tenant, id).await?;
        execution.cancel.cancel();
        let (id, actor) = (execution.wait(Duration::MAX).await.task, caller.clone());
        self.while_collecting(&caller.tenant, move |engine, tenant| {
            let audit = |tables: &Tables<'_>| {
                actor.audit(tables, "task.delete", (&tenant.id, &tenant.name), &id)
            };
            if engine.fleet.is_none() {
                return engine.forget_task(tenant, &id, audit);
            }
            let choose = |all: &[Work]| Ok(all.iter().map(|work| work.id == id).collect());
            engine.collect(tenant, choose, audit).map(drop)
        })
        .await?;
        self.sweep_bucket(&caller.tenant, GcReport::default()).await?;
        self.publish_batch(ADMINISTRATION).await
    }

    /// Looks at no other work, so the tenant's new tasks wait only for as long as this one is large.
    fn forget_task(
        &self,
        tenant: &Tenant,
        id: &str,
        audit: impl FnOnce(&Tables<'_>) -> Result<()>,
    ) -> Result<()> {
        // Before the records: a hold is let go only after a record has taken its place.
        let (held, written_before) = tenant.held();
        tenant.discount_bytes(remove_logs(&tenant.paths, id)?);
        let (roots, bytes) = self.records.write_now(Durability::PowerLoss, |tables| {
            let named = (tables.roots_of(id)?, tables.bytes_of_task(id)?);
            tables.delete_work(&tenant.id, id)?;
            audit(tables).map(|()| named)
        })?;
        tenant.discount_bytes(bytes);
        self.records.read_now(|tables| tables.forget_deleted())?;
        let is_needed = |digest| match held.contains(&digest) {
            true => Ok(true),
            false => self.records.read_now(|tables| tables.is_root(&tenant.id, digest)),
        };
        if tenant.store.release(&roots, written_before, is_needed)?.objects > 0 {
            self.drives.forget_lost_trees(tenant)?;
            self.catalog.pools().iter().for_each(|pool| pool.remove_stale());
        }
        // What a running task has just written too, or a leftover tree names, goes later.
        lock(&tenant.released).extend(roots);
        Ok(())
    }

    /// Its objects go with the next collection, which is too slow to run for every sandbox.
    pub(crate) fn forget_sandbox(&self, tenant: &Tenant, id: &str) -> Result<()> {
        let Some(sandbox) = self.records.read_now(|tables| tables.find(&tenant.id, id))? else {
            return Ok(());
        };
        let work = self.work_of_sandbox(tenant, sandbox)?;
        tenant.discount_bytes(remove_logs(&tenant.paths, id)?);
        self.records
            .write_now(Durability::PowerLoss, |tables| tables.delete_work(&tenant.id, id))?;
        lock(&tenant.released).extend(work.roots);
        Ok(())
    }

    pub(crate) async fn collect_regularly(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.config.gc.interval).await;
            if let Some(fleet) = &self.fleet {
                if let Err(error) = fleet.forget_old_marks().await {
                    tracing::error!(%error, "cannot remove the marks of old deletions");
                }
                if !fleet.members.is_leader() {
                    continue;
                }
            }
            match self.collect_all(self.tenants.all(), GcRequest::default()).await {
                Ok(report) => tracing::info!(?report, "collected garbage"),
                Err(error) => tracing::error!(%error, "cannot collect garbage"),
            }
        }
    }

    fn administered_by(&self, caller: &Caller) -> Vec<Arc<Tenant>> {
        if caller.is_operator() { self.tenants.all() } else { vec![caller.tenant.clone()] }
    }

    /// One tenant's failure keeps no other from its collection.
    async fn collect_all(
        self: &Arc<Self>,
        tenants: Vec<Arc<Tenant>>,
        request: GcRequest,
    ) -> Result<GcReport> {
        let (mut total, mut failure) = (GcReport::default(), None);
        for tenant in tenants {
            let collected = self.while_collecting(&tenant, move |engine, tenant| {
                let max_age = request.max_age_ms.map_or(UNUSED_LIFE, Duration::from_millis);
                let cached = remove_unused_caches(tenant, max_age)?;
                let report = engine.collect(
                    tenant,
                    |all| engine.choose_old(tenant, all, request),
                    |_| Ok(()),
                )?;
                Ok(GcReport { bytes_freed: report.bytes_freed + cached, ..report })
            });
            let collected = async {
                let templates = self.collect_idle_templates(&tenant).await?;
                let report = collected.await?;
                self.sweep_bucket(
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

    /// In a fleet, what counts is what has gone from S3.
    async fn sweep_bucket(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        report: GcReport,
    ) -> Result<GcReport> {
        let (Some(fleet), owner) = (self.fleet.clone(), tenant.clone()) else { return Ok(report) };
        let (objects_removed, bytes_freed) =
            self.run_detached(tenant, async move { fleet.sweep(&owner).await }).await?;
        Ok(GcReport { objects_removed, bytes_freed, ..report })
    }

    /// After any host's sweep. `begin` is called when its turn has come.
    pub(crate) async fn collect_cache(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        begin: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        self.while_collecting(tenant, |engine, tenant| {
            begin();
            remove_unused_caches(tenant, UNUSED_LIFE)?;
            engine.collect(tenant, |all| Ok(vec![false; all.len()]), |_| Ok(())).map(drop)
        })
        .await
    }

    async fn while_collecting<T: Send + 'static>(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        work: impl FnOnce(&Self, &Tenant) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (engine, owner) = (self.clone(), tenant.clone());
        // A caller who leaves before its turn causes no work.
        let maintaining = tenant.maintaining.clone().lock_owned().await;
        self.run_detached(tenant, async move {
            let _maintaining = maintaining;
            let (_collecting, owner) = (owner.collecting.write().await, owner.clone());
            blocking(move || work(&engine, &owner)).await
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

    /// Deletes the work that `choose` marks, with `audit` in the same transaction.
    fn collect(
        &self,
        tenant: &Tenant,
        choose: impl FnOnce(&[Work]) -> Result<Vec<bool>>,
        audit: impl FnOnce(&Tables<'_>) -> Result<()>,
    ) -> Result<GcReport> {
        // Before the records: a hold is let go only after a record has taken its place.
        let (keep, written_before) = tenant.held();
        let released = std::mem::take(&mut *lock(&tenant.released));
        let mut retention =
            Retention { keep, released, written_before, abandoned_before: ago(UPLOAD_TIMEOUT) };
        let all = self.work_of(tenant)?;
        // After the sandboxes, each of which holds its tree until its snapshot is on record.
        for snapshot in self.records.all::<Snapshot>(Some(&tenant.id), "") {
            let id = snapshot?.id;
            retention.keep.extend(self.records.read_now(|tables| tables.roots_of(&id))?);
        }
        let is_only_a_cache =
            self.fleet.is_some() && self.records.read_now(|it| it.count_changes())? == 0;
        let cached_since = is_only_a_cache.then(|| timestamp(ago(CACHE_LIFE)));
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
            doomed.iter().try_for_each(|id| tables.delete_work(&tenant.id, id))?;
            audit(tables)
        })?;
        if !doomed.is_empty() {
            self.records.read_now(|tables| tables.forget_deleted())?;
        }
        let collected = tenant.store.collect(&retention)?;
        tenant.count_other_bytes(&self.records)?;
        report.objects_removed = collected.objects;
        self.release_snapshots(tenant);
        report.bytes_freed += collected.bytes + self.drives.forget_lost_trees(tenant)?;
        self.catalog.pools().iter().for_each(|pool| pool.remove_stale());
        Ok(report)
    }

    fn check(&self, tenant: &Tenant, mut report: FsckReport) -> Result<FsckReport> {
        let found = tenant.store.fsck()?;
        report.objects += found.objects;
        report.bytes += found.bytes;
        report.damaged.extend(found.damaged);
        for work in self.work_of(tenant)? {
            let mut missing = tenant.store.missing(&work.roots)?;
            if let Some(fleet) = &self.fleet {
                missing =
                    tokio::runtime::Handle::current().block_on(fleet.lost(tenant, missing))?;
            }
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

    /// What finished last comes first.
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
        let diffs = self.records.all::<Diff>(Some(&tenant.id), &sandbox.sandbox);
        let own = self.records.read_now(|tables| tables.roots_of(&sandbox.sandbox))?;
        let roots = diffs.map(|diff| Ok(diff?.result)).chain(own.into_iter().map(Ok));
        let roots = roots.collect::<Result<_>>()?;
        Ok(Work { id: sandbox.sandbox, is_task: false, finished_at: sandbox.ended_at, roots })
    }
}

fn ago(age: Duration) -> SystemTime {
    SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH)
}

fn remove_unused_caches(tenant: &Tenant, max_age: Duration) -> Result<u64> {
    let paths = &tenant.paths;
    Ok(remove_unused(&paths.cached_steps(), max_age)? + remove_unused(&paths.caches(), max_age)?)
}

/// Each use of a cached step or a cache renews its file's time. Returns the bytes freed.
fn remove_unused(directory: &Path, max_age: Duration) -> Result<u64> {
    let mut freed = 0;
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
        if let Ok(file) = entry.metadata()
            && file.modified()? < ago(max_age)
        {
            remove_path(&entry.path())?;
            freed += file.len();
        }
    }
    Ok(freed)
}

fn log_paths(paths: &TenantPaths, id: &str) -> Vec<PathBuf> {
    let stem = paths.logs_of(id);
    Log::all_paths(&stem)
        .into_iter()
        .chain([spool_file(&stem), paths.ledger_of(id), stem])
        .collect()
}

/// Returns their bytes.
pub fn remove_logs(paths: &TenantPaths, id: &str) -> Result<u64> {
    // The daemon may have died just as the sandbox ended.
    remove_path(&paths.checkpoints_of(id))?;
    let remove = |path: PathBuf| {
        let bytes = bytes_below(&path);
        Ok(remove_path(&path).map(|()| bytes)?)
    };
    log_paths(paths, id).into_iter().map(remove).sum()
}
