//! Changes the fleet's keys while it serves, and expels hosts.
//!
//! A new key takes three steps, and each waits for all live hosts: they accept it, they use it, and
//! they refuse the old one. So no two honest hosts ever fail to understand each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use hotcell_api::{Code, HostKey, Result};
use hotcell_fleet::Swap;
use hotcell_sync::lock;
use tokio::time::timeout;

use super::Fleet;
use super::locks::FleetLock;
use super::membership::Member;
use super::row::Row;
use super::secret::FleetSecret;

/// A write to this key of the hosts table makes all hosts read the fleet's file at once.
pub(super) const NUDGE_KEY: &str = "secret";

impl Fleet {
    pub(super) fn secret(&self) -> Arc<FleetSecret> {
        lock(&self.secret).0.clone()
    }

    /// Reads the fleet's file, and takes in a newer version.
    pub(super) async fn refresh_secret(&self) -> Result<()> {
        let (asked_at, known) = (Instant::now(), self.secret());
        let fetched = FleetSecret::fetch(&self.bucket, &self.id).await;
        let fetched = fetched.map_err(|error| Code::Unavailable.because(format!("{error:#}")))?;
        if fetched.version < known.version {
            // A late write or a restored bucket has dropped keys that may be in use.
            self.secret().store(&self.bucket, &self.id).await?;
        } else if fetched.version > self.secret().version {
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

    /// The start of this host's lease, if it has read the fleet's file since. No rotation has then
    /// passed it by.
    fn informed_lease(&self) -> Option<Instant> {
        let read_at = lock(&self.secret).1;
        self.members.lease().filter(|since| *since <= read_at)
    }

    /// Encrypts a record with the key in use, and writes it if NATS has it at `revision`.
    pub(super) async fn write_row(
        &self,
        key: &str,
        row: &mut Option<Row>,
        mut revision: u64,
    ) -> Result<Swap> {
        loop {
            if self.informed_lease().is_none() {
                self.refresh_secret().await?;
            }
            let writing = self.writing.read().await;
            let (lease, used) = (self.informed_lease(), self.secret());
            let value = match row {
                Some(row) => Some(bytes::Bytes::from(self.encode(key, row).await?)),
                None => None,
            };
            let swapped = self.swap_value(key, value, revision).await?;
            drop(writing);
            let is_certain = row.is_none() || lease.is_some() && lease == self.members.lease();
            match &swapped {
                Swap::Done(entry) if !is_certain => revision = entry.revision,
                _ => return Ok(swapped),
            }
            // This host may have counted as lost, and others refuse a record under a retired key.
            self.refresh_secret().await?;
            if self.secret().ring.current() == used.ring.current() {
                return Ok(swapped);
            }
        }
    }

    pub(super) async fn rotate(self: &Arc<Self>, key: HostKey) -> Result<()> {
        let held = &mut self.lock("rotation").await?;
        match key {
            // Each change notes the receipt keys so far.
            HostKey::Receipts => self.change_secret(held, |_| Ok(())).await,
            HostKey::Tokens => {
                self.change_secret(held, |it| Ok(it.ring.replace_token_key()?)).await
            }
            HostKey::Secrets => self.replace_key(held).await,
        }
    }

    /// The host knew every key, so all are replaced.
    pub(super) async fn expel(self: &Arc<Self>, host: &str) -> Result<()> {
        let held = &mut self.lock("rotation").await?;
        self.change_secret(held, |secret| {
            secret.expelled.insert(host.into());
            secret.leaked = secret.ring.keys().count();
            secret.receipt_keys.remove(host);
            Ok(secret.ring.replace_token_key()?)
        })
        .await?;
        self.replace_key(held).await
    }

    async fn replace_key(&self, held: &mut FleetLock) -> Result<()> {
        self.change_secret(held, |it| Ok(it.ring.add_key()?)).await?;
        self.change_secret(held, |it| {
            it.ring.use_newest_key();
            Ok(())
        })
        .await?;
        let last = self.rows.table.last_revision().await?;
        self.change_secret(held, |it| {
            let in_use = it.ring.keys().position(|key| key == it.ring.current());
            it.retired_at.resize(in_use.unwrap_or_default(), last);
            Ok(())
        })
        .await
    }

    /// Returns once every live host has the change.
    async fn change_secret(
        &self,
        held: &mut FleetLock,
        change: impl FnOnce(&mut FleetSecret) -> Result<()>,
    ) -> Result<()> {
        self.refresh_secret().await?;
        let mut secret = FleetSecret::clone(&self.secret());
        secret.receipt_keys = self.receipt_keys_by_host();
        secret.receipt_keys.entry(self.host.clone()).or_default().extend(self.keys.receipt_keys());
        change(&mut secret)?;
        // If this host stalls here and loses the lock, the next holder's version is the higher one.
        secret.version += held.renew().await?;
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
        // A version that another holder has written may lack this change.
        held.renew().await.map(drop)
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
