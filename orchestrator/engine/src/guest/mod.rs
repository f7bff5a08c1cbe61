//! One VM or container with one workspace, as tasks and sandboxes both have. It serves one owner, once.

pub mod archive;
pub mod artifacts;
mod checkpoint;
mod cold;
mod container;
mod drives;
mod import;
mod meter;
mod plan;
mod reader;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, SystemTime};

use hotcell_api::{CacheUse, Code, Error, Result, Start};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{
    Access, CacheMount, Channel, DriveIdentity, Equipment, LinkError, Reply, Request,
};
use hotcell_runtime::{Attachment, Cell, Checkpoint, run_to_end, shown};
use hotcell_sync::blocking;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

pub(crate) use self::artifacts::spool_file;
use self::drives::write_failed;
pub(crate) use self::import::Exported;
pub use self::import::import;
use self::import::{import_withholding, refused};
pub(crate) use self::meter::DiskMonitor;
use self::meter::DriveUsage;
pub(crate) use self::plan::{Plan, Size, check_env, may_be_root, plan_command, wire_command};
pub(crate) use self::reader::guest_fault;
use self::reader::{StreamReader, malformed};
use crate::containment::LedgerRecorder;
use crate::drives::Layers;
use crate::engine::Engine;
use crate::pool::Lease;
use crate::template::SettingsExt;
use crate::tenancy::Tenant;

/// How long the guest gets to do what takes it no time when it is well.
pub const GRACE: Duration = Duration::from_secs(15);
/// How long it gets for a request that may have to wait behind others.
pub const REQUEST_TIMEOUT: Duration = Duration::from_mins(2);
/// A pooled VM can die or freeze unnoticed just before its claim. Another then takes its place.
const CLAIM_ATTEMPTS: u32 = 3;

/// What a later daemon needs to take a guest over.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    pub vm: String,
    pub size: Size,
    pub start: Start,
    pub claimed_at: SystemTime,
    /// No guest outlives the host's boot.
    host_boot: String,
    workspace: DriveIdentity,
    #[serde(default)]
    pub caches: Vec<CacheUse>,
    /// It was asked for its reports.
    #[serde(default)]
    pub is_observed: bool,
}

pub struct Guest {
    vm: Lease,
    engine: Arc<Engine>,
    tenant: Arc<Tenant>,
    recorder: Arc<LedgerRecorder>,
    _network: Option<DropGuard>,
    plan: Plan,
    pub placement: Placement,
    /// How long the drives took to attach and mount.
    pub attach_time: Duration,
    /// What its owner should know of its start.
    pub notices: Vec<String>,
    usage: Arc<DriveUsage>,
    has_noted_root: AtomicBool,
    _layers: Option<Layers>,
}

/// Where a new guest's workspace drive comes from.
#[derive(Clone, Copy)]
pub enum Workspace<'a> {
    Blank,
    /// A copy of a checkpoint's, in a clean VM, only to be exported.
    Inspected(&'a Checkpoint, &'a Placement),
}

impl Placement {
    pub fn is_of_this_boot(&self, engine_boot: &str) -> bool {
        self.host_boot == engine_boot
    }
}

impl Guest {
    /// Claims a VM, lets `record` write down where it is, and mounts the workspace. `follow` sends
    /// the requests that go out together with the claim, which saves them a round trip. Both are
    /// called again if another VM is needed. Before a VM is given up, `record` gets `None`: a later
    /// daemon would take one that it cannot find for lost with its work.
    pub async fn open<T, F: Future<Output = Result<()>>>(
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        (layers, workspace): (Layers, Workspace<'_>),
        mut record: impl FnMut(Option<Placement>) -> F,
        mut follow: impl FnMut(&Link) -> T,
    ) -> Result<(Self, T)> {
        let LedgerRecorder { engine, tenant, .. } = &**recorder;
        recorder.require_sound()?;
        let (pool, access) = match workspace {
            Workspace::Inspected(..) => (engine.clean_pool()?, Access::Inspect),
            Workspace::Blank => (engine.pool_for(tenant, plan)?, plan.access()),
        };
        let runs_commands = access != Access::Inspect;
        let has_claim_command = plan.settings.on_claim.is_some() && runs_commands;
        let caches = &layers.caches;
        let mounts = caches.uses.iter().zip(&caches.drives).map(|(cache, drive)| CacheMount {
            path: cache.path.clone(),
            drive: drive.as_ref().map(|drive| drive.identity),
        });
        let attachment = Attachment {
            caches: caches.drives.iter().map(|drive| Some(drive.as_ref()?.path.clone())).collect(),
            equipment: runs_commands
                .then(|| Equipment { caches: mounts.collect(), ..recorder.equipment() }),
            ..attachment(&layers, access)
        };
        let mut attempt = 1;
        loop {
            let mut vm = pool.claim(plan.start, &layers.repository).await?;
            engine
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
                host_boot: engine.host_boot.clone(),
                caches: caches.uses.clone(),
                is_observed: engine.config.ledger.guest_events,
            };
            record(Some(placement.clone())).await?;
            let opened = async {
                let network = runs_commands.then(|| recorder.serve_network(&vm)).transpose()?;
                let attached = attach(&mut vm, &attachment, |link| {
                    if runs_commands {
                        recorder.observe(link, plan, &caches.uses);
                    }
                    (!has_claim_command).then(|| follow(link))
                });
                let followed = match attached.await? {
                    Some(followed) => followed,
                    None => run_claim_command(engine, plan, vm.link())
                        .await
                        .map(|()| follow(vm.link()))?,
                };
                Ok::<_, Error>((network, followed))
            };
            let error = match opened.await {
                Ok((network, followed)) => {
                    let (attach_time, _layers) = (claimed.elapsed(), Some(layers));
                    let guest = Self::of(vm, recorder, network, plan, placement);
                    return Ok((Self { attach_time, _layers, ..guest }, followed));
                }
                Err(error) => error,
            };
            engine.disk.retry_while_full(|| record(None)).await?;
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
        vm: Lease,
        recorder: &Arc<LedgerRecorder>,
        _network: Option<DropGuard>,
        plan: &Plan,
        placement: Placement,
    ) -> Self {
        let (engine, tenant, recorder, plan) =
            (recorder.engine.clone(), recorder.tenant.clone(), recorder.clone(), plan.clone());
        Self {
            usage: DriveUsage::of(&engine, &tenant, &vm),
            notices: Vec::new(),
            vm,
            engine,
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

    /// One that will run for long, and is recorded once it runs.
    pub async fn open_sandbox(
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        workspace: Workspace<'_>,
    ) -> Result<Self> {
        let LedgerRecorder { engine, tenant, .. } = &**recorder;
        let layers = match workspace {
            Workspace::Inspected(..) => engine.layers_to_inspect(tenant, plan).await?,
            _ => engine.layers(tenant, plan).await?,
        };
        let unrecorded = |_| std::future::ready(Ok(()));
        let (mut guest, ()) =
            Self::open(recorder, plan, (layers, workspace), unrecorded, |_| ()).await?;
        guest.vm.mark_long_running();
        if matches!(workspace, Workspace::Blank) {
            guest.vm.make_durable().await?;
        }
        Ok(guest)
    }

    /// Takes over the VM of an earlier daemon, alive or dead. Call [`Guest::reconnect`] next.
    pub fn adopt(
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        placement: &Placement,
    ) -> Result<Self> {
        let engine = &recorder.engine;
        let vm = placement
            .is_of_this_boot(&engine.host_boot)
            .then(|| Cell::adopt(&engine.runtime, &placement.vm));
        let vm = vm.flatten();
        engine.metrics.count_adoption(vm.as_ref().is_some_and(Cell::is_alive));
        let lost =
            "its VM was lost while no daemon ran, as when the host restarts; run the command again";
        let vm = Lease::of(
            vm.ok_or_else(|| Code::Interrupted.because(lost))?,
            placement.start,
            &engine.background,
        );
        let network = recorder.require_sound().and_then(|()| recorder.serve_network(&vm))?;
        Ok(Self::of(vm, recorder, Some(network), plan, placement.clone()))
    }

    /// The calls that the earlier daemon had named, and that the guest has seen.
    pub async fn reconnect(&self) -> Result<BTreeMap<String, Call>> {
        if let Some(container) = self.vm.container()
            && !container.has_been_ready().await?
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

    pub fn link(&self) -> &Link {
        self.vm.link()
    }

    /// Fails every call, and lets no more be made.
    pub fn hang_up(&self) {
        self.link().close(LinkError::Closed("the VM was stopped".into()));
    }

    /// Exports the changes, with every command frozen meanwhile.
    pub async fn export(&self) -> Result<Exported> {
        if let Some(container) = self.vm.container() {
            return self.export_running(container).await;
        }
        self.within_diff_timeout(
            self.link(),
            self.export_from(self.link(), self.request_export(self.link())),
        )
        .await
    }

    /// Kills every process, then exports the changes. With `sync` the drives are flushed first.
    pub async fn finish(&self, sync: bool) -> Result<Exported> {
        // Before the store takes what has passed the quota.
        self.usage.read();
        if let Some(container) = self.vm.container() {
            return self.finish_container(container).await;
        }
        let finish = self.link().call(Request::Finish { sync });
        let export = self.request_export(self.link());
        let exported = async {
            expect_done(self.check_for_drive_failure(finish.reply().await?))?;
            let exported = self.export_from(self.link(), export).await;
            self.recorder.await_last_report().await;
            exported
        };
        self.within_diff_timeout(self.link(), exported).await
    }

    /// Stops this VM, and has a fresh one that never ran its code export the workspace drive.
    pub async fn export_in_clean_room(&self) -> Result<Exported> {
        self.hang_up();
        if let Some(container) = self.vm.container() {
            return self.export_last(container).await;
        }
        let (engine, pool) = (&self.engine, self.engine.clean_pool()?);
        let attempt = || async {
            let layers = engine.layers_to_inspect(&self.tenant, &self.plan).await?;
            let mut clean = pool.claim(Start::Pool, &layers.repository).await?;
            clean.vm_mut()?.take_workspace_of(self.vm.vm()?, self.placement.workspace).await?;
            let export = attach(&mut clean, &attachment(&layers, Access::Inspect), |link| {
                self.request_export(link)
            })
            .await?;
            self.within_diff_timeout(clean.link(), self.export_from(clean.link(), export)).await
        };
        let patient = timeout(
            2 * engine.config.tasks.diff_timeout + REQUEST_TIMEOUT,
            engine.disk.retry_while_full(attempt),
        );
        patient.await.unwrap_or_else(|_| {
            Err(Code::HostDiskFull.because("the host's disk stayed full; free some space"))
        })
    }

    /// `None` where nothing can have changed.
    fn request_export(&self, link: &Link) -> Option<Call> {
        (!self.plan.read_only).then(|| link.call(Request::Export(self.plan.export.clone())))
    }

    /// A full disk loses nothing: the guest is asked again.
    async fn export_from(&self, link: &Link, mut asked: Option<Call>) -> Result<Exported> {
        let attempt = || self.receive_export(asked.take().or_else(|| self.request_export(link)));
        self.engine.disk.retry_while_full(attempt).await
    }

    async fn receive_export(&self, export: Option<Call>) -> Result<Exported> {
        let (tenant, base, max_bytes) = (self.tenant.clone(), self.plan.base, self.plan.disk_bytes);
        let Some(export) = export.map(Arc::new) else {
            return Ok(Exported::unchanged(base));
        };
        let Some(first_bytes) = export.read(Channel::Main).await? else {
            return Err(match self.check_for_drive_failure(export.reply().await?) {
                Reply::Refused(problem) => refused(&shown(&problem)),
                reply => expect_done(reply).err().unwrap_or_else(|| malformed(&"an empty export")),
            });
        };
        let stream = StreamReader::new(export.clone(), first_bytes);
        let masker = self.recorder.masker.clone();
        let exported =
            blocking(move || import_withholding(&tenant.store, base, max_bytes, &masker, stream))
                .await;
        // A drive that has failed may be why the export is malformed.
        export.reply_now().into_iter().for_each(|reply| _ = self.check_for_drive_failure(reply));
        let exported = exported?;
        expect_done(self.check_for_drive_failure(export.reply().await?)).map(|()| exported)
    }

    async fn within_diff_timeout<T>(
        &self,
        link: &Link,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limit = self.engine.config.tasks.diff_timeout;
        let done = tokio::select! {
            biased;
            failure = self.usage.failure.wait() => return Err(failure.clone()),
            done = timeout(limit, work) => done,
        };
        self.failure().map_or(Ok(()), Err)?;
        done.unwrap_or_else(|_| {
            self.engine.disk.require_room(0)?;
            let limit = humantime::format_duration(limit);
            let reason =
                format!("the guest did not deliver its diff in {limit} (tasks.diff_timeout)");
            link.close(LinkError::Closed(reason.clone()));
            Err(Code::GuestFailed.because(reason))
        })
    }
}

fn attachment(layers: &Layers, access: Access) -> Attachment {
    Attachment { delta: layers.delta.clone(), ..Attachment::of(layers.repository.clone(), access) }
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

async fn run_claim_command(engine: &Engine, plan: &Plan, link: &Link) -> Result<()> {
    let Some(command) = plan.settings.claim_command(&engine.config.tasks)? else { return Ok(()) };
    let ran = timeout(
        REQUEST_TIMEOUT,
        run_to_end(link, "the template's on_claim command", command, |_| std::future::ready(())),
    );
    Ok(ran.await.map_err(|_| {
        Code::GuestFailed.because("the guest hung in the template's on_claim command")
    })??)
}

/// Gives the guest a while to do its part of `work`.
pub async fn with_timeout<T>(work: impl Future<Output = Result<T, LinkError>>) -> Result<T> {
    let silent = |_| {
        let limit = humantime::format_duration(REQUEST_TIMEOUT);
        Code::GuestFailed.because(format!(
            "the guest has not answered for {limit}; try again, or remove the sandbox"
        ))
    };
    Ok(timeout(REQUEST_TIMEOUT, work).await.map_err(silent)??)
}

pub async fn ask(link: &Link, request: Request) -> Result<Reply> {
    with_timeout(async { link.call_in_turn(request).await.reply().await }).await
}

/// For a request that has nothing to say but that it is done.
pub fn expect_done(reply: Reply) -> Result<()> {
    match reply {
        Reply::Done => Ok(()),
        other => Err(unexpected(other)),
    }
}

/// What it means that a request got another reply than the one it hoped for.
pub fn unexpected(reply: Reply) -> Error {
    match reply {
        Reply::Refused(reason) => Code::InvalidRequest.because(shown(&reason)),
        Reply::Failed(reason) => Code::GuestFailed.because(shown(&reason)),
        Reply::DriveFailed => write_failed(),
        _ => Error::violation("a reply fits no request"),
    }
}
