//! The end of a task: its ledger is closed, its receipt signed, and its result recorded.

use hotcell_api::{
    ChangeKind, EntryKind, Error, Outcome, Task, WorkUsage, add_seconds, milliseconds, word,
};
use hotcell_guests::{Guest, Log, sync_files};
use hotcell_records::Durability;
use hotcell_runtime::remove_path;
use hotcell_sync::blocking;
use tokio::time::timeout;

use super::machine::{Conclusion, Event};
use super::{OUTAGE_PAUSE, TaskRunner};
use crate::logs::remove_logs;
use crate::receipts::Subjects;
use crate::task::job::FinalResult;
use crate::task::queue::Recorded;
use crate::task::{describe_changes, take_diff, vet};

impl TaskRunner {
    /// Closes the ledger, and signs the receipt.
    pub(super) async fn conclude(&mut self, conclusion: &mut Conclusion<Self>) -> FinalResult {
        match conclusion {
            Conclusion::Ran(diff) => {
                diff.take().into_iter().for_each(|it| take_diff(&mut self.task, it))
            }
            Conclusion::Cancelled => self.task.run.end_as(Outcome::Cancelled),
            Conclusion::Failed(error) => self.task.run.fail(error.clone()),
        }
        if self.task.run.outcome == Some(Outcome::Cancelled)
            && self.service.lifecycle.stopping.is_cancelled()
        {
            self.task
                .run
                .notices
                .push("the daemon was stopped before the command had ended".into());
        }
        self.note_step("settled");
        let mut task = self.task.clone();
        // The queue makes the logs durable together with the result.
        let durability = Durability::DaemonCrash;
        if let Err(error) = self.execution.seal_output(&mut task, durability).await {
            task.run.fail(error);
        }
        self.recorder.stop().await;
        // The guest's time ends here, however long the base takes.
        let usage = self.time_used();
        let base = match self.job.vet.as_ref().and_then(|vet| vet.base_task.as_ref()) {
            Some(id) => {
                Some(self.service.await_base(&self.tenant, id, &self.execution.cancel).await)
            }
            None => None,
        };
        self.recorder.explain(&self.problems, &mut task.run).await;
        let (recorder, mut described) = (self.recorder.clone(), task.clone());
        let describe = move || {
            describe_changes(&mut described, &recorder.tenant)?;
            recorder.note_result(
                described.changes.as_deref().unwrap_or_default(),
                &described.artifacts,
                &described.notes.withheld,
            );
            let logs = recorder.tenant.paths.logs_of(&described.task);
            recorder.note_leaks_in(&described, hotcell_guests::Log::all_paths(&logs))?;
            let Task { result, artifacts, .. } = &described;
            Ok((Subjects::of(&recorder.tenant.store, *result, artifacts)?, described))
        };
        let mut subjects = Subjects::default();
        match blocking(describe).await {
            Ok(described) => (subjects, task) = described,
            Err(error) => {
                task.result = None;
                task.run.fail(error);
            }
        }
        match self.recorder.close(durability).await {
            Ok(head) => task.ledger = Some(head),
            Err(error) => task.run.fail(error),
        }
        task.root |= self.recorder.has_seen_root();
        task.usage = self.with_bytes_used(usage, &task);
        if let Some(request) = &self.job.vet {
            task.vet = Some(vet::verdict(&self.tenant, (&task, request), base).await);
        }
        task.timings_ms.total = milliseconds(self.accepted.elapsed());
        task.run.mark_finished();
        let evidence = self
            .job
            .evidence(&self.service.host_keys, &self.recorder, (&task, subjects))
            .unwrap_or_else(|error| {
                task.run.fail(error);
                if let Some(vet) = &mut task.vet {
                    vet.verdict = hotcell_api::VetVerdict::Error;
                    vet.error = task.run.error.as_ref().map(ToString::to_string);
                }
                None
            });
        FinalResult { task, evidence, is_synced: false }
    }

    /// Nobody knows how long a lost guest ran, so its time does not count.
    fn time_used(&self) -> WorkUsage {
        let guest = self.guest.as_deref();
        let running = guest.and_then(|guest| guest.placement.claimed_at.elapsed().ok());
        let [running_seconds, cpu_seconds] = [running, guest.map(Guest::cpu_time)]
            .map(|time| add_seconds(0.0, time.unwrap_or_default().as_secs_f64()));
        WorkUsage { running_seconds, cpu_seconds, ..WorkUsage::default() }
    }

    fn with_bytes_used(&self, usage: WorkUsage, task: &Task) -> WorkUsage {
        let traffic = self.recorder.traffic();
        let changes = task.changes.iter().flatten().filter(|it| it.change != ChangeKind::Deleted);
        let files =
            changes.filter(|it| it.entry.kind != EntryKind::Directory).map(|it| it.entry.size);
        let output = [task.run.stdout_bytes, task.run.stderr_bytes]
            .map(|bytes| bytes.min(self.service.config.tasks.stored_output.0));
        WorkUsage {
            sent_bytes: traffic.sent,
            received_bytes: traffic.received,
            stored_bytes: files.chain(task.artifacts.iter().map(|it| it.size)).chain(output).sum(),
            ..usage
        }
    }

    pub(super) async fn record(&mut self, result: &FinalResult) -> Event<Self> {
        if self.job.final_result.is_none() {
            (self.job.final_result, self.job.placement) = (Some(result.clone().into()), None);
        }
        match self.service.queue.record_result(&self.tenant, (&self.task, &self.job), result).await
        {
            Recorded::Yes => Event::Done,
            Recorded::Deferred(error) => Event::Deferred(error),
            Recorded::Failed(error) => Event::Failed(error),
            Recorded::Superseded => {
                let task = &self.task.task;
                tracing::warn!(task, "a result is dropped, as this host had lost the task");
                let _ = remove_logs(&self.tenant.paths, task);
                Event::Abandoned
            }
        }
    }

    pub(super) async fn defer(&mut self, result: &FinalResult, why: &Error) -> Event<Self> {
        self.keep_on_disk(result, why).await;
        let is_stopping =
            timeout(OUTAGE_PAUSE, self.service.lifecycle.stopping.cancelled()).await.is_ok();
        if is_stopping || self.tenant.deleted.is_cancelled() {
            Event::Abandoned
        } else {
            Event::Done
        }
    }

    /// Lets clients see the result. `failure` is why it could not be recorded.
    pub(super) async fn finish(&mut self, mut task: Task, failure: Option<Error>) {
        if let Some(error) = failure {
            // Nobody may take a result for real that is not on record.
            (task.result, task.changes) = (None, None);
            task.run.fail(error);
            let (saved, tenant) = (task.clone(), self.tenant.id.clone());
            let save = self.service.records.persist(Durability::PowerLoss, move |tables| {
                tables.update(&saved)?;
                tables.note_task_finished(&tenant, &saved).map(drop)
            });
            let _ = save.await;
        }
        self.service.records.erase_secrets(&task.policy).await;
        let _ = remove_path(&self.spool_file());
        self.service.metrics.count_run(&self.tenant, "task", &task.run);
        self.service.metrics.time_phases(&task);
        let (outcome, code) =
            (word(task.run.outcome), task.run.error.as_ref().map(|error| word(error.code)));
        tracing::info!(task = task.task, tenant = self.tenant.name, outcome, code, "task finished");
        self.execution.publish(task);
    }

    /// Makes a result that has to wait durable, and frees its guest. Only the first call does anything.
    async fn keep_on_disk(&mut self, result: &FinalResult, why: &Error) {
        if self.ticket.take().is_none() {
            return;
        }
        tracing::warn!(task = self.task.task, error = %why, "a result waits on disk");
        let (paths, id) = (&self.tenant.paths, &self.task.task);
        let mut files = Log::all_paths(&paths.logs_of(id));
        files.extend([paths.ledger_of(id), paths.logs()]);
        if blocking(move || sync_files(&files)).await.is_ok() {
            self.job.final_result = Some(FinalResult { is_synced: true, ..result.clone() }.into());
        }
        if self.save_job(Durability::PowerLoss).await.is_ok() {
            (self.execs, self.guest) = (Vec::new(), None);
        }
    }
}
