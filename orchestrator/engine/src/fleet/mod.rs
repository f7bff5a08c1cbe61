//! Several daemons as one. Records are kept in NATS and mirrored in each host's database; what they
//! name is kept in S3 and cached on each host's disk. `docs/fleet.md` has the whole picture.

mod board;
mod fetching;
mod files;
mod hosts;
mod joining;
mod locks;
mod membership;
mod mirror;
mod objects;
mod outbox;
mod parcels;
mod roster;
mod row;
mod sweep;
mod usage;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use hotcell_api::{Code, Error, Result};
use hotcell_evidence::HostKeys;
use hotcell_fleet::{Bucket, PeerIdentity, Queue, Watch};
use hotcell_home::Home;
use hotcell_records::{Records, Tables};
use hotcell_sync::{KeyedMutex, blocking, lock};
use tokio::net::TcpListener;
use tokio::sync::Notify;

pub(crate) use self::board::IndexedWork;
use self::board::WorkIndex;
pub use self::joining::reachable_url;
pub(crate) use self::joining::{HostCapabilities, Joined};
pub(crate) use self::locks::FleetLock;
pub(crate) use self::objects::Object;
pub(crate) use self::outbox::Dependencies;
pub(crate) use self::roster::Heartbeat;
use self::roster::Membership;
pub use self::roster::Peer;
pub(crate) use self::row::{Row, SandboxInfo, TaskInfo, WorkInfo};
use self::usage::Account;
use crate::engine::Engine;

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
    identity: PeerIdentity,
    listener: Mutex<Option<TcpListener>>,
    /// The part of this host's heartbeat that never changes.
    heartbeat: Heartbeat,
    send_heartbeat_now: Notify,
    has_bucket: AtomicBool,
    home: Home,
    pub records: Records,
    /// Set once it has started.
    engine: OnceLock<Weak<Engine>>,
    /// Held while the fleet's changes are taken in.
    absorbing: Arc<tokio::sync::Mutex<()>>,
    accounts: Mutex<HashMap<String, Arc<Account>>>,
    known_files: files::Known,
    /// The keys of records that the index lacks, as they could not be read.
    unreadable: Mutex<HashSet<String>>,
}

impl Fleet {
    /// From now on it publishes this host's changes, takes tasks, and clears up after lost hosts.
    pub fn serve(self: &Arc<Self>, engine: &Arc<Engine>) {
        self.engine.get_or_init(|| Arc::downgrade(engine));
        self.known_files.learn_built_in(engine.runtime.templates());
        engine.spawn_until_halted(self.clone().publish_changes());
        engine.spawn_until_halted(self.clone().report_usage());
        engine.spawn_until_halted(engine.clone().pull_tasks(self.clone()));
        let (fleet, tender) = (self.clone(), engine.clone());
        engine.spawn_until_halted(async move {
            loop {
                tokio::time::sleep(fleet.interval()).await;
                let (tasks, sandboxes) =
                    tokio::join!(tender.tend_tasks(&fleet), tender.tend_sandboxes(&fleet));
                if let Err(error) = tasks.and(sandboxes).and(fleet.record_losses().await) {
                    tracing::warn!(%error, "cannot clear up after a lost host; trying on");
                }
            }
        });
    }

    /// Between two heartbeats.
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

    fn engine(&self) -> Result<Arc<Engine>> {
        self.engine.get().and_then(Weak::upgrade).ok_or_else(Error::stopping)
    }

    fn account(&self, tenant: &str) -> Arc<Account> {
        lock(&self.accounts).entry(tenant.into()).or_default().clone()
    }
}

/// For work on many records: only an outage stops it, and one that cannot be read holds up no other.
pub fn skip_unless_outage(id: &str, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.code != Code::Unavailable => {
            tracing::error!(id, %error, "cannot take over this work; the rest goes on");
            Ok(())
        }
        outcome => outcome,
    }
}

/// An id as one token of a NATS subject.
pub fn token(id: &str) -> String {
    id.replace('.', "=").replace(':', "/")
}

fn id_of_token(token: &str) -> String {
    token.replace('=', ".").replace('/', ":")
}

/// In the bucket.
fn tenant_prefix(tenant: &str) -> String {
    format!("tenants/{tenant}")
}
