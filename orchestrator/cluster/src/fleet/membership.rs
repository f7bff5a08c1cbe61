//! An in-memory copy of the hosts table: heartbeats, locks, and each tenant's usage.
//!
//! A host is lost once it has been silent for its timeout while our own heartbeats kept coming
//! back. So clocks are never compared, and a host that is itself cut off declares nobody lost.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use hotcell_api::Profile;
use hotcell_fleet::Entry;
use hotcell_sync::lock;
use hotcell_tenant::Load;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::token;

pub(super) const HOSTS: &str = "hosts.";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// The protocol version, which all hosts of a fleet must share.
    pub protocol: u32,
    pub version: String,
    /// A random id that changes each time the daemon starts.
    pub run: String,
    pub address: String,
    pub timeout_ms: u64,
    pub profiles: Vec<Profile>,
    pub emulated: bool,
    /// The host's fingerprint. Hosts with the same one can restore each other's memory snapshots.
    pub machine: String,
    pub receipt_key: String,
    /// A keyed hash that proves that `receipt_key` comes from a host with the fleet's key.
    pub proof: String,
    /// The version of the fleet's file in S3 that the host uses.
    pub secret_version: u64,
    pub capacity: Load,
    pub running: Load,
    pub unpublished: u32,
    pub is_stopping: bool,
    pub has_left: bool,
    /// When a lost host was last heard. The leader sets it, so hosts that start later know at once.
    pub lost_after: Option<String>,
    /// The lock revisions of the sweeps for which this host has paused its uploads.
    pub still: Vec<u64>,
    /// Requests per second that each tenant sent to this host.
    pub requests: BTreeMap<String, u64>,
}

/// Another live host of the fleet.
#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub address: String,
    pub lost: CancellationToken,
}

#[derive(Clone)]
pub struct Member {
    pub heartbeat: Heartbeat,
    pub written_at: SystemTime,
    pub revision: u64,
    at: Instant,
    lost: CancellationToken,
}

impl Member {
    pub fn is_alive(&self) -> bool {
        !self.lost.is_cancelled()
    }
}

pub struct Membership {
    own: String,
    timeout: Duration,
    state: Mutex<State>,
    pub(super) changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    hosts: BTreeMap<String, Member>,
    /// The table's entries other than heartbeats.
    entries: HashMap<String, Entry>,
    expelled: BTreeSet<String>,
    /// The start and end of the latest period in which our heartbeats came back without a gap.
    streak: Option<(Instant, Instant)>,
}

impl Membership {
    pub(super) fn new(own: &str, timeout: Duration) -> Self {
        Self { own: own.into(), timeout, state: Mutex::default(), changed: watch::Sender::new(()) }
    }

    /// Takes in an entry of the table, and returns whether it is new. `run` is this daemon's run
    /// id.
    pub(super) fn note(&self, entry: Entry, run: &str, now: Instant) -> bool {
        let mut state = lock(&self.state);
        if let Some(name) = entry.key.strip_prefix(HOSTS) {
            let heartbeat =
                entry.value.as_ref().and_then(|it| serde_json::from_slice::<Heartbeat>(it).ok());
            let Some(heartbeat) = heartbeat else { return false };
            if heartbeat.run == run && heartbeat.lost_after.is_none() {
                self.judge(&mut state, now);
            }
            let earlier = state.hosts.get(name).filter(|it| it.is_alive());
            let lost = earlier.map(|it| it.lost.clone()).unwrap_or_default();
            if heartbeat.has_left || heartbeat.lost_after.is_some() || state.expelled.contains(name)
            {
                lost.cancel();
            }
            state.hosts.insert(
                name.into(),
                Member {
                    heartbeat,
                    written_at: entry.written_at,
                    revision: entry.revision,
                    at: now,
                    lost,
                },
            );
        } else if state.entries.get(&entry.key).is_none_or(|known| known.revision < entry.revision)
        {
            state.entries.insert(entry.key.clone(), entry);
        } else {
            return false;
        }
        drop(state);
        self.changed.send_replace(());
        true
    }

    /// These hosts count as lost, whatever they send.
    pub(super) fn expel(&self, hosts: &BTreeSet<String>) {
        let mut state = lock(&self.state);
        state.expelled.clone_from(hosts);
        hosts.iter().filter_map(|name| state.hosts.get(name)).for_each(|it| it.lost.cancel());
    }

    fn judge(&self, state: &mut State, now: Instant) {
        let unbroken = state.streak.filter(|(_, last)| now - *last < self.timeout / 2);
        let since = unbroken.map_or(now, |(since, _)| since);
        state.streak = Some((since, now));
        for (name, heard) in
            state.hosts.iter().filter(|(name, it)| **name != self.own && it.is_alive())
        {
            if now - heard.at.max(since) > Duration::from_millis(heard.heartbeat.timeout_ms) {
                tracing::warn!(host = name, "a host is lost");
                heard.lost.cancel();
            }
        }
    }

    /// Returns since when this host has been in unbroken contact with NATS, or `None` if it is out
    /// of contact. No other host can have declared it lost in that time.
    pub(super) fn lease(&self) -> Option<Instant> {
        let unbroken =
            lock(&self.state).streak.filter(|(_, last)| last.elapsed() < self.timeout / 2);
        unbroken.map(|(since, _)| since)
    }

    pub(super) fn entry(&self, key: &str) -> Option<Entry> {
        lock(&self.state).entries.get(key).cloned()
    }

    pub(super) fn entries_under(&self, prefix: &str) -> Vec<Entry> {
        let state = lock(&self.state);
        state
            .entries
            .values()
            .filter(|it| it.value.is_some() && it.key.starts_with(prefix))
            .cloned()
            .collect()
    }

    /// Visits all hosts in order of name, including those that are lost or have left.
    pub fn filter_map<T>(&self, mut pick: impl FnMut(&str, &Member) -> Option<T>) -> Vec<T> {
        lock(&self.state).hosts.iter().filter_map(|(name, heard)| pick(name, heard)).collect()
    }

    pub fn is_alive(&self, host: &str) -> bool {
        host == self.own || self.peer(host).is_some()
    }

    pub(super) fn is_running(&self, host: &str, run: &str) -> bool {
        lock(&self.state).hosts.get(host).is_some_and(|it| it.is_alive() && it.heartbeat.run == run)
    }

    pub fn peer(&self, host: &str) -> Option<Peer> {
        let state = lock(&self.state);
        let heard = state.hosts.get(host).filter(|it| it.is_alive() && host != self.own)?;
        Some(Peer {
            name: host.into(),
            address: heard.heartbeat.address.clone(),
            lost: heard.lost.clone(),
        })
    }

    pub fn is_drained(&self, host: &str) -> bool {
        self.entry(&drain_key(host)).is_some_and(|entry| entry.value.is_some())
    }

    /// The other hosts that take new work.
    pub fn open_peers(&self) -> Vec<(Peer, Heartbeat)> {
        let all = self.filter_map(|name, it| {
            (!it.heartbeat.is_stopping).then(|| (name.to_owned(), it.heartbeat.clone()))
        });
        let open = all.into_iter().filter(|(name, _)| !self.is_drained(name));
        open.filter_map(|(name, heartbeat)| Some((self.peer(&name)?, heartbeat))).collect()
    }

    /// Whether this host does the fleet-wide chores. The leader is the first live host by name that
    /// is not stopping. Two leaders at once do no harm.
    pub fn is_leader(&self) -> bool {
        let state = lock(&self.state);
        let mut able =
            state.hosts.iter().filter(|(_, it)| it.is_alive() && !it.heartbeat.is_stopping);
        able.next().is_some_and(|(name, _)| *name == self.own)
    }
}

pub(super) fn drain_key(host: &str) -> String {
    format!("drains.{}", token(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_host_is_lost_only_while_our_own_heartbeats_come_back() {
        let (members, start) = (Membership::new("a", Duration::from_secs(30)), Instant::now());
        let heartbeat = |host: &str, second| {
            let heartbeat =
                Heartbeat { run: host.into(), timeout_ms: 30_000, ..Heartbeat::default() };
            let value = Some(serde_json::to_vec(&heartbeat).unwrap().into());
            let entry = Entry {
                key: format!("{HOSTS}{host}"),
                value,
                revision: 1,
                written_at: SystemTime::now(),
            };
            members.note(entry, "a", start + Duration::from_secs(second));
            members.is_alive("b")
        };
        heartbeat("b", 0);
        // NATS is down from second 10 to second 100.
        assert_eq!([0, 10, 100, 110, 120, 130].map(|second| heartbeat("a", second)), [true; 6]);
        assert!(!heartbeat("a", 135));
        assert!(heartbeat("b", 140));
    }
}
