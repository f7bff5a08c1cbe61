//! Services: templates behind stable addresses, with instances that come and go with the requests.

mod deploy;
mod logs;
mod revision;
mod running;
mod scaler;
mod sweep;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hotcell_api::{Error, Result, Service, ServicePage};
use hotcell_guests::{GuestServices, HostResources};
use hotcell_records::{Paging, ServiceRecord};
use hotcell_sync::{KeyedMutex, lock};
use hotcell_tenant::{Tenant, TenantRegistry};
use tokio::sync::Notify;

pub use self::logs::LogCursor;
use self::revision::Launcher;
pub use self::running::{Admitted, RunningService};
use crate::replication::Replication;
use crate::sandbox::Sandboxes;

/// Stands between a service's name and its tenant's in a host name. No other host name has it.
pub const HOST_SEPARATOR: &str = "--";

/// Deploys and finds services.
pub struct Services {
    registry: Arc<TenantRegistry>,
    launcher: Arc<Launcher>,
    /// The services that have not been removed, by the first label of their host names.
    running: Mutex<HashMap<String, Arc<RunningService>>>,
    /// Held while a record is read and put in `running`, so that no older one overtakes it.
    loading: Mutex<()>,
    /// Held, by that label, while a service changes.
    changing: KeyedMutex,
    /// Asks for a sweep.
    changed: Notify,
}

fn label_of(tenant: &Tenant, name: &str) -> String {
    format!("{name}{HOST_SEPARATOR}{}", tenant.name)
}

impl Services {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        sandboxes: &Arc<Sandboxes>,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            registry: below.registry.clone(),
            launcher: Launcher::new(host, below, sandboxes, replication),
            running: Mutex::default(),
            loading: Mutex::default(),
            changing: KeyedMutex::default(),
            changed: Notify::new(),
        })
    }

    /// Finds a service by the first label of its host name.
    pub fn at(&self, label: &str) -> Option<Arc<RunningService>> {
        lock(&self.running).get(label).filter(|it| !it.tenant.deleted.is_cancelled()).cloned()
    }

    pub fn find(&self, tenant: &Tenant, name: &str) -> Result<Arc<RunningService>> {
        let found = self.at(&label_of(tenant, name)).filter(|it| it.tenant.id == tenant.id);
        found.ok_or_else(|| Error::absent("service", name, "hotcell service list"))
    }

    pub async fn service(&self, tenant: &Tenant, name: &str) -> Result<Service> {
        self.describe(tenant, (*self.find(tenant, name)?.record()).clone()).await
    }

    pub async fn list(&self, tenant: &Tenant, paging: Paging) -> Result<ServicePage> {
        let is_there = |record: &ServiceRecord| record.removed_at.is_none();
        let (records, next_cursor) =
            self.launcher.records.page(Some(&tenant.id), "", paging, is_there).await?;
        let mut services = Vec::new();
        for record in records {
            services.push(self.describe(tenant, record).await?);
        }
        Ok(ServicePage { services, next_cursor })
    }

    async fn describe(&self, tenant: &Tenant, record: ServiceRecord) -> Result<Service> {
        let ServiceRecord { id, name, public, created_at, revisions, .. } = record;
        let counts =
            self.launcher.records.look_up(&tenant.id, move |it| it.count_instances(&id).map(Some));
        let (running_instances, paused_instances) = counts.await?.unwrap_or_default();
        let label = label_of(tenant, &name);
        let (in_flight, waiting, error) = self.at(&label).map(|it| it.load()).unwrap_or_default();
        let host = format!("{label}.{}", self.launcher.config.server.sandbox_domain);
        Ok(Service {
            name,
            host,
            public,
            token: None,
            created_at,
            revisions,
            running_instances,
            paused_instances,
            in_flight,
            waiting,
            error,
        })
    }

    /// Takes in the present record of a service, after this host or another has changed it. It blocks.
    pub fn reload(&self, tenant: &str, id: &str) -> Result<()> {
        let _alone = lock(&self.loading);
        let record =
            self.launcher.records.peek(|tables| tables.find::<ServiceRecord>(tenant, id))?;
        let present =
            record.filter(|it| it.removed_at.is_none()).zip(self.registry.with_id(tenant));
        let mut running = lock(&self.running);
        match present {
            Some((record, tenant)) => match running.get(&label_of(&tenant, &record.name)) {
                Some(known) if known.id == id => known.update(record),
                _ => {
                    let label = label_of(&tenant, &record.name);
                    let service = RunningService::new(&self.launcher, tenant, record);
                    running.insert(label, service).inspect(|earlier| earlier.close());
                }
            },
            None => running.extract_if(|_, it| it.id == id).for_each(|(_, it)| it.close()),
        }
        self.changed.notify_one();
        Ok(())
    }

    fn all(&self) -> Vec<Arc<RunningService>> {
        lock(&self.running).values().cloned().collect()
    }
}
