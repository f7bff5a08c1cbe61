//! Changes the fleet's keys while it serves, and expels hosts.
//!
//! A new key takes three steps, and each waits for all live hosts: they accept it, they use it, and
//! they refuse the old one. So no two honest hosts ever fail to understand each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use hotcell_api::{Code, HostKey, Result};
use hotcell_sync::lock;
use tokio::sync::RwLockReadGuard;
use tokio::time::timeout;

use super::Fleet;
use super::membership::Member;
use super::secret::FleetSecret;

/// A write to this key of the hosts table makes all hosts read the fleet's file at once.
pub(super) const NUDGE_KEY: &str = "secret";

impl Fleet {
    pub(super) fn secret(&self) -> Arc<FleetSecret> {
        lock(&self.secret).0.clone()
    }

    /// Reads the fleet's file, and takes in a newer version.
    pub(super) async fn refresh_secret(&self) -> Result<()> {
        let asked_at = Instant::now();
        let fetched = FleetSecret::fetch(&self.bucket, &self.id).await;
        let fetched = fetched.map_err(|error| Code::Unavailable.because(format!("{error:#}")))?;
        if fetched.version > self.secret().version {
            // No write with an older key is under way once this host has told of the new version.
            let _no_write = self.writing.write().await;
            let (identity, mut secret) = (fetched.identity()?, lock(&self.secret));
            if fetched.version > secret.0.version {
                self.keys.set_fleet_ring(fetched.ring.clone());
                self.members.expel(&fetched.expelled);
                self.identity.send_replace(identity);
                if fetched.expelled.contains(&self.host) {
                    self.give_up(EXPELLED);
                }
                secret.0 = fetched.into();
                self.announce();
            }
        }
        lock(&self.secret).1 = asked_at;
        Ok(())
    }

    /// Hold the guard from the encryption of a record until NATS has it. A host that may have been
    /// taken for lost may have missed a rotation, so it looks first.
    pub(super) async fn begin_write(&self) -> Result<RwLockReadGuard<'_, ()>> {
        let read_at = lock(&self.secret).1;
        if read_at.elapsed() > self.timeout / 2
            && self.members.lease().is_none_or(|it| it > read_at)
        {
            self.refresh_secret().await?;
        }
        Ok(self.writing.read().await)
    }

    pub(super) async fn rotate(self: &Arc<Self>, key: HostKey) -> Result<()> {
        let _alone = self.lock("rotation").await?;
        match key {
            // Each change notes the receipt keys so far.
            HostKey::Receipts => self.change_secret(|_| Ok(())).await,
            HostKey::Tokens => self.change_secret(|it| Ok(it.ring.replace_token_key()?)).await,
            HostKey::Secrets => self.replace_key().await,
        }
    }

    /// The host knew every key, so all are replaced.
    pub(super) async fn expel(self: &Arc<Self>, host: &str) -> Result<()> {
        let _alone = self.lock("rotation").await?;
        self.change_secret(|secret| {
            secret.expelled.insert(host.into());
            secret.receipt_keys.remove(host);
            Ok(secret.ring.replace_token_key()?)
        })
        .await?;
        self.replace_key().await
    }

    async fn replace_key(&self) -> Result<()> {
        self.change_secret(|it| Ok(it.ring.add_key()?)).await?;
        self.change_secret(|it| {
            it.ring.use_newest_key();
            Ok(())
        })
        .await?;
        let last = self.rows.table.last_revision().await?;
        self.change_secret(|it| {
            it.retired_at.resize(it.ring.keys().count() - 1, last);
            Ok(())
        })
        .await
    }

    /// Returns once every live host has the change. The caller holds the lock of rotations.
    async fn change_secret(
        &self,
        change: impl FnOnce(&mut FleetSecret) -> Result<()>,
    ) -> Result<()> {
        self.refresh_secret().await?;
        let mut secret = FleetSecret::clone(&self.secret());
        secret.receipt_keys = self.receipt_keys_by_host();
        secret.receipt_keys.entry(self.host.clone()).or_default().extend(self.keys.receipt_keys());
        change(&mut secret)?;
        secret.version += 1;
        secret.store(&self.bucket, &self.id).await?;
        self.refresh_secret().await?;
        self.hosts.table.put(NUDGE_KEY, secret.version.to_string().into()).await?;

        let (mut changes, deadline) =
            (self.members.changed.subscribe(), Instant::now() + 3 * self.timeout);
        let lags = |it: &Member| it.is_alive() && it.heartbeat.secret_version < secret.version;
        while let Some(host) =
            self.members.filter_map(|name, it| lags(it).then(|| name.to_owned())).pop()
        {
            if Instant::now() > deadline {
                return Err(Code::Busy.because(format!(
                    "the host {host} does not take the new key; check that it reaches S3, or expel it, and try again"
                )));
            }
            let _ = timeout(self.interval(), changes.changed()).await;
        }
        Ok(())
    }

    /// The receipt keys of all hosts that have ever been in the fleet, and were not expelled.
    pub(super) fn receipt_keys_by_host(&self) -> BTreeMap<String, BTreeSet<String>> {
        let secret = self.secret();
        let mut keys = secret.receipt_keys.clone();
        let proven = self.members.filter_map(|name, Member { heartbeat, .. }| {
            let is_proven = secret.accepts_proof(&heartbeat.proof, name, &heartbeat.receipt_key);
            (is_proven && !secret.expelled.contains(name))
                .then(|| (name.to_owned(), heartbeat.receipt_key.clone()))
        });
        for (host, key) in proven {
            keys.entry(host).or_default().insert(key);
        }
        keys
    }
}

pub(super) const EXPELLED: &str = "this host was expelled from its fleet; join with a new home";
