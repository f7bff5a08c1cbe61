//! The end of a task: its ledger is closed, its receipt signed, and its result recorded.

use std::sync::Arc;

use hotcell_api::{Task, milliseconds, word};
use hotcell_records::Durability;
use hotcell_runtime::remove_path;
use hotcell_sync::blocking;
use tokio::time::timeout;

use super::{OUTAGE_PAUSE, TaskRunner};
use crate::execution::sync_files;
use crate::fleet::Fleet;
use crate::maintenance::remove_logs;
use crate::task::queueing::task_dependencies;
use crate::task::{FinalResult, describe_changes};

impl TaskRunner {
    /// Makes the final record durable, and only then lets anybody see it.
    pub(super) async fn conclude(&mut self) {
        self.note_step("settled");
        let mut task = self.task.clone();
        // In a fleet it is S3 that keeps the logs, and they wait for the disk only if S3 is away.
        let durability = if self.engine.fleet.is_some() {
            Durability::DaemonCrash
        } else {
            Durability::PowerLoss
        };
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
        let evidence =
            self.job.evidence(&self.engine, &self.tenant, &task).unwrap_or_else(|error| {
                task.run.fail(error);
                None
            });
        self.record(FinalResult { task, evidence, is_synced: false }).await;
    }

    pub(super) async fn record(&mut self, final_result: FinalResult) {
        let FinalResult { mut task, evidence, .. } = final_result.clone();
        let mut changes = task.changes.take();
        if let Some(fleet) = self.engine.fleet.clone() {
            if !self.record_in_fleet(&fleet, final_result).await {
                return;
            }
        } else {
            let (saved, tenant) = (task.clone(), self.tenant.clone());
            let save = self.engine.persist(Durability::PowerLoss, move |tables| {
                tables.update(&saved)?;
                evidence.iter().try_for_each(|evidence| {
                    tables.insert(&tenant.id, evidence, &()).map(|bytes| tenant.count_bytes(bytes))
                })
            });
            if let Err(error) = save.await {
                // Nobody may take a result for real that is not on record.
                (task.result, changes) = (None, None);
                task.run.fail(error);
                let saved = task.clone();
                let _ =
                    self.engine.persist(Durability::PowerLoss, move |it| it.update(&saved)).await;
            }
        }
        self.engine.erase_secrets(&task.policy).await;
        let _ = remove_path(&self.spool_file());
        self.engine.metrics.count_run(&self.tenant, "task", &task.run);
        self.engine.metrics.time_phases(&task);
        let (outcome, code) =
            (word(task.run.outcome), task.run.error.as_ref().map(|error| word(error.code)));
        tracing::info!(task = task.task, tenant = self.tenant.name, outcome, code, "task finished");
        self.execution.publish(Task { changes, ..task });
    }

    /// Returns whether it is the task's result. It waits on disk for as long as the fleet is away.
    async fn record_in_fleet(&mut self, fleet: &Arc<Fleet>, final_result: FinalResult) -> bool {
        (self.job.final_result, self.job.placement) = (Some(final_result.clone().into()), None);
        // It is the fleet's record that counts. This one only spares a later daemon the task.
        let _ = self.save_job(Durability::DaemonCrash).await;
        while !self.tenant.deleted.is_cancelled() {
            let error = match final_result.publish(fleet, &self.tenant).await {
                Ok(true) => return true,
                Ok(false) => {
                    tracing::warn!(
                        task = self.task.task,
                        "a result is dropped, as this host had lost the task"
                    );
                    let _ = remove_logs(&self.tenant.paths, &self.task.task);
                    break;
                }
                Err(error) => error,
            };
            if self.ticket.take().is_some() {
                tracing::warn!(task = self.task.task, %error, "a result waits on disk");
                let mut paths = task_dependencies(&self.tenant, &final_result.task).logs;
                paths.push(self.tenant.paths.logs());
                if sync_files(paths).await.is_ok() {
                    self.job.final_result =
                        Some(FinalResult { is_synced: true, ..final_result.clone() }.into());
                }
                if self.save_job(Durability::PowerLoss).await.is_ok() {
                    (self.exec, self.guest) = (None, None);
                }
            }
            if timeout(OUTAGE_PAUSE, self.engine.stopping.cancelled()).await.is_ok() {
                break;
            }
        }
        false
    }
}
