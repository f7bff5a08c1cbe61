//! The daemon as a whole: how it is doing, its regular chores, and how it stops.

mod metrics;
mod shutdown;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Code, Error, PoolStatus, Result, Status};
use hotcell_guests::{
    Admission, AvailableProfiles, DriveProvider, GuestServices, HostResources, Metrics, Pools,
};
use hotcell_home::Disk;
use hotcell_home::config::Config;
use hotcell_runtime::Runtime;
use hotcell_tenant::{Caller, Lifecycle, TenantRegistry};

use crate::replication::Replication;
use crate::sandbox::Sandboxes;
use crate::task::Tasks;
use crate::template::Templates;

const HOST_CHECK: Duration = Duration::from_secs(1);

/// Reports on the daemon, and stops it.
pub struct Daemon {
    config: Arc<Config>,
    disk: Arc<Disk>,
    runtime: Arc<Runtime>,
    lifecycle: Lifecycle,
    metrics: Arc<Metrics>,
    admission: Arc<Admission>,
    profiles: Arc<AvailableProfiles>,
    emulated: bool,
    registry: Arc<TenantRegistry>,
    pools: Arc<Pools>,
    drives: Arc<DriveProvider>,
    templates: Arc<Templates>,
    tasks: Arc<Tasks>,
    sandboxes: Arc<Sandboxes>,
    replication: Arc<dyn Replication>,
}

impl Daemon {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        templates: &Arc<Templates>,
        tasks: &Arc<Tasks>,
        sandboxes: &Arc<Sandboxes>,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            disk: host.disk.clone(),
            runtime: host.runtime.clone(),
            lifecycle: host.lifecycle.clone(),
            metrics: host.metrics.clone(),
            admission: host.admission.clone(),
            profiles: host.profiles.clone(),
            emulated: host.emulated,
            registry: below.registry.clone(),
            pools: below.pools.clone(),
            drives: below.drives.clone(),
            templates: templates.clone(),
            tasks: tasks.clone(),
            sandboxes: sandboxes.clone(),
            replication: replication.clone(),
        })
    }

    /// Reports the daemon's status. Only a caller of the host's own tenant sees other tenants' work
    /// counted.
    pub fn status(&self, caller: &Caller) -> Status {
        let templates = self.templates.templates(Some(&caller.tenant));
        let pools: BTreeMap<_, _> =
            templates.iter().map(|template| (template.digest, template.pool)).collect();
        let tenants = if caller.belongs_to_host() {
            self.registry.all()
        } else {
            vec![caller.tenant.clone()]
        };
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            rule_sets: self.config.egress.sets.clone(),
            emulated: self.emulated,
            firecracker: self.runtime.firecracker_version().into(),
            profiles: self.profiles.warm.clone(),
            host: self.replication.host_name(),
            tenant: caller.tenant.name.clone(),
            scope: caller.scope,
            draining: self.lifecycle.draining.is_cancelled(),
            pool: PoolStatus {
                ready: pools.values().map(|pool| pool.ready).sum(),
                target: pools.values().map(|pool| pool.target).sum(),
            },
            templates,
            active_tasks: tenants.iter().map(|tenant| self.tasks.count(tenant)).sum(),
            active_sandboxes: tenants.iter().map(|tenant| self.sandboxes.count(tenant)).sum(),
            background_work: if caller.belongs_to_host() {
                self.lifecycle.background.len()
            } else {
                0
            },
        }
    }

    /// Fails with the reason why new work would fail.
    pub fn readiness(&self) -> Result<()> {
        if self.lifecycle.draining.is_cancelled() {
            return Err(Error::stopping());
        }
        self.disk.require_room(0)?;
        self.replication.readiness()?;
        let tried =
            self.templates.templates(None).into_iter().filter(|template| template.is_tried());
        let errors: Option<Vec<_>> = tried.map(|template| template.error).collect();
        errors.map_or(Ok(()), |errors| Err(Code::TemplateBroken.because(errors.join("\n"))))
    }

    pub(crate) async fn watch_host(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HOST_CHECK).await;
            self.disk.tend_ballast();
            self.admission.look_again();
            let service = self.clone();
            let tend = move || {
                service.pools.tend_pools();
                service.drives.trim();
                service.runtime.images.evict_stale();
            };
            let _ = tokio::task::spawn_blocking(tend).await;
        }
    }

    /// Counts a request. `route` must be a pattern of the route table, never a path from a client.
    pub fn count_request(&self, method: &str, route: &str, status: u16, took: Duration) {
        self.metrics.count_request(method, route, status, took);
    }
}
