//! Lets guests start as quotas and the host allow, and refuses what the queue cannot hold.

mod queue;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use hotcell_api::{Code, Error, Result, Usage};
use hotcell_home::{Disk, config};
use hotcell_locks::{Lock, MeteredMutex};
use hotcell_runtime::host;
use hotcell_tenant::{Load, Tenant};
use prometheus::Counter;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use self::queue::{Queue, TicketId};
use crate::host_size::guest_limits;

pub struct Admission {
    state: MeteredMutex<State>,
    max_places: u64,
    disk: Arc<Disk>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    queue: Queue,
    last_ticket: TicketId,
    waiting: HashMap<TicketId, CancellationToken>,
    /// The tenants whose demand has changed since [`Admission::changed_tenants`] last returned.
    changed: HashSet<String>,
}

/// Holds a place in the queue and, once admitted, capacity on the host. Dropping it frees either.
pub struct Ticket {
    admission: Arc<Admission>,
    tenant: String,
    id: TicketId,
    load: Load,
    admitted: CancellationToken,
    running_since: Option<Instant>,
    guest_seconds: Counter,
}

impl Admission {
    pub fn new(config: &config::Host, disk: Arc<Disk>) -> Arc<Self> {
        let (sandboxes, memory_bytes) = guest_limits(config);
        let mut state = State::default();
        state.queue.limit = Load { sandboxes, vcpus: u64::MAX, memory_bytes };
        Arc::new(Self {
            state: MeteredMutex::new(Lock::Admission, state),
            max_places: config.queued,
            disk,
            changed: Notify::new(),
        })
    }

    /// Fails if a guest of this size exceeds the tenant's quota or the host's capacity by itself.
    pub fn require_possible(&self, tenant: &Tenant, load: Load) -> Result<()> {
        if let Some((part, limit)) = load.excess(Load::allowed_by(&tenant.quota())) {
            return Err(Code::LimitExceeded.because(format!(
                "one guest of this size passes the tenant's quota of {limit} {part}; ask its operator for more"
            )));
        }
        if load.excess(self.capacity()).is_some() {
            let advice =
                "one guest of this size needs more than host.memory; choose a smaller template";
            return Err(Code::LimitExceeded.because(advice));
        }
        Ok(())
    }

    /// Joins the queue, unless it is full or the guest could never run.
    pub fn request(self: &Arc<Self>, tenant: &Tenant, load: Load, places: u64) -> Result<Ticket> {
        self.require_possible(tenant, load)?;
        let (quota, mut state) = (tenant.quota(), self.state.lock());
        let ticket = self.join(&mut state, tenant, load, places);
        let (all, own) = (state.queue.places, state.queue.lane(&tenant.id).places);
        drop(state);
        if ticket.admitted.is_cancelled() {
            Ok(ticket)
        } else if own > quota.queued {
            Err(places_taken(quota.queued))
        // A tenant with nothing in the queue always gets a place, so floods lock nobody out.
        } else if all > self.max_places && own > places {
            Err(Code::Busy.because("the queue is full (host.queued); try again later"))
        } else {
            Ok(ticket)
        }
    }

    /// Joins the queue, but fails instead of waiting if the tenant's quota is used up.
    pub async fn ticket_within_quota(
        self: &Arc<Self>,
        tenant: &Tenant,
        load: Load,
    ) -> Result<Ticket> {
        self.require_quota(tenant, load)?;
        let _reserved = tenant.quotas().reserve(tenant, load).await?;
        self.request(tenant, load, 1)
    }

    /// Queues work that an earlier daemon or another host accepted, ignoring the queue's limits.
    pub fn requeue(self: &Arc<Self>, tenant: &Tenant, load: Load, places: u64) -> Ticket {
        self.join(&mut self.state.lock(), tenant, load, places)
    }

    /// Returns an admitted ticket for a guest that is already running.
    pub fn occupy(self: &Arc<Self>, tenant: &Tenant, load: Load) -> Ticket {
        let mut state = self.state.lock();
        state.queue.occupy(&tenant.id, load);
        self.mark_changed(&mut state, &tenant.id);
        let mut ticket = self.ticket(&mut state, tenant, load);
        ticket.running_since = Some(Instant::now());
        ticket.admitted.cancel();
        ticket
    }

    /// Fails if the tenant's own guests leave no room for this one.
    pub fn require_quota(&self, tenant: &Tenant, load: Load) -> Result<()> {
        let running = self.state.lock().queue.lane(&tenant.id).running;
        require_within_quota(tenant, running, load)
    }

    /// Returns whether the host could start such a guest at once. Quotas are not checked.
    pub fn has_room(&self, load: Load) -> bool {
        let state = self.state.lock();
        state.waiting.is_empty()
            && state.queue.running.takes(load, state.queue.limit)
            && self.host_has_room(load)
    }

    pub fn running(&self) -> Load {
        self.state.lock().queue.running
    }

    pub fn demand(&self, tenant: &str) -> Load {
        self.state.lock().queue.lanes.get(tenant).map(|lane| lane.demand()).unwrap_or_default()
    }

    pub fn note_change(&self, tenant: &str) {
        self.mark_changed(&mut self.state.lock(), tenant);
    }

    /// Waits until the demand of some tenants has changed, and returns their ids.
    pub async fn changed_tenants(&self) -> HashSet<String> {
        self.changed.notified().await;
        std::mem::take(&mut self.state.lock().changed)
    }

    /// Returns the tenant's usage. In a fleet, this covers all hosts.
    pub fn usage(&self, tenant: &Tenant) -> Usage {
        let of_lane =
            self.state.lock().queue.lanes.get(&tenant.id).map(|it| (it.running, it.places));
        let (Load { sandboxes, vcpus, memory_bytes }, queued) = of_lane.unwrap_or_default();
        let own =
            Usage { sandboxes, vcpus, memory_bytes, queued, stored_bytes: tenant.stored_bytes() };
        tenant.quotas().usage(&tenant.id, own)
    }

    pub fn capacity(&self) -> Load {
        self.state.lock().queue.limit
    }

    pub fn note_quota(&self, tenant: &Tenant) {
        self.state.lock().queue.lane(&tenant.id).limit = Load::allowed_by(&tenant.quota());
        self.look_again();
    }

    pub fn forget(&self, tenant: &Tenant) {
        let mut state = self.state.lock();
        state.queue.lanes.remove(&tenant.id);
        state.changed.remove(&tenant.id);
    }

    /// Admits the waiters that fit now. Call this regularly, because other programs can free memory
    /// and disk too.
    pub fn look_again(&self) {
        self.start_waiters(&mut self.state.lock());
    }

    fn join(
        self: &Arc<Self>,
        state: &mut State,
        tenant: &Tenant,
        load: Load,
        places: u64,
    ) -> Ticket {
        let ticket = self.ticket(state, tenant, load);
        state.queue.lane(&tenant.id).limit = Load::allowed_by(&tenant.quota());
        state.queue.join(&tenant.id, ticket.id, load, places);
        state.waiting.insert(ticket.id, ticket.admitted.clone());
        self.start_waiters(state);
        ticket
    }

    fn ticket(self: &Arc<Self>, state: &mut State, tenant: &Tenant, load: Load) -> Ticket {
        state.last_ticket += 1;
        Ticket {
            admission: self.clone(),
            tenant: tenant.id.clone(),
            id: state.last_ticket,
            load,
            admitted: CancellationToken::new(),
            running_since: None,
            guest_seconds: tenant.metrics.guest_seconds.clone(),
        }
    }

    fn mark_changed(&self, state: &mut State, tenant: &str) {
        state.changed.insert(tenant.into());
        self.changed.notify_one();
    }

    fn host_has_room(&self, more: Load) -> bool {
        host::available_memory_bytes().is_none_or(|available| available >= more.memory_bytes)
            && self.disk.has_room()
    }

    fn start_waiters(&self, state: &mut State) {
        while let Some(ticket) = state.queue.start_next(|more| self.host_has_room(more)) {
            state.waiting.remove(&ticket).inspect(CancellationToken::cancel);
        }
    }
}

/// Fails if the guests that are `running` leave no room for one more.
pub fn require_within_quota(tenant: &Tenant, running: Load, more: Load) -> Result<()> {
    match running.plus(more).excess(Load::allowed_by(&tenant.quota())) {
        Some((part, limit)) if running.sandboxes > 0 => Err(Code::QuotaExceeded.because(format!(
            "this would pass the tenant's quota of {limit} {part}, which sets its maximum number of concurrent sandboxes; remove a sandbox, or wait for a task"
        ))),
        _ => Ok(()),
    }
}

pub fn places_taken(limit: u64) -> Error {
    Code::Busy
        .because(format!("the tenant's {limit} places in the queue are taken; try again later"))
}

impl Ticket {
    /// Waits until the guest may start. This is cancel safe.
    pub async fn admitted(&mut self) {
        self.admitted.cancelled().await;
        self.running_since.get_or_insert_with(Instant::now);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.guest_seconds
            .inc_by(self.running_since.map_or(0.0, |since| since.elapsed().as_secs_f64()));
        let mut state = self.admission.state.lock();
        state.waiting.remove(&self.id);
        state.queue.leave(&self.tenant, self.id, self.load);
        self.admission.start_waiters(&mut state);
        self.admission.mark_changed(&mut state, &self.tenant);
    }
}
