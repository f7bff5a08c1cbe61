//! The fleet's keys, as its file in S3 has them. Whoever can read that file is a member.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use hotcell_evidence::{Keyring, keyed_hash};
use hotcell_fleet::{Bucket, PeerIdentity};
use serde::{Deserialize, Serialize};

/// The first format has only the first key.
const FORMAT: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FleetSecret {
    format: u32,
    /// Goes up with each change. Heartbeats tell which version each host uses.
    #[serde(default)]
    pub version: u64,
    #[serde(flatten)]
    pub ring: Keyring,
    /// For each retired key, oldest first, the last revision of a record that it may have encrypted.
    #[serde(default)]
    pub retired_at: Vec<u64>,
    #[serde(default)]
    pub expelled: BTreeSet<String>,
    /// How many of the keys an expelled host knows.
    #[serde(default)]
    pub leaked: usize,
    /// The keys that each host has signed receipts with, up to the last rotation.
    #[serde(default)]
    pub receipt_keys: BTreeMap<String, BTreeSet<String>>,
}

pub(super) fn secret_key(fleet: &str) -> String {
    format!("fleets/{fleet}")
}

impl FleetSecret {
    pub fn new(ring: Keyring) -> Self {
        let (version, retired_at, expelled, leaked, receipt_keys) = Default::default();
        Self { format: FORMAT, version, ring, retired_at, expelled, leaked, receipt_keys }
    }

    pub async fn fetch(bucket: &Bucket, fleet: &str) -> Result<Self> {
        let found = bucket.get(&secret_key(fleet)).await?;
        let found = found
            .context("that bucket is not this fleet's; give the same --s3 as its other hosts")?;
        let secret = serde_json::from_slice::<Self>(&found.whole().await?).ok();
        secret.filter(|it| it.format <= FORMAT).context(
            "the fleet's key in S3 is damaged, or a newer Hotcell wrote it; restore it from a backup, or upgrade",
        )
    }

    pub async fn store(&self, bucket: &Bucket, fleet: &str) -> Result<()> {
        let text = serde_json::to_vec(&Self { format: FORMAT, ..self.clone() })?;
        let stored = bucket.put(&secret_key(fleet), text.into()).await;
        stored.context("cannot write to the bucket; check the credentials' rights")
    }

    /// Whether a key of this generation may have written the record at `revision`.
    pub fn allows(&self, generation: usize, revision: u64) -> bool {
        self.retired_at.get(generation).is_none_or(|last| revision <= *last)
    }

    fn trusted_keys(&self) -> impl Iterator<Item = &[u8; 32]> {
        self.ring.keys().skip(self.retired_at.len())
    }

    pub fn identity(&self) -> Result<PeerIdentity> {
        let seed = |key: &[u8; 32]| blake3::derive_key("hotcell peer identity", key);
        let trusted = Vec::from_iter(self.trusted_keys().map(seed));
        let mut identity = PeerIdentity::new(seed(self.ring.current()), &trusted)?;
        identity.revoked = self.leaked.min(self.retired_at.len());
        Ok(identity)
    }

    /// Shows that a receipt key comes from a host with the fleet's key.
    pub fn proof(&self, host: &str, receipt_key: &str) -> String {
        proof_by(self.ring.current(), host, receipt_key)
    }

    pub fn accepts_proof(&self, proof: &str, host: &str, receipt_key: &str) -> bool {
        self.trusted_keys().any(|key| proof_by(key, host, receipt_key) == proof)
    }
}

fn proof_by(key: &[u8; 32], host: &str, receipt_key: &str) -> String {
    keyed_hash(key, serde_json::json!(["host", host, receipt_key]).to_string().as_bytes())
}
