//! The end of a task: its ledger is closed, its receipt signed, and its result recorded.

use std::sync::Arc;

use hotcell_runtime::remove_path;
use tokio::time::timeout;

use super::{Life, OUTAGE_PAUSE};
use crate::blocking;
use crate::fleet::Fleet;
use crate::maintenance::remove_logs;
use crate::model::{Task, milliseconds, word};
use crate::records::Survives;
use crate::task::{Verdict, needs};

impl Life {
    /// Makes the final record durable, and only then lets anybody see it.
    pub(super) async fn conclude(&mut self) {
        self.note_step("settled");
        let mut task = self.task.clone();
        // In a fleet it is S3 that keeps the logs, and they wait for the disk only if S3 is away.
        let survives =
            if self.engine.fleet.is_some() { Survives::DaemonsDeath } else { Survives::PowerLoss };
        if let Err(error) = self.execution.seal_output(&mut task, survives).await {
            task.run.fail(error);
        }
        self.witness.stop().await;
        self.witness.explain(&self.troubles, &mut task.run).await;
        let (witness, mut described) = (self.witness.clone(), task.clone());
        let describe = move || {
            described.describe_changes(&witness.tenant)?;
            witness.note_result(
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
        match self.witness.close(survives).await {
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
        self.record(Verdict { task, evidence, is_synced: false }).await;
    }

    pub(super) async fn record(&mut self, verdict: Verdict) {
        let Verdict { mut task, evidence, .. } = verdict.clone();
        let mut changes = task.changes.take();
        if let Some(fleet) = self.engine.fleet.clone() {
            if !self.record_in_fleet(&fleet, verdict).await {
                return;
            }
        } else {
            let (saved, tenant) = (task.clone(), self.tenant.clone());
            let save = self.engine.persist(Survives::PowerLoss, move |tables| {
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
                let _ = self.engine.persist(Survives::PowerLoss, move |it| it.update(&saved)).await;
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
    async fn record_in_fleet(&mut self, fleet: &Arc<Fleet>, verdict: Verdict) -> bool {
        (self.job.verdict, self.job.placement) = (Some(verdict.clone().into()), None);
        // It is the fleet's record that counts. This one only spares a later daemon the task.
        let _ = self.save_job(Survives::DaemonsDeath).await;
        while !self.tenant.deleted.is_cancelled() {
            let error = match verdict.publish(fleet, &self.tenant).await {
                Ok(true) => return true,
                Ok(false) => {
                    tracing::warn!(
                        task = self.task.task,
                        "a result is dropped, as this host had lost the task"
                    );
                    let _ = remove_logs(&self.tenant.places, &self.task.task);
                    break;
                }
                Err(error) => error,
            };
            if self.ticket.take().is_some() {
                tracing::warn!(task = self.task.task, %error, "a result waits on disk");
                let mut paths = needs(&self.tenant, &verdict.task).logs;
                paths.push(self.tenant.places.logs());
                if crate::execution::sync_files(paths).await.is_ok() {
                    self.job.verdict = Some(Verdict { is_synced: true, ..verdict.clone() }.into());
                }
                if self.save_job(Survives::PowerLoss).await.is_ok() {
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
