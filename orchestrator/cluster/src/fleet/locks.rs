//! Fleet-wide locks. A lock lapses when its daemon is lost or restarts, so it needs no lease.

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Code, Error, Result};
use hotcell_fleet::Entry;
use hotcell_sync::KeyedGuard;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{Fleet, token};

/// The wait is long because a build locks its tenant's template names while the template boots.
const LOCK_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Serialize, Deserialize)]
struct Holder {
    host: String,
    run: String,
    nonce: String,
}

impl Holder {
    fn of(entry: &Entry) -> Option<Self> {
        serde_json::from_slice(entry.value.as_ref()?).ok()
    }
}

pub struct FleetLock {
    fleet: Arc<Fleet>,
    key: String,
    value: Vec<u8>,
    pub(super) revision: u64,
    turn: Option<KeyedGuard>,
}

pub(super) fn lock_key(name: &str) -> String {
    format!("locks.{}", token(name).replace(' ', "-"))
}

impl Fleet {
    /// Takes a fleet-wide lock, and then catches up on all that earlier holders have published.
    pub async fn lock(self: &Arc<Self>, name: &str) -> Result<FleetLock> {
        let (key, nonce) = (lock_key(name), hotcell_runtime::random_hex::<8>()?);
        let value = serde_json::to_vec(&Holder {
            host: self.host.clone(),
            run: self.heartbeat.run.clone(),
            nonce,
        })?;
        let turn = Some(self.locks.lock(&key).await);
        // The guard is made first, because a write that reports failure may still have happened.
        let mut held = FleetLock { fleet: self.clone(), key, value, revision: 0, turn };
        let take = async {
            let mut changes = self.members.changed.subscribe();
            loop {
                let entry = self.members.entry(&held.key);
                if entry.as_ref().is_some_and(|entry| self.is_held(entry)) {
                    self.readiness()?;
                    let _ = timeout(self.interval(), changes.changed()).await;
                } else if let Some(revision) = self
                    .swap_host_entry(
                        &held.key,
                        Some(held.value.clone()),
                        entry.map_or(0, |it| it.revision),
                    )
                    .await?
                {
                    return Ok::<_, Error>(revision);
                } else {
                    self.hosts.catch_up().await?;
                }
            }
        };
        let busy =
            |_| Code::Busy.because("another host is changing the same thing; try again later");
        held.revision = timeout(LOCK_TIMEOUT, take).await.map_err(busy)??;
        self.rows.catch_up().await?;
        Ok(held)
    }

    pub(super) fn is_held(&self, entry: &Entry) -> bool {
        Holder::of(entry).is_some_and(|holder| self.members.is_running(&holder.host, &holder.run))
    }

    pub(super) fn is_own_lock(&self, entry: &Entry) -> bool {
        Holder::of(entry).is_some_and(|holder| holder.host == self.host)
    }

    async fn release(self: &Arc<Self>, key: &str, value: &[u8]) -> Result<()> {
        if let Some(entry) =
            self.hosts.table.get(key).await?.filter(|it| it.value.as_deref() == Some(value))
        {
            self.swap_host_entry(key, None, entry.revision).await?;
        }
        Ok(())
    }
}

impl FleetLock {
    /// Fails if the lock has lapsed and was taken away. Otherwise it returns a fencing token, which
    /// is above that of every earlier holder.
    pub(super) async fn renew(&mut self) -> Result<u64> {
        let value = Some(self.value.clone());
        let renewed = self.fleet.swap_host_entry(&self.key, value, self.revision).await?;
        self.revision = renewed.ok_or_else(|| {
            Code::Busy.because("this host counted as lost halfway through the change; try again")
        })?;
        Ok(self.revision)
    }
}

impl Drop for FleetLock {
    fn drop(&mut self) {
        let (fleet, key, value, turn) =
            (self.fleet.clone(), self.key.clone(), self.value.clone(), self.turn.take());
        tokio::spawn(async move {
            let mut turn = turn;
            while fleet.release(&key, &value).await.is_err() {
                // Local waiters are let through, so that they see the outage too.
                drop(turn.take());
                sleep(fleet.interval()).await;
            }
        });
    }
}
