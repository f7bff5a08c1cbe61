//! A guest is one VM or container with one workspace. It serves a single task or sandbox, and is
//! never reused.

mod builder;
mod caches;
mod checkpoint;
mod cold;
mod container;
mod disk_monitor;
mod drives;
mod export;
mod service;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, SystemTime};

use hotcell_api::{CacheUse, Code, Error, Result, Start, StartIn};
use hotcell_home::Disk;
use hotcell_home::config::Config;
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{Access, DriveIdentity, LinkError, Provisions, WORKSPACE_DIR};
use hotcell_records::Records;
use hotcell_runtime::drive::Drive;
use hotcell_runtime::{Attachment, Cell, Checkpoint, Runtime, Tracking};
use hotcell_tenant::{Lifecycle, Tenant};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

pub use self::builder::Builder;
use self::disk_monitor::{DiskMonitor, DriveUsage};
pub use self::export::synced_paths;
use crate::agent::{REQUEST_TIMEOUT, expect_done};
use crate::drives::{DriveProvider, Layers};
use crate::metrics::Metrics;
use crate::plan::Plan;
use crate::pool::{Lease, Pools};
use crate::profiles::AvailableProfiles;
use crate::recorder::LedgerRecorder;
use crate::resources::HostResources;
use crate::template::Size;

/// A pooled VM can die or freeze unnoticed just before its claim. Another then takes its place.
const CLAIM_ATTEMPTS: u32 = 3;

/// What a later daemon needs to take a guest over.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    pub vm: String,
    pub size: Size,
    pub start: Start,
    pub claimed_at: SystemTime,
    /// The CPU time that the guest had used by then, which is not its owner's.
    #[serde(default)]
    cpu_at_claim: Duration,
    /// The host's boot id. After a reboot, the guest is known to be gone.
    host_boot: String,
    workspace: DriveIdentity,
    #[serde(default)]
    pub caches: Vec<CacheUse>,
    /// Whether the guest was asked to report events for the ledger.
    #[serde(default)]
    pub is_observed: bool,
}

pub struct Guest {
    vm: Lease,
    guests: Arc<Guests>,
    tenant: Arc<Tenant>,
    recorder: Arc<LedgerRecorder>,
    _network: Option<DropGuard>,
    plan: Plan,
    pub placement: Placement,
    /// How long the drives took to attach and mount.
    pub attach_time: Duration,
    /// Messages for the owner about how the guest started.
    pub notices: Vec<String>,
    usage: Arc<DriveUsage>,
    has_noted_root: AtomicBool,
    _layers: Option<Layers>,
}

/// Where a new guest's workspace drive comes from.
#[derive(Clone, Copy)]
pub enum Workspace<'a> {
    Blank,
    /// A copy of a checkpoint's workspace, mounted in a clean VM only to be exported.
    Inspected(&'a Checkpoint, &'a Placement),
}

/// The service that holds what guests need to be started, adopted or restored.
pub struct Guests {
    records: Records,
    config: Arc<Config>,
    runtime: Arc<Runtime>,
    disk: Arc<Disk>,
    lifecycle: Lifecycle,
    metrics: Arc<Metrics>,
    profiles: Arc<AvailableProfiles>,
    host_boot: String,
    pools: Arc<Pools>,
    drives: Arc<DriveProvider>,
    monitor: DiskMonitor,
}

impl Guests {
    pub(crate) fn new(
        host: &HostResources,
        pools: &Arc<Pools>,
        drives: &Arc<DriveProvider>,
    ) -> Arc<Self> {
        Arc::new(Self {
            records: host.records.clone(),
            config: host.config.clone(),
            runtime: host.runtime.clone(),
            disk: host.disk.clone(),
            lifecycle: host.lifecycle.clone(),
            metrics: host.metrics.clone(),
            profiles: host.profiles.clone(),
            host_boot: host.host_boot.clone(),
            pools: pools.clone(),
            drives: drives.clone(),
            monitor: DiskMonitor::default(),
        })
    }

    /// Starts the ledger of a new task or sandbox.
    pub fn new_recorder(&self, tenant: &Arc<Tenant>, id: &str, plan: &Plan) -> Arc<LedgerRecorder> {
        LedgerRecorder::open(&self.config, self.runtime.scratch(), tenant, id, plan, false)
    }

    /// Continues the ledger that an earlier daemon began. This call blocks.
    pub fn resume_recorder(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
        plan: &Plan,
    ) -> Arc<LedgerRecorder> {
        LedgerRecorder::open(&self.config, self.runtime.scratch(), tenant, id, plan, true)
    }
}

impl Placement {
    pub fn is_of_this_boot(&self, host_boot: &str) -> bool {
        self.host_boot == host_boot
    }
}

impl Guest {
    /// Claims a VM, calls `record` to save its placement, and mounts the workspace.
    ///
    /// `follow` sends further requests together with the claim, which saves a round trip. Both
    /// callbacks run again if another VM is needed. Before a VM is discarded, `record` gets `None`.
    /// Otherwise a later daemon would miss that VM and report its work as lost.
    pub async fn open<T, F: Future<Output = Result<()>>>(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        (layers, workspace, tracking): (Layers, Workspace<'_>, Tracking),
        mut record: impl FnMut(Option<Placement>) -> F,
        mut follow: impl FnMut(&Link) -> T,
    ) -> Result<(Self, T)> {
        let tenant = &recorder.tenant;
        recorder.require_sound()?;
        let (pool, access) = match workspace {
            Workspace::Inspected(..) => (guests.pools.clean_pool()?, Access::Inspect),
            Workspace::Blank => (guests.pools.pool_for(tenant, plan)?, plan.access()),
        };
        let runs_commands = access != Access::Inspect;
        let starts_service = plan.settings.service_start() == Some(StartIn::Claim);
        let needs_set_up = runs_commands && (starts_service || plan.settings.on_claim.is_some());
        let caches = &layers.caches;
        let attachment = Attachment {
            path: if runs_commands { plan.workspace() } else { WORKSPACE_DIR }.into(),
            ..attachment(&layers, recorder, plan, access)
        };
        let mut attempt = 1;
        loop {
            let mut vm = pool.claim(tenant, plan.start, &layers.repository, tracking).await?;
            guests
                .metrics
                .count_claim(plan.own_template.map_or(&plan.template, |_| "of a tenant"), vm.start);
            let claimed = Instant::now();
            let prepared = match workspace {
                Workspace::Blank => vm.prepare_workspace(plan.disk_bytes).await,
                Workspace::Inspected(checkpoint, earlier) => {
                    let copied = vm.vm_mut()?.copy_workspace_of(checkpoint, earlier.workspace);
                    copied.await.map(|()| earlier.workspace)
                }
            };
            let placement = Placement {
                workspace: match prepared {
                    Err(error) if attempt < CLAIM_ATTEMPTS => {
                        tracing::warn!(vm = vm.id(), "taking another VM: {error:#}");
                        attempt += 1;
                        continue;
                    }
                    prepared => prepared?,
                },
                vm: vm.id().to_owned(),
                size: Size::of(&pool.machine),
                start: vm.start,
                claimed_at: SystemTime::now(),
                cpu_at_claim: vm.cpu_time(),
                host_boot: guests.host_boot.clone(),
                caches: caches.uses.clone(),
                is_observed: guests.config.ledger.guest_events,
            };
            record(Some(placement.clone())).await?;
            let opened = async {
                let network = runs_commands.then(|| recorder.serve_network(&vm)).transpose()?;
                let attached = attach(&mut vm, &attachment, |link| {
                    if runs_commands {
                        recorder.observe(link, plan, &caches.uses);
                    }
                    (!needs_set_up).then(|| follow(link))
                });
                let followed = match attached.await? {
                    Some(followed) => followed,
                    None => {
                        let set_up = service::set_up(recorder, plan, vm.link(), starts_service);
                        set_up.await.map(|()| follow(vm.link()))?
                    }
                };
                Ok::<_, Error>((network, followed))
            };
            let error = match opened.await {
                Ok((network, followed)) => {
                    let (attach_time, _layers) = (claimed.elapsed(), Some(layers));
                    let guest = Self::of(guests, vm, recorder, network, plan, placement);
                    return Ok((Self { attach_time, _layers, ..guest }, followed));
                }
                Err(error) => error,
            };
            guests.disk.retry_while_full(|| record(None)).await?;
            if attempt == CLAIM_ATTEMPTS
                || matches!(error.code, Code::InvalidRequest | Code::BuildFailed)
            {
                return Err(error);
            }
            tracing::warn!(vm = vm.id(), %error, "taking another VM");
            attempt += 1;
        }
    }

    fn of(
        guests: &Arc<Guests>,
        vm: Lease,
        recorder: &Arc<LedgerRecorder>,
        _network: Option<DropGuard>,
        plan: &Plan,
        placement: Placement,
    ) -> Self {
        let (guests, tenant, recorder, plan) =
            (guests.clone(), recorder.tenant.clone(), recorder.clone(), plan.clone());
        Self {
            usage: DriveUsage::of(&guests, &tenant, &vm),
            notices: Vec::new(),
            vm,
            guests,
            tenant,
            recorder,
            _network,
            plan,
            placement,
            attach_time: Duration::ZERO,
            has_noted_root: AtomicBool::new(false),
            _layers: None,
        }
    }

    /// Opens a long-running guest. The caller saves its placement once it runs.
    pub async fn open_sandbox(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        workspace: Workspace<'_>,
    ) -> Result<Self> {
        let how = (workspace, Tracking::DirtyPages);
        let mut guest = Self::open_unrecorded(guests, recorder, plan, how).await?;
        guest.vm.mark_long_running();
        if matches!(workspace, Workspace::Blank) {
            guest.vm.make_durable().await?;
        }
        Ok(guest)
    }

    /// Opens a guest that no record names yet, so a later daemon would remove it.
    pub(crate) async fn open_unrecorded(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        (workspace, tracking): (Workspace<'_>, Tracking),
    ) -> Result<Self> {
        let layers = match workspace {
            Workspace::Inspected(..) => {
                guests.drives.layers_to_inspect(&recorder.tenant, plan).await?
            }
            Workspace::Blank => guests.drives.layers(&recorder.tenant, plan).await?,
        };
        let (drives, unrecorded) = ((layers, workspace, tracking), |_| std::future::ready(Ok(())));
        Ok(Self::open(guests, recorder, plan, drives, unrecorded, |_| ()).await?.0)
    }

    /// Takes over the VM of an earlier daemon, alive or dead. Call [`Guest::reconnect`] next.
    pub fn adopt(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        placement: &Placement,
    ) -> Result<Self> {
        let vm = placement
            .is_of_this_boot(&guests.host_boot)
            .then(|| Cell::adopt(&guests.runtime, &placement.vm));
        let vm = vm.flatten();
        guests.metrics.count_adoption(vm.as_ref().is_some_and(Cell::is_alive));
        let lost =
            "its VM was lost while no daemon ran, as when the host restarts; run the command again";
        let vm = Lease::of(
            vm.ok_or_else(|| Code::Interrupted.because(lost))?,
            placement.start,
            &guests.lifecycle.background,
        );
        let network = recorder.require_sound().and_then(|()| recorder.serve_network(&vm))?;
        Ok(Self::of(guests, vm, recorder, Some(network), plan, placement.clone()))
    }

    /// Reconnects to an adopted guest, and returns the earlier daemon's named calls that reached
    /// it.
    pub async fn reconnect(&self) -> Result<BTreeMap<String, Call>> {
        if let Some(container) = self.vm.container()
            && !container.may_have_run_a_command().await?
        {
            return Ok(BTreeMap::new());
        }
        self.await_connection().await.map(|()| self.recorder.take_over(self.link()))
    }

    async fn await_connection(&self) -> Result<()> {
        if timeout(REQUEST_TIMEOUT, self.link().connected()).await.is_err() {
            self.link().close(LinkError::Closed("the guest did not answer the new daemon".into()));
        }
        Ok(self.link().connected().await?)
    }

    /// Starts the template's service again and runs `on_claim`, after every process was killed.
    pub async fn start_service(&self) -> Result<()> {
        service::set_up(&self.recorder, &self.plan, self.link(), true).await
    }

    pub fn link(&self) -> &Link {
        self.vm.link()
    }

    /// The host's CPU time for this guest since its claim.
    pub fn cpu_time(&self) -> Duration {
        self.vm.cpu_time().saturating_sub(self.placement.cpu_at_claim)
    }

    /// Lists the host's processes that run this guest.
    pub fn processes(&self) -> Vec<i32> {
        self.vm.processes()
    }

    /// Closes the link, which fails all pending and future calls.
    pub fn hang_up(&self) {
        self.link().close(LinkError::Closed("the VM was stopped".into()));
    }
}

fn attachment(
    layers: &Layers,
    recorder: &LedgerRecorder,
    plan: &Plan,
    access: Access,
) -> Attachment {
    let drives = &layers.caches.drives;
    Attachment {
        delta: layers.delta.clone(),
        caches: drives.iter().map(|drive| Some(drive.as_ref()?.path.clone())).collect(),
        provisions: provisions(recorder, plan, drives, access),
        ..Attachment::of(layers.repository.clone(), access)
    }
}

/// A guest that only inspects a workspace gets no secrets, and mounts only to export volumes.
fn provisions(
    recorder: &LedgerRecorder,
    plan: &Plan,
    drives: &[Option<Drive>],
    access: Access,
) -> Option<Provisions> {
    let caches = plan.mounts(drives, access);
    match access {
        Access::Inspect => (plan.containment.policy.written_volumes().next())
            .map(|_| Provisions { caches, ..Provisions::default() }),
        _ => Some(Provisions { caches, ..recorder.provisions() }),
    }
}

async fn attach<T>(
    vm: &mut Lease,
    attachment: &Attachment,
    follow: impl FnOnce(&Link) -> T,
) -> Result<T> {
    let attached = timeout(REQUEST_TIMEOUT, async {
        let claim = vm.claim(attachment).await?;
        let followed = follow(vm.link());
        expect_done(claim.reply().await?)?;
        Ok(followed)
    });
    attached
        .await
        .unwrap_or_else(|_| Err(Code::GuestFailed.because("the guest did not mount its drives")))
}
