//! Tasks: a guest that runs one command. This is what callers can do with them.

mod holding;
mod latency;
mod life;
mod queueing;
mod receipt;
mod search;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotcell_api::{Code, CommandSpec, Error, Result, Routing, Run, RunState, Task, TaskRequest};
use hotcell_records::{Durability, Table, new_id};
use hotcell_sync::{blocking, lock};
use serde::{Deserialize, Serialize};

pub use self::holding::{TaskLocation, TaskWatcher};
pub use self::latency::Latency;
pub(crate) use self::life::TaskRunner;
pub(crate) use self::queueing::task_dependencies;
pub use self::search::TaskSearch;
use crate::containment::LedgerRecorder;
use crate::engine::Engine;
use crate::evidence::Evidence;
use crate::execution::{Execution, Follower};
use crate::guest::{Exported, Placement, Plan, may_be_root, plan_command};
use crate::tenancy::{Tenant, WorkClass};

pub const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;
/// A request takes one more place in the queue for each of these, which bounds the queue's memory.
const BYTES_PER_PLACE: usize = 32 << 10;
/// For a task without network access, which can have had no effect.
const USUAL_RETRIES: u8 = 3;

/// What a daemon needs to run a task, or to go on with it. It is stored until the task finishes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TaskJob {
    plan: Plan,
    command: CommandSpec,
    verify_diff: bool,
    places: u64,
    /// Written before the guest gets the command.
    pub placement: Option<Placement>,
    /// Written before the guest is stopped for the clean room.
    clean_room: Option<CleanRoom>,
    #[serde(default)]
    retries: u8,
    /// In a fleet: the boot of the host that has taken it.
    #[serde(default)]
    claimed_in: Option<String>,
    /// In a fleet, a result waits here until the fleet has it.
    #[serde(default, rename = "verdict")]
    final_result: Option<Box<FinalResult>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct FinalResult {
    task: Task,
    evidence: Option<Evidence>,
    /// It is on the disk, and so are its logs.
    is_synced: bool,
}

impl TaskJob {
    /// Without a network, a command that runs again after a loss of power repeats no effect.
    fn start_durability(&self) -> Durability {
        let is_offline = self.plan.containment.policy.network.allow.is_empty();
        if is_offline { Durability::DaemonCrash } else { Durability::PowerLoss }
    }

    /// Whether a restart of the host has taken its guest, its result, or the note that it has started.
    pub fn is_lost_in(&self, host_boot: &str) -> bool {
        self.claimed_in.as_deref() != Some(host_boot)
            && self.final_result.as_ref().is_none_or(|it| !it.is_synced)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct CleanRoom {
    reported: Option<Exported>,
}

/// A task that is on record.
pub struct Submitted {
    pub task: Arc<Execution<Task>>,
    /// It has seen the output from its first byte. In a fleet there is none: see [`TaskWatcher`].
    pub follower: Option<Follower<Task>>,
    /// An earlier request with the same idempotency key made it.
    pub is_replay: bool,
}

impl Engine {
    /// With `attach`, the task ends if its follower is dropped.
    pub async fn submit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        request: TaskRequest,
        idempotency_key: Option<String>,
        attach: bool,
    ) -> Result<Submitted> {
        let (accepted, engine, owner) = (Instant::now(), self.clone(), tenant.clone());
        self.run_detached(tenant, async move {
            let text = serde_json::to_vec(&request)?;
            let (mut idempotency, mut _deduplicating) = (None, None);
            if let Some(key) = idempotency_key {
                _deduplicating = Some(owner.deduplicating.lock().await);
                // The request may hold secrets.
                let hash = engine.host_keys.blind_hash(&text);
                if let Some(task) = engine.earlier_task(&owner, &key, &hash).await? {
                    return Ok(Submitted {
                        follower: (attach && engine.fleet.is_none()).then(|| owning(&task)),
                        task,
                        is_replay: true,
                    });
                }
                idempotency = Some((key, hash));
            }
            let job = engine.plan_task(&owner, request, text.len()).await?;
            if let Some(fleet) = &engine.fleet {
                // There, the record's id settles it.
                drop(_deduplicating);
                return engine.enqueue(fleet, &owner, job, idempotency).await;
            }
            let life = engine.register(&owner, job, idempotency, accepted).await?;
            let task = life.execution.clone();
            let follower = attach.then(|| owning(&task));
            life.start();
            Ok(Submitted { task, follower, is_replay: false })
        })
        .await
    }

    /// What [`Engine::submit`] would choose. Nothing runs, and nothing is recorded.
    pub async fn route_task(&self, tenant: &Arc<Tenant>, request: TaskRequest) -> Result<Routing> {
        Ok(self.plan_task(tenant, request, 0).await?.plan.routing)
    }

    async fn plan_task(
        &self,
        tenant: &Arc<Tenant>,
        request: TaskRequest,
        bytes: usize,
    ) -> Result<TaskJob> {
        let plan =
            Plan::new(self, tenant, &request.sandbox, request.command.user.as_deref()).await?;
        let limits = &self.config.tasks;
        let is_offline = plan.containment.policy.network.allow.is_empty();
        let retries = request.retries.unwrap_or(if is_offline { USUAL_RETRIES } else { 0 });
        let takes_input = request.command.stdin || request.command.terminal.is_some();
        Ok(TaskJob {
            retries: if takes_input { 0 } else { retries },
            claimed_in: None,
            final_result: None,
            command: plan_command(
                plan.settings.complete(request.command),
                limits,
                Some(limits.timeout),
            )?,
            plan,
            verify_diff: request.verify_diff,
            places: 1 + (bytes / BYTES_PER_PLACE) as u64,
            placement: None,
            clean_room: None,
        })
    }

    pub async fn task(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Arc<Execution<Task>>> {
        if let Some(live) = lock(&tenant.tasks).get(id) {
            return Ok(live.clone());
        }
        let task = self.recorded_task(tenant, id).await?;
        let stem = tenant.paths.logs_of(&task.task);
        Ok(Execution::past(task, stem))
    }

    pub async fn recorded_task(&self, tenant: &Tenant, id: &str) -> Result<Task> {
        let task = self.records.find(&tenant.id, id).await?;
        task.ok_or_else(|| Error::absent("task", id, "hotcell tasks"))
    }

    /// With its changes, after waiting up to `patience` for its end on any host.
    pub async fn await_task(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
        patience: Duration,
    ) -> Result<Task> {
        let started = Instant::now();
        if let Some(mut watcher) = self.watch_task(tenant, id) {
            let _ = tokio::time::timeout(patience, watcher.over()).await;
        }
        let left = patience.saturating_sub(started.elapsed());
        if self.fleet.is_some() {
            // What still runs here may be an attempt that has been given up.
            self.task(tenant, id).await?.wait(left).await;
        }
        Ok(self.task_with_changes(tenant, id).await?.wait(left).await)
    }

    /// Brings here what a task that has finished on another host has printed.
    pub async fn fetch_output(&self, tenant: &Tenant, id: &str) -> Result<()> {
        tenant.fetch_files(Table::Task, id, &tenant.paths.logs()).await
    }

    /// Records hold the two trees; the changes between them are worked out when they are wanted.
    pub async fn task_with_changes(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<Arc<Execution<Task>>> {
        let execution = self.task(tenant, id).await?;
        let mut task = execution.record();
        if task.changes.is_none()
            && let Some(result) = task.result
        {
            let _trees = tenant.fetch_to_read(&[task.base, result], &[]).await?;
            let describe =
                move |tenant: &Tenant| describe_changes(&mut task, tenant).map(|()| task);
            execution.publish(tenant.compute(WorkClass::Long, describe).await?);
        }
        Ok(execution)
    }

    /// Kills the command. The task still returns its diff. For a finished task it does nothing.
    pub async fn cancel(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Arc<Execution<Task>>> {
        let (execution, id) = (self.task_with_changes(tenant, id).await?, id.to_owned());
        execution.cancel.cancel();
        if execution.record().run.state != RunState::Finished {
            let task = id.clone();
            let noted = self
                .records
                .write(Durability::PowerLoss, move |tables| tables.mark_cancelled(&task));
            match noted.await {
                // The task ends all the same, and that may be what frees the disk.
                Err(error) if error.code == Code::HostDiskFull => {}
                noted => noted?,
            }
            if let Some(fleet) = &self.fleet {
                holding::note_cancellation(fleet, &id).await?;
            }
        }
        Ok(execution)
    }

    async fn earlier_task(
        &self,
        tenant: &Arc<Tenant>,
        key: &str,
        hash: &str,
    ) -> Result<Option<Arc<Execution<Task>>>> {
        let (records, owner, key) = (self.records.clone(), tenant.id.clone(), key.to_owned());
        match blocking(move || records.read_now(|tables| tables.task_of_idempotency_key(&owner, &key))).await? {
            None => Ok(None),
            Some((task, earlier)) if earlier == hash => self.task_with_changes(tenant, &task).await.map(Some),
            Some((task, _)) => Err(Code::Conflict.because(format!(
                "Idempotency-Key: the task {task} was made with this key and another request; choose a new key"
            ))),
        }
    }

    async fn register(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        job: TaskJob,
        idempotency: Option<(String, String)>,
        accepted: Instant,
    ) -> Result<TaskRunner> {
        self.require_open_for(tenant)?;
        let task = self.new_task(&job)?;
        let recorder = LedgerRecorder::new(self, tenant, &task.task, &job.plan);
        recorder.require_no_secret_in(&job.command)?;
        let trees = job.plan.pin_inputs(tenant).await?;
        let ticket = self.admission.request(tenant, job.plan.load(self, tenant)?, job.places)?;
        // In the table before it is on record, so that nobody takes it for one that is over.
        let life = TaskRunner::new(recorder, task.clone(), job.clone(), ticket, trees, accepted);
        life.note_step("received");
        let owner = tenant.id.clone();
        let recorded = self.records.write(Durability::PowerLoss, move |tables| {
            let bytes = tables.insert(&owner, &task, &job)?;
            if let Some((key, hash)) = idempotency {
                tables.set_idempotency_key(&task.task, &key, &hash)?;
            }
            Ok(bytes)
        });
        tenant.count_bytes(recorded.await?);
        Ok(life)
    }

    fn new_task(&self, TaskJob { plan, command, .. }: &TaskJob) -> Result<Task> {
        Ok(Task {
            task: new_id('t')?,
            run: Run::new(RunState::Queued, command),
            profile: plan.routing.profile,
            routing: plan.routing.clone(),
            absent_events: plan.routing.profile.absent_events(),
            emulated: self.emulated,
            host: None,
            attempt: 1,
            template: plan.template.clone(),
            template_digest: plan.template_digest,
            base: plan.base,
            ignore_rules: plan.export.outer_rules.clone(),
            origin: plan.origin.clone(),
            result: None,
            changes: None,
            notes: Default::default(),
            diff_verified: None,
            salvaged: false,
            artifacts: Vec::new(),
            start: None,
            timings_ms: Default::default(),
            git_dir: plan.git_dir,
            policy: plan.containment.policy.clone(),
            caches: Vec::new(),
            root: may_be_root(command.user.as_deref()),
            ledger: None,
        })
    }
}

fn owning(task: &Arc<Execution<Task>>) -> Follower<Task> {
    let mut follower = task.follow([0, 0], true);
    follower.cancel_on_drop(true);
    follower
}

fn take_diff(task: &mut Task, Exported { tree, mut notes, .. }: Exported) {
    notes.withheld.extend(task.notes.withheld.drain(..).filter(|file| file.artifact));
    (task.result, task.notes) = (Some(tree), notes);
}

fn describe_changes(task: &mut Task, tenant: &Tenant) -> Result<()> {
    if let Some(result) = task.result {
        task.changes = Some(task.notes.describe(&tenant.store, task.base, result)?);
    }
    Ok(())
}
