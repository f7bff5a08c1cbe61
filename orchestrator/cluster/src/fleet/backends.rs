//! The engine's traits, as a fleet implements them.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use hotcell_api::{Error, GcReport, HostKey, Result, Task, Usage, timestamp};
use hotcell_engine::{
    ActiveSandbox, Backends, FinalResult, NewTask, Recorded, Replication, SandboxDirectory,
    Submitted, TaskJob, TaskQueue, Tasks, has_moved,
};
use hotcell_guests::{Execution, Follower};
use hotcell_records::{Durability, Table};
use hotcell_store::Digest;
use hotcell_tenant::{Guard, Load, Object, Objects, Quotas, Tenant};

use super::failover::{note_cancellation, publish_result};
use super::sandboxes::awaits_host;
use super::work_index::IndexedWork;
use super::{Cluster, Fleet};

/// How long a host keeps its copy of the objects of finished work.
const CACHE_LIFE: Duration = Duration::from_hours(24);

struct Backend(Arc<Fleet>);

pub fn backends_of(fleet: &Arc<Fleet>) -> Backends {
    let backend = Arc::new(Backend(fleet.clone()));
    Backends {
        objects: backend.clone(),
        quotas: backend.clone(),
        replication: backend.clone(),
        queue: backend.clone(),
        directory: backend,
    }
}

impl Backend {
    fn cluster(&self) -> Result<Cluster> {
        Ok(Cluster { engine: self.0.engine()?, fleet: self.0.clone() })
    }
}

#[async_trait]
impl Objects for Backend {
    fn is_complete(&self) -> bool {
        false
    }

    async fn missing(&self, tenant: &Arc<Tenant>, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        self.0.missing(tenant, digests).await
    }

    async fn lost(&self, tenant: &Tenant, absent: Vec<Digest>) -> Result<Vec<Digest>> {
        self.0.lost(tenant, absent).await
    }

    async fn fetch(&self, tenant: &Arc<Tenant>, objects: Vec<Object>) -> Result<()> {
        self.0.fetch(tenant, objects).await
    }

    async fn fetch_files(
        &self,
        tenant: &Tenant,
        table: Table,
        id: &str,
        under: &Path,
    ) -> Result<()> {
        self.0.fetch_files(tenant, table, id, under).await
    }

    async fn fetch_ledger(&self, tenant: &Tenant, id: &str) -> Result<()> {
        if self.0.work_index.get(id).is_some() {
            return Ok(());
        }
        let table = if id.starts_with('s') { Table::Sandbox } else { Table::Task };
        self.0.fetch_files(tenant, table, id, &tenant.paths.ledger_of(id)).await
    }

    async fn publish_upload(&self, tenant: &Arc<Tenant>, objects: HashSet<Object>) -> Result<()> {
        self.0.share_upload(tenant, objects).await
    }

    async fn publish_trees(&self, tenant: &Arc<Tenant>, trees: Vec<Digest>) -> Result<()> {
        let _uploading = self.0.begin_upload(&tenant.id).await?;
        self.0.require_trees(tenant, trees).await
    }
}

#[async_trait]
impl Quotas for Backend {
    fn request_rate(&self, tenant: &str, quota: u64) -> u64 {
        self.0.request_rate(tenant, quota)
    }

    fn count_request(&self, tenant: &str) {
        self.0.count_request(tenant);
    }

    fn stored_bytes(&self, tenant: &str, _: u64) -> u64 {
        self.0.stored_bytes(tenant)
    }

    fn usage(&self, tenant: &str, here: Usage) -> Usage {
        self.0.add_others(tenant, here)
    }

    async fn reserve(&self, tenant: &Tenant, load: Load) -> Result<Guard> {
        Ok(Box::new(self.0.reserve(tenant, load).await?))
    }

    async fn report(&self, tenant: &Tenant) -> Result<()> {
        self.0.report(tenant, None).await
    }
}

#[async_trait]
impl Replication for Backend {
    fn host_name(&self) -> Option<String> {
        Some(self.0.host.clone())
    }

    fn readiness(&self) -> Result<()> {
        self.0.readiness()
    }

    async fn publish(&self, batch: &str) -> Result<()> {
        self.0.publish_batch(batch).await
    }

    async fn lock(&self, name: &str) -> Result<Guard> {
        Ok(Box::new(self.0.lock(name).await?))
    }

    fn receipt_keys(&self) -> Vec<String> {
        self.0.receipt_keys_by_host().into_values().flatten().collect()
    }

    async fn rotate(&self, key: HostKey) -> Result<()> {
        self.0.rotate(key).await
    }

    async fn announce(&self) {
        self.0.beat(&self.0.own_heartbeat().await).await;
    }

    async fn erase_tenant(&self, tenant: &str) -> Result<()> {
        self.0.erase_tenant(tenant).await
    }

    fn is_leader(&self) -> bool {
        self.0.members.is_leader()
    }

    fn is_home_of(&self, service: &str) -> bool {
        self.cluster().is_ok_and(|cluster| cluster.host_for(service.as_bytes()).is_none())
    }

    async fn begin_periodic_gc(&self) -> bool {
        if let Err(error) = self.0.forget_old_marks().await {
            tracing::error!(%error, "cannot remove the marks of old deletions");
        }
        self.0.members.is_leader()
    }

    /// Sweeps S3, and reports the objects and bytes removed there in place of this host's.
    async fn collect(&self, tenant: &Arc<Tenant>, here: GcReport) -> Result<GcReport> {
        let (fleet, owner) = (self.0.clone(), tenant.clone());
        let swept = tenant.run_detached(async move { fleet.sweep(&owner).await });
        let (objects_removed, bytes_freed) = swept.await?;
        Ok(GcReport { objects_removed, bytes_freed, ..here })
    }

    /// Evicts nothing while a change is unpublished: this host may have the only copy of its
    /// objects.
    fn evictable_before(&self) -> Result<Option<String>> {
        let is_all_published = self.0.records.read_now(|tables| tables.count_changes())? == 0;
        let oldest_kept = SystemTime::now().checked_sub(CACHE_LIFE);
        Ok(oldest_kept.filter(|_| is_all_published).map(timestamp))
    }

    fn announce_drain(&self) {
        self.0.announce();
    }

    async fn leave(&self) {
        self.0.leave().await;
    }
}

#[async_trait]
impl TaskQueue for Backend {
    async fn submit(
        &self,
        _: &Arc<Tasks>,
        tenant: &Arc<Tenant>,
        new: NewTask,
    ) -> Result<Submitted> {
        // The task's id is derived from the idempotency key, so duplicate requests need no lock.
        drop(new.deduplicating);
        self.cluster()?.enqueue(tenant, new.job, new.idempotency).await
    }

    fn attach(&self, _: &Arc<Execution<Task>>) -> Option<Follower<Task>> {
        None
    }

    fn unfinished(&self, tenant: &Tenant, _: Vec<String>) -> Vec<String> {
        self.0.work_index.filter_map(|id, it| (it.tenant == tenant.id).then(|| id.into()))
    }

    async fn await_end(&self, tenant: &Tenant, id: &str) {
        if let Some(mut work) = self.0.work_index.watch(id) {
            let is_none_or_over =
                |it: &IndexedWork| it.tenant != tenant.id || it.task().is_none() || it.is_over;
            let _ = work.wait_for(is_none_or_over).await;
        }
    }

    async fn note_cancellation(&self, id: &str) -> Result<()> {
        note_cancellation(&self.0, id).await
    }

    /// The logs are kept in S3, so they are synced to this host's disk only during an outage.
    async fn record_result(
        &self,
        tenant: &Arc<Tenant>,
        running: (&Task, &TaskJob),
        result: &FinalResult,
    ) -> Recorded {
        // The fleet's record is authoritative. This local write only keeps a restarted daemon from
        // running the task again.
        let (task, job) = (running.0.clone(), running.1.clone());
        let save =
            self.0.records.persist(Durability::DaemonCrash, move |it| it.update_job(&task, &job));
        let _ = save.await;
        if tenant.deleted.is_cancelled() {
            return Recorded::Superseded;
        }
        match publish_result(result, &self.0, tenant).await {
            Ok(true) => Recorded::Yes,
            Ok(false) => Recorded::Superseded,
            Err(error) => Recorded::Deferred(error),
        }
    }
}

#[async_trait]
impl SandboxDirectory for Backend {
    fn is_elsewhere(&self, id: &str) -> bool {
        self.0.work_index.get(id).is_some_and(|it| it.holder != self.host_name())
    }

    fn why_absent(&self, id: &str) -> Option<Error> {
        let lost_host = self.cluster().ok().and_then(|cluster| cluster.awaited_host(id));
        Some(lost_host.map_or_else(has_moved, |host| awaits_host(id, &host)))
    }

    async fn take_from_lost_host(&self, tenant: &Arc<Tenant>, id: &str) -> Result<()> {
        self.cluster()?.take_from_lost_host(tenant, id).await
    }

    async fn take_if_unheld(&self, tenant: &Arc<Tenant>, id: &str) -> Result<()> {
        let cluster = self.cluster()?;
        cluster.locate_sandbox(id).await?;
        cluster.take_from_lost_host(tenant, id).await
    }

    fn active_elsewhere(&self, tenant: &Tenant, only: Option<&str>) -> Vec<ActiveSandbox> {
        self.cluster().map(|cluster| cluster.active_elsewhere(tenant, only)).unwrap_or_default()
    }

    fn token_holders_elsewhere(&self) -> Vec<(String, Vec<String>)> {
        self.cluster().map(|cluster| cluster.token_holders_elsewhere()).unwrap_or_default()
    }
}
