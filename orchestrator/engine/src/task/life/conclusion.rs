//! The end of a task: its ledger is closed, its receipt signed, and its result recorded.

use hotcell_api::{Error, Task, milliseconds, word};
use hotcell_guests::{Log, sync_files};
use hotcell_records::Durability;
use hotcell_runtime::remove_path;
use hotcell_sync::blocking;
use tokio::time::timeout;

use super::{OUTAGE_PAUSE, TaskRunner};
use crate::logs::remove_logs;
use crate::task::describe_changes;
use crate::task::job::FinalResult;
use crate::task::queue::Recorded;

impl TaskRunner {
    /// Makes the final record durable, and only then lets anybody see it.
    pub(super) async fn conclude(&mut self) {
        self.note_step("settled");
        let mut task = self.task.clone();
        let durability = self.service.queue.log_durability();
        if let Err(error) = self.execution.seal_output(&mut task, durability).await {
            task.run.fail(error);
        }
        self.recorder.stop().await;
        self.recorder.explain(&self.problems, &mut task.run).await;
        let (recorder, mut described) = (self.recorder.clone(), task.clone());
        let describe = move || {
            describe_changes(&mut described, &recorder.tenant)?;
            recorder.note_result(
                described.changes.as_deref().unwrap_or_default(),
                &described.artifacts,
                &described.notes.withheld,
            );
            Ok(described)
        };
        match blocking(describe).await {
            Ok(described) => task = described,
            Err(error) => {
                task.result = None;
                task.run.fail(error);
            }
        }
        match self.recorder.close(durability).await {
            Ok((head, had_root)) => (task.ledger, task.root) = (Some(head), task.root || had_root),
            Err(error) => task.run.fail(error),
        }
        task.timings_ms.total = milliseconds(self.accepted.elapsed());
        task.run.mark_finished();
        let evidence = self
            .job
            .evidence(&self.service.host_keys, &self.tenant, &task)
            .unwrap_or_else(|error| {
                task.run.fail(error);
                None
            });
        self.record(FinalResult { task, evidence, is_synced: false }).await;
    }

    pub(super) async fn record(&mut self, final_result: FinalResult) {
        let mut task = final_result.task.clone();
        let mut changes = task.changes.take();
        (self.job.final_result, self.job.placement) = (Some(final_result.clone().into()), None);
        loop {
            let running = (&self.task, &self.job);
            match self.service.queue.record_result(&self.tenant, running, &final_result).await {
                Recorded::Yes => break,
                Recorded::Superseded => {
                    tracing::warn!(
                        task = task.task,
                        "a result is dropped, as this host had lost the task"
                    );
                    let _ = remove_logs(&self.tenant.paths, &task.task);
                    return;
                }
                Recorded::Deferred(error) => {
                    self.keep_on_disk(&final_result, &error).await;
                    let stopping =
                        timeout(OUTAGE_PAUSE, self.service.lifecycle.stopping.cancelled());
                    if stopping.await.is_ok() || self.tenant.deleted.is_cancelled() {
                        return;
                    }
                }
                Recorded::Failed(error) => {
                    // Nobody may take a result for real that is not on record.
                    (task.result, changes) = (None, None);
                    task.run.fail(error);
                    let saved = task.clone();
                    let _ = self
                        .service
                        .records
                        .persist(Durability::PowerLoss, move |it| it.update(&saved))
                        .await;
                    break;
                }
            }
        }
        self.service.records.erase_secrets(&task.policy).await;
        let _ = remove_path(&self.spool_file());
        self.service.metrics.count_run(&self.tenant, "task", &task.run);
        self.service.metrics.time_phases(&task);
        let (outcome, code) =
            (word(task.run.outcome), task.run.error.as_ref().map(|error| word(error.code)));
        tracing::info!(task = task.task, tenant = self.tenant.name, outcome, code, "task finished");
        self.execution.publish(Task { changes, ..task });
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
        if sync_files(files).await.is_ok() {
            self.job.final_result = Some(FinalResult { is_synced: true, ..result.clone() }.into());
        }
        if self.save_job(Durability::PowerLoss).await.is_ok() {
            (self.exec, self.guest) = (None, None);
        }
    }
}
