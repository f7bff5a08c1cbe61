//! The driver of one task, from the queue to its durable result. A daemon can die at any line here:
//! the next one finds the job, and the guest still holds the command's output and its status.

mod conclusion;
mod machine;
mod running;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotcell_api::{Code, Result, RunState, Task, age_of, milliseconds};
use hotcell_guests::{
    Execution, Exported, Guest, LedgerRecorder, Placement, ProblemLog, Ticket, Workspace,
    artifacts, wire_command,
};
use hotcell_protocol::Request;
use hotcell_protocol::host::{Call, Link};
use hotcell_records::Durability;
use hotcell_runtime::Tracking;
use hotcell_tenant::{GcPin, Load, Tenant};

use self::machine::{Event, Obstacle, Resources, State};
use super::Tasks;
use super::job::{CleanRoom, FinalResult, TaskJob};

/// The names of the calls that a later daemon takes over.
const INSTALL: &str = "install";
const COMMAND: &str = "command";
const ARTIFACTS: &str = "artifacts";
const OUTAGE_PAUSE: Duration = Duration::from_secs(1);

pub struct TaskRunner {
    service: Arc<Tasks>,
    tenant: Arc<Tenant>,
    pub execution: Arc<Execution<Task>>,
    recorder: Arc<LedgerRecorder>,
    problems: ProblemLog,
    task: Task,
    job: TaskJob,
    ticket: Option<Ticket>,
    pins: Vec<GcPin>,
    accepted: Instant,
    /// These are let go only after the result is durable.
    execs: Vec<Call>,
    guest: Option<Arc<Guest>>,
}

/// A guest that has the command.
pub struct Started {
    guest: Arc<Guest>,
    /// The call of the step that runs, until it is followed.
    exec: Result<Option<Call>>,
    is_installing: bool,
    artifacts: Option<Call>,
}

impl Resources for TaskRunner {
    type Guest = Arc<Guest>;
    type Started = Started;
    type Diff = Exported;
    type Result = FinalResult;
}

impl TaskRunner {
    pub(super) fn new(
        service: &Arc<Tasks>,
        recorder: Arc<LedgerRecorder>,
        task: Task,
        job: TaskJob,
        ticket: Ticket,
        trees: GcPin,
        accepted: Instant,
    ) -> Self {
        let tenant = &recorder.tenant;
        let execution = Execution::new(
            task.clone(),
            tenant.paths.logs_of(&task.task),
            tenant.deleted.child_token(),
        );
        service.live.insert(tenant, task.task.clone(), execution.clone());
        let (service, tenant, ticket) = (service.clone(), tenant.clone(), Some(ticket));
        Self {
            service,
            tenant,
            problems: recorder.problem_log_with_history(),
            recorder,
            execution,
            task,
            job,
            ticket,
            pins: vec![trees],
            accepted,
            execs: Vec::new(),
            guest: None,
        }
    }

    /// Goes on with a task of an earlier daemon.
    pub fn resume(
        service: &Arc<Tasks>,
        tenant: &Arc<Tenant>,
        task: Task,
        job: TaskJob,
        is_cancelled: bool,
    ) {
        let ticket = match &job.placement {
            _ if job.final_result.is_some() => service.admission.occupy(tenant, Load::default()),
            Some(placement) => service.admission.occupy(tenant, placement.size.load()),
            // If its template is gone, it learns of that when its turn comes.
            None => service.admission.requeue(
                tenant,
                job.plan.load(&service.catalog, tenant).unwrap_or_default(),
                job.places,
            ),
        };
        Self::take_up(service, tenant, (task, job), ticket, is_cancelled);
    }

    /// Starts one that is on record already, and whose clients have yet to find it.
    pub(super) fn take_up(
        service: &Arc<Tasks>,
        tenant: &Arc<Tenant>,
        (task, job): (Task, TaskJob),
        ticket: Ticket,
        is_cancelled: bool,
    ) {
        let reported =
            job.clean_room.iter().flat_map(|room| &room.reported).map(|reported| reported.tree);
        let finished = job.final_result.iter().flat_map(|final_result| final_result.task.roots());
        let trees = tenant
            .pin_trees(job.plan.trees().into_iter().chain(reported).chain(finished).collect());
        let accepted =
            Instant::now().checked_sub(age_of(&task.run.created_at)).unwrap_or_else(Instant::now);
        let recorder = service.guests.resume_recorder(tenant, &task.task, &job.plan);
        let life = Self::new(service, recorder, task, job, ticket, trees, accepted);
        if is_cancelled {
            life.execution.cancel.cancel();
        }
        life.execution.await_clients();
        life.start();
    }

    pub fn start(self) {
        self.note_step("queued");
        self.tenant.clone().spawn(self.live());
    }

    pub(super) fn note_step(&self, step: &str) {
        tracing::debug!(task = self.task.task, step, "task step");
    }

    async fn live(mut self) {
        let result = self.job.final_result.as_deref().cloned();
        let mut state = State::first(result, self.job.placement.is_some());
        let cancel = self.execution.cancel.clone();
        let stopping = self.service.lifecycle.stopping.clone();
        loop {
            // A queued task is not cut short: it stays on record, for the next daemon.
            let is_queued = matches!(state, State::Queued);
            let cut_short = async {
                stopping.cancelled().await;
                cancel.cancel();
                std::future::pending().await
            };
            let event = tokio::select! {
                event = self.step(&mut state) => event.unwrap_or_else(Event::Failed),
                never = cut_short, if !is_queued => never,
            };
            state = match state.next(event) {
                State::Finished(result, failure) => return self.finish(result.task, failure).await,
                State::Left => return,
                next => next,
            };
        }
    }

    /// Takes the step that `state` names.
    async fn step(&mut self, state: &mut State<Self>) -> Result<Event<Self>> {
        Ok(match state {
            State::Queued => self.await_admission().await,
            State::Adopting => self.adopt().await?,
            State::Reconnecting(guest) => reconnect(guest.clone()).await,
            State::Unplacing => {
                self.job.placement = None;
                self.save_job(Durability::DaemonCrash).await?;
                self.guest = None;
                Event::Done
            }
            State::Launching if self.execution.cancel.is_cancelled() => Event::Cancelled,
            State::Launching => match self.launch().await {
                Err(error) if error.code == Code::HostDiskFull && !self.service.disk.has_room() => {
                    Event::Blocked(Obstacle::FullDisk)
                }
                Err(error) if error.code == Code::Unavailable => Event::Blocked(Obstacle::Outage),
                launched => launched?.map_or(Event::Cancelled, Event::Started),
            },
            State::Blocked(obstacle) => {
                match obstacle {
                    Obstacle::FullDisk => self.service.disk.make_room().await,
                    Obstacle::Outage => tokio::time::sleep(OUTAGE_PAUSE).await,
                }
                Event::Done
            }
            State::Running(started) => {
                let diff = self.supervise_to_end(started).await?;
                Event::Ended {
                    guest: started.guest.clone(),
                    diff,
                    must_verify: self.job.verify_diff,
                }
            }
            State::EnteringCleanRoom(_, reported) => {
                self.job.clean_room = Some(CleanRoom { reported: reported.clone() });
                self.execution.seal_output(&mut self.task, Durability::PowerLoss).await?;
                self.save_job(Durability::DaemonCrash).await?;
                Event::Done
            }
            State::InCleanRoom(guest, reported) => {
                let started = Instant::now();
                let read = self.read_in_clean_room(guest, reported.take()).await;
                self.task.timings_ms.diff += milliseconds(started.elapsed());
                read.map(|()| Event::Done)?
            }
            State::Concluding(conclusion) => Event::Concluded(self.conclude(conclusion).await),
            State::Recording(result) => self.record(result).await,
            State::Deferred(result, why) => self.defer(result, why).await,
            State::Finished(..) | State::Left => Event::Abandoned,
        })
    }

    async fn await_admission(&mut self) -> Event<Self> {
        let Some(ticket) = &mut self.ticket else { return Event::Done };
        tokio::select! {
            biased;
            () = self.execution.cancel.cancelled() => Event::Cancelled,
            () = self.service.lifecycle.stopping.cancelled() => Event::Abandoned,
            () = ticket.admitted() => Event::Done,
        }
    }

    async fn adopt(&mut self) -> Result<Event<Self>> {
        let unplaced = || Code::Internal.because("the job names no guest");
        let placement = self.job.placement.as_ref().ok_or_else(unplaced)?;
        self.job.installed.inspect(|_| self.recorder.keep_network_closed());
        let guest =
            match Guest::adopt(&self.service.guests, &self.recorder, &self.job.plan, placement) {
                Ok(guest) => self.guest.insert(Arc::new(guest)).clone(),
                Err(lost) => return self.store_artifacts(false).await.and(Err(lost)),
            };
        let Some(CleanRoom { reported }) = self.job.clean_room.clone() else {
            return Ok(Event::Adopted(guest));
        };
        self.pins.push(self.tenant.pin_new_objects());
        Ok(Event::AdoptedForCleanRoom(guest, reported))
    }

    /// `None` if it was cancelled meanwhile.
    async fn launch(&mut self) -> Result<Option<Started>> {
        let mut clock = self.accepted;
        let mut lap = || milliseconds(std::mem::replace(&mut clock, Instant::now()).elapsed());
        self.task.timings_ms.queue = lap();
        self.note_step("admitted");
        // A built-in template may have been set up anew while the task was queued.
        let digest = Some(self.job.plan.find_template(&self.service.catalog, &self.tenant)?.digest);
        (self.job.plan.template_digest, self.task.template_digest) = (digest, digest);
        let (service, plan) = (&self.service, &self.job.plan);
        let layers = service.drives.layers(&self.tenant, plan).await?;
        self.task.timings_ms.drive = lap();
        self.note_step("drive_ready");
        if self.execution.cancel.is_cancelled() {
            return Ok(None);
        }

        self.task.run.state = RunState::Running;
        self.job.installed = None;
        let install = self.job.install_command();
        let (name, first) =
            install.as_ref().map_or((COMMAND, &self.job.command), |it| (INSTALL, it));
        let command = wire_command(first, &service.config.tasks, false)?;
        let record = |placement: Option<Placement>| {
            self.note_step(if placement.is_some() { "claimed" } else { "unplaced" });
            let (mut task, tenant) = (self.task.clone(), self.tenant.clone());
            placement.iter().for_each(|placement| place(&mut task, placement));
            let job = TaskJob { placement, ..self.job.clone() };
            service.records.write(job.start_durability(), move |tables| {
                tables.update_job(&task, &job)?;
                tables.note_task_started(&tenant.id, &task).map(|bytes| tenant.count_bytes(bytes))
            })
        };
        let follow = |link: &Link| {
            self.note_step("placed");
            link.defer_releases();
            let watch =
                link.call_named(ARTIFACTS, Request::WatchArtifacts { max_bytes: plan.disk_bytes });
            (watch, link.call_named(name, Request::Exec(command.clone())))
        };
        let (guest, (watch, exec)) = Guest::open(
            &service.guests,
            &self.recorder,
            plan,
            (layers, Workspace::Blank, Tracking::Off),
            record,
            follow,
        )
        .await?;
        self.job.placement = Some(guest.placement.clone());
        place(&mut self.task, &guest.placement);
        let timings = &mut self.task.timings_ms;
        timings.attach = milliseconds(guest.attach_time);
        timings.claim = ((lap() - timings.attach) * 1000.0).round().max(0.0) / 1000.0;
        self.execution.publish(self.task.clone());
        self.note_step("started");
        let guest = self.guest.insert(Arc::new(guest)).clone();
        let is_installing = install.is_some();
        Ok(Some(Started { guest, exec: Ok(Some(exec)), is_installing, artifacts: Some(watch) }))
    }

    async fn save_job(&self, durability: Durability) -> Result<()> {
        let (task, job) = (self.task.clone(), self.job.clone());
        self.service.records.persist(durability, move |tables| tables.update_job(&task, &job)).await
    }

    fn spool_file(&self) -> std::path::PathBuf {
        artifacts::spool_file(&self.tenant.paths.logs_of(&self.task.task))
    }
}

impl Drop for TaskRunner {
    /// Whoever learns of the end finds the tenant's room free again.
    fn drop(&mut self) {
        self.ticket = None;
        self.pins.clear();
        self.service.live.remove(&self.tenant, &self.task.task);
        self.execution.close();
    }
}

fn place(task: &mut Task, Placement { start, caches, size, .. }: &Placement) {
    (task.start, task.caches) = (Some(*start), caches.clone());
    (task.vcpus, task.memory_mib) = (Some(size.vcpus), Some(size.memory_mib));
}

async fn reconnect(guest: Arc<Guest>) -> Event<TaskRunner> {
    let (exec, is_installing, artifacts) = match guest.reconnect().await {
        Err(error) => (Err(error), false, None),
        Ok(mut calls) => {
            let is_installing = !calls.contains_key(COMMAND);
            match calls.remove(if is_installing { INSTALL } else { COMMAND }) {
                Some(exec) => (Ok(Some(exec)), is_installing, calls.remove(ARTIFACTS)),
                None => return Event::NeverStarted,
            }
        }
    };
    Event::Started(Started { guest, exec, is_installing, artifacts })
}
