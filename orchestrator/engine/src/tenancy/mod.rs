//! What administrators can do with tenants and their keys, and the log of what they have done.

mod audit;
mod keys;
mod registry;

use std::sync::{Arc, Mutex};

use hotcell_guests::{Admission, Catalog, DriveProvider, GuestServices, HostResources, Pools};
use hotcell_home::{Disk, Home};
use hotcell_records::Records;
use hotcell_tenant::{Lifecycle, TenantContext, TenantRegistry};

use crate::keys::Keys;
use crate::replication::Replication;
use crate::template::Templates;

/// Makes, changes and deletes tenants and keys.
pub struct Tenants {
    config: Arc<hotcell_home::config::Config>,
    home: Home,
    records: Records,
    disk: Arc<Disk>,
    lifecycle: Lifecycle,
    admission: Arc<Admission>,
    registry: Arc<TenantRegistry>,
    catalog: Arc<Catalog>,
    pools: Arc<Pools>,
    drives: Arc<DriveProvider>,
    context: TenantContext,
    keys: Arc<Keys>,
    templates: Arc<Templates>,
    replication: Arc<dyn Replication>,
    /// Held while tenants or keys change.
    changing: Mutex<()>,
}

impl Tenants {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        context: &TenantContext,
        keys: &Arc<Keys>,
        templates: &Arc<Templates>,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            home: host.home.clone(),
            records: host.records.clone(),
            disk: host.disk.clone(),
            lifecycle: host.lifecycle.clone(),
            admission: host.admission.clone(),
            registry: below.registry.clone(),
            catalog: below.catalog.clone(),
            pools: below.pools.clone(),
            drives: below.drives.clone(),
            context: context.clone(),
            keys: keys.clone(),
            templates: templates.clone(),
            replication: replication.clone(),
            changing: Mutex::default(),
        })
    }
}
