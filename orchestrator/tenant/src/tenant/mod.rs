//! The state of one tenant. Tenants share no stored object and no in-memory table, so another
//! tenant's digest or id is useless to a caller.

mod objects;
mod quotas;
mod share;
mod throttle;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Instant, SystemTime};

use bytesize::ByteSize;
use hotcell_api::{Code, Error, Profile, Quota, Result, Rule};
use hotcell_evidence::HostKeys;
use hotcell_home::{Disk, Home, create_dir};
use hotcell_image::Limits;
use hotcell_locks::{Backlog, cores};
use hotcell_records::Records;
use hotcell_store::{Digest, Store};
use hotcell_sync::{ByteCounter, lock};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::objects::{LocalObjects, Object, Objects};
pub use self::quotas::{Guard, LocalQuotas, Quotas};
use self::share::Share;
pub use self::share::{BodyKind, OpenRequest, Unsent, WorkClass};
use self::throttle::Throttle;
use crate::lifecycle::Lifecycle;
use crate::metrics::TenantMetrics;
use crate::paths::{TenantPaths, bytes_below, unshared_bytes_below};
use crate::record::TenantRecord;

/// Open requests are limited because each holds memory and a connection.
const MAX_OPEN_REQUESTS: usize = 512;
/// Uploads are limited because each holds a thread for as long as its client sends.
const MAX_UPLOADS: usize = 8;
/// More would end no sooner, and would only take the cores from other tenants' starts.
const COLD_STARTS_PER_CORE: usize = 2;

/// What all tenants share.
#[derive(Clone)]
pub struct TenantContext {
    pub home: Home,
    pub records: Records,
    pub disk: Arc<Disk>,
    pub lifecycle: Lifecycle,
    pub keys: Arc<HostKeys>,
    pub default_quota: Quota,
    pub objects: Arc<dyn Objects>,
    pub quotas: Arc<dyn Quotas>,
}

pub struct Tenant {
    pub name: String,
    /// The id used in database rows and directory names. It is not reused, unlike the name.
    pub id: String,
    pub store: Store,
    pub paths: TenantPaths,
    pub record: Mutex<TenantRecord>,
    /// The background work that must end before the tenant can be deleted.
    pub work: TaskTracker,
    pub deleted: CancellationToken,
    pub metrics: TenantMetrics,
    /// The network rules that bound what guests may be allowed. Running proxies watch it for
    /// changes.
    pub ceiling: watch::Sender<Vec<Rule>>,
    /// Garbage collection takes this lock for writing. New work takes it for reading to pin its
    /// trees.
    pub collecting: RwLock<()>,
    /// Objects of removed work. The next GC may delete them without the grace period for new
    /// uploads.
    pub released: Mutex<Vec<Digest>>,
    /// Temporary disk use on this host, such as the drives of trees in use.
    pub charged: ByteCounter,
    context: TenantContext,
    share: Share,
    pins: Mutex<Vec<Weak<Pinned>>>,
    /// The size of the tenant's logs, caches and records.
    other_bytes: AtomicU64,
    /// The bytes that uploads in progress have announced.
    incoming_bytes: AtomicU64,
    throttle: Mutex<Throttle>,
    open_requests: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
    cold_starts: Semaphore,
}

/// Protects objects from garbage collection until it is dropped.
pub struct GcPin {
    _pinned: Arc<Pinned>,
}

struct Pinned {
    trees: Vec<Digest>,
    written_since: Option<SystemTime>,
}

impl Tenant {
    pub fn open(context: &TenantContext, record: TenantRecord) -> Result<Arc<Self>> {
        let paths = TenantPaths::of(&context.home, &record.id);
        create_dir(&paths.logs(), 0o700)?;
        let deleted = CancellationToken::new();
        if record.is_being_deleted {
            deleted.cancel();
        }
        let tenant = Self {
            name: record.name.clone(),
            id: record.id.clone(),
            store: Store::open(&paths.0.join("store"))?,
            paths,
            metrics: TenantMetrics::new(&record.name)?,
            ceiling: watch::Sender::new(record.ceiling.clone()),
            record: Mutex::new(record),
            work: TaskTracker::new(),
            deleted,
            collecting: RwLock::default(),
            released: Mutex::default(),
            charged: ByteCounter::default(),
            context: context.clone(),
            share: Share::default(),
            pins: Mutex::default(),
            other_bytes: AtomicU64::new(0),
            incoming_bytes: AtomicU64::new(0),
            throttle: Mutex::new(Throttle::new(Instant::now())),
            open_requests: Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)),
            uploads: Arc::new(Semaphore::new(MAX_UPLOADS)),
            cold_starts: Semaphore::new(COLD_STARTS_PER_CORE * cores()),
        };
        tenant.count_other_bytes()?;
        Ok(Arc::new(tenant))
    }

    pub fn disk(&self) -> &Disk {
        &self.context.disk
    }

    pub fn objects(&self) -> &dyn Objects {
        &*self.context.objects
    }

    pub fn quotas(&self) -> &dyn Quotas {
        &*self.context.quotas
    }

    pub fn records(&self) -> &Records {
        &self.context.records
    }

    pub fn require_room(&self) -> Result<()> {
        self.context.disk.require_room(0)?;
        self.require_storage(self.stored_bytes())
    }

    /// Returns how many bytes of image layers fit in the tenant's quota and on the disk. The disk
    /// must hold them twice: as layers, and in the unpacked image.
    pub fn room_for_layers(&self) -> u64 {
        let quota = self.quota().stored_bytes.saturating_sub(self.stored_bytes());
        quota.min(self.context.disk.spare_bytes() / 2).min(Limits::default().bytes)
    }

    /// Fails unless the tenant may start something new.
    pub fn require_open(&self) -> Result<()> {
        if self.context.lifecycle.draining.is_cancelled() {
            return Err(Error::stopping());
        }
        self.require_room()
    }

    /// Spawns `work`. Both a drain and the tenant's deletion wait for it.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.context.lifecycle.work.spawn(self.work.track_future(work))
    }

    /// Runs `work` to its end even if the caller disconnects, so that nothing is left half done.
    pub async fn run_detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let deleted = self.deleted.clone();
        let unless_deleted = async move {
            match deleted.is_cancelled() {
                true => Err(Code::Unauthenticated.because("the tenant has been deleted")),
                false => work.await,
            }
        };
        let work = OpenRequest::extend_over(unless_deleted);
        self.spawn(work).await.map_err(anyhow::Error::from)?
    }

    pub fn seal(&self, value: &impl Serialize) -> Result<String> {
        Ok(self.context.keys.ring().seal(&self.id, serde_json::to_vec(value)?)?)
    }

    pub fn unseal<T: serde::de::DeserializeOwned>(&self, sealed: &str) -> Result<T> {
        let lost = |error| {
            Code::Internal.because(format!(
                "a record cannot be decrypted: {error}; restore data/host-keys.json"
            ))
        };
        Ok(serde_json::from_slice(
            &self.context.keys.ring().unseal(&self.id, sealed).map_err(lost)?,
        )?)
    }

    pub fn floor(&self) -> Profile {
        lock(&self.record).floor()
    }

    /// Fails if `profile` is weaker than the tenant's floor. This covers work that was never
    /// routed, or was routed before the floor changed.
    pub fn require_within_floor(&self, profile: Profile) -> Result<()> {
        let floor = self.floor();
        if profile >= floor {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "the tenant's floor is {floor}, so nothing of it runs as {profile}; the operator can lower that with `hotcell tenant set --floor`"
        )))
    }

    pub fn quota(&self) -> Quota {
        lock(&self.record).overrides.over(self.context.default_quota)
    }

    /// Applies the tenant's request limits. The request counts as open until the permit is dropped.
    pub fn admit_request(&self) -> Result<OwnedSemaphorePermit> {
        self.hurry_unless_backlogged();
        let rate = self.quota().requests_per_second;
        let own_rate = self.quotas().request_rate(&self.id, rate);
        let refused = |limit| {
            Code::RateLimited.because(format!("the tenant may have {limit}; try again later"))
        };
        if !lock(&self.throttle).allows(Instant::now(), own_rate) {
            return Err(refused(format!("{rate} requests a second")));
        }
        self.quotas().count_request(&self.id);
        let permit = self.open_requests.clone().try_acquire_owned();
        permit.map_err(|_| refused(format!("{MAX_OPEN_REQUESTS} requests open at once")))
    }

    /// Waits for a turn to start a guest that no pool has ready.
    pub async fn turn_to_start(&self) -> impl Sized {
        (Backlog::join(), self.cold_starts.acquire().await)
    }

    /// An overloaded host delays its syncs to share them. That must not delay a tenant who adds
    /// nothing to the load.
    pub fn hurry_unless_backlogged(&self) {
        if self.cold_starts.available_permits() > 0 {
            Backlog::hurry();
        }
    }

    pub fn stored_bytes(&self) -> u64 {
        let on_disk = self.store.stored_bytes() + self.other_bytes.load(Ordering::Relaxed);
        self.quotas().stored_bytes(&self.id, on_disk) + self.charged.total()
    }

    pub fn count_bytes(&self, bytes: u64) {
        self.other_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn discount_bytes(&self, bytes: u64) {
        let less = |counted: u64| Some(counted.saturating_sub(bytes));
        let _ = self.other_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
    }

    pub fn count_other_bytes(&self) -> Result<()> {
        let bytes = self.records().read_now(|tables| tables.record_bytes(&self.id))?
            + bytes_below(&self.paths.logs())
            + unshared_bytes_below(&self.paths.cached_steps())
            + bytes_below(&self.paths.caches());
        self.other_bytes.store(bytes, Ordering::Relaxed);
        Ok(())
    }

    /// Fails if `stored` is past the quota.
    pub fn require_storage(&self, stored: u64) -> Result<()> {
        match self.quota().stored_bytes {
            limit if stored <= limit => Ok(()),
            limit => Err(Code::QuotaExceeded.because(format!(
                "this passes the tenant's quota of {} stored; delete tasks or sandboxes, and run `hotcell gc`",
                ByteSize(limit)
            ))),
        }
    }

    pub async fn upload_turn(&self) -> Option<OwnedSemaphorePermit> {
        self.uploads.clone().acquire_owned().await.ok()
    }

    pub fn pin_trees(&self, trees: Vec<Digest>) -> GcPin {
        self.pin(Pinned { trees, written_since: None })
    }

    /// Pins every object written from now on. Keep the pin until a record refers to them.
    pub fn pin_new_objects(&self) -> GcPin {
        self.pin(Pinned { trees: Vec::new(), written_since: Some(SystemTime::now()) })
    }

    /// Returns the pinned trees, and the time from which all new objects are pinned.
    pub fn pinned(&self) -> (Vec<Digest>, SystemTime) {
        let now = SystemTime::now();
        let pins: Vec<_> = lock(&self.pins).iter().filter_map(Weak::upgrade).collect();
        let trees = pins.iter().flat_map(|pinned| pinned.trees.clone()).collect();
        (trees, pins.iter().filter_map(|pinned| pinned.written_since).fold(now, SystemTime::min))
    }

    fn pin(&self, pinned: Pinned) -> GcPin {
        let (pinned, mut pins) = (Arc::new(pinned), lock(&self.pins));
        pins.retain(|pinned| pinned.strong_count() > 0);
        pins.push(Arc::downgrade(&pinned));
        GcPin { _pinned: pinned }
    }

    /// Like [`Tenant::require_tree`], but also fails if `fsck` found damage in the tree, so that
    /// the client uploads the damaged part again.
    pub fn require_sound_tree(&self, field: &str, digest: Digest) -> Result<()> {
        self.require_tree(field, digest)?;
        if !self.store.missing(&[digest])?.is_empty() {
            let advice = format!("{field}: part of the tree {digest} is damaged; upload it again");
            return Err(Code::ObjectsMissing.because(advice));
        }
        Ok(())
    }

    /// Fails unless `digest` is a stored tree.
    pub fn require_tree(&self, field: &str, digest: Digest) -> Result<()> {
        match self.store.totals(digest) {
            Err(hotcell_store::Error::Missing(_)) => Err(Code::ObjectsMissing
                .because(format!("{field}: no tree {digest} is stored; upload it first"))),
            totals => Ok(totals.map(drop)?),
        }
    }
}
