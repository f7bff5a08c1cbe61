//! A tenant's share of the daemon's threads and memory. A request that needs more waits for the
//! same tenant's other requests, and never takes from another tenant.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use hotcell_api::{Code, Error, Result};
use hotcell_store::supervision::{Supervisor, supervise};
use hotcell_sync::{blocking, lock, require_client};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use super::Tenant;

/// A body up to this size needs no memory reservation. The limit on open requests bounds the total.
const SMALL_BODY_BYTES: usize = 32 << 10;
const PARSED_BODY_BYTES: usize = 8 << 20;
const RAW_BODY_BYTES: usize = 32 << 20;
const UNSENT_BYTES: usize = 32 << 20;
/// Each tenant may run only one store operation at a time that holds more memory than this.
const LARGE_STEP_BYTES: u64 = 2 << 20;
/// Long work yields the CPU to the threads that start and finish tasks.
const LONG_WORK_NICENESS: i32 = 15;

/// Each kind of work has its own threads, so that slow work holds up no quick work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WorkClass {
    /// Work that takes milliseconds.
    Short,
    /// Work whose duration grows with its input.
    Long,
    /// Work that lasts as long as its client takes to read.
    Streaming,
}

/// Selects the memory budget that a request body counts against.
#[derive(Clone, Copy)]
pub enum BodyKind {
    /// JSON, which can be many times larger once it is parsed.
    Parsed,
    Raw,
}

pub struct Share {
    /// Thread permits, indexed by [`WorkClass`].
    threads: [Arc<Semaphore>; 3],
    large_step: Arc<Semaphore>,
    streaming: Arc<Semaphore>,
    /// Permits for bytes of request bodies, indexed by [`BodyKind`].
    bodies: [Arc<Semaphore>; 2],
    unsent: Arc<AtomicUsize>,
}

impl Default for Share {
    fn default() -> Self {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self {
            threads: [2, 2, 4].map(semaphore),
            large_step: semaphore(1),
            streaming: semaphore(1),
            bodies: [PARSED_BODY_BYTES, RAW_BODY_BYTES].map(semaphore),
            unsent: Arc::default(),
        }
    }
}

impl Share {
    /// Returns the store supervisor for a blocking thread. At its first large step, the thread
    /// takes the tenant's `large_step` permit and keeps it to the end.
    pub fn supervisor(&self, stop: CancellationToken) -> Supervisor {
        let (large_step, mut turn) = (self.large_step.clone(), None);
        Box::new(move |bytes| {
            if bytes > LARGE_STEP_BYTES && turn.is_none() {
                let waiting = stop.run_until_cancelled(large_step.clone().acquire_owned());
                turn = Handle::current().block_on(waiting);
            }
            require_client(&stop)
        })
    }
}

impl Tenant {
    /// Runs `work` on one of the tenant's threads. If the future is dropped, work that waits never
    /// starts, and work in the store stops at its next step.
    pub async fn compute<T: Send + 'static>(
        self: &Arc<Self>,
        lane: WorkClass,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let thread = self.share.threads[lane as usize].clone().acquire_owned().await;
        let (tenant, stop) = (self.clone(), CancellationToken::new());
        let _stop_on_drop = stop.clone().drop_guard();
        let supervised = move || {
            let _thread = thread;
            supervise(tenant.share.supervisor(stop), || work(&tenant))
        };
        if lane == WorkClass::Short {
            return blocking(supervised).await;
        }
        // Use a new thread, because a thread of the runtime would keep the niceness afterwards.
        let (runtime, (sender, receiver)) = (Handle::current(), oneshot::channel());
        std::thread::Builder::new().name("tenant-work".into()).spawn(move || {
            let _ = rustix::process::setpriority_process(None, LONG_WORK_NICENESS);
            let _in_runtime = runtime.enter();
            let _ = sender.send(supervised());
        })?;
        receiver.await.map_err(anyhow::Error::from)?
    }

    /// Waits for a turn to produce the next large chunk of a stream. A tenant's streams take turns,
    /// so that hundreds of them load the runtime no more than one does.
    pub async fn streaming_turn(self: Arc<Self>) -> Option<OwnedSemaphorePermit> {
        let turn = self.share.streaming.clone().acquire_owned().await.ok();
        tokio::task::yield_now().await;
        turn
    }

    /// Counts response bytes that wait in memory for their client. A request that `has_acted`
    /// cannot be repeated safely, so its response gets twice the limit.
    pub fn count_unsent(&self, bytes: usize, has_acted: bool) -> Result<Unsent> {
        let counter = self.share.unsent.clone();
        if bytes <= SMALL_BODY_BYTES {
            return Ok(Unsent { counter, bytes: 0 });
        }
        let (bytes, limit) = (bytes.min(UNSENT_BYTES), UNSENT_BYTES << u8::from(has_acted));
        let raised = counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |unsent| {
            (unsent < limit).then_some(unsent + bytes)
        });
        raised.map(|_| Unsent { counter, bytes }).map_err(|_| too_much_unread())
    }
}

fn too_much_unread() -> Error {
    Code::RateLimited.because(format!(
        "the tenant has {} MiB of answers that its clients have not read; read or close them, and try again",
        UNSENT_BYTES >> 20
    ))
}

/// Counts a response against its tenant's limit on unsent bytes until it is dropped.
pub struct Unsent {
    counter: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.counter.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

tokio::task_local! {
    static REQUEST: Option<OpenRequest>;
}

/// The permits that one request holds. Work that outlives the client keeps a clone, so that a
/// disconnect frees nothing that is still in use.
#[derive(Clone)]
pub struct OpenRequest(Arc<Held>);

struct Held {
    tenant: Arc<Tenant>,
    _place: Option<Arc<OwnedSemaphorePermit>>,
    body: Mutex<Option<OwnedSemaphorePermit>>,
}

impl OpenRequest {
    /// `place` is from [`Tenant::admit_request`]. The daemon's owner needs none.
    pub fn new(tenant: Arc<Tenant>, place: Option<Arc<OwnedSemaphorePermit>>) -> Self {
        Self(Arc::new(Held { tenant, _place: place, body: Mutex::default() }))
    }

    /// Makes this the current request for all of `work`.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        REQUEST.scope(Some(self), work)
    }

    pub fn current() -> Option<Self> {
        REQUEST.try_with(Clone::clone).ok().flatten()
    }

    /// Keeps the current request open until `work` ends. Wrap a future in this before spawning it.
    pub fn extend_over<F: Future>(work: F) -> impl Future<Output = F::Output> {
        REQUEST.scope(Self::current(), work)
    }

    pub fn tenant(&self) -> &Arc<Tenant> {
        &self.0.tenant
    }

    pub fn is_small_body(bytes: usize) -> bool {
        bytes <= SMALL_BODY_BYTES
    }

    /// Waits until `bytes` of the current request's body fit in memory. This replaces the request's
    /// earlier reservation.
    pub async fn reserve_body(kind: BodyKind, bytes: usize) {
        let Some(Self(request)) = Self::current() else { return };
        lock(&request.body).take();
        if !Self::is_small_body(bytes) {
            let room = request.tenant.share.bodies[kind as usize].clone();
            let permit = room.acquire_many_owned(bytes.min(PARSED_BODY_BYTES) as u32).await;
            *lock(&request.body) = permit.ok();
        }
    }
}
