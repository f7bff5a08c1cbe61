//! Tasks: a guest that runs one command. This is what callers can do with them.

mod latency;
mod life;
mod receipt;
mod search;

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub use self::latency::Latency;
pub(crate) use self::life::Life;
pub use self::search::TaskSearch;
use crate::containment::Witness;
use crate::execution::Execution;
use crate::guest::{Exported, Placement, Plan, may_be_root, plan_command};
use crate::model::{CommandSpec, Routing, Run, RunState, Task, TaskRequest};
use crate::records::Survives;
use crate::{Code, Engine, Error, Follower, Result, Tenant, blocking, lock, new_id};

pub const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;
/// A request takes one more place in the queue for each of these, which bounds the queue's memory.
const BYTES_PER_PLACE: usize = 32 << 10;

/// What a daemon needs to run a task, or to go on with it. It is stored until the task finishes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    plan: Plan,
    command: CommandSpec,
    verify_diff: bool,
    places: u64,
    /// Written before the guest gets the command.
    pub placement: Option<Placement>,
    /// Written before the guest is stopped for the clean room.
    clean_room: Option<CleanRoom>,
}

#[derive(Clone, Serialize, Deserialize)]
struct CleanRoom {
    reported: Option<Exported>,
}

/// A task that is on record.
pub struct Submitted {
    pub task: Arc<Execution<Task>>,
    /// It has seen the output from its first byte.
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
        self.to_its_end(tenant, async move {
            let text = serde_json::to_vec(&request)?;
            let (mut idempotency, mut _deduplicating) = (None, None);
            if let Some(key) = idempotency_key {
                _deduplicating = Some(owner.deduplicating.lock().await);
                // The request may hold secrets.
                let hash = engine.host_keys.blind_hash(&text);
                if let Some(task) = engine.earlier_task(&owner, &key, &hash).await? {
                    return Ok(Submitted {
                        follower: attach.then(|| owning(&task)),
                        task,
                        is_replay: true,
                    });
                }
                idempotency = Some((key, hash));
            }
            let job = engine.plan_task(&owner, request, text.len()).await?;
            let life = engine.enrol(&owner, job, idempotency, accepted).await?;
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
    ) -> Result<Job> {
        let plan =
            Plan::new(self, tenant, &request.sandbox, request.command.user.as_deref()).await?;
        let limits = &self.config.tasks;
        Ok(Job {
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
        let task: Option<Task> = self.records.find(&tenant.id, id).await?;
        let task = task.ok_or_else(|| Error::absent("task", id, "hotcell tasks"))?;
        let stem = tenant.logs_of(&task.task);
        Ok(Execution::past(task, stem))
    }

    /// Records hold the two trees; the changes between them are worked out when they are wanted.
    pub async fn task_with_changes(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<Arc<Execution<Task>>> {
        let execution = self.task(tenant, id).await?;
        let mut task = execution.record();
        if task.changes.is_none() && task.result.is_some() {
            let tenant = tenant.clone();
            execution
                .publish(blocking(move || task.describe_changes(&tenant).map(|()| task)).await?);
        }
        Ok(execution)
    }

    /// Kills the command. The task still returns its diff. For a finished task it does nothing.
    pub async fn cancel(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Arc<Execution<Task>>> {
        let (execution, id) = (self.task_with_changes(tenant, id).await?, id.to_owned());
        execution.cancel.cancel();
        if execution.record().run.state != RunState::Finished {
            self.records
                .write(Survives::PowerLoss, move |tables| tables.mark_cancelled(&id))
                .await?;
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

    async fn enrol(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        job: Job,
        idempotency: Option<(String, String)>,
        accepted: Instant,
    ) -> Result<Life> {
        self.require_open_for(tenant)?;
        let task = self.new_task(&job)?;
        let witness = Witness::new(self, tenant, &task.task, &job.plan);
        witness.require_no_secret_in(&job.command)?;
        let trees = job.plan.take_hold(tenant).await?;
        let ticket = self.admission.request(tenant, job.plan.load(self, tenant)?, job.places)?;
        // In the table before it is on record, so that nobody takes it for one that is over.
        let life = Life::new(witness, task.clone(), job.clone(), ticket, trees, accepted);
        life.note_step("received");
        let owner = tenant.id.clone();
        let recorded = self.records.write(Survives::PowerLoss, move |tables| {
            let bytes = tables.insert(&owner, &task, &job)?;
            if let Some((key, hash)) = idempotency {
                tables.set_idempotency_key(&task.task, &key, &hash)?;
            }
            Ok(bytes)
        });
        tenant.count_bytes(recorded.await?);
        Ok(life)
    }

    fn new_task(&self, Job { plan, command, .. }: &Job) -> Result<Task> {
        Ok(Task {
            task: new_id('t')?,
            run: Run::new(RunState::Queued, command),
            profile: plan.routing.profile,
            routing: plan.routing.clone(),
            absent_events: plan.routing.profile.absent_events(),
            emulated: self.emulated,
            template: plan.template.clone(),
            template_digest: plan.template_digest,
            base: plan.base,
            ignore_rules: plan.export.outer_rules.clone(),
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

impl Task {
    fn take_diff(&mut self, Exported { tree, mut notes }: Exported) {
        notes.withheld.extend(self.notes.withheld.drain(..).filter(|file| file.artifact));
        (self.result, self.notes) = (Some(tree), notes);
    }

    fn describe_changes(&mut self, tenant: &Tenant) -> Result<()> {
        if let Some(result) = self.result {
            self.changes = Some(self.notes.describe(&tenant.store, self.base, result)?);
        }
        Ok(())
    }
}
