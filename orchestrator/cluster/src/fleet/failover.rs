//! Locates a fleet's tasks, records one result for each, and fails them over when a host is lost.

use std::sync::Arc;

use hotcell_api::{Code, Outcome, Result, RunState, Task};
use hotcell_engine::{Engine, FinalResult, TaskJob};
use hotcell_records::Table;
use hotcell_tenant::{Load, Tenant};
use tokio::sync::watch;

use super::membership::Peer;
use super::queue::task_dependencies;
use super::row::{TaskInfo, WorkInfo};
use super::work_index::IndexedWork;
use super::{Cluster, Fleet, skip_unless_outage, token};

/// Follows an unfinished task from host to host.
pub struct TaskWatcher {
    engine: Arc<Engine>,
    fleet: Arc<Fleet>,
    tenant: Arc<Tenant>,
    id: String,
    posted: watch::Receiver<IndexedWork>,
}

pub enum TaskLocation {
    Queued,
    /// The task runs on this host, or has finished and any host can answer for it.
    Here,
    /// The task runs on that peer, or has just finished there.
    At(Peer),
    /// The task is about to start, or its host is lost.
    Unassigned,
}

impl TaskWatcher {
    pub fn location(&mut self) -> TaskLocation {
        let IndexedWork { holder, is_over, .. } = self.posted.borrow_and_update().clone();
        match holder.as_ref().and_then(|holder| self.fleet.members.peer(holder)) {
            Some(peer) => TaskLocation::At(peer),
            None if is_over => TaskLocation::Here,
            None if holder.is_none() => TaskLocation::Queued,
            None if holder.as_ref() == Some(&self.fleet.host)
                && self.engine.tasks.is_here(&self.tenant, &self.id) =>
            {
                TaskLocation::Here
            }
            None => TaskLocation::Unassigned,
        }
    }

    pub fn attempt(&self) -> u32 {
        self.posted.borrow().task().map_or(1, |task| task.attempt)
    }

    pub fn is_over(&self) -> bool {
        self.posted.borrow().is_over
    }

    /// Waits until the task's location may have changed.
    pub async fn changed(&mut self) {
        // A lost host can return without any record changing, so this also wakes periodically.
        let _ = tokio::time::timeout(self.fleet.interval(), self.posted.changed()).await;
    }

    /// Resolves when the task leaves its current host or attempt. It is safe to cancel.
    pub fn taken_away(&self) -> impl Future<Output = ()> + Send + use<> {
        let (mut posted, attempt) = (self.posted.clone(), self.attempt());
        let holder = posted.borrow().holder.clone();
        async move {
            let has_moved = |it: &IndexedWork| {
                it.holder != holder || it.task().is_some_and(|it| it.attempt != attempt)
            };
            if posted.wait_for(has_moved).await.is_err() {
                std::future::pending().await
            }
        }
    }
}

impl Cluster {
    /// Returns `None` unless `id` is an unfinished task of this tenant.
    pub fn watch_task(&self, tenant: &Arc<Tenant>, id: &str) -> Option<TaskWatcher> {
        let posted = self.fleet.work_index.watch(id)?;
        let is_it = posted.borrow().tenant == tenant.id && posted.borrow().task().is_some();
        is_it.then(|| TaskWatcher {
            engine: self.engine.clone(),
            fleet: self.fleet.clone(),
            tenant: tenant.clone(),
            id: id.into(),
            posted,
        })
    }

    /// Cancels a task that is queued. Returns false if a host has taken it meanwhile.
    pub async fn withdraw(&self, TaskWatcher { tenant, id, .. }: &TaskWatcher) -> Result<bool> {
        let (cluster, owner, id) = (self.clone(), tenant.clone(), id.clone());
        tenant
            .run_detached(async move {
                let ticket = cluster.engine.host.admission.occupy(&owner, Load::default());
                cluster.claim(&owner, &id, None, ticket).await
            })
            .await
    }

    /// Renews the queue leases of this host's tasks, and fails over abandoned tasks.
    pub(crate) async fn tend_tasks(&self) -> Result<()> {
        let is_own = |it: &IndexedWork| it.holder.as_ref() == Some(&self.fleet.host);
        for receipt in self
            .fleet
            .work_index
            .filter_map(|_, it| it.task().filter(|_| is_own(it))?.receipt.clone())
        {
            self.fleet.queue.keep(&receipt).await;
        }
        let held = self.fleet.work_index.filter_map(|id, it| {
            it.task().and(it.holder.clone()).map(|by| (id.to_owned(), it.tenant.clone(), by))
        });
        let mut has_caught_up = false;
        for (id, tenant, holder) in held {
            let Some(tenant) = self.engine.guests.registry.with_id(&tenant) else { continue };
            if !self.is_abandoned(&tenant, &id, &holder) {
                continue;
            } else if !std::mem::replace(&mut has_caught_up, true) {
                tokio::try_join!(self.fleet.hosts.catch_up(), self.fleet.rows.catch_up())?;
            }
            skip_unless_outage(&id, self.rescue(&tenant, &id).await)?;
        }
        Ok(())
    }

    fn is_abandoned(&self, tenant: &Tenant, id: &str, holder: &str) -> bool {
        match holder == self.fleet.host {
            // A draining daemon may drop a task whose result is on disk. That task is not
            // abandoned.
            true => {
                !self.engine.host.lifecycle.draining.is_cancelled()
                    && !self.engine.tasks.is_here(tenant, id)
            }
            false => self.fleet.members.is_leader() && !self.fleet.members.is_alive(holder),
        }
    }

    /// Requeues or ends an abandoned task. Its former host can then no longer record a result.
    async fn rescue(&self, tenant: &Tenant, id: &str) -> Result<()> {
        let _turn = self.fleet.locks.lock(id).await;
        let (Some(mut row), replica) = self.fleet.row(Table::Task, id).await? else {
            return Ok(());
        };
        let holder = row.about.holder.take().filter(|holder| self.is_abandoned(tenant, id, holder));
        let (Some(holder), Some(job), Some(WorkInfo::Task(mut post))) =
            (holder, row.job::<TaskJob>()?, row.about.post.take())
        else {
            return Ok(());
        };
        // The record may hold the lost attempt's progress, so it is rebuilt from the job.
        let (lost, receipt) = (row.record::<Task>()?, post.receipt.take());
        let mut task = Task {
            task: lost.task,
            host: lost.host,
            attempt: lost.attempt,
            ..self.engine.tasks.new_task(&job)?
        };
        task.run.created_at = lost.run.created_at;
        task.run.notices =
            lost.run.notices.into_iter().take(lost.attempt.saturating_sub(1) as usize).collect();
        let may_retry = task.attempt <= u32::from(job.retries) && !post.is_cancelled;
        if may_retry {
            task.run
                .notices
                .push(format!("the host {holder} was lost during attempt {}", task.attempt));
            (task.run.state, task.host, task.attempt) = (RunState::Queued, None, task.attempt + 1);
            row.about.post = Some(WorkInfo::Task(TaskInfo { attempt: task.attempt, ..post }));
        } else if post.is_cancelled {
            task.run.notices.push(format!("its host {holder} was lost, and with it the diff"));
            task.run.end_as(Outcome::Cancelled);
            task.run.mark_finished();
        } else {
            task.run.fail(Code::HostLost.because(format!(
                "its host {holder} was lost, and {}",
                match job.retries {
                    0 if task.run.stdin => "its input cannot be sent again; run it again",
                    0 => "it may have had effects; run it again, or allow that with --retries",
                    _ => "it has no retry left; run it again",
                }
            )));
            task.run.mark_finished();
        }
        row.set(
            &task,
            &TaskJob {
                placement: None,
                clean_room: None,
                final_result: None,
                claimed_in: None,
                ..job
            },
        )?;
        if !self.fleet.swap(Table::Task, id, Some(row), replica.revision).await? {
            return Ok(());
        }
        tracing::warn!(
            task = id,
            host = holder,
            is_queued_again = may_retry,
            "a task has lost its host"
        );
        match (receipt, may_retry) {
            (Some(receipt), true) => self.fleet.queue.hand_back(&receipt, None).await,
            (Some(receipt), false) => self.fleet.queue.finish(&receipt).await,
            (None, true) => self.fleet.queue.push(&token(&tenant.id), id).await?,
            (None, false) => {}
        }
        Ok(())
    }
}

/// Marks a task of this host as cancelled in the fleet's record, so that it is never retried.
pub(super) async fn note_cancellation(fleet: &Arc<Fleet>, id: &str) -> Result<()> {
    loop {
        let (Some(mut row), replica) = fleet.row(Table::Task, id).await? else { return Ok(()) };
        match &mut row.about.post {
            Some(WorkInfo::Task(post))
                if !post.is_cancelled && replica.holder.as_ref() == Some(&fleet.host) =>
            {
                post.is_cancelled = true;
            }
            _ => return Ok(()),
        }
        fleet.swap(Table::Task, id, Some(row), replica.revision).await?;
    }
}

/// Publishes a task's result. Returns false if this host no longer holds the task.
pub(super) async fn publish_result(
    result: &FinalResult,
    fleet: &Arc<Fleet>,
    tenant: &Arc<Tenant>,
) -> Result<bool> {
    let (id, task) = (&result.task.task, Task { changes: None, ..result.task.clone() });
    loop {
        let (row, replica) = fleet.row(Table::Task, id).await?;
        let Some(mut row) = row.filter(|row| row.about.holder.as_ref() == Some(&fleet.host)) else {
            return Ok(false);
        };
        // An earlier attempt to publish has succeeded after all.
        let Some(WorkInfo::Task(TaskInfo { receipt, .. })) = row.about.post.clone() else {
            return Ok(true);
        };
        row.set(&task, &())?;
        row.content.evidence = result.evidence.as_ref().map(serde_json::to_string).transpose()?;
        let _uploading =
            fleet.upload_dependencies(tenant, &mut row, task_dependencies(tenant, &task)).await?;
        if fleet.swap(Table::Task, id, Some(row), replica.revision).await? {
            if let Some(receipt) = receipt {
                fleet.queue.finish(&receipt).await;
            }
            return Ok(true);
        }
    }
}
