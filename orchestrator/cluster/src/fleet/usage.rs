//! Enforces quotas across hosts. One NATS key for each tenant holds its load on each host and the
//! size of its objects. A guest starts only after a compare-and-swap of that key has counted it.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hotcell_api::{Result, Usage};
use hotcell_guests::require_within_quota;
use hotcell_store::Digest;
use hotcell_sync::lock;
use hotcell_tenant::{Load, Tenant};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::sweep::Roots;
use super::{Fleet, token};

/// What this host keeps in memory about a tenant.
#[derive(Default)]
pub(super) struct Account {
    /// The objects that this host has seen in S3 since the last sweep.
    pub shared: Mutex<HashSet<Digest>>,
    /// What deleted records referred to. The next sweep may delete it even if it is recent.
    pub released: Mutex<Roots>,
    /// The number of live upload guards.
    pub sharers: Mutex<usize>,
    pub is_cache_due: AtomicBool,
    pub row_bytes: AtomicI64,
    /// The bytes of objects uploaded since the tenant's usage key was last written.
    pub unreported_bytes: AtomicU64,
    requests: AtomicU64,
    reporting: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Shares {
    loads: BTreeMap<String, Load>,
    object_bytes: u64,
}

pub(super) fn usage_key(tenant: &str) -> String {
    format!("usage.{}", token(tenant))
}

impl Fleet {
    /// Counts a guest against the tenant's fleet-wide quota. The caller must take its local
    /// admission ticket before it drops the guard.
    pub async fn reserve(
        self: &Arc<Self>,
        tenant: &Tenant,
        load: Load,
    ) -> Result<tokio::sync::OwnedMutexGuard<()>> {
        let alone = self.account(&tenant.id).reporting.clone().lock_owned().await;
        if self.require_quota(tenant, load).is_err() {
            self.hosts.catch_up().await?;
        }
        // If the caller takes no ticket, the next report undoes the reservation.
        self.engine()?.host.admission.note_change(&tenant.id);
        self.write_usage(tenant, Some(load), None).await.map(|()| alone)
    }

    /// Checks the tenant's quota against this host's view of the fleet, which may be stale.
    pub fn require_quota(&self, tenant: &Tenant, load: Load) -> Result<()> {
        let own = self.engine()?.host.admission.demand(&tenant.id);
        require_within_quota(tenant, self.elsewhere(&self.shares(&tenant.id).0).plus(own), load)
    }

    /// Publishes the tenant's current usage on this host. `object_bytes` is a sweep's measured
    /// total.
    pub async fn report(
        self: &Arc<Self>,
        tenant: &Tenant,
        object_bytes: Option<u64>,
    ) -> Result<()> {
        let account = self.account(&tenant.id);
        let _alone = account.reporting.lock().await;
        self.write_usage(tenant, None, object_bytes).await
    }

    pub(super) async fn report_usage(self: Arc<Self>) {
        let Ok(engine) = self.engine() else { return };
        let mut tenants = engine.guests.registry.all();
        loop {
            for tenant in tenants.iter().filter(|tenant| !tenant.deleted.is_cancelled()) {
                if self.report(tenant, None).await.is_err() {
                    engine.host.admission.note_change(&tenant.id);
                    tokio::time::sleep(self.interval()).await;
                }
            }
            self.work_index.changed.notify_one();
            tenants = match timeout(self.interval(), engine.host.admission.changed_tenants()).await
            {
                Ok(changed) => {
                    changed.iter().filter_map(|id| engine.guests.registry.with_id(id)).collect()
                }
                Err(_) => engine.guests.registry.all(),
            };
        }
    }

    /// The caller holds `reporting`.
    async fn write_usage(
        self: &Arc<Self>,
        tenant: &Tenant,
        more: Option<Load>,
        measured: Option<u64>,
    ) -> Result<()> {
        let (engine, account) = (self.engine()?, self.account(&tenant.id));
        loop {
            let ((mut shares, revision), own) =
                (self.shares(&tenant.id), engine.host.admission.demand(&tenant.id));
            more.map(|more| require_within_quota(tenant, self.elsewhere(&shares).plus(own), more))
                .transpose()?;
            let (own, bytes) =
                (own.plus(more.unwrap_or_default()), account.unreported_bytes.load(Relaxed));
            let earlier = shares.loads.insert(self.host.clone(), own).unwrap_or_default();
            if earlier == own && bytes == 0 && measured.is_none() && more.is_none() {
                return Ok(());
            }
            shares.loads.retain(|_, load| *load != Load::default());
            shares.object_bytes = measured.unwrap_or(shares.object_bytes.saturating_add(bytes));
            let value = Some(serde_json::to_vec(&shares)?);
            if self.swap_host_entry(&usage_key(&tenant.id), value, revision).await?.is_some() {
                let _ = account
                    .unreported_bytes
                    .fetch_update(Relaxed, Relaxed, |it| Some(it.saturating_sub(bytes)));
                return Ok(());
            }
        }
    }

    fn shares(&self, tenant: &str) -> (Shares, u64) {
        let Some(entry) = self.members.entry(&usage_key(tenant)) else { return Default::default() };
        (
            entry.value.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default(),
            entry.revision,
        )
    }

    fn elsewhere(&self, shares: &Shares) -> Load {
        let others = shares.loads.iter().filter(|(host, _)| self.members.peer(host).is_some());
        others.fold(Load::default(), |sum, (_, load)| sum.plus(*load))
    }

    pub fn stored_bytes(&self, tenant: &str) -> u64 {
        let account = self.account(tenant);
        let of_rows = account.row_bytes.load(Relaxed).max(0).cast_unsigned();
        self.shares(tenant)
            .0
            .object_bytes
            .saturating_add(account.unreported_bytes.load(Relaxed) + of_rows)
    }

    pub fn add_others(&self, tenant: &str, mut usage: Usage) -> Usage {
        let others = self.elsewhere(&self.shares(tenant).0);
        usage.sandboxes += others.sandboxes;
        usage.vcpus += others.vcpus;
        usage.memory_bytes += others.memory_bytes;
        usage.queued += self.work_index.places(tenant);
        usage
    }

    /// How many of a tenant's requests this host may take in a second.
    pub fn request_rate(&self, tenant: &str, quota: u64) -> u64 {
        let is_other = |name: &str| name != self.host;
        let others = self.members.filter_map(|name, it| {
            it.heartbeat.requests.get(tenant).copied().filter(|_| it.is_alive() && is_other(name))
        });
        share_of_rate(quota, &others)
    }

    pub fn count_request(&self, tenant: &str) {
        self.account(tenant).requests.fetch_add(1, Relaxed);
    }

    pub(super) fn take_request_rates(&self, elapsed: Duration) -> BTreeMap<String, u64> {
        let rate = |count: u64| (count as f64 / elapsed.as_secs_f64().max(1.0)).ceil() as u64;
        let accounts = lock(&self.accounts);
        let rates = accounts
            .iter()
            .map(|(tenant, it)| (tenant.clone(), rate(it.requests.swap(0, Relaxed))));
        rates.filter(|(_, rate)| *rate > 0).collect()
    }
}

/// Returns the part of `quota` that other hosts leave unused, but at least an equal share.
fn share_of_rate(quota: u64, others: &[u64]) -> u64 {
    let left = others.iter().fold(quota, |left, rate| left.saturating_sub(*rate));
    left.max(quota.div_ceil(others.len() as u64 + 1))
}

#[cfg(test)]
mod tests {
    use super::share_of_rate;

    #[test]
    fn a_busy_host_gets_what_others_leave_and_all_that_are_busy_settle_at_the_quota() {
        assert_eq!(
            [&[][..], &[10, 20], &[90, 90], &[30, 30]].map(|it| share_of_rate(90, it)),
            [90, 60, 30, 30]
        );
    }
}
