//! Puts the services together, and takes over the work of an earlier daemon.

use std::sync::Arc;

use hotcell_guests::{GuestServices, HostResources};
use hotcell_tenant::{LocalObjects, LocalQuotas, Objects, Quotas, TenantContext};

use crate::authorizer::Authorizer;
use crate::bench::Bench;
use crate::collector::Collector;
use crate::daemon::Daemon;
use crate::evidence::Evidence;
use crate::keys::Keys;
use crate::log_journal::LogJournal;
use crate::replication::{NoReplication, Replication};
use crate::rotation::Rotations;
use crate::sandbox::{LocalDirectory, SandboxDirectory, Sandboxes};
use crate::service::Services;
use crate::takeover::UnfinishedWork;
use crate::task::{LocalQueue, TaskQueue, Tasks};
use crate::template::Templates;
use crate::tenancy::Tenants;
use crate::uploads::Uploads;
use crate::usage::UsageReports;
use crate::volumes::Volumes;
use crate::webhooks::Webhooks;

/// The parts of the engine that differ between a standalone host and a host in a fleet.
pub struct Backends {
    pub objects: Arc<dyn Objects>,
    pub quotas: Arc<dyn Quotas>,
    pub replication: Arc<dyn Replication>,
    pub queue: Arc<dyn TaskQueue>,
    pub directory: Arc<dyn SandboxDirectory>,
}

impl Backends {
    pub fn local(host: &HostResources) -> Self {
        Self {
            objects: Arc::new(LocalObjects),
            quotas: Arc::new(LocalQuotas),
            replication: Arc::new(NoReplication),
            queue: Arc::new(LocalQueue(host.records.clone())),
            directory: Arc::new(LocalDirectory),
        }
    }
}

pub struct Engine {
    pub host: HostResources,
    pub guests: GuestServices,
    pub keys: Arc<Keys>,
    pub tenants: Arc<Tenants>,
    pub templates: Arc<Templates>,
    pub tasks: Arc<Tasks>,
    pub sandboxes: Arc<Sandboxes>,
    pub services: Arc<Services>,
    pub rotations: Rotations,
    pub uploads: Uploads,
    pub volumes: Volumes,
    pub usage: UsageReports,
    pub webhooks: Arc<Webhooks>,
    pub evidence: Arc<Evidence>,
    pub authorizer: Arc<Authorizer>,
    pub collector: Arc<Collector>,
    pub daemon: Arc<Daemon>,
    pub bench: Arc<Bench>,
    log_journal: Arc<LogJournal>,
}

impl Engine {
    /// Starts the engine of a standalone host.
    pub fn start_local(host: HostResources) -> anyhow::Result<Arc<Self>> {
        let work = UnfinishedWork::read(&host.records, |_| false)?;
        let backends = Backends::local(&host);
        let engine = Self::new(host, backends)?;
        engine.start(work).map(|()| engine)
    }

    /// Builds the services. Nothing runs until [`Engine::start`]. It blocks.
    pub fn new(host: HostResources, backends: Backends) -> anyhow::Result<Arc<Self>> {
        let Backends { objects, quotas, replication, queue, directory } = backends;
        let context = TenantContext {
            home: host.home.clone(),
            records: host.records.clone(),
            disk: host.disk.clone(),
            lifecycle: host.lifecycle.clone(),
            keys: host.host_keys.clone(),
            default_quota: host.config.quotas.quota(),
            objects,
            quotas,
        };
        let log_journal = LogJournal::open(&host)?;
        let guests = GuestServices::open(&host, &context)?;
        let keys = Keys::load(&host.records, &guests.registry)?;
        let templates = Templates::new(&host, &guests, &replication);
        let tenants = Tenants::new(&host, &guests, &context, &keys, &templates, &replication);
        let tasks = Tasks::new(&host, &guests, &queue);
        let sandboxes = Sandboxes::new(&host, &guests, &keys, &replication, &directory);
        Ok(Arc::new(Self {
            services: Services::new(&host, &guests, &sandboxes, &replication),
            rotations: Rotations::new(&host, &replication),
            uploads: Uploads::new(&host),
            volumes: Volumes::new(&host, &replication),
            usage: UsageReports { records: host.records.clone(), sandboxes: sandboxes.clone() },
            webhooks: Webhooks::new(&host, &guests, &replication),
            evidence: Evidence::new(&host, &tasks, &sandboxes, &replication),
            authorizer: Authorizer::new(&host, &tenants, &tasks, &sandboxes),
            collector: Collector::new(&host, &guests, &tasks, &templates, &replication),
            daemon: Daemon::new(&host, &guests, &templates, &tasks, &sandboxes, &replication),
            bench: Bench::new(&host, &guests, &sandboxes),
            log_journal,
            host,
            guests,
            keys,
            tenants,
            templates,
            tasks,
            sandboxes,
        }))
    }

    /// Takes over `work`, removes the rest of what an earlier daemon left, and starts filling the
    /// pools. If it fails, no guest is harmed. It blocks.
    pub fn start(&self, work: UnfinishedWork) -> anyhow::Result<()> {
        work.take_over(&self.host, &self.guests.registry, &self.tasks, &self.sandboxes)?;
        self.guests.pools.fill_pools();
        self.tenants.resume_deletions();
        self.services.take_over();
        let lifecycle = &self.host.lifecycle;
        lifecycle.spawn_until_halted(self.services.clone().tend_regularly());
        lifecycle.spawn_until_halted(self.services.clone().sweep_regularly());
        lifecycle.spawn_until_halted(self.collector.clone().collect_regularly());
        lifecycle.spawn_until_halted(self.log_journal.clone().sync_regularly());
        lifecycle.spawn_until_halted(self.webhooks.clone().deliver());
        lifecycle.spawn_until_halted(self.daemon.clone().watch_host());
        lifecycle.spawn_until_halted(self.guests.guests.clone().monitor_disks());
        lifecycle.spawn_until_halted(self.guests.pools.clone().empty_after_a_full_disk());
        Ok(())
    }
}
