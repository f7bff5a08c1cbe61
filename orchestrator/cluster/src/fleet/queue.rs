//! The fleet's task queue: any host can queue a task, and a host with room pulls it. A message only
//! says which task is next; a compare-and-swap of the record decides who runs it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hotcell_api::{Code, Result, RunState, Task};
use hotcell_engine::{Submitted, TaskJob};
use hotcell_fleet::Delivery;
use hotcell_guests::{Execution, Log, Ticket, places_taken};
use hotcell_records::Table;
use hotcell_sync::blocking;
use hotcell_tenant::{Load, Tenant};
use tokio::time::{sleep, timeout};

use super::outbox::Dependencies;
use super::row::{Row, TaskInfo, WorkInfo};
use super::work_index::IndexedWork;
use super::{Cluster, Fleet, token};

/// The redelivery delay, which lets a host that has the template and repository take the task.
const HAND_BACK_PAUSE: Duration = Duration::from_millis(50);
/// A host delays its pull by this much for each guest it runs, so that emptier hosts go first.
const COURTESY: Duration = Duration::from_millis(2);
const MAX_COURTESY: Duration = Duration::from_millis(20);
const LEAST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// How long a message waits for its record, which is written later and can be held up by an
/// election.
const RECORD_TIMEOUT: Duration = Duration::from_mins(1);

/// The first of a tenant's queued tasks that this host could run.
struct QueueHead {
    load: Load,
    revision: u64,
    seen_at: Instant,
}

/// What becomes of a message.
enum Answer {
    Taken,
    /// The task has finished, or was never recorded.
    Stale,
    Later(Duration),
    /// The task cannot start here now, and keeps its place in the queue.
    NoRoom,
}

impl Cluster {
    pub(super) async fn enqueue(
        &self,
        tenant: &Arc<Tenant>,
        mut job: TaskJob,
        idempotency: Option<(String, String)>,
    ) -> Result<Submitted> {
        tenant.require_open()?;
        let mut task = self.engine.tasks.new_task(&job)?;
        if let Some((key, _)) = &idempotency {
            // The id is derived from the key, so hosts that get the same request make the same
            // record.
            let id = self
                .engine
                .host
                .host_keys
                .ring()
                .blind_hash(serde_json::json!(["task", tenant.id, key]).to_string().as_bytes());
            task.task = format!("t{}", &id[..16]);
        }
        self.engine
            .guests
            .guests
            .new_recorder(tenant, &task.task, &job.plan)
            .require_no_secret_in(&job.command)?;
        let (load, places, limit) = (
            job.plan.load(&self.engine.guests.catalog, tenant)?,
            job.places,
            tenant.quota().queued,
        );
        self.engine.host.admission.require_possible(tenant, load)?;
        let taken = self.fleet.work_index.places(&tenant.id);
        let would_wait = taken > 0 || self.fleet.require_quota(tenant, load).is_err();
        if would_wait && taken + places > limit {
            return Err(places_taken(limit));
        }

        let post = TaskInfo {
            load,
            places,
            profile: task.profile,
            attempt: 1,
            receipt: None,
            is_cancelled: false,
        };
        let _uploading = self.fleet.begin_upload(&tenant.id).await?;
        let (trees, ticket) = tokio::join!(
            self.fleet.require_trees(tenant, job.plan.trees()),
            self.ticket_if_first(tenant, &job, &post)
        );
        let (mut row, ticket) = (Row::new(&tenant.id), trees.and(ticket)?);
        if ticket.is_some() {
            self.mark_as_own(&mut row, &mut task, &mut job);
        } else {
            self.fleet.queue.push(&token(&tenant.id), &task.task).await?;
        }
        row.set(&task, &job)?;
        (row.content.idempotency_key, row.content.request_hash) = idempotency.clone().unzip();
        (row.about.trees, row.about.post) = (job.plan.trees(), Some(WorkInfo::Task(post)));

        let _turn = self.fleet.locks.lock(&task.task).await;
        loop {
            let (known, replica) = self.fleet.row(Table::Task, &task.task).await?;
            // Another host created the record, or our write succeeded and its reply was lost.
            if known.is_some() {
                if let Some((key, hash)) = &idempotency
                    && let Some(task) = self.engine.tasks.earlier_task(tenant, key, hash).await?
                {
                    return Ok(Submitted { task, follower: None, is_replay: true });
                }
                break;
            } else if self
                .fleet
                .swap(Table::Task, &task.task, Some(row.clone()), replica.revision)
                .await?
            {
                if let Some(ticket) = ticket {
                    self.engine.tasks.take_up(tenant, (task.clone(), job), ticket, false);
                    self.fleet.work_index.touch(&task.task);
                }
                break;
            }
        }
        let stem = tenant.paths.logs_of(&task.task);
        Ok(Submitted { task: Execution::past(task, stem), follower: None, is_replay: false })
    }

    /// A task skips the queue if that is empty, and this host would be the first to pull it.
    async fn ticket_if_first(
        &self,
        tenant: &Arc<Tenant>,
        job: &TaskJob,
        task: &TaskInfo,
    ) -> Result<Option<Ticket>> {
        let is_first = || {
            let mut held = HashMap::<_, usize>::new();
            for holder in
                self.fleet.work_index.filter_map(|_, it| it.task().map(|_| it.holder.clone()))
            {
                *held.entry(holder).or_default() += 1;
            }
            let count = |host: &str| held.get(&Some(host.to_owned())).copied().unwrap_or(0);
            !held.contains_key(&None)
                && self.engine.host.admission.has_room(task.load)
                && self
                    .fleet
                    .members
                    .open_peers()
                    .iter()
                    .all(|(peer, _)| count(&self.fleet.host) <= count(&peer.name))
        };
        if self.fleet.members.is_drained(&self.fleet.host)
            || !is_first()
            || self.fleet.require_quota(tenant, task.load).is_err()
            || self.lacks_inputs(tenant, job).await?
        {
            return Ok(None);
        }
        let take = |_reserved| {
            is_first().then(|| self.engine.host.admission.requeue(tenant, task.load, 0))
        };
        match self.fleet.reserve(tenant, task.load).await.map(take) {
            Err(error) if error.code == Code::QuotaExceeded => Ok(None),
            ticket => ticket,
        }
    }

    fn mark_as_own(&self, row: &mut Row, task: &mut Task, job: &mut TaskJob) {
        job.claimed_in = Some(self.engine.host.host_boot.clone());
        (row.about.holder, task.host) =
            (Some(self.fleet.host.clone()), Some(self.fleet.host.clone()));
        (task.run.state, task.emulated) = (RunState::Running, self.engine.host.emulated);
    }

    pub(super) async fn pull_tasks(self) {
        let (mut pause, mut heads) = (LEAST_PAUSE, HashMap::new());
        while !self.engine.host.lifecycle.draining.is_cancelled() {
            match self.pull_one(&mut heads).await {
                Ok(true) => pause = LEAST_PAUSE,
                Ok(false) => {
                    let is_stirred =
                        timeout(pause, self.fleet.work_index.changed.notified()).await.is_ok();
                    pause = if is_stirred { LEAST_PAUSE } else { MAX_PAUSE.min(pause * 2) };
                }
                Err(error) => {
                    tracing::debug!(%error, "cannot pull a task");
                    sleep(MAX_PAUSE).await;
                }
            }
        }
    }

    /// Pulls one task, with tenants taking turns across the fleet. Returns whether the queue has
    /// advanced. `heads` maps the revision of each lane's first task to when this host first pulled
    /// for it.
    async fn pull_one(&self, heads: &mut HashMap<u64, Instant>) -> Result<bool> {
        let mut lanes = Vec::from_iter(self.lanes());
        heads.retain(|revision, _| lanes.iter().any(|lane| lane.1.revision == *revision));
        lanes
            .sort_by_key(|(tenant, lane)| (self.fleet.work_index.last_turn(tenant), lane.revision));
        let courtesy = MAX_COURTESY
            .min(COURTESY * self.engine.host.admission.running().sandboxes.min(100) as u32);
        for (id, lane) in lanes {
            let Some(tenant) = self.engine.guests.registry.with_id(&id) else { continue };
            if self.fleet.require_quota(&tenant, lane.load).is_err()
                || lane.seen_at.elapsed() < courtesy
            {
                continue;
            } else if !self.engine.host.admission.has_room(lane.load) {
                // No smaller task may overtake this one, or it might starve.
                return Ok(false);
            }
            let delivery = self.fleet.queue.pull(&token(&id)).await?;
            if heads.entry(lane.revision).or_insert_with(Instant::now).elapsed()
                > self.fleet.timeout
            {
                heads.remove(&lane.revision);
                push_again(&self.fleet, &id, if delivery.is_some() { 1 } else { usize::MAX })
                    .await?;
            }
            let Some(delivery) = delivery else { continue };
            match self.take_delivery(&tenant, &delivery).await {
                Ok(Answer::Taken) => {}
                Ok(Answer::Stale) => self.fleet.queue.finish(&delivery.receipt).await,
                Ok(Answer::Later(pause)) => {
                    self.fleet.queue.hand_back(&delivery.receipt, Some(pause)).await
                }
                Ok(Answer::NoRoom) => {
                    self.fleet.queue.hand_back(&delivery.receipt, None).await;
                    continue;
                }
                Err(error) if error.code == Code::Unavailable => {
                    self.fleet.queue.hand_back(&delivery.receipt, Some(HAND_BACK_PAUSE)).await;
                    return Err(error);
                }
                // An immediate redelivery would keep this task first, and block all others.
                Err(error) => {
                    tracing::error!(task = delivery.id, %error, "cannot take a queued task");
                    self.fleet.queue.hand_back(&delivery.receipt, Some(self.fleet.timeout)).await
                }
            }
            return Ok(true);
        }
        Ok(false)
    }

    fn lanes(&self) -> HashMap<String, QueueHead> {
        let mut lanes = HashMap::<_, QueueHead>::new();
        if self.fleet.members.is_drained(&self.fleet.host) || self.fleet.readiness().is_err() {
            return lanes;
        }
        let queued = self.fleet.work_index.filter_map(|_, it| {
            Some((it.queued()?.clone(), it.tenant.clone(), it.revision, it.seen_at))
        });
        let mut fits = HashMap::new();
        for (task, tenant, revision, seen_at) in queued {
            let could_run =
                *fits.entry((task.profile, task.load)).or_insert_with(|| self.could_run(&task));
            if could_run && lanes.get(&tenant).is_none_or(|first| revision < first.revision) {
                lanes.insert(tenant, QueueHead { load: task.load, revision, seen_at });
            }
        }
        lanes
    }

    fn could_run(&self, task: &TaskInfo) -> bool {
        self.engine.host.profiles.has(task.profile)
            && task.load.excess(self.engine.host.admission.capacity()).is_none()
    }

    async fn take_delivery(&self, tenant: &Arc<Tenant>, delivery: &Delivery) -> Result<Answer> {
        let Delivery { id, receipt, age, .. } = delivery;
        if self.fleet.work_index.get(id).is_none_or(|posted| posted.queued().is_none()) {
            self.fleet.rows.catch_up().await?;
        }
        let Some(posted) =
            self.fleet.work_index.get(id).filter(|posted| posted.tenant == tenant.id)
        else {
            // The record may have arrived since the work index was read.
            let row = self.fleet.row(Table::Task, id).await?.0;
            let may_come = row.map_or(*age < RECORD_TIMEOUT, |row| !row.content.finished);
            let pause = (*age / 2).clamp(LEAST_PAUSE, self.fleet.interval());
            return Ok(if may_come { Answer::Later(pause) } else { Answer::Stale });
        };
        // A host already holds the task: its lease was not renewed, or it was queued twice.
        let Some(task) = posted.queued() else { return Ok(Answer::Later(self.fleet.timeout)) };
        if !self.could_run(task) || self.is_better_elsewhere(tenant, delivery).await? {
            return Ok(Answer::Later(HAND_BACK_PAUSE));
        } else if self.fleet.require_quota(tenant, task.load).is_err()
            || !self.engine.host.admission.has_room(task.load)
        {
            return Ok(Answer::NoRoom);
        }
        let ticket = match self
            .fleet
            .reserve(tenant, task.load)
            .await
            .map(|_reserved| self.engine.host.admission.requeue(tenant, task.load, 0))
        {
            Err(error) if error.code == Code::QuotaExceeded => return Ok(Answer::NoRoom),
            ticket => ticket?,
        };
        let is_taken = self.claim(tenant, id, Some(receipt.clone()), ticket).await?;
        Ok(if is_taken { Answer::Taken } else { Answer::Later(HAND_BACK_PAUSE) })
    }

    /// Whether to leave a fresh task to other hosts, because this host would have to fetch its
    /// template or repository. Only a first delivery is passed up.
    async fn is_better_elsewhere(&self, tenant: &Arc<Tenant>, delivery: &Delivery) -> Result<bool> {
        if !delivery.is_first
            || delivery.age > MAX_PAUSE
            || self.fleet.members.open_peers().is_empty()
        {
            return Ok(false);
        }
        let job = self
            .fleet
            .row(Table::Task, &delivery.id)
            .await?
            .0
            .map(|row| row.job::<TaskJob>())
            .transpose()?;
        match job.flatten() {
            Some(job) => self.lacks_inputs(tenant, &job).await,
            None => Ok(false),
        }
    }

    async fn lacks_inputs(
        &self,
        tenant: &Arc<Tenant>,
        TaskJob { plan, .. }: &TaskJob,
    ) -> Result<bool> {
        let lacks_template =
            plan.find_template(&self.engine.guests.catalog, tenant).is_ok_and(|it| !it.is_here());
        let (tenant, trees) = (tenant.clone(), plan.trees());
        Ok(lacks_template || !blocking(move || Ok(tenant.store.missing(&trees)?)).await?.is_empty())
    }

    /// Claims a queued task and starts it here, unless another host is first. Without a `receipt`,
    /// the task is claimed only to cancel it.
    pub(super) async fn claim(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
        receipt: Option<String>,
        ticket: Ticket,
    ) -> Result<bool> {
        let (_turn, is_cancelled) = (self.fleet.locks.lock(id).await, receipt.is_none());
        let (Some(mut row), replica) = self.fleet.row(Table::Task, id).await? else {
            return Ok(false);
        };
        let (mut task, job) = (row.record::<Task>()?, row.job::<TaskJob>()?);
        // An earlier attempt may still be ending here.
        let is_free = replica.holder.is_none() && !self.engine.tasks.is_here(tenant, id);
        let (Some(mut job), Some(WorkInfo::Task(post)), true) = (job, &mut row.about.post, is_free)
        else {
            return Ok(false);
        };
        (post.receipt, post.is_cancelled) = (receipt, is_cancelled);
        self.mark_as_own(&mut row, &mut task, &mut job);
        row.set(&task, &job)?;
        if !self.fleet.swap(Table::Task, id, Some(row), replica.revision).await? {
            return Ok(false);
        }
        self.engine.tasks.take_up(tenant, (task, job), ticket, is_cancelled);
        self.fleet.work_index.touch(id);
        Ok(true)
    }
}

/// Queues up to `count` stuck tasks again, in case their messages were lost. A duplicate message
/// does no harm.
async fn push_again(fleet: &Fleet, tenant: &str, count: usize) -> Result<()> {
    let is_stuck = |it: &IndexedWork| {
        it.tenant == tenant && it.queued().is_some() && it.seen_at.elapsed() > fleet.timeout
    };
    let mut stuck =
        fleet.work_index.filter_map(|id, it| is_stuck(it).then(|| (it.revision, id.to_owned())));
    stuck.sort();
    for (_, id) in stuck.into_iter().take(count) {
        tracing::warn!(task = id, "its message does not come, and is sent again");
        fleet.queue.push(&token(tenant), &id).await?;
    }
    Ok(())
}

/// Lists the objects and files that a finished task refers to.
pub fn task_dependencies(tenant: &Tenant, task: &Task) -> Dependencies {
    let mut logs = Log::all_paths(&tenant.paths.logs_of(&task.task));
    logs.push(tenant.paths.ledger_of(&task.task));
    Dependencies {
        trees: task.trees_besides_result().collect(),
        result: task.result.map(|result| (result, task.base)),
        blobs: task.artifacts.iter().map(|artifact| artifact.digest).collect(),
        logs,
        is_final: true,
        ..Dependencies::default()
    }
}
