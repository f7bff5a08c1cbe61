//! One host's connection to its fleet.

mod backends;
mod bundles;
mod credentials;
mod enrollment;
mod failover;
mod fetching;
mod files;
mod hosts;
mod joining;
mod locks;
mod membership;
mod mirror;
mod objects;
mod outbox;
mod queue;
mod revocations;
mod rewind;
mod rotation;
mod row;
mod sandboxes;
mod secret;
mod startup;
mod sweep;
mod usage;
mod work_index;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use hotcell_api::{Code, Error, Result};
use hotcell_engine::Engine;
use hotcell_evidence::HostKeys;
use hotcell_fleet::{Bucket, PeerIdentity, Queue, Watch};
use hotcell_home::Home;
use hotcell_records::{Records, Tables};
use hotcell_sync::{KeyedMutex, blocking, lock};
use tokio::net::TcpListener;
use tokio::sync::{Notify, RwLock, watch};

pub use self::failover::{TaskLocation, TaskWatcher};
pub use self::joining::reachable_url;
pub use self::membership::Peer;
use self::membership::{Heartbeat, Membership};
use self::revocations::Revocations;
use self::secret::FleetSecret;
use self::usage::Account;
use self::work_index::WorkIndex;

/// A host's engine together with its fleet.
#[derive(Clone)]
pub struct Cluster {
    engine: Arc<Engine>,
    fleet: Arc<Fleet>,
}

pub struct Fleet {
    /// This host's name.
    pub host: String,
    pub work_index: WorkIndex,
    pub members: Membership,
    pub queue: Queue,
    pub rows: Watch,
    pub hosts: Watch,
    pub locks: KeyedMutex,
    /// After this much silence, a host counts as lost.
    pub timeout: Duration,
    id: String,
    bucket: Bucket,
    keys: Arc<HostKeys>,
    /// The fleet's file, and when it was last read.
    secret: Mutex<(Arc<FleetSecret>, Instant)>,
    /// Held to read while a record is on its way to NATS.
    writing: RwLock<()>,
    identity: watch::Sender<PeerIdentity>,
    revocations: Revocations,
    probe_now: Notify,
    /// The count of connections to NATS when its records were last found whole.
    checked_connections: AtomicU64,
    /// Why this daemon cannot go on.
    failure: watch::Sender<Option<&'static str>>,
    listener: Mutex<Option<TcpListener>>,
    /// The part of this host's heartbeat that never changes.
    heartbeat: Heartbeat,
    send_heartbeat_now: Notify,
    has_bucket: AtomicBool,
    home: Home,
    pub records: Records,
    /// The engine, which is set only once it has started.
    engine: OnceLock<Weak<Engine>>,
    /// Held while the fleet's changes are applied to the index.
    absorbing: Arc<tokio::sync::Mutex<()>>,
    accounts: Mutex<HashMap<String, Arc<Account>>>,
    known_files: files::Known,
    /// The keys of records that could not be decoded, and so are missing from the index.
    unreadable: Mutex<HashSet<String>>,
}

impl Fleet {
    /// The time between two heartbeats.
    pub fn interval(&self) -> Duration {
        self.timeout / 6
    }

    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Tables<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let records = self.records.clone();
        blocking(move || records.read_now(look)).await
    }

    fn give_up(&self, reason: &'static str) {
        self.failure.send_replace(Some(reason));
    }

    fn engine(&self) -> Result<Arc<Engine>> {
        self.engine.get().and_then(Weak::upgrade).ok_or_else(Error::stopping)
    }

    fn account(&self, tenant: &str) -> Arc<Account> {
        lock(&self.accounts).entry(tenant.into()).or_default().clone()
    }
}

/// Logs and swallows any error but an outage, so that one bad record does not hold up the rest.
pub fn skip_unless_outage(id: &str, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.code != Code::Unavailable => {
            tracing::error!(id, %error, "cannot take over this work; the rest goes on");
            Ok(())
        }
        outcome => outcome,
    }
}

/// Escapes an id, so that it is a single token of a NATS subject.
pub fn token(id: &str) -> String {
    id.replace('.', "=").replace(':', "/")
}

fn id_of_token(token: &str) -> String {
    token.replace('=', ".").replace('/', ":")
}

/// The prefix of a tenant's keys in the bucket.
fn tenant_prefix(tenant: &str) -> String {
    format!("tenants/{tenant}")
}
