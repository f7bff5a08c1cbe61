//! Sends this host's heartbeats, and lets operators list and drain hosts.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hotcell_api::{Code, DEFAULT_TEMPLATE, Error, Host, HostList, HostState, Result, timestamp};
use hotcell_fleet::{Entry, PeerIdentity, Swap};
use hotcell_records::{ADMINISTRATION, Durability};
use hotcell_sync::lock;
use hotcell_tenant::Caller;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use super::membership::{HOSTS, Heartbeat, Peer, drain_key};
use super::rewind::REWOUND;
use super::rotation::NUDGE_KEY;
use super::secret::secret_key;
use super::{Cluster, Fleet};

const LEAVING_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a host looks in S3 for revocations that NATS has kept from it.
const REVOCATIONS_INTERVAL: Duration = Duration::from_mins(1);

impl Fleet {
    pub(super) async fn send_heartbeats(self: Arc<Self>) {
        let mut counted_at = Instant::now();
        loop {
            let elapsed = std::mem::replace(&mut counted_at, Instant::now()).elapsed();
            if self.engine().is_ok_and(|engine| engine.host.lifecycle.halted.is_cancelled()) {
                return;
            }
            let heartbeat = Heartbeat {
                requests: self.take_request_rates(elapsed),
                ..self.own_heartbeat().await
            };
            self.beat(&heartbeat).await;
            let _ = timeout(
                self.interval().saturating_sub(counted_at.elapsed()),
                self.send_heartbeat_now.notified(),
            )
            .await;
        }
    }

    /// Sends a heartbeat, and waits for it to come back, which makes a stalled watch restart.
    pub(super) async fn beat(&self, heartbeat: &Heartbeat) {
        let beaten = async {
            let (before, revision) = (self.hosts.applied(), self.send(heartbeat).await?);
            if revision <= before {
                self.give_up(REWOUND);
            }
            self.hosts.reach(revision).await.map_err(Error::from)
        };
        if let Ok(Err(error)) = timeout(self.interval(), beaten).await {
            tracing::debug!(%error, "cannot send a heartbeat");
        }
    }

    /// Probes NATS and S3, so that [`Fleet::readiness`], the mirror and the keys stay current while
    /// idle.
    pub(super) async fn keep_probing(self: Arc<Self>) {
        let nats = async {
            loop {
                let _ = self.catch_up().await;
                tokio::time::sleep(self.interval()).await;
            }
        };
        let s3 = async {
            let mut listed_at = Instant::now();
            loop {
                let refreshed = self.refresh_secret().await;
                self.has_bucket.store(refreshed.is_ok(), Ordering::Relaxed);
                let _ = self.store_revocations().await;
                if listed_at.elapsed() > REVOCATIONS_INTERVAL {
                    let _ = self.load_revocations().await;
                    listed_at = Instant::now();
                }
                let _ = timeout(self.interval(), self.probe_now.notified()).await;
            }
        };
        tokio::join!(nats, s3).0
    }

    async fn catch_up(&self) -> Result<()> {
        self.rows.catch_up().await?;
        self.require_no_rewind().await
    }

    pub async fn require_bucket(&self) -> Result<()> {
        let found = self.bucket.has(&secret_key(&self.id)).await;
        self.has_bucket.store(matches!(found, Ok(true)), Ordering::Relaxed);
        let gone =
            || Code::Unavailable.because("S3 lacks the fleet's own file; restore the bucket");
        found?.then_some(()).ok_or_else(gone)
    }

    pub fn readiness(&self) -> Result<()> {
        let lacking =
            |service| Code::Unavailable.because(format!("{service} is unreachable or refuses"));
        if self.rows.table.is_down() {
            Err(lacking("NATS"))
        } else if !self.has_bucket.load(Ordering::Relaxed) {
            Err(lacking("S3"))
        } else {
            Ok(())
        }
    }

    pub(super) async fn send(&self, heartbeat: &Heartbeat) -> Result<u64> {
        Ok(self
            .hosts
            .table
            .put(&format!("{HOSTS}{}", self.host), serde_json::to_vec(heartbeat)?.into())
            .await?)
    }

    /// The heartbeat without this host's load.
    pub(super) fn signed_heartbeat(&self) -> Heartbeat {
        let (secret, receipt_key) = (self.secret(), self.keys.public_key().to_string());
        let (proof, secret_version) = (secret.proof(&self.host, &receipt_key), secret.version);
        Heartbeat { receipt_key, proof, secret_version, ..self.heartbeat.clone() }
    }

    pub(super) async fn own_heartbeat(&self) -> Heartbeat {
        let engine = self.engine().ok();
        Heartbeat {
            unpublished: self.read(|tables| tables.count_changes()).await.unwrap_or(0),
            running: engine.as_ref().map(|it| it.host.admission.running()).unwrap_or_default(),
            is_stopping: engine.is_some_and(|it| it.host.lifecycle.draining.is_cancelled()),
            still: self.stillness(),
            ..self.signed_heartbeat()
        }
    }

    pub(super) async fn record_losses(&self) -> Result<()> {
        let unrecorded = self.members.filter_map(|name, it| {
            (!it.is_alive() && !it.heartbeat.has_left && it.heartbeat.lost_after.is_none())
                .then(|| (name.to_owned(), it.clone()))
        });
        for (name, heard) in unrecorded.into_iter().filter(|_| self.members.is_leader()) {
            let host = name.clone();
            self.records
                .write(Durability::DaemonCrash, move |it| it.note_tasks_finished_by(&host))
                .await?;
            let lost =
                Heartbeat { lost_after: Some(timestamp(heard.written_at)), ..heard.heartbeat };
            let (key, value) = (format!("{HOSTS}{name}"), serde_json::to_vec(&lost)?);
            self.hosts.table.swap(&key, Some(value.into()), heard.revision).await?;
        }
        Ok(())
    }

    pub fn announce(&self) {
        self.send_heartbeat_now.notify_one();
    }

    /// Announces this host's departure, so that others can take its paused sandboxes at once. With
    /// unpublished changes or tasks left, it announces nothing, so it can return to finish them.
    pub async fn leave(self: &Arc<Self>) {
        let left = async {
            for batch in self.read(|tables| tables.changed_batches(u32::MAX)).await? {
                self.publish_batch(&batch).await?;
            }
            let is_own = |holder: &Option<String>| holder.as_ref() == Some(&self.host);
            if self
                .work_index
                .filter_map(|_, it| it.task().filter(|_| is_own(&it.holder)).map(drop))
                .is_empty()
            {
                self.send(&Heartbeat { has_left: true, ..self.signed_heartbeat() }).await?;
            }
            Ok::<_, Error>(())
        };
        if !matches!(timeout(LEAVING_TIMEOUT, left).await, Ok(Ok(()))) {
            tracing::warn!("some changes have not reached the fleet, and wait for the next start");
        }
    }

    pub(super) fn note_host_entry(self: &Arc<Self>, entry: Entry) {
        let is_news = self.members.note(entry.clone(), &self.heartbeat.run, Instant::now());
        if entry.key == NUDGE_KEY {
            self.probe_now.notify_one();
        } else if is_news && !entry.key.starts_with(HOSTS) {
            self.work_index.changed.notify_one();
            self.note_sweep(&entry);
        }
    }

    /// Does a compare-and-swap in the hosts table. Returns the new revision, or `None` if another
    /// host wrote the key first.
    pub(super) async fn swap_host_entry(
        self: &Arc<Self>,
        key: &str,
        value: Option<Vec<u8>>,
        revision: u64,
    ) -> Result<Option<u64>> {
        let (entry, is_done) =
            match self.hosts.table.swap(key, value.map(Into::into), revision).await? {
                Swap::Done(entry) => (entry, true),
                Swap::Refused(Some(entry)) => (entry, false),
                Swap::Refused(None) => {
                    return Err(Code::Unavailable
                        .because("NATS has lost a key of the fleet; restart this daemon"));
                }
            };
        let revision = entry.revision;
        self.note_host_entry(entry);
        Ok(is_done.then_some(revision))
    }
}

impl Cluster {
    /// Whether this host has been without NATS for longer than an election takes.
    pub fn is_cut_off(&self) -> bool {
        self.fleet.rows.table.is_down()
    }

    /// Waits until this host's index has every record that any host has published so far.
    pub async fn catch_up(&self) -> Result<()> {
        if self.is_cut_off() { self.fleet.readiness() } else { self.fleet.catch_up().await }
    }

    /// Hands out the listener that other hosts connect to. Only the first call gets it.
    pub fn take_peer_listener(&self) -> Option<(TcpListener, watch::Receiver<PeerIdentity>)> {
        Some((lock(&self.fleet.listener).take()?, self.fleet.identity.subscribe()))
    }

    /// Returns, with the reason, when this daemon can no longer be part of its fleet.
    pub async fn failure(&self) -> &'static str {
        let mut failure = self.fleet.failure.subscribe();
        failure.wait_for(Option::is_some).await.ok().and_then(|it| *it).unwrap_or_default()
    }

    /// Picks one of the hosts that take work. All hosts pick the same for a key. `None` is this one.
    pub fn host_for(&self, key: &[u8]) -> Option<Peer> {
        let peers = self.fleet.members.open_peers().into_iter().map(|(peer, _)| Some(peer));
        let is_open = !self.fleet.members.is_drained(&self.fleet.host)
            && !self.engine.host.lifecycle.draining.is_cancelled();
        peers.chain(is_open.then_some(None)).max_by_key(|host| self.draw(key, host)).flatten()
    }

    fn draw(&self, key: &[u8], host: &Option<Peer>) -> String {
        let name = host.as_ref().map_or(&self.fleet.host, |peer| &peer.name);
        hotcell_runtime::fingerprint(&[key, name.as_bytes()])
    }

    /// Picks the host for a new sandbox; `None` means this host. Requests with the same idempotency
    /// `key` go to the same host, since only that host can detect a duplicate of a request in
    /// flight.
    pub fn host_for_new_sandbox(&self, key: Option<&[u8]>) -> Result<Option<Peer>> {
        let is_drained = self.fleet.members.is_drained(&self.fleet.host);
        let is_closed = is_drained || self.engine.host.lifecycle.draining.is_cancelled();
        let usual = self
            .engine
            .guests
            .catalog
            .find_template(&self.engine.guests.registry.default, DEFAULT_TEMPLATE)?;
        let load = self.engine.guests.catalog.size_of(&usual, None, None).load();
        let has_room = !is_closed && self.engine.host.admission.has_room(load);
        if has_room && key.is_none() {
            return Ok(None);
        }
        let peers = self.fleet.members.open_peers().into_iter();
        let (roomy, full): (Vec<_>, Vec<_>) =
            peers.partition(|(_, it)| it.running.takes(load, it.capacity));
        let peers = if roomy.is_empty() && is_closed { full } else { roomy };
        let hosts = peers.into_iter().map(|(peer, _)| Some(peer)).chain(has_room.then_some(None));
        // The pick is random: heartbeats are seconds old, so the emptiest host would get a whole
        // burst.
        let lot = hotcell_runtime::random_bytes::<16>()?;
        match hosts.max_by_key(|host| self.draw(key.unwrap_or(&lot), host)) {
            None if is_drained => Err(Code::Unavailable
                .because("every host is drained; run `hotcell host drain --undo HOST`")),
            host => Ok(host.flatten()),
        }
    }

    pub async fn hosts(&self) -> Result<HostList> {
        self.fleet.hosts.catch_up().await?;
        let held = self
            .fleet
            .work_index
            .filter_map(|_, it| Some((it.holder.clone()?, it.task().is_some())));
        let count = |name: &str, of_tasks| {
            held.iter().filter(|it| it.0 == name && it.1 == of_tasks).count()
        };
        let all =
            self.fleet.members.filter_map(|name, heard| Some((name.to_owned(), heard.clone())));
        let secret = self.fleet.secret();
        let hosts = all.into_iter().map(|(name, heard)| Host {
            state: match () {
                () if secret.expelled.contains(&name) => HostState::Expelled,
                () if heard.heartbeat.has_left => HostState::Left,
                () if !heard.is_alive() => HostState::Lost,
                () if heard.heartbeat.is_stopping || self.fleet.members.is_drained(&name) => {
                    HostState::Draining
                }
                () => HostState::Ready,
            },
            is_this_host: name == self.fleet.host,
            tasks: count(&name, true),
            sandboxes: count(&name, false),
            heard_at: heard.heartbeat.lost_after.unwrap_or_else(|| timestamp(heard.written_at)),
            address: heard.heartbeat.address,
            version: heard.heartbeat.version,
            profiles: heard.heartbeat.profiles,
            emulated: heard.heartbeat.emulated,
            max_sandboxes: heard.heartbeat.capacity.sandboxes,
            unpublished: heard.heartbeat.unpublished,
            receipt_key: heard.heartbeat.receipt_key,
            name,
        });
        Ok(HostList { hosts: hosts.collect() })
    }

    /// Drains a host, or undoes that. A drained host takes no new work, and gives up its paused
    /// sandboxes.
    pub async fn drain_host(&self, caller: &Caller, name: &str, is_drained: bool) -> Result<Host> {
        self.host(name).await?;
        let key = drain_key(name);
        let (value, revision) =
            (is_drained.then(|| b"{}".into()), || self.fleet.members.entry(&key));
        while self
            .fleet
            .swap_host_entry(&key, value.clone(), revision().map_or(0, |it| it.revision))
            .await?
            .is_none()
        {}
        caller
            .audit_best_effort(if is_drained { "host.drain" } else { "host.undrain" }, name.into())
            .await;
        self.fleet.publish_batch(ADMINISTRATION).await?;
        self.host(name).await
    }

    /// Takes away a host's right to take part, and replaces every key that it knew.
    pub async fn expel_host(&self, caller: &Caller, name: &str) -> Result<Host> {
        if self.host(name).await?.is_this_host {
            return Err(Code::Conflict.because("a host cannot expel itself; ask another host"));
        }
        let (fleet, host, actor) = (self.fleet.clone(), name.to_owned(), caller.clone());
        let expelled = caller.tenant.run_detached(async move {
            fleet.expel(&host).await?;
            actor.audit_best_effort("host.expel", host).await;
            fleet.publish_batch(ADMINISTRATION).await
        });
        expelled.await?;
        self.host(name).await
    }

    async fn host(&self, name: &str) -> Result<Host> {
        let found = self.hosts().await?.hosts.into_iter().find(|host| host.name == name);
        found.ok_or_else(|| Error::absent("host", name, "hotcell host list"))
    }
}
