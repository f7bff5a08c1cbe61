//! What tenants can do with templates: build, name, sign, list and remove them.

mod build;
mod cache;
mod history;
mod images;
mod inputs;
mod names;
mod publish;
mod request;
mod sharing;
mod signatures;
mod stages;
mod status;
mod step;
mod tags;
mod tree_archive;

use std::sync::Arc;

use hotcell_guests::{
    Admission, AvailableProfiles, Catalog, GuestServices, Guests, HostResources, Planner, Pools,
};
use hotcell_home::Disk;
use hotcell_home::config::Config;
use hotcell_records::Records;
use hotcell_runtime::Runtime;
use hotcell_sync::KeyedMutex;
use hotcell_tenant::Lifecycle;

pub use self::build::SavedRoot;
use self::inputs::Pulls;
pub use self::tags::TaggedBuild;
use crate::live::LiveTable;
use crate::replication::Replication;

/// Builds, names and describes templates.
pub struct Templates {
    config: Arc<Config>,
    records: Records,
    disk: Arc<Disk>,
    runtime: Arc<Runtime>,
    lifecycle: Lifecycle,
    admission: Arc<Admission>,
    profiles: Arc<AvailableProfiles>,
    catalog: Arc<Catalog>,
    pools: Arc<Pools>,
    planner: Arc<Planner>,
    guests: Arc<Guests>,
    replication: Arc<dyn Replication>,
    /// A lock for each tenant, held while its templates change.
    naming_locks: KeyedMutex,
    pulls: Pulls,
    builds: LiveTable<history::Progress>,
}

impl Templates {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            records: host.records.clone(),
            disk: host.disk.clone(),
            runtime: host.runtime.clone(),
            lifecycle: host.lifecycle.clone(),
            admission: host.admission.clone(),
            profiles: host.profiles.clone(),
            catalog: below.catalog.clone(),
            pools: below.pools.clone(),
            planner: below.planner.clone(),
            guests: below.guests.clone(),
            replication: replication.clone(),
            builds: LiveTable::default(),
            naming_locks: KeyedMutex::default(),
            pulls: Pulls::default(),
        })
    }
}
