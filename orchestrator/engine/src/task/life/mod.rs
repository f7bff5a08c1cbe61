//! The life of one task, from the queue to its durable result. A daemon can die at any line here:
//! the next one finds the job, and the guest still holds the command's output and its status.

mod conclusion;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hotcell_api::{Code, Outcome, Result, RunState, Task, Trust, age_of, milliseconds};
use hotcell_guests::{
    Ending, Execution, ExitContext, Exported, GRACE, Guest, LedgerRecorder, Placement, ProblemLog,
    RunExt, Ticket, Workspace, artifacts, wire_command,
};
use hotcell_protocol::Request;
use hotcell_protocol::host::{Call, Link};
use hotcell_records::Durability;
use hotcell_sync::blocking;
use hotcell_tenant::{GcPin, Load, Tenant};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::job::{CleanRoom, TaskJob};
use super::{Tasks, take_diff};

/// The names of the calls that a later daemon takes over.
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
    holds: Vec<GcPin>,
    accepted: Instant,
    /// Both are let go only after the result is durable.
    exec: Option<Call>,
    guest: Option<Arc<Guest>>,
}

/// A guest that has the command.
struct Started {
    guest: Arc<Guest>,
    exec: Result<Call>,
    artifacts: Option<Call>,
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
            holds: vec![trees],
            accepted,
            exec: None,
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
        if let Some(final_result) = self.job.final_result.clone() {
            return self.record(*final_result).await;
        }
        let (cancel, stopping) =
            (self.execution.cancel.clone(), self.service.lifecycle.stopping.clone());
        if let Some(ticket) = &mut self.ticket {
            let was_placed = self.job.placement.is_some();
            tokio::select! {
                biased;
                () = cancel.cancelled(), if !was_placed => {}
                // It stays on record, for the next daemon.
                () = stopping.cancelled(), if !was_placed => return,
                () = ticket.admitted() => {}
            }
        }
        let cut_short = async {
            stopping.cancelled().await;
            cancel.cancel();
            std::future::pending().await
        };
        let executed =
            tokio::select! { executed = self.execute() => executed, never = cut_short => never };
        if let Err(error) = executed {
            self.task.run.fail(error);
        }
        if self.task.run.outcome == Some(Outcome::Cancelled) && stopping.is_cancelled() {
            self.task
                .run
                .notices
                .push("the daemon was stopped before the command had ended".into());
        }
        self.conclude().await;
    }

    async fn execute(&mut self) -> Result<()> {
        let mut started = None;
        if let Some(placement) = self.job.placement.clone() {
            let guest = match Guest::adopt(
                &self.service.guests,
                &self.recorder,
                &self.job.plan,
                &placement,
            ) {
                Ok(guest) => self.guest.insert(Arc::new(guest)).clone(),
                Err(lost) => return self.store_artifacts(false).await.and(Err(lost)),
            };
            if let Some(CleanRoom { reported }) = self.job.clean_room.clone() {
                self.holds.push(self.tenant.pin_new_objects());
                return self.settle_in_clean_room(&guest, reported).await;
            }
            started = match guest.reconnect().await {
                Err(error) => Some(Started { guest, exec: Err(error), artifacts: None }),
                // Without this call, the guest never got the command, and a new one can.
                Ok(mut calls) => calls.remove(COMMAND).map(|exec| Started {
                    guest,
                    exec: Ok(exec),
                    artifacts: calls.remove(ARTIFACTS),
                }),
            };
        }
        loop {
            if let Some(started) = started {
                return self.supervise_to_end(started).await;
            }
            if self.job.placement.take().is_some() {
                self.save_job(Durability::DaemonCrash).await?;
            }
            self.guest = None;
            if self.execution.cancel.is_cancelled() {
                self.task.run.end_as(Outcome::Cancelled);
                return Ok(());
            }
            started = match self.launch().await {
                Err(error) if error.code == Code::HostDiskFull && !self.service.disk.has_room() => {
                    self.service.disk.make_room().await;
                    None
                }
                Err(error) if error.code == Code::Unavailable => {
                    tokio::time::sleep(OUTAGE_PAUSE).await;
                    None
                }
                launched => launched?,
            };
        }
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
        let command = wire_command(&self.job.command, &service.config.tasks, false)?;
        let record = |placement: Option<Placement>| {
            self.note_step(if placement.is_some() { "claimed" } else { "unplaced" });
            let task = Task {
                start: placement.as_ref().map(|placement| placement.start),
                caches: placement.iter().flat_map(|placement| placement.caches.clone()).collect(),
                ..self.task.clone()
            };
            let job = TaskJob { placement, ..self.job.clone() };
            service
                .records
                .write(job.start_durability(), move |tables| tables.update_job(&task, &job))
        };
        let follow = |link: &Link| {
            self.note_step("placed");
            link.defer_releases();
            let watch =
                link.call_named(ARTIFACTS, Request::WatchArtifacts { max_bytes: plan.disk_bytes });
            (watch, link.call_named(COMMAND, Request::Exec(command.clone())))
        };
        let (guest, (watch, exec)) = Guest::open(
            &service.guests,
            &self.recorder,
            plan,
            (layers, Workspace::Blank),
            record,
            follow,
        )
        .await?;
        self.job.placement = Some(guest.placement.clone());
        self.task.start = Some(guest.placement.start);
        self.task.caches = guest.placement.caches.clone();
        let timings = &mut self.task.timings_ms;
        timings.attach = milliseconds(guest.attach_time);
        timings.claim = ((lap() - timings.attach) * 1000.0).round().max(0.0) / 1000.0;
        self.execution.publish(self.task.clone());
        self.note_step("started");
        let guest = self.guest.insert(Arc::new(guest)).clone();
        Ok(Some(Started { guest, exec: Ok(exec), artifacts: Some(watch) }))
    }

    async fn supervise_to_end(
        &mut self,
        Started { guest, exec, artifacts }: Started,
    ) -> Result<()> {
        let (service, spool) = (self.service.clone(), self.spool_file());
        let spooler = artifacts.map(|call| {
            tokio::spawn(artifacts::spool(
                service.disk.clone(),
                spool,
                call,
                self.job.plan.disk_bytes,
            ))
        });
        let since_claim =
            || SystemTime::now().duration_since(guest.placement.claimed_at).unwrap_or_default();
        let running_for = || since_claim().saturating_sub(guest.attach_time);
        let limit = Duration::from_millis(self.job.command.timeout_ms.unwrap_or_default());
        let deadline = tokio::time::Instant::now() + limit.saturating_sub(running_for()) + GRACE;
        let ending = match exec {
            Ok(exec) => {
                let exec = self.exec.insert(exec);
                self.execution.supervise(&self.recorder, guest.link(), exec, Some(deadline)).await
            }
            Err(error) => Err(error),
        };
        self.task.timings_ms.exec = milliseconds(running_for());

        self.note_step("ended");
        let ended = Instant::now();
        self.holds.push(self.tenant.pin_new_objects());
        let reported = self.report(&guest, ending).await;
        self.note_step("exported");
        let guest_is_well = matches!(reported, Ok(Some(_)));
        if !guest_is_well {
            // That may be why, and then nothing of the guest's can be believed.
            let _ = guest.require_sound_drives().await;
        }
        if let Some(failure) = guest.failure() {
            spooler.iter().for_each(JoinHandle::abort);
            return Err(failure);
        }
        self.await_spooler(&guest, spooler, guest_is_well).await?;
        self.store_artifacts(guest_is_well).await?;
        if let Ok(Some(exported)) = &reported {
            self.publish_caches(&guest, exported).await;
        }
        let settled = self.settle_diff(&guest, reported).await;
        self.task.timings_ms.diff = milliseconds(ended.elapsed());
        settled
    }

    /// Notes how the command ended, and takes the diff that the guest reports, if it can.
    async fn report(&mut self, guest: &Guest, ending: Result<Ending>) -> Result<Option<Exported>> {
        let cancelled = self.execution.cancel.is_cancelled();
        let Ending::Replied(reply) = ending? else {
            self.task.run.end_as(if cancelled { Outcome::Cancelled } else { Outcome::TimedOut });
            self.task.run.notices.push("the guest hung, and was stopped".into());
            return Ok(None);
        };
        let context = ExitContext {
            cancelled,
            timeout_ms: self.job.command.timeout_ms,
            plan: &self.job.plan,
            size: guest.placement.size,
            max_processes: self.service.config.tasks.max_processes,
        };
        self.task
            .run
            .record_reply(guest.add_limit_hits(guest.check_for_drive_failure(reply)), &context)?;
        if self.tenant.deleted.is_cancelled() {
            return Err(Code::Interrupted.because("the tenant was deleted"));
        }
        guest.finish(self.job.verify_diff).await.map(Some)
    }

    /// A cache that cannot be published fails no task.
    async fn publish_caches(&mut self, guest: &Guest, exported: &Exported) {
        let Task { run, policy, caches, .. } = &mut self.task;
        if policy.trust == Trust::External
            || (run.outcome, run.exit_code) != (Some(Outcome::Exited), Some(0))
        {
            return;
        }
        for (cache, index) in caches.iter_mut().zip(0..) {
            if !guest.may_have_changed_cache(index).await {
                continue;
            }
            let publish = self.service.drives.publish_cache(
                &self.tenant,
                &self.job.plan,
                (index, cache, &exported.written),
                guest.link(),
                &self.recorder.masker,
            );
            let slow =
                |_| Err(Code::LimitExceeded.because("it took longer than tasks.diff_timeout"));
            match timeout(self.service.config.tasks.diff_timeout, publish)
                .await
                .unwrap_or_else(slow)
            {
                Ok(published) => cache.published = published,
                Err(error) => {
                    run.notices.push(format!("the cache {} was not published: {error}", cache.path))
                }
            }
        }
    }

    async fn await_spooler(
        &mut self,
        guest: &Guest,
        spooler: Option<JoinHandle<Result<()>>>,
        guest_is_well: bool,
    ) -> Result<()> {
        let Some(mut spooler) = spooler else { return Ok(()) };
        let patience = if guest_is_well { GRACE } else { Duration::ZERO };
        let spooled = match timeout(patience, &mut spooler).await {
            Ok(spooled) => spooled,
            // The rest of the artifacts wait for room, and would be lost.
            Err(_) if guest_is_well && let Err(full) = self.service.disk.require_room(0) => {
                spooler.abort();
                return Err(full);
            }
            Err(_) => {
                guest.hang_up();
                spooler.await
            }
        };
        if let Ok(Err(error)) = spooled {
            self.task.run.notices.push(format!("some artifacts were not exported: {error}"));
        }
        Ok(())
    }

    async fn store_artifacts(&mut self, guest_is_well: bool) -> Result<()> {
        let (spool, max_bytes) = (self.spool_file(), self.job.plan.disk_bytes);
        // Most tasks have no artifact, and need no thread for them.
        if !spool.exists() || self.job.clean_room.is_some() {
            return Ok(());
        }
        self.holds.push(self.tenant.pin_new_objects());
        let collect = || {
            let (recorder, spool) = (self.recorder.clone(), spool.clone());
            blocking(move || {
                recorder.require_sound()?;
                artifacts::collect(&recorder.tenant.store, &spool, max_bytes, &recorder.masker)
            })
        };
        let artifacts::Collected { artifacts, withheld, deferred, stopped_by } =
            self.service.disk.retry_while_full(collect).await?;
        (self.task.artifacts, self.task.notes.withheld) = (artifacts, withheld);
        let notices = &mut self.task.run.notices;
        notices.extend(deferred.map(|path| {
            format!("from \"{path}\" on, some artifacts were too many or too large to send as they were closed, and waited for the end")
        }));
        if let Some(error) =
            stopped_by.filter(|error| guest_is_well || error.code != Code::GuestFailed)
        {
            notices.push(format!("some artifacts were not exported: {error}"));
        }
        Ok(())
    }

    /// Takes the diff that the guest reported, or has a clean VM read the drive: to verify that
    /// diff, or for want of one.
    async fn settle_diff(
        &mut self,
        guest: &Guest,
        reported: Result<Option<Exported>>,
    ) -> Result<()> {
        let reported = match reported {
            Err(error) if error.code == Code::GuestFailed => {
                self.task.run.fail(error);
                None
            }
            reported => reported?,
        };
        if let Some(reported) = reported.clone().filter(|_| !self.job.verify_diff) {
            take_diff(&mut self.task, reported);
            return Ok(());
        }
        self.job.clean_room = Some(CleanRoom { reported: reported.clone() });
        self.execution.seal_output(&mut self.task, Durability::PowerLoss).await?;
        self.save_job(Durability::DaemonCrash).await?;
        self.settle_in_clean_room(guest, reported).await
    }

    async fn save_job(&self, durability: Durability) -> Result<()> {
        let (task, job) = (self.task.clone(), self.job.clone());
        self.service.records.persist(durability, move |tables| tables.update_job(&task, &job)).await
    }

    async fn settle_in_clean_room(
        &mut self,
        guest: &Guest,
        reported: Option<Exported>,
    ) -> Result<()> {
        self.note_step("clean_room");
        let task = &mut self.task;
        task.diff_verified = self.job.verify_diff.then_some(false);
        let clean = match guest.export_in_clean_room().await {
            Err(error) if reported.is_none() => {
                task.run.notices.push(format!("no change could be salvaged: {error}"));
                return Ok(());
            }
            clean => clean?,
        };
        task.salvaged = reported.is_none();
        task.diff_verified =
            self.job.verify_diff.then(|| reported.is_some_and(|it| it.has_diff_of(&clean)));
        take_diff(task, clean);
        Ok(())
    }

    fn spool_file(&self) -> std::path::PathBuf {
        artifacts::spool_file(&self.tenant.paths.logs_of(&self.task.task))
    }
}

impl Drop for TaskRunner {
    /// Whoever learns of the end finds the tenant's room free again.
    fn drop(&mut self) {
        self.ticket = None;
        self.holds.clear();
        self.service.live.remove(&self.tenant, &self.task.task);
        self.execution.close();
    }
}
