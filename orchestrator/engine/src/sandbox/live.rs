//! A sandbox that has not ended. It has a guest while it runs, and a checkpoint while it is paused.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use hotcell_api::{Code, Error, Profile, Result, Sandbox, WorkUsage};
use hotcell_guests::{GRACE, Guest, LedgerRecorder, Placement, Plan, Ticket, may_be_root};
use hotcell_protocol::LinkError;
use hotcell_protocol::host::Link;
use hotcell_records::Durability;
use hotcell_runtime::Memory;
use hotcell_sync::lock;
use hotcell_tenant::{GcPin, Tenant};
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::checkpoints::CheckpointRef;
use super::commands::RunningCommand;
use super::e2b::E2bOptions;
use super::end::Ending;
use super::meter::Meter;
use super::ports::Connections;
use super::samples::Samples;
use super::supervisor::Supervision;
use super::usage::start_meter;
use super::{Sandboxes, has_ended, has_moved};

pub(super) const POLL: Duration = Duration::from_millis(20);

/// What a later daemon needs to go on with a sandbox. It is stored until the sandbox ends.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxJob {
    pub plan: Plan,
    pub(super) env: BTreeMap<String, String>,
    /// Of its last guest.
    pub placement: Placement,
    #[serde(default)]
    pub paused: Option<CheckpointRef>,
    /// Its owner has not asked for that pause, so its next use resumes it.
    #[serde(default)]
    pub(super) is_interrupted: bool,
    /// While it runs: the drives that its guest writes. They stay on this host.
    #[serde(default)]
    pub(super) drives: Option<CheckpointRef>,
    #[serde(default)]
    pub(super) checkpoints: BTreeMap<String, CheckpointRef>,
    /// For each exposed port that is not public, the hash of its token.
    #[serde(default)]
    pub(super) tokens: BTreeMap<u16, String>,
    #[serde(default)]
    pub(super) allow_secrets: bool,
    /// In a container, where that counts for its routing.
    #[serde(default)]
    pub(super) has_had_root: bool,
    #[serde(default, rename = "manner")]
    pub e2b_options: E2bOptions,
    /// It is set from the moment that a daemon has the sandbox.
    #[serde(default)]
    pub(super) meter: Option<Meter>,
}

impl SandboxJob {
    pub(super) fn new(plan: Plan, env: BTreeMap<String, String>, placement: Placement) -> Self {
        Self {
            plan,
            env,
            placement,
            paused: None,
            is_interrupted: false,
            drives: None,
            checkpoints: BTreeMap::new(),
            tokens: BTreeMap::new(),
            allow_secrets: false,
            has_had_root: false,
            e2b_options: E2bOptions::default(),
            meter: None,
        }
    }
}

pub struct LiveSandbox {
    pub(super) service: Arc<Sandboxes>,
    pub(super) tenant: Arc<Tenant>,
    pub(super) id: String,
    /// Its rules for the network are those of the start. The job has the present ones.
    pub(super) plan: Plan,
    pub(super) recorder: Arc<LedgerRecorder>,
    pub(super) job: Mutex<SandboxJob>,
    pub(super) attached: Mutex<Attached>,
    pub(super) record: watch::Sender<Sandbox>,
    /// Held while the record changes.
    pub(super) editing: tokio::sync::Mutex<()>,
    /// Held until a change of its rules is enforced, and while it is routed again.
    pub(super) rewiring: tokio::sync::Mutex<()>,
    /// Written by each run of the state machine, and by a diff; read while a command starts.
    pub(super) workspace: RwLock<()>,
    pub(super) commands: Mutex<HashMap<String, RunningCommand>>,
    pub(super) running: TaskTracker,
    /// What to tell the commands that the present run of the machine kills.
    pub(super) kill_notice: Mutex<Option<&'static str>>,
    /// When it was last used. It has a receiver for each use that goes on.
    pub(super) activity: watch::Sender<Instant>,
    pub(super) connections: Connections,
    pub(super) samples: Mutex<Samples>,
    pub(super) supervision: Supervision,
    /// It can be asked things: it is new, or its adoption is over.
    pub(super) ready: CancellationToken,
    pub(super) ending: watch::Sender<Option<Ending>>,
    /// Set with its end, after which its record changes no more.
    pub(super) final_record: OnceLock<Sandbox>,
    /// This daemon is done with it.
    pub(super) ended: CancellationToken,
    pub(super) trees: Mutex<Option<GcPin>>,
}

#[derive(Default)]
pub(super) struct Attached {
    /// It lasts through a pause, and so do the calls on it.
    pub link: Link,
    pub guest: Option<Arc<Guest>>,
    pub _ticket: Option<Ticket>,
    /// Why there was no guest to adopt.
    pub lost: Option<Error>,
}

/// Keeps a sandbox from counting as idle.
pub struct UseGuard {
    activity: watch::Sender<Instant>,
    _counted: watch::Receiver<Instant>,
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        self.activity.send_replace(Instant::now());
    }
}

impl LiveSandbox {
    /// Puts it in its tenant's table.
    pub(super) fn enter(
        service: &Arc<Sandboxes>,
        recorder: &Arc<LedgerRecorder>,
        record: Sandbox,
        mut job: SandboxJob,
    ) -> Arc<Self> {
        start_meter(&record, &mut job, recorder.traffic());
        let tenant = &recorder.tenant;
        let live = Arc::new(Self {
            service: service.clone(),
            tenant: tenant.clone(),
            id: record.sandbox.clone(),
            plan: job.plan.clone(),
            recorder: recorder.clone(),
            trees: Mutex::new(Some(tenant.pin_trees(job.plan.trees()))),
            job: Mutex::new(job),
            attached: Mutex::default(),
            record: watch::Sender::new(record),
            editing: tokio::sync::Mutex::default(),
            rewiring: tokio::sync::Mutex::default(),
            workspace: RwLock::default(),
            commands: Mutex::default(),
            running: TaskTracker::new(),
            kill_notice: Mutex::default(),
            activity: watch::Sender::new(Instant::now()),
            connections: Connections::default(),
            samples: Mutex::default(),
            supervision: Supervision::default(),
            ready: CancellationToken::new(),
            ending: watch::Sender::new(None),
            final_record: OnceLock::new(),
            ended: CancellationToken::new(),
        });
        service.live.insert(tenant, live.id.clone(), live.clone());
        live
    }

    pub(super) fn record(&self) -> Sandbox {
        self.record.borrow().clone()
    }

    /// Returns both as they were at one moment.
    pub(super) fn record_and_job(&self) -> (Sandbox, SandboxJob) {
        let job = lock(&self.job);
        (self.record(), job.clone())
    }

    pub(super) fn link(&self) -> Link {
        lock(&self.attached).link.clone()
    }

    pub(super) fn is_paused(&self) -> bool {
        lock(&self.job).paused.is_some()
    }

    pub(super) fn attach_guest(&self, guest: Guest, ticket: Ticket) {
        *lock(&self.attached) = Attached {
            link: guest.link().clone(),
            guest: Some(guest.into()),
            _ticket: Some(ticket),
            lost: None,
        };
        self.activity.send_replace(Instant::now());
    }

    /// Fails the commands that run.
    pub(super) fn hang_up(&self, reason: &str) {
        self.link().close(LinkError::Closed(reason.into()));
    }

    pub(super) fn require_not_ending(&self) -> Result<()> {
        match self.ending() {
            Some(Ending::Moved) => Err(has_moved()),
            Some(_) => Err(has_ended(&self.id)),
            None => Ok(()),
        }
    }

    /// A snapshot would write the secrets in its memory to the disk, and a fork would copy them.
    pub(super) fn require_may_save_memory(&self, is_allowed: bool) -> Result<()> {
        super::require_snapshots(&self.plan)?;
        if is_allowed
            || lock(&self.job).allow_secrets
            || !self.plan.containment.policy.gives_secrets()
        {
            return Ok(());
        }
        Err(Code::Conflict.because(
            "the sandbox holds secrets, which a snapshot would store in the clear; pass --allow-secrets, or broker them",
        ))
    }

    pub(super) fn writes_a_volume(&self) -> bool {
        self.plan.containment.policy.written_volumes().next().is_some()
    }

    /// A copy would be a second writer or bring old files back, and a new guest would lack what has not
    /// been saved yet.
    pub(super) fn require_no_written_volume(&self, action: &str) -> Result<()> {
        self.plan.containment.policy.written_volumes().next().map_or(Ok(()), |(_, volume)| {
            Err(Code::Conflict.because(format!(
                "the sandbox writes the volume {}, so it cannot {action}; stop it and make a new one",
                volume.name
            )))
        })
    }

    /// What a pause can store besides its files.
    pub(super) fn memory_to_keep(&self, memory: Memory, is_allowed: bool) -> Option<Memory> {
        self.require_may_save_memory(is_allowed).ok().map(|()| memory)
    }

    /// Waits for its adoption, and for the pause that follows the loss of its guest.
    pub(super) async fn await_ready(&self) {
        self.ready.cancelled().await;
        let recovered = async {
            while self.link().is_closed() && self.ending().is_none() {
                sleep(POLL).await;
            }
        };
        let _ = timeout(GRACE, recovered).await;
    }

    /// Root may need a stricter profile than the sandbox has.
    pub(super) async fn admit_user(self: &Arc<Self>, user: Option<&str>) -> Result<()> {
        if self.plan.routing.profile == Profile::Microvm
            || !may_be_root(user)
            || lock(&self.job).has_had_root
        {
            return Ok(());
        }
        let live = self.clone();
        let admitted = async move {
            let _one_at_a_time = live.rewiring.lock().await;
            let plan = lock(&live.job).plan.clone();
            live.service.planner.require_fit(&live.tenant, &plan, true).await?;
            let noted = live.edit(|_, job| {
                job.has_had_root = true;
                Ok(())
            });
            noted.await.map(drop)
        };
        self.tenant.run_detached(admitted).await
    }

    pub(super) fn guest(&self) -> Result<Arc<Guest>> {
        self.require_not_ending()?;
        let (guest, id) = (lock(&self.attached).guest.clone(), &self.id);
        guest.ok_or_else(|| match self.is_paused() {
            true => Code::SandboxPaused
                .because(format!("the sandbox is paused; run `hotcell sandbox resume {id}`")),
            false => has_ended(id),
        })
    }

    /// Fails unless it runs, or can be resumed for this use.
    pub(super) async fn wake(self: &Arc<Self>) -> Result<UseGuard> {
        let in_use =
            UseGuard { activity: self.activity.clone(), _counted: self.activity.subscribe() };
        // A pause or a resume may be under way.
        drop(self.workspace.read().await);
        let resumes_on_use = self.record.borrow().resume_on_use;
        if self.is_paused() && (resumes_on_use || lock(&self.job).is_interrupted) {
            self.tenant.run_detached(self.clone().resume(false)).await?;
        }
        self.guest().map(|_| in_use)
    }

    /// Changes the record and the job, durably or not at all. Run it to its end.
    pub(super) async fn edit(
        &self,
        change: impl FnOnce(&mut Sandbox, &mut SandboxJob) -> Result<()>,
    ) -> Result<Sandbox> {
        let _editing = self.editing.lock().await;
        let (mut record, mut job) = self.record_and_job();
        if self.ended.is_cancelled() || self.final_record.get().is_some() {
            return Err(has_ended(&self.id));
        }
        let (mut history, saved_before) = (self.read_meter(&mut record, &mut job), job.saved());
        change(&mut record, &mut job)?;
        let saves = job.saved();
        let before = std::mem::replace(&mut record.stored_bytes, saves.values().sum());
        let new_saves = saves.iter().filter(|(id, _)| !saved_before.contains_key(*id));
        let stored = WorkUsage {
            stored_bytes: new_saves.map(|(_, bytes)| bytes).sum(),
            ..Default::default()
        };
        history.rows.pop();
        history.rows.extend(job.meter.as_mut().map(|meter| meter.add(&mut record, stored)));
        let saved = (record.clone(), job.clone());
        let write = self.service.records.write(Durability::PowerLoss, move |tables| {
            tables.update_job(&saved.0, &saved.1)?;
            history.write(tables, &saved.0)
        });
        write.await?;
        self.tenant.count_bytes(record.stored_bytes);
        self.tenant.discount_bytes(before);
        {
            let mut current = lock(&self.job);
            *current = job;
            self.record.send_replace(record.clone());
        }
        let _ = self.publish().await;
        Ok(record)
    }
}
