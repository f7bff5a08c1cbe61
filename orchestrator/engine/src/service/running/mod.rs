//! One service on this host: its instances, and the requests that wait for one.

mod keyed;
mod unkeyed;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hotcell_api::{Code, Error, Instance, Result, Scaling, ServiceMode};
use hotcell_guests::{PoolHold, StartingTask};
use hotcell_records::ServiceRecord;
use hotcell_sync::{KeyedMutex, lock};
use hotcell_tenant::Tenant;
use serde_json::json;
use tokio::io::DuplexStream;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::revision::{Launcher, Revision};
use super::scaler::Scaler;
use crate::sandbox::{InstanceHandle, InstanceUse, is_same};

/// Not every change of an instance wakes the requests that wait, so they look again this often.
const LOOK_AGAIN: Duration = Duration::from_millis(50);
/// After a start has failed, the next waits this long.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// On a host with no core to spare, refills wait at most this long for an instance's first reply.
const FIRST_REPLY_TIME: Duration = Duration::from_secs(1);

pub struct RunningService {
    pub tenant: Arc<Tenant>,
    pub id: String,
    launcher: Arc<Launcher>,
    state: Mutex<State>,
    /// The queue of each key, by its hash, or of the whole service. Its first request holds the lock.
    queues: KeyedMutex,
    changed: Notify,
}

struct State {
    record: Arc<ServiceRecord>,
    is_removed: bool,
    /// The instances that are in use or may be soon, by their ids.
    slots: HashMap<String, Slot>,
    /// The ids of those that have a key, by its hash.
    keys: HashMap<String, String>,
    waiting: u32,
    starting: u32,
    ending: u32,
    last_ended_at: Option<Instant>,
    scaler: Scaler,
    failure: Option<(Error, Instant)>,
    /// The revision whose pool is held, or is about to be.
    pool: Option<(u32, Option<PoolHold>)>,
}

struct Slot {
    instance: InstanceHandle,
    in_flight: u32,
    /// It gets no further request, and ends after its last.
    is_closing: bool,
    /// Held until the request that it was started for has ended.
    core: Option<StartingTask>,
}

/// A request's hold on an instance.
pub struct Admitted {
    service: Arc<RunningService>,
    instance: InstanceHandle,
    in_use: Option<InstanceUse>,
}

/// A request's place among those that wait.
struct Waiting<'a>(&'a RunningService);

fn mode_has_changed() -> Error {
    Code::Conflict.because("the service has just changed its mode; try again")
}

impl State {
    fn scaling(&self) -> Scaling {
        self.record.revisions.first().map(|it| it.scaling.clone()).unwrap_or_default()
    }

    fn revision(&self) -> u32 {
        self.record.revisions.first().map_or(0, |it| it.revision)
    }

    fn insert(&mut self, instance: InstanceHandle) {
        let id = instance.id().to_owned();
        self.keys.extend(instance.about.key_hash.clone().map(|hash| (hash, id.clone())));
        self.slots.entry(id).or_insert(Slot {
            instance,
            in_flight: 0,
            is_closing: false,
            core: None,
        });
    }

    fn is_outdated(&self, about: &Instance) -> bool {
        match about.key_hash {
            _ if self.is_removed => true,
            Some(_) => about.revision < self.record.keys_since,
            None => about.revision < self.revision() || self.scaling().mode == ServiceMode::Key,
        }
    }

    fn recent_failure(&self) -> Option<&Error> {
        self.failure.as_ref().filter(|(_, at)| at.elapsed() < RETRY_PAUSE).map(|(error, _)| error)
    }
}

impl RunningService {
    pub(super) fn new(
        launcher: &Arc<Launcher>,
        tenant: Arc<Tenant>,
        record: ServiceRecord,
    ) -> Arc<Self> {
        let (id, (slots, keys, scaler)) = (record.id.clone(), Default::default());
        let state = State {
            record: record.into(),
            is_removed: false,
            slots,
            keys,
            waiting: 0,
            starting: 0,
            ending: 0,
            last_ended_at: None,
            scaler,
            failure: None,
            pool: None,
        };
        Arc::new(Self {
            tenant,
            id,
            launcher: launcher.clone(),
            state: Mutex::new(state),
            queues: KeyedMutex::default(),
            changed: Notify::new(),
        })
    }

    pub(super) fn record(&self) -> Arc<ServiceRecord> {
        lock(&self.state).record.clone()
    }

    pub fn scaling(&self) -> Scaling {
        lock(&self.state).scaling()
    }

    pub(super) fn token(&self) -> String {
        self.launcher.sandboxes.token(&json!(["service", self.id, self.record().token_salt]))
    }

    pub fn lets_in(&self, token: Option<&str>) -> bool {
        self.record().public
            || token.is_some_and(|it| is_same(self.token().as_bytes(), it.as_bytes()))
    }

    /// Returns the requests in flight, those that wait, and why the last start has failed.
    pub(super) fn load(&self) -> (u32, u32, Option<Error>) {
        let state = lock(&self.state);
        let in_flight = state.slots.values().map(|slot| slot.in_flight).sum();
        (in_flight, state.waiting, state.failure.as_ref().map(|(error, _)| error.clone()))
    }

    pub(super) fn has_slot(&self, sandbox: &str) -> bool {
        lock(&self.state).slots.contains_key(sandbox)
    }

    pub(super) fn update(&self, record: ServiceRecord) {
        let mut state = lock(&self.state);
        (state.record, state.failure) = (record.into(), None);
        self.changed.notify_waiters();
    }

    /// Ends every instance that is in use, without waiting for its requests.
    pub(super) fn close(self: &Arc<Self>) {
        lock(&self.state).is_removed = true;
        self.tend();
    }

    /// Takes in an instance without a key that runs already.
    pub(super) fn adopt(&self, instance: InstanceHandle) {
        let mut state = lock(&self.state);
        state.insert(instance);
        let count =
            state.slots.values().filter(|slot| !state.is_outdated(&slot.instance.about)).count();
        state.scaler.note_need(count.max(1) as u32, Instant::now());
    }

    /// Waits for an instance that can answer a request. The mode `key` needs the request's key.
    pub async fn admit(self: &Arc<Self>, key: Option<&str>, limit: Duration) -> Result<Admitted> {
        if self.launcher.lifecycle.draining.is_cancelled() {
            return Err(Error::stopping());
        }
        let admitted = timeout(limit, async {
            match key {
                Some(key) => self.admit_by_key(key).await,
                None => self.admit_to_any().await,
            }
        });
        admitted.await.map_err(|_| {
            let limit = humantime::format_duration(Duration::from_millis(self.scaling().queue_timeout_ms));
            Code::Unavailable.because(format!("no instance of the service was free within its queue_timeout of {limit}; try again later"))
        })?
    }

    fn join_queue(&self) -> Result<Waiting<'_>> {
        let mut state = lock(&self.state);
        let most = state.scaling().max_waiting;
        if state.waiting >= most {
            return Err(Code::Unavailable.because(format!(
                "{most} requests wait for the service, which is its max_waiting; try again later"
            )));
        }
        state.waiting += 1;
        Ok(Waiting(self))
    }

    /// Calls `look` after each change, until it has an answer.
    async fn until<T>(&self, mut look: impl FnMut(&mut State) -> Option<Result<T>>) -> Result<T> {
        loop {
            let changed = self.changed.notified();
            {
                let mut state = lock(&self.state);
                if state.is_removed {
                    return Err(Code::NotFound.because("the service has been removed"));
                } else if let Some(answer) = look(&mut state) {
                    return answer;
                }
            }
            let _ = timeout(LOOK_AGAIN, changed).await;
        }
    }

    /// Waits until an instance has ended after `since`. Returns false if none is on its way out.
    pub(super) async fn makes_room(&self, since: Instant) -> bool {
        let has_made = self.until(|state| {
            let has_ended = state.last_ended_at.is_some_and(|at| at > since);
            let will_end = state.ending > 0 || state.slots.values().any(|slot| slot.is_closing);
            (has_ended || !will_end).then_some(Ok(has_ended))
        });
        has_made.await.unwrap_or(false)
    }

    fn occupy(self: &Arc<Self>, slot: &mut Slot) -> Admitted {
        slot.in_flight += 1;
        Admitted { service: self.clone(), instance: slot.instance.clone(), in_use: None }
    }

    /// Starts and ends instances as the requests and the revision demand. Call it regularly.
    pub(super) fn tend(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        let ids = Vec::from_iter(state.slots.keys().cloned());
        ids.iter().for_each(|id| self.tend_slot(&mut state, id));
        if !self.launcher.lifecycle.draining.is_cancelled() {
            self.scale(&mut state);
            self.hold_pool(&mut state);
        }
        self.changed.notify_waiters();
    }

    fn tend_slot(self: &Arc<Self>, state: &mut State, id: &str) {
        let Some(Slot { instance, in_flight, is_closing, .. }) = state.slots.get(id) else {
            return;
        };
        let (instance, is_used) = (instance.clone(), *in_flight > 0 && !state.is_removed);
        let (has_key, is_paused) = (instance.about.key_hash.is_some(), instance.is_paused());
        // A new instance starts sooner than a paused one resumes, and one without a key has no state.
        let is_spent = *is_closing || state.is_outdated(&instance.about) || (is_paused && !has_key);
        if is_used {
            state.slots.entry(id.into()).and_modify(|slot| slot.is_closing = is_spent);
            if is_paused {
                // Its owner has paused it in the middle of a request.
                tokio::spawn(timeout(RETRY_PAUSE, async move { instance.wake().await.map(drop) }));
            }
        } else if is_spent || is_paused || instance.is_ending() {
            state.slots.remove(id);
            if let Some(hash) = instance
                .about
                .key_hash
                .as_ref()
                .filter(|it| state.keys.get(*it).is_some_and(|it| it == id))
            {
                state.keys.remove(hash);
            }
            if is_spent && !instance.is_ending() {
                state.ending += 1;
                let service = self.clone();
                self.tenant.spawn(async move {
                    service.launcher.retire(&instance).await;
                    let mut state = lock(&service.state);
                    (state.ending, state.last_ended_at) = (state.ending - 1, Some(Instant::now()));
                    service.changed.notify_waiters();
                });
            }
        }
    }

    fn is_home(&self) -> bool {
        self.launcher.replication.is_home_of(&self.id)
    }

    fn hold_pool(self: &Arc<Self>, state: &mut State) {
        let revision = state.revision();
        if state.is_removed || (state.scaling().mode == ServiceMode::Shared && !self.is_home()) {
            state.pool = None;
        } else if state.pool.as_ref().is_none_or(|(held, _)| *held != revision) {
            let (earlier, service, record) =
                (state.pool.replace((revision, None)), self.clone(), state.record.clone());
            self.launcher.lifecycle.spawn_until_halted(async move {
                let hold = async {
                    let Revision { request, .. } =
                        Revision::of(&service.tenant, &record, revision)?;
                    service.launcher.hold_pool(&service.tenant, &request).await
                };
                let hold = hold.await;
                drop(earlier);
                if hold.is_err() {
                    tokio::time::sleep(30 * RETRY_PAUSE).await;
                }
                let mut state = lock(&service.state);
                if state.pool.take_if(|(held, _)| *held == revision).is_some() {
                    state.pool = hold.ok().map(|hold| (revision, Some(hold)));
                }
            });
        }
    }

    /// Starts an instance of the present revision. The caller has counted it as `starting`.
    async fn start(&self, key: (Option<&str>, Option<String>)) -> Result<InstanceHandle> {
        let is_awaited = lock(&self.state).waiting > 0;
        let core =
            is_awaited.then(|| self.launcher.pools.spare_cores.take_one_for(FIRST_REPLY_TIME));
        let started = async {
            let (record, number) = {
                let state = lock(&self.state);
                (state.record.clone(), state.revision())
            };
            let revision = Revision::of(&self.tenant, &record, number)?;
            self.launcher.start(&self.tenant, (&record, &revision), key).await
        };
        let (started, mut state) = (started.await, lock(&self.state));
        state.starting -= 1;
        state.failure = started.as_ref().err().map(|error| (error.clone(), Instant::now()));
        if let Ok(instance) = &started {
            state.insert(instance.clone());
            state.slots.entry(instance.id().into()).and_modify(|slot| slot.core = core);
        }
        self.changed.notify_waiters();
        started
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).waiting -= 1;
    }
}

impl Admitted {
    /// The id of the instance's sandbox.
    pub fn sandbox(&self) -> &str {
        self.instance.id()
    }

    pub fn speaks_http2(&self) -> bool {
        self.instance.about.http2
    }

    /// The connection may be kept for later requests to the same instance.
    pub async fn connect(&self) -> Result<DuplexStream> {
        self.instance.connect().await
    }

    async fn awake(mut self) -> Result<Self> {
        self.in_use = Some(self.instance.wake().await?);
        Ok(self)
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        let (service, id) = (&self.service, self.instance.id());
        let mut state = lock(&service.state);
        state.slots.entry(id.into()).and_modify(|slot| {
            (slot.in_flight, slot.core) = (slot.in_flight.saturating_sub(1), None)
        });
        service.tend_slot(&mut state, id);
        service.changed.notify_waiters();
    }
}
