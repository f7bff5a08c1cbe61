//! Keeps a revoked key revoked, whatever NATS loses or brings back. Each revocation also has an empty
//! file in S3, and no record of such a key counts as valid.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use hotcell_api::{Key, Result, timestamp};
use hotcell_records::{Records, Table};
use hotcell_sync::lock;

use super::Fleet;
use super::row::Row;

const PREFIX: &str = "revoked";

/// The ids of the revoked keys, each with whether S3 has it.
pub(super) struct Revocations(Mutex<HashMap<String, bool>>);

impl Revocations {
    /// Call this before the index is emptied.
    pub fn in_index(records: &Records) -> Result<Self> {
        let keys = records.read_now(|tables| tables.key_states())?.into_iter();
        Ok(Self(Mutex::new(
            keys.filter(|(_, is_revoked)| *is_revoked).map(|(id, _)| (id, false)).collect(),
        )))
    }

    /// Notes a key that is revoked or deleted, and revokes one that was. Returns whether S3 lacks
    /// the revocation.
    pub fn enforce(&self, id: &str, row: Option<&mut Row>) -> Result<bool> {
        let mut revoked = lock(&self.0);
        match row.filter(|row| !row.content.finished) {
            None => return Ok(!*revoked.entry(id.into()).or_default()),
            Some(row) if revoked.contains_key(id) => {
                tracing::warn!(key = id, "NATS has a revoked key as valid; it stays revoked");
                let revoked_at = Some(timestamp(SystemTime::now()));
                row.set(&Key { revoked_at, ..row.record()? }, &())?;
            }
            Some(_) => {}
        }
        Ok(false)
    }
}

impl Fleet {
    /// Writes the revocations that S3 lacks.
    pub(super) async fn store_revocations(&self) -> Result<()> {
        let known = lock(&self.revocations.0).clone();
        for (id, _) in known.into_iter().filter(|(_, is_stored)| !is_stored) {
            self.bucket.put(&format!("{PREFIX}/{id}"), Default::default()).await?;
            lock(&self.revocations.0).insert(id, true);
        }
        Ok(())
    }

    /// Learns of all revocations in S3, and applies those that NATS has not brought.
    pub(super) async fn load_revocations(self: &Arc<Self>) -> Result<()> {
        let listed = self.bucket.list(PREFIX).await?;
        let ids = listed.iter().filter_map(|it| it.key.rsplit('/').next());
        lock(&self.revocations.0).extend(ids.map(|id| (id.to_owned(), true)));
        for (id, is_revoked) in self.read(|tables| tables.key_states()).await? {
            if !is_revoked && lock(&self.revocations.0).contains_key(&id) {
                self.revert(Table::Key, &id).await?;
            }
        }
        Ok(())
    }
}
