//! Sandboxes: a guest that runs many commands. This is what callers can do with one as a whole.

mod artifacts;
mod caches;
mod checkpoints;
mod commands;
mod create;
mod diffs;
mod directory;
mod driver;
mod e2b;
mod end;
mod files;
mod fork;
mod instance;
mod life;
mod live;
mod machine;
mod meter;
mod pause;
mod ports;
mod push;
mod receipt;
mod recovery;
mod samples;
mod save;
mod search;
mod snapshots;
mod supervisor;
mod sync;
mod tokens;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{
    Code, Error, Profile, Result, Rule, Sandbox, SandboxUpdate, timestamp, update_labels,
};
use hotcell_evidence::HostKeys;
use hotcell_guests::{
    Admission, Catalog, DriveProvider, Filters, Guest, GuestServices, Guests, HostResources,
    Metrics, Plan, Planner, Ticket, Workspace, expect_done, may_be_root, require_within_ceiling,
};
use hotcell_home::Disk;
use hotcell_home::config::Config;
use hotcell_protocol::Request;
use hotcell_records::{Durability, REMOVALS, Records};
use hotcell_runtime::Runtime;
use hotcell_sync::{Keyed, KeyedMutex, blocking, lock};
use hotcell_tenant::{Lifecycle, Load, Tenant};
use tokio::time::timeout;

pub use self::commands::{CommandJob, RunningCommand};
pub use self::create::CreateSandbox;
pub(crate) use self::diffs::roots_of_sandbox;
pub(crate) use self::directory::LocalDirectory;
pub use self::directory::SandboxDirectory;
use self::driver::Transition;
pub use self::e2b::{ActiveSandbox, E2bOptions, ExpiryPause};
use self::end::Ending;
pub use self::files::{FileReader, FileWriter, Files, Watcher};
pub(crate) use self::instance::{InstanceHandle, InstanceUse};
pub(crate) use self::live::LiveSandbox;
pub use self::live::SandboxJob;
use self::machine::State;
pub use self::samples::Sample;
pub use self::search::SandboxSearch;
pub use self::snapshots::Snapshot;
use self::sync::Upstream;
pub use self::tokens::is_same;
use crate::keys::Keys;
use crate::live::LiveTable;
use crate::logs::remove_logs;
use crate::replication::Replication;

fn has_ended(id: &str) -> Error {
    Code::Conflict.because(format!(
        "the sandbox {id} has ended; `hotcell sandbox diff {id}` shows its last diff"
    ))
}

pub fn has_moved() -> Error {
    Code::Unavailable.because("the sandbox has just gone to another host; try again")
}

fn require_snapshots(plan: &Plan) -> Result<()> {
    match plan.routing.profile {
        Profile::Microvm => Ok(()),
        profile => Err(Code::ProfileUnavailable.because(format!(
            "the profile {profile} has no snapshots, so it cannot fork or take a checkpoint; use --profile microvm"
        ))),
    }
}

/// Starts, finds and steers sandboxes.
pub struct Sandboxes {
    config: Arc<Config>,
    records: Records,
    disk: Arc<Disk>,
    runtime: Arc<Runtime>,
    host_keys: Arc<HostKeys>,
    lifecycle: Lifecycle,
    metrics: Arc<Metrics>,
    admission: Arc<Admission>,
    emulated: bool,
    catalog: Arc<Catalog>,
    planner: Arc<Planner>,
    guests: Arc<Guests>,
    drives: Arc<DriveProvider>,
    keys: Arc<Keys>,
    replication: Arc<dyn Replication>,
    directory: Arc<dyn SandboxDirectory>,
    live: LiveTable<LiveSandbox>,
    /// Held, by the id of a tenant, while a VM that no quota counts reads the drive of a paused sandbox.
    inspecting: KeyedMutex,
    /// By the id of a tenant: written while its snapshots change, and read while a sandbox starts from one.
    snapshotting: Keyed<tokio::sync::RwLock<()>>,
}

impl Sandboxes {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        keys: &Arc<Keys>,
        replication: &Arc<dyn Replication>,
        directory: &Arc<dyn SandboxDirectory>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            records: host.records.clone(),
            disk: host.disk.clone(),
            runtime: host.runtime.clone(),
            host_keys: host.host_keys.clone(),
            lifecycle: host.lifecycle.clone(),
            metrics: host.metrics.clone(),
            admission: host.admission.clone(),
            emulated: host.emulated,
            catalog: below.catalog.clone(),
            planner: below.planner.clone(),
            guests: below.guests.clone(),
            drives: below.drives.clone(),
            keys: keys.clone(),
            replication: replication.clone(),
            directory: directory.clone(),
            live: LiveTable::default(),
            inspecting: KeyedMutex::default(),
            snapshotting: Keyed::default(),
        })
    }

    /// Returns the guest of each of the tenant's sandboxes that runs here, with the sandbox's id.
    pub(crate) fn running_guests(
        &self,
        tenant: &Tenant,
    ) -> Vec<(String, Arc<hotcell_guests::Guest>)> {
        let with_guest =
            |live: Arc<LiveSandbox>| Some((live.id.clone(), live.attached_guest().ok()?));
        self.live.of(tenant).into_iter().filter_map(with_guest).collect()
    }

    pub(crate) fn count(&self, tenant: &Tenant) -> usize {
        self.live.count(tenant)
    }

    /// Its objects go with the next collection, which is too slow to run for every sandbox.
    fn forget_sandbox(&self, tenant: &Tenant, id: &str) -> Result<()> {
        if self.records.read_now(|tables| tables.find::<Sandbox>(&tenant.id, id))?.is_none() {
            return Ok(());
        }
        let roots = roots_of_sandbox(&self.records, tenant, id)?;
        tenant.discount_bytes(remove_logs(&tenant.paths, id)?);
        self.records
            .write_now(Durability::PowerLoss, |tables| tables.delete_work(&tenant.id, id))?;
        lock(&tenant.released).extend(roots);
        Ok(())
    }

    pub async fn sandbox(&self, tenant: &Tenant, id: &str) -> Result<Sandbox> {
        if let Some(live) = self.live.get(tenant, id) {
            return Ok(live.record());
        }
        let recorded = self.records.find(&tenant.id, id).await?;
        recorded.ok_or_else(|| Error::absent("sandbox", id, "hotcell sandbox list --all"))
    }

    pub async fn update_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        update: SandboxUpdate,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        let lifetime =
            update.lifetime_ms.map(|lifetime| self.lifetime(Some(lifetime))).transpose()?;
        tenant
            .run_detached(async move {
                let edited = live.edit(|record, _| {
                    live.require_not_ending()?;
                    if let Some(lifetime) = lifetime {
                        record.expires_at = timestamp(record.own_now() + lifetime);
                    }
                    update_labels(&mut record.labels, update.labels)
                });
                edited.await
            })
            .await
    }

    /// Returns once the new rules hold, also for connections that are open. Without `filters`, it
    /// keeps those that it has.
    pub async fn set_network(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        allow: Vec<Rule>,
        filters: Option<Filters>,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        let allow = hotcell_guests::expand_sets(&self.config, allow)?;
        require_within_ceiling(&self.config, tenant, &allow)?;
        live.plan.containment.require_enforceable(tenant, &allow)?;
        tenant
            .run_detached(async move {
                let _one_at_a_time = live.rewiring.lock().await;
                if !allow.is_empty() {
                    let SandboxJob { plan: mut wider, has_had_root, .. } = lock(&live.job).clone();
                    wider.containment.policy.network.allow = allow.clone();
                    let root = has_had_root || may_be_root(wider.settings.user.as_deref());
                    live.service.planner.require_fit(&live.tenant, &wider, root).await?;
                }
                let edited = live.edit(|record, job| {
                    live.require_not_ending()?;
                    record.policy.network.allow = allow.clone();
                    let containment = &mut job.plan.containment;
                    containment.policy = record.policy.clone();
                    filters.map_or(Ok(()), |it| {
                        containment.replace_filters(&live.service.config, &live.tenant, it)
                    })
                });
                let record = edited.await?;
                let reach = lock(&live.job).plan.containment.network_rules(&live.tenant)?;
                live.recorder.set_rules(reach).await;
                Ok(record)
            })
            .await
    }

    /// Kills every process, makes the workspace its base again, and starts the template's service.
    /// The rest of a microVM stays. A container cannot remount its workspace, so a new one takes its place.
    pub async fn reset_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        tenant
            .run_detached(async move {
                let _in_use = live.wake().await?;
                let _alone = live.workspace.write().await;
                let upstream = Upstream::of_plan(&live.plan);
                if live.plan.routing.profile != Profile::Microvm {
                    live.require_no_written_volume("be reset as a container")?;
                    let ticket = live
                        .service
                        .admission
                        .occupy(&live.tenant, live.guest()?.placement.size.load());
                    live.guest()?.note_root_changes().await?;
                    let guest = Guest::open_sandbox(
                        &live.service.guests,
                        &live.recorder,
                        &live.plan,
                        Workspace::Blank,
                    )
                    .await?;
                    let first = State::LinkingDrives(Some(guest.into()), None);
                    let transition =
                        Transition::replacing(ticket, "the sandbox was reset", upstream);
                    return live.change(first, transition).await;
                }
                let (link, limits) = (live.guest()?.link().clone(), &live.service.config.tasks);
                let slow = |_| {
                    Code::GuestFailed.because(
                        "the guest did not reset within tasks.diff_timeout; remove the sandbox",
                    )
                };
                expect_done(
                    timeout(limits.diff_timeout, link.call(Request::Reset).reply())
                        .await
                        .map_err(slow)??,
                )?;
                if live.upstream() != upstream {
                    live.count_from(upstream).await?;
                }
                live.guest()?.start_service().await?;
                Ok(live.record())
            })
            .await
    }

    /// Ends it with a final diff. For one that has ended it does nothing.
    pub async fn stop_sandbox(self: &Arc<Self>, tenant: &Arc<Tenant>, id: &str) -> Result<Sandbox> {
        self.directory.take_from_lost_host(tenant, id).await?;
        let live = self.live.get(tenant, id);
        if let Some(live) = live {
            live.await_ready().await;
            tenant.run_detached(live.stop()).await?;
        }
        self.sandbox(tenant, id).await
    }

    /// Ends it, and deletes its record, logs and diffs. Without `force`, it stays if its volumes cannot
    /// be saved.
    pub async fn remove_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        force: bool,
    ) -> Result<()> {
        self.directory.take_from_lost_host(tenant, id).await?;
        let Sandbox { sandbox: id, ended_at, .. } = self.sandbox(tenant, id).await?;
        if ended_at.is_none() && self.directory.is_elsewhere(&id) {
            return Err(has_moved());
        }
        let (service, owner) = (self.clone(), tenant.clone());
        tenant
            .run_detached(async move {
                // Its last diff saves its volumes.
                match service.live.get(&owner, &id) {
                    Some(live) if !live.writes_a_volume() => live.end(Ending::Removed).await?,
                    Some(live) if force => live.end(Ending::WithDiff).await?,
                    Some(live) => {
                        live.await_ready().await;
                        live.stop().await?;
                    }
                    None => {}
                }
                let forgetter = service.clone();
                blocking(move || forgetter.forget_sandbox(&owner, &id)).await?;
                service.replication.publish_batch(REMOVALS).await
            })
            .await
    }

    async fn live_sandbox(&self, tenant: &Tenant, id: &str) -> Result<Arc<LiveSandbox>> {
        let live = self.live.get(tenant, id);
        match live {
            Some(live) => {
                live.await_ready().await;
                Ok(live)
            }
            None => {
                let Sandbox { sandbox: id, ended_at, .. } = self.sandbox(tenant, id).await?;
                let absent = self.directory.why_absent(&id).filter(|_| ended_at.is_none());
                Err(absent.unwrap_or_else(|| has_ended(&id)))
            }
        }
    }

    /// Waits for room on the host, but not for the tenant's own guests to end.
    async fn admit(&self, tenant: &Tenant, load: Load) -> Result<Ticket> {
        let mut ticket = self.admission.ticket_within_quota(tenant, load).await?;
        let admitted = self
            .lifecycle
            .draining
            .run_until_cancelled(timeout(self.config.sandboxes.queue_timeout, ticket.admitted()));
        admitted.await.ok_or_else(Error::stopping)?.map_err(|_| {
            Code::Busy
                .because("the host had no room within sandboxes.queue_timeout; try again later")
        })?;
        Ok(ticket)
    }

    fn lifetime(&self, wanted_ms: Option<u64>) -> Result<Duration> {
        let limits = &self.config.sandboxes;
        let lifetime = wanted_ms.map_or(limits.lifetime, Duration::from_millis);
        if lifetime.is_zero() || lifetime > limits.max_lifetime {
            return Err(Code::LimitExceeded.because(format!(
                "the lifetime must be from 1ms to {} (sandboxes.max_lifetime)",
                humantime::format_duration(limits.max_lifetime)
            )));
        }
        Ok(lifetime)
    }
}
