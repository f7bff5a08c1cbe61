//! The table of hosts, in memory: heartbeats, locks, and what each tenant uses. A host is lost when
//! it has been silent for its timeout while our own heartbeats came back without a gap. So no clock
//! is compared with another, and a host that is cut off itself declares nobody lost.

use std::collections::{BTreeMap, HashMap};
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
    /// Hosts that differ in it cannot be in one fleet.
    pub protocol: u32,
    pub version: String,
    /// Another one for each start of the daemon.
    pub run: String,
    pub address: String,
    pub timeout_ms: u64,
    pub profiles: Vec<Profile>,
    pub emulated: bool,
    /// Hosts that share it can restore each other's memory.
    pub machine: String,
    pub receipt_key: String,
    /// That it has the fleet's key, and so that `receipt_key` is a host's.
    pub proof: String,
    pub capacity: Load,
    pub running: Load,
    pub unpublished: u32,
    pub is_stopping: bool,
    pub has_left: bool,
    /// The steward writes here when it was last heard, so that hosts which start later know at once.
    pub lost_after: Option<String>,
    /// The revisions of the sweeps' locks for which it stands still.
    pub still: Vec<u64>,
    /// A second, by tenant.
    pub requests: BTreeMap<String, u64>,
}

/// Another host, while it lives.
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
    /// All that is no heartbeat.
    entries: HashMap<String, Entry>,
    /// The first and the last of our heartbeats that came back without a gap.
    streak: Option<(Instant, Instant)>,
}

impl Membership {
    pub(super) fn new(own: &str, timeout: Duration) -> Self {
        Self { own: own.into(), timeout, state: Mutex::default(), changed: watch::Sender::new(()) }
    }

    /// Returns whether it is news. `run` is this daemon's.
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
            if heartbeat.has_left || heartbeat.lost_after.is_some() {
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

    /// Since when nobody can have declared this host lost, if it knows what they all do now.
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

    /// By name, those that are lost or have left too.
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

    /// The chores that one host is enough for are those of the first that lives. No harm comes of two.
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
        // NATS is away from 10 to 100.
        assert_eq!([0, 10, 100, 110, 120, 130].map(|second| heartbeat("a", second)), [true; 6]);
        assert!(!heartbeat("a", 135));
        assert!(heartbeat("b", 140));
    }
}
