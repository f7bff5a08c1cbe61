//! How tasks reach the host that runs them, and how their results are recorded.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use hotcell_api::{Error, Result, Task};
use hotcell_guests::{Execution, Follower};
use hotcell_records::{Durability, Records};
use hotcell_sync::{KeyedGuard, blocking};
use hotcell_tenant::Tenant;

use super::job::{FinalResult, TaskJob};
use super::{Submitted, Tasks};
use crate::log_journal;

/// A task that has been validated, but not yet recorded.
pub struct NewTask {
    pub job: TaskJob,
    /// The idempotency key, and the hash of the request.
    pub idempotency: Option<(String, String)>,
    /// Keeps other requests with this idempotency key waiting until it is dropped.
    pub deduplicating: Option<KeyedGuard>,
    pub accepted: Instant,
    /// Whether the client follows the task, and cancels it by disconnecting.
    pub attach: bool,
}

/// What has become of a task's result.
pub enum Recorded {
    /// The result is durably recorded.
    Yes,
    /// Another host has taken the task over, so that host's result stands.
    Superseded,
    /// The result cannot be recorded now, and must wait on this host's disk.
    Deferred(Error),
    /// The result can never be recorded.
    Failed(Error),
}

#[async_trait]
pub trait TaskQueue: Send + Sync {
    /// Records the task, and sees to it that some host runs it.
    async fn submit(
        &self,
        tasks: &Arc<Tasks>,
        tenant: &Arc<Tenant>,
        new: NewTask,
    ) -> Result<Submitted>;

    /// Returns a follower that cancels the task when dropped, or `None` if the task may run on
    /// another host.
    fn attach(&self, task: &Arc<Execution<Task>>) -> Option<Follower<Task>>;

    /// The ids of the tenant's unfinished tasks, given those that are on this host.
    fn unfinished(&self, tenant: &Tenant, here: Vec<String>) -> Vec<String>;

    /// Returns once no other host has the task queued or running.
    async fn await_end(&self, tenant: &Tenant, id: &str);

    /// Keeps a task that runs here from starting again elsewhere.
    async fn note_cancellation(&self, id: &str) -> Result<()>;

    /// Records `result` with its logs. `running` is this host's record and job from before the task ended.
    async fn record_result(
        &self,
        tenant: &Arc<Tenant>,
        running: (&Task, &TaskJob),
        result: &FinalResult,
    ) -> Recorded;
}

/// The queue of a standalone host, which runs every task and records results in its database.
pub struct LocalQueue(pub Records);

#[async_trait]
impl TaskQueue for LocalQueue {
    async fn submit(
        &self,
        tasks: &Arc<Tasks>,
        tenant: &Arc<Tenant>,
        new: NewTask,
    ) -> Result<Submitted> {
        let NewTask { job, idempotency, deduplicating: _deduplicating, accepted, attach } = new;
        let runner = tasks.register(tenant, job, idempotency, accepted).await?;
        let task = runner.execution.clone();
        let follower = if attach { self.attach(&task) } else { None };
        runner.start();
        Ok(Submitted { task, follower, is_replay: false })
    }

    fn attach(&self, task: &Arc<Execution<Task>>) -> Option<Follower<Task>> {
        let mut follower = task.follow([0, 0], true);
        follower.cancel_on_drop(true);
        Some(follower)
    }

    fn unfinished(&self, _: &Tenant, here: Vec<String>) -> Vec<String> {
        here
    }

    async fn await_end(&self, _: &Tenant, _: &str) {}

    async fn note_cancellation(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn record_result(
        &self,
        tenant: &Arc<Tenant>,
        _: (&Task, &TaskJob),
        result: &FinalResult,
    ) -> Recorded {
        let (task, receipt) =
            (Task { changes: None, ..result.task.clone() }, result.evidence.clone());
        let (tenant, owner, id) = (tenant.clone(), tenant.clone(), task.task.clone());
        let logs = match blocking(move || log_journal::sync_or_read(&owner.paths, &id)).await {
            Ok(logs) => logs,
            Err(error) => return Recorded::Failed(error),
        };
        let saved = self.0.persist(Durability::PowerLoss, move |tables| {
            tables.update(&task)?;
            tenant.count_bytes(tables.note_task_finished(&tenant.id, &task)?);
            for (name, content) in &logs {
                tables.journal_file(&tenant.id, &task.task, name, content)?;
            }
            receipt.iter().try_for_each(|receipt| {
                tables.insert(&tenant.id, receipt, &()).map(|bytes| tenant.count_bytes(bytes))
            })
        });
        saved.await.map_or_else(Recorded::Failed, |()| Recorded::Yes)
    }
}
