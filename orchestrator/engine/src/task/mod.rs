//! Tasks: a guest that runs one command. This is what callers can do with them.

mod job;
mod latency;
mod life;
mod queue;
mod receipt;
mod search;
mod vet;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotcell_api::{
    Code, Error, InstallStep, Result, Routing, Run, RunState, Task, TaskRequest, check_labels,
};
use hotcell_evidence::HostKeys;
use hotcell_guests::{
    Admission, Catalog, DriveProvider, Execution, Exported, Follower, GuestServices, Guests,
    HostResources, Metrics, Planner, Ticket, may_be_root, plan_command,
};
use hotcell_home::Disk;
use hotcell_home::config::Config;
use hotcell_records::{Durability, Records, Table, new_id};
use hotcell_sync::KeyedMutex;
use hotcell_tenant::{Lifecycle, Tenant, WorkClass};

pub use self::job::{FinalResult, TaskJob};
pub use self::latency::Latency;
pub(crate) use self::life::TaskRunner;
pub(crate) use self::queue::LocalQueue;
pub use self::queue::{NewTask, Recorded, TaskQueue};
pub use self::search::TaskSearch;
pub(crate) use self::vet::analyse;
use crate::live::LiveTable;

pub const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;
/// A request takes one more place in the queue for each of these, which bounds the queue's memory.
const BYTES_PER_PLACE: usize = 32 << 10;
/// For a task without network access, which can have had no effect.
const USUAL_RETRIES: u8 = 3;

/// A task that is on record.
pub struct Submitted {
    pub task: Arc<Execution<Task>>,
    /// It has seen the output from its first byte. There is none if another host may run the task.
    pub follower: Option<Follower<Task>>,
    /// An earlier request with the same idempotency key made it.
    pub is_replay: bool,
}

/// Accepts, runs and finds tasks.
pub struct Tasks {
    config: Arc<Config>,
    records: Records,
    disk: Arc<Disk>,
    host_keys: Arc<HostKeys>,
    lifecycle: Lifecycle,
    metrics: Arc<Metrics>,
    admission: Arc<Admission>,
    emulated: bool,
    catalog: Arc<Catalog>,
    drives: Arc<DriveProvider>,
    planner: Arc<Planner>,
    guests: Arc<Guests>,
    queue: Arc<dyn TaskQueue>,
    live: LiveTable<Execution<Task>>,
    /// Held, by tenant and idempotency key, from the look at that key until its task is on record.
    deduplicating: KeyedMutex,
}

impl Tasks {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        queue: &Arc<dyn TaskQueue>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            records: host.records.clone(),
            disk: host.disk.clone(),
            host_keys: host.host_keys.clone(),
            lifecycle: host.lifecycle.clone(),
            metrics: host.metrics.clone(),
            admission: host.admission.clone(),
            emulated: host.emulated,
            catalog: below.catalog.clone(),
            drives: below.drives.clone(),
            planner: below.planner.clone(),
            guests: below.guests.clone(),
            queue: queue.clone(),
            live: LiveTable::default(),
            deduplicating: KeyedMutex::default(),
        })
    }

    /// Whether this host is running the task, or has it in its queue.
    pub fn is_here(&self, tenant: &Tenant, id: &str) -> bool {
        self.live.get(tenant, id).is_some()
    }

    pub(crate) fn count(&self, tenant: &Tenant) -> usize {
        self.live.count(tenant)
    }

    /// Kills this host's attempt at a task that another host has taken over.
    pub fn abandon(&self, tenant: &Tenant, id: &str) {
        self.live.get(tenant, id).inspect(|task| task.cancel.cancel());
    }

    /// Starts a task that is on record already, and whose clients have yet to find it.
    pub fn take_up(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        work: (Task, TaskJob),
        ticket: Ticket,
        is_cancelled: bool,
    ) {
        TaskRunner::take_up(self, tenant, work, ticket, is_cancelled);
    }

    /// Cancels the task if it runs here, and returns its id once it has finished on every host.
    pub(crate) async fn finish(&self, tenant: &Arc<Tenant>, id: &str) -> Result<String> {
        self.queue.await_end(tenant, id).await;
        let execution = self.task(tenant, id).await?;
        execution.cancel.cancel();
        Ok(execution.wait(Duration::MAX).await.task)
    }

    /// With `attach`, the task ends if its follower is dropped.
    pub async fn submit(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        request: TaskRequest,
        idempotency_key: Option<String>,
        attach: bool,
    ) -> Result<Submitted> {
        let (accepted, service, owner) = (Instant::now(), self.clone(), tenant.clone());
        tenant
            .run_detached(async move {
                let text = serde_json::to_vec(&request)?;
                let (mut idempotency, mut deduplicating) = (None, None);
                if let Some(key) = idempotency_key {
                    let name = format!("{} {key}", owner.id);
                    deduplicating = Some(service.deduplicating.lock(&name).await);
                    // The request may hold secrets.
                    let hash = service.host_keys.ring().blind_hash(&text);
                    if let Some(task) = service.earlier_task(&owner, &key, &hash).await? {
                        let follower = if attach { service.queue.attach(&task) } else { None };
                        return Ok(Submitted { task, follower, is_replay: true });
                    }
                    idempotency = Some((key, hash));
                }
                let job = service.plan_task(&owner, request, text.len()).await?;
                let new = NewTask { job, idempotency, deduplicating, accepted, attach };
                service.queue.submit(&service, &owner, new).await
            })
            .await
    }

    /// What [`Tasks::submit`] would choose. Nothing runs, and nothing is recorded.
    pub async fn route_task(&self, tenant: &Arc<Tenant>, request: TaskRequest) -> Result<Routing> {
        Ok(self.plan_task(tenant, request, 0).await?.plan.routing)
    }

    async fn plan_task(
        &self,
        tenant: &Arc<Tenant>,
        request: TaskRequest,
        bytes: usize,
    ) -> Result<TaskJob> {
        check_labels(&request.labels)?;
        if request.sandbox.volumes.iter().any(|volume| !volume.read_only) {
            return Err(Code::InvalidRequest.because(
                "only a sandbox can write a volume; mount it read-only, as NAME:PATH:ro",
            ));
        }
        let mut plan =
            self.planner.plan(tenant, &request.sandbox, request.command.user.as_deref()).await?;
        let limits = &self.config.tasks;
        let is_offline = plan.containment.policy.network.allow.is_empty();
        let retries = request.retries.unwrap_or(if is_offline { USUAL_RETRIES } else { 0 });
        let takes_input = request.command.stdin || request.command.terminal.is_some();
        if takes_input && request.install.is_some() {
            return Err(Code::InvalidRequest
                .because("a task with an install step can have no stdin and no terminal"));
        }
        plan.set_variables(&request.command.env);
        let command = plan.settings.complete(request.command);
        if request.decoys || request.vet.is_some() {
            self.check_vet(tenant, &plan, request.vet.as_ref()).await?;
            plan.containment.add_decoys(command.user.as_deref())?;
        }
        let job = TaskJob {
            retries: if takes_input { 0 } else { retries },
            claimed_in: None,
            final_result: None,
            command: plan_command(command, limits, Some(limits.timeout))?,
            install: request.install,
            installed: None,
            vet: request.vet,
            plan,
            verify_diff: request.verify_diff,
            labels: request.labels,
            places: 1 + (bytes / BYTES_PER_PLACE) as u64,
            placement: None,
            clean_room: None,
        };
        if let Some(install) = job.install_command() {
            let install = plan_command(install, limits, None)
                .map_err(|error| error.code.because(format!("install: {error}")))?;
            self.guests.new_recorder(tenant, "", &job.plan).require_no_secret_in(&install)?;
        }
        Ok(job)
    }

    pub async fn task(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Arc<Execution<Task>>> {
        if let Some(live) = self.live.get(tenant, id) {
            return Ok(live);
        }
        let task = self.recorded_task(tenant, id).await?;
        let stem = tenant.paths.logs_of(&task.task);
        Ok(Execution::past(task, stem))
    }

    pub async fn recorded_task(&self, tenant: &Tenant, id: &str) -> Result<Task> {
        let task = self.records.find(&tenant.id, id).await?;
        task.ok_or_else(|| Error::absent("task", id, "hotcell tasks"))
    }

    /// With its changes, after waiting up to `limit` for its end on any host.
    pub async fn await_task(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
        limit: Duration,
    ) -> Result<Task> {
        let started = Instant::now();
        let left = || limit.saturating_sub(started.elapsed());
        let _ = tokio::time::timeout(limit, self.queue.await_end(tenant, id)).await;
        // What still runs here may be an attempt that has been given up, so look again afterwards.
        if let Some(live) = self.live.get(tenant, id) {
            live.wait(left()).await;
        }
        Ok(self.task_with_changes(tenant, id).await?.wait(left()).await)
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
            self.queue.note_cancellation(&id).await?;
        }
        Ok(execution)
    }

    pub async fn earlier_task(
        &self,
        tenant: &Arc<Tenant>,
        key: &str,
        hash: &str,
    ) -> Result<Option<Arc<Execution<Task>>>> {
        let (owner, key) = (tenant.id.clone(), key.to_owned());
        let earlier =
            self.records.look_up(&tenant.id, move |it| it.task_of_idempotency_key(&owner, &key));
        match earlier.await? {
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
        tenant.require_open()?;
        let task = self.new_task(&job)?;
        let recorder = self.guests.new_recorder(tenant, &task.task, &job.plan);
        recorder.require_no_secret_in(&job.command)?;
        let trees = job.plan.pin_inputs(tenant).await?;
        let ticket =
            self.admission.request(tenant, job.plan.load(&self.catalog, tenant)?, job.places)?;
        // In the table before it is on record, so that nobody takes it for one that is over.
        let life =
            TaskRunner::new(self, recorder, task.clone(), job.clone(), ticket, trees, accepted);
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

    pub fn new_task(
        &self,
        TaskJob { plan, command, labels, install, .. }: &TaskJob,
    ) -> Result<Task> {
        Ok(Task {
            task: new_id('t')?,
            run: Run::new(RunState::Queued, command),
            labels: labels.clone(),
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
            vcpus: plan.vcpus.or(plan.settings.vcpus),
            memory_mib: plan.memory_mib.or(plan.settings.memory_mib),
            usage: Default::default(),
            git_dir: plan.git_dir,
            git_result: None,
            policy: plan.containment.policy.clone(),
            caches: Vec::new(),
            root: may_be_root(command.user.as_deref()),
            ledger: None,
            revision: plan.revision.clone(),
            install: install.clone().map(|argv| InstallStep { argv, succeeded: false }),
            vet: None,
        })
    }
}

fn take_diff(task: &mut Task, Exported { tree, git, mut notes, .. }: Exported) {
    notes.withheld.extend(task.notes.withheld.drain(..).filter(|file| file.artifact));
    (task.result, task.git_result, task.notes) = (Some(tree), git, notes);
}

fn describe_changes(task: &mut Task, tenant: &Tenant) -> Result<()> {
    if let Some(result) = task.result {
        task.changes = Some(task.notes.describe(&tenant.store, task.base, result)?);
    }
    Ok(())
}
