//! All that one tenant has. Tenants share no object and no table in memory, so a digest or an id
//! gives nobody anything.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Instant, SystemTime};

use bytesize::ByteSize;
use hotcell_api::{Code, Profile, Quota, QuotaOverrides, Result, RiskSignal, Rule, Task};
use hotcell_home::{Home, create_dir};
use hotcell_records::{Record, Records};
use hotcell_store::{Digest, Store};
use hotcell_sync::{ByteCounter, lock};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::places::TenantPaths;
use super::share::Share;
use super::throttle::Throttle;
use crate::execution::Execution;
use crate::fleet::Fleet;
use crate::metrics::TenantMetrics;
use crate::routing::Scans;
use crate::sandbox::LiveSandbox;

/// Each holds memory and a connection, which other tenants need too.
const MAX_OPEN_REQUESTS: usize = 512;
/// Each holds a thread at its client's pace.
const MAX_UPLOADS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct TenantRecord {
    pub id: String,
    pub name: String,
    pub created_at: String,
    pub overrides: QuotaOverrides,
    pub is_being_deleted: bool,
    #[serde(default = "public")]
    pub ceiling: Vec<Rule>,
    /// Until the operator sets one, see [`TenantRecord::floor`].
    #[serde(default)]
    pub floor: Option<Profile>,
    #[serde(default)]
    pub waived: BTreeSet<RiskSignal>,
}

impl TenantRecord {
    pub fn floor(&self) -> Profile {
        self.floor.unwrap_or_else(|| Profile::first_floor_of(&self.name))
    }
}

pub fn public() -> Vec<Rule> {
    vec![Rule::PUBLIC]
}

impl Record for TenantRecord {
    const TABLE: &str = "tenants";

    fn key(&self) -> String {
        self.name.clone()
    }
}

pub struct Tenant {
    pub name: String,
    pub store: Store,
    /// Names its rows and directories. A later tenant of the same name has another.
    pub(crate) id: String,
    pub(crate) record: Mutex<TenantRecord>,
    pub(crate) tasks: Mutex<HashMap<String, Arc<Execution<Task>>>>,
    pub(crate) sandboxes: Mutex<HashMap<String, Arc<LiveSandbox>>>,
    pub(crate) work: TaskTracker,
    pub(crate) deleted: CancellationToken,
    pub(crate) metrics: TenantMetrics,
    /// As in its record, for the proxies of running guests to follow.
    pub(crate) ceiling: watch::Sender<Vec<Rule>>,
    /// Written by a garbage collection; read while new work takes hold of its trees.
    pub(crate) collecting: RwLock<()>,
    /// Taken before `collecting`, so that new work never waits for a check of the store.
    pub(crate) maintaining: Arc<tokio::sync::Mutex<()>>,
    /// Held from the look at an idempotency key until its task is on record.
    pub(crate) deduplicating: tokio::sync::Mutex<()>,
    /// Held while its templates change.
    pub(crate) naming: tokio::sync::Mutex<()>,
    /// Held while a VM, which no quota counts, reads the drive of a paused sandbox.
    pub(crate) inspecting: tokio::sync::Mutex<()>,
    /// Written while its snapshots change; read while a sandbox starts from one.
    pub(crate) snapshotting: Arc<RwLock<()>>,
    /// Trees of removed sandboxes, which the next collection need not take for uploads.
    pub(crate) released: Mutex<Vec<Digest>>,
    pub(crate) scans: Scans,
    pub(crate) paths: TenantPaths,
    pub(crate) fleet: Option<Arc<Fleet>>,
    pub(super) share: Share,
    /// What it takes on this host's disk for the time being, such as the drives of trees in use.
    pub(crate) charged: ByteCounter,
    default_quota: Quota,
    holds: Mutex<Vec<Weak<Held>>>,
    /// Of logs and records.
    other_bytes: AtomicU64,
    /// What the uploads under way have announced.
    pub(super) incoming_bytes: AtomicU64,
    throttle: Mutex<Throttle>,
    open_requests: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
}

/// Keeps objects from the garbage collector for as long as it lives.
pub struct GcPin {
    _held: Arc<Held>,
}

struct Held {
    trees: Vec<Digest>,
    written_since: Option<SystemTime>,
}

impl Tenant {
    pub(crate) fn open(
        home: &Home,
        records: &Records,
        record: TenantRecord,
        default_quota: Quota,
        fleet: Option<Arc<Fleet>>,
    ) -> Result<Self> {
        let paths = TenantPaths::of(home, &record.id);
        create_dir(&paths.logs(), 0o700)?;
        let tenant = Self {
            name: record.name.clone(),
            store: Store::open(&paths.0.join("store"))?,
            id: record.id.clone(),
            metrics: TenantMetrics::new(&record.name)?,
            ceiling: watch::Sender::new(record.ceiling.clone()),
            record: Mutex::new(record),
            tasks: Mutex::default(),
            sandboxes: Mutex::default(),
            work: TaskTracker::new(),
            deleted: CancellationToken::new(),
            collecting: RwLock::default(),
            maintaining: Arc::default(),
            deduplicating: tokio::sync::Mutex::default(),
            naming: tokio::sync::Mutex::default(),
            inspecting: tokio::sync::Mutex::default(),
            snapshotting: Arc::default(),
            scans: Scans::default(),
            released: Mutex::default(),
            share: Share::default(),
            charged: ByteCounter::default(),
            default_quota,
            paths,
            fleet,
            holds: Mutex::default(),
            other_bytes: AtomicU64::new(0),
            incoming_bytes: AtomicU64::new(0),
            throttle: Mutex::new(Throttle::new(Instant::now())),
            open_requests: Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)),
            uploads: Arc::new(Semaphore::new(MAX_UPLOADS)),
        };
        tenant.count_other_bytes(records)?;
        Ok(tenant)
    }

    pub(crate) fn quota(&self) -> Quota {
        lock(&self.record).overrides.over(self.default_quota)
    }

    /// Counts a request against the quota. It is open while the permit lives.
    pub fn admit_request(&self) -> Result<OwnedSemaphorePermit> {
        let rate = self.quota().requests_per_second;
        let own_rate = self.fleet.as_ref().map_or(rate, |fleet| fleet.request_rate(&self.id, rate));
        let refused = |limit| {
            Code::RateLimited.because(format!("the tenant may have {limit}; try again later"))
        };
        if !lock(&self.throttle).allows(Instant::now(), own_rate) {
            return Err(refused(format!("{rate} requests a second")));
        }
        self.fleet.iter().for_each(|fleet| fleet.count_request(&self.id));
        let permit = self.open_requests.clone().try_acquire_owned();
        permit.map_err(|_| refused(format!("{MAX_OPEN_REQUESTS} requests open at once")))
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        let kept = match &self.fleet {
            Some(fleet) => fleet.stored_bytes(&self.id),
            None => self.store.stored_bytes() + self.other_bytes.load(Ordering::Relaxed),
        };
        kept + self.charged.total()
    }

    pub(crate) fn count_bytes(&self, bytes: u64) {
        self.other_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(crate) fn discount_bytes(&self, bytes: u64) {
        let less = |counted: u64| Some(counted.saturating_sub(bytes));
        let _ = self.other_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
    }

    pub(crate) fn count_other_bytes(&self, records: &Records) -> Result<()> {
        let bytes = records.read_now(|tables| tables.record_bytes(&self.id))?
            + bytes_below(&self.paths.logs())
            + bytes_below(&self.paths.cached_steps())
            + bytes_below(&self.paths.caches());
        self.other_bytes.store(bytes, Ordering::Relaxed);
        Ok(())
    }

    /// Fails if `stored` is past the quota.
    pub(crate) fn require_storage(&self, stored: u64) -> Result<()> {
        match self.quota().stored_bytes {
            limit if stored <= limit => Ok(()),
            limit => Err(Code::QuotaExceeded.because(format!(
                "this passes the tenant's quota of {} stored; delete tasks or sandboxes, and run `hotcell gc`",
                ByteSize(limit)
            ))),
        }
    }

    pub(crate) async fn upload_turn(&self) -> Option<OwnedSemaphorePermit> {
        self.uploads.clone().acquire_owned().await.ok()
    }

    pub(crate) fn pin_trees(&self, trees: Vec<Digest>) -> GcPin {
        self.hold(Held { trees, written_since: None })
    }

    /// For what is written from now on, until a record names it.
    pub(crate) fn pin_new_objects(&self) -> GcPin {
        self.hold(Held { trees: Vec::new(), written_since: Some(SystemTime::now()) })
    }

    /// The trees that are held, and the time since when all writes are.
    pub(crate) fn held(&self) -> (Vec<Digest>, SystemTime) {
        let now = SystemTime::now();
        let holds: Vec<_> = lock(&self.holds).iter().filter_map(Weak::upgrade).collect();
        let trees = holds.iter().flat_map(|held| held.trees.clone()).collect();
        (trees, holds.iter().filter_map(|held| held.written_since).fold(now, SystemTime::min))
    }

    fn hold(&self, held: Held) -> GcPin {
        let (held, mut holds) = (Arc::new(held), lock(&self.holds));
        holds.retain(|held| held.strong_count() > 0);
        holds.push(Arc::downgrade(&held));
        GcPin { _held: held }
    }

    /// Also fails if `fsck` has found damage in it, so that the client sends that part again.
    pub(crate) fn require_sound_tree(&self, field: &str, digest: Digest) -> Result<()> {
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

/// Of a file, or of all files below a directory.
pub fn bytes_below(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_below(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}
