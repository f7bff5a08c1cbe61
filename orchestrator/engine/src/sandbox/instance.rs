//! A sandbox as an instance of a service.

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Command, Error, Instance, Result, SandboxRequest, age_of};
use hotcell_guests::{Execution, Plan};
use hotcell_records::Paging;
use hotcell_sync::blocking;
use hotcell_tenant::Tenant;
use tokio::io::DuplexStream;
use tokio::time::timeout;

use super::Sandboxes;
use super::create::CreateSandbox;
use super::end::Ending;
use super::live::{LiveSandbox, UseGuard};

/// The wall clock can jump, so no wait for an instance to be forgotten is longer than this.
const CLOCK_CHECK: Duration = Duration::from_secs(30);

/// An instance on this host.
#[derive(Clone)]
pub struct InstanceHandle {
    live: Arc<LiveSandbox>,
    pub about: Arc<Instance>,
}

/// Keeps an instance from pausing by itself.
pub struct InstanceUse {
    _in_use: UseGuard,
}

impl InstanceHandle {
    fn of(live: Arc<LiveSandbox>) -> Option<Self> {
        let about = live.record.borrow().instance.clone()?.into();
        Some(Self { live, about })
    }

    pub fn id(&self) -> &str {
        &self.live.id
    }

    pub fn tenant(&self) -> &Arc<Tenant> {
        &self.live.tenant
    }

    pub fn is_paused(&self) -> bool {
        self.live.is_paused()
    }

    pub fn is_ending(&self) -> bool {
        self.live.ending().is_some() || self.live.ended.is_cancelled()
    }

    /// Whether it could answer a request now.
    pub fn is_ready(&self) -> bool {
        !self.is_ending()
            && !self.is_paused()
            && self.live.is_service_ready()
            && !self.live.link().is_closed()
    }

    /// Resumes it if it is paused, and waits while its service restarts.
    pub async fn wake(&self) -> Result<InstanceUse> {
        self.live.await_ready().await;
        let (_in_use, mut changes) = (self.live.wake().await?, self.live.record.subscribe());
        while !self.live.is_service_ready() && !self.is_ending() {
            let _ = changes.changed().await;
        }
        Ok(InstanceUse { _in_use })
    }

    /// An open connection does not count as a use, so that one can be kept for the next request.
    pub async fn connect(&self) -> Result<DuplexStream> {
        self.live.open_connection(self.about.port, self.live.ended.clone(), ()).await
    }

    pub async fn await_end(&self) {
        self.live.ended.cancelled().await;
    }

    /// Ends it without a diff. Its record and its output stay.
    pub async fn retire(&self) {
        self.live.ready.cancelled().await;
        self.live.stop_service().await;
        let _ = self.live.end(Ending::Removed).await;
    }
}

impl Sandboxes {
    /// Do not cancel this future, since nobody would own the instance.
    pub(crate) async fn start_instance(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        (plan, request): (Plan, SandboxRequest),
        instance: Instance,
    ) -> Result<InstanceHandle> {
        let order = CreateSandbox { request, instance: Some(instance), ..CreateSandbox::default() };
        let mut made = self.start_from_pool(tenant, plan, order).await?;
        made.0.take().and_then(InstanceHandle::of).ok_or_else(Error::stopping)
    }

    pub(crate) fn instance(&self, tenant: &Tenant, id: &str) -> Option<InstanceHandle> {
        self.live.get(tenant, id).and_then(InstanceHandle::of)
    }

    pub(crate) fn instances(&self) -> Vec<InstanceHandle> {
        self.live.all().into_iter().filter_map(InstanceHandle::of).collect()
    }

    /// Takes over an instance whose host is gone. Returns `None` if a host holds it, this one included.
    pub(crate) async fn take_unheld_instance(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<Option<InstanceHandle>> {
        if !self.directory.is_elsewhere(id) {
            return Ok(None);
        }
        self.directory.take_if_unheld(tenant, id).await.map(|()| self.instance(tenant, id))
    }

    /// Deletes the records and the output of instances that have ended.
    pub(crate) async fn forget_instances(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        ids: Vec<String>,
    ) -> Result<()> {
        let (service, owner) = (self.clone(), tenant.clone());
        blocking(move || {
            let mut gone = ids.iter().filter(|id| service.live.get(&owner, id).is_none());
            gone.try_for_each(|id| service.forget_sandbox(&owner, id))
        })
        .await
    }

    /// Returns up to `limit` runs of a sandbox's service, newest first.
    pub(crate) async fn service_runs(
        &self,
        tenant: &Tenant,
        id: &str,
        limit: u32,
    ) -> Result<Vec<Arc<Execution<Command>>>> {
        if let Some(live) = self.live.get(tenant, id) {
            live.await_listed_service().await;
        }
        let newest = Paging::new(None, Some(limit))?;
        let runs =
            self.records.page(Some(&tenant.id), id, newest, |it: &Command| it.service).await?;
        let mut executions = Vec::new();
        for run in runs.0 {
            executions.push(self.command(tenant, id, &run.command).await?);
        }
        Ok(executions)
    }
}

impl LiveSandbox {
    /// Waits until a key's instance has been paused for as long as its service keeps one.
    pub(super) async fn forgotten(&self) {
        let limit = self.record.borrow().instance.as_ref().and_then(|it| it.forget_after_ms);
        let Some(limit) = limit.map(Duration::from_millis) else {
            return std::future::pending().await;
        };
        let mut changes = self.record.subscribe();
        loop {
            let paused_for = changes.borrow_and_update().paused_at.as_deref().map(age_of);
            let left = paused_for.map_or(CLOCK_CHECK, |age| limit.saturating_sub(age));
            if left.is_zero() && !self.is_in_use() {
                return self.begin_to_end(Ending::Removed);
            }
            let _ = timeout(left.clamp(Duration::from_millis(100), CLOCK_CHECK), changes.changed())
                .await;
        }
    }
}
