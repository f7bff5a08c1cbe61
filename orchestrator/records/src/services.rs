//! Services, and the sandboxes that are their instances.

use std::collections::BTreeMap;

use hotcell_api::{Result, ServiceRevision};
use serde::{Deserialize, Serialize};

use crate::{Record, Tables};

/// The queries repeat the expressions of the index `instances`, so that they read no record.
const OF_SERVICE: &str = "FROM sandboxes WHERE record ->> '$.instance.service_id' = ?1";

#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub id: String,
    /// The tenant's id.
    pub tenant: String,
    pub name: String,
    pub created_at: String,
    /// A removed service keeps its record until every host has removed its instances.
    pub removed_at: Option<String>,
    pub public: bool,
    /// The token is derived from this.
    pub token_salt: String,
    /// A key's instance of an earlier revision than this has been given up.
    pub keys_since: u32,
    /// Newest first.
    pub revisions: Vec<ServiceRevision>,
    /// The request of each revision, encrypted, since it has secrets and variables.
    pub requests: BTreeMap<u32, String>,
}

impl Record for ServiceRecord {
    const TABLE: &str = "services";

    fn key(&self) -> String {
        self.id.clone()
    }
}

/// An instance that has not ended.
pub struct InstanceRow {
    pub sandbox: String,
    pub revision: u32,
    pub has_key: bool,
}

impl Tables<'_> {
    pub fn instances(&self, service: &str) -> Result<Vec<InstanceRow>> {
        let query = format!(
            "SELECT id, record ->> '$.instance.revision', record ->> '$.instance.key_hash' NOTNULL {OF_SERVICE} AND finished = 0"
        );
        let rows = self.rows(&query, [service])?.into_iter();
        Ok(rows
            .map(|(sandbox, revision, has_key)| InstanceRow { sandbox, revision, has_key })
            .collect())
    }

    /// Returns how many instances run, and how many are paused.
    pub fn count_instances(&self, service: &str) -> Result<(u32, u32)> {
        let query = format!(
            "SELECT COUNT(*), COUNT(*) FILTER (WHERE record ->> '$.state' = 'paused') {OF_SERVICE} AND finished = 0"
        );
        let (all, paused): (u32, u32) = self.row(&query, [service])?.unwrap_or_default();
        Ok((all - paused, paused))
    }

    pub fn count_keys(&self, service: &ServiceRecord) -> Result<u32> {
        let query = format!(
            "SELECT COUNT(*) {OF_SERVICE} AND finished = 0 AND record ->> '$.instance.key_hash' NOTNULL
             AND record ->> '$.instance.revision' >= ?2"
        );
        Ok(self.row(&query, (&service.id, service.keys_since))?.map_or(0, |(count,)| count))
    }

    pub fn instance_with_key(&self, service: &ServiceRecord, hash: &str) -> Result<Option<String>> {
        let query = format!(
            "SELECT id {OF_SERVICE} AND finished = 0 AND record ->> '$.instance.key_hash' = ?2
             AND record ->> '$.instance.revision' >= ?3"
        );
        Ok(self.row(&query, (&service.id, hash, service.keys_since))?.map(|(id,)| id))
    }

    /// Returns the ids of up to `limit` instances: first the running ones, and then the newest.
    pub fn recent_instances(&self, service: &str, limit: u32) -> Result<Vec<String>> {
        let query = format!(
            "SELECT id {OF_SERVICE} ORDER BY record ->> '$.state' = 'running' DESC, sequence DESC LIMIT ?2"
        );
        Ok(self.rows(&query, (service, limit))?.into_iter().map(|(id,)| id).collect())
    }

    /// Returns the ended instances past the newest `kept`. One that its owner has stopped has a diff,
    /// and is left out.
    pub fn spent_instances(&self, service: &str, kept: u32) -> Result<Vec<String>> {
        let query = format!(
            "SELECT id {OF_SERVICE} AND finished = 1 AND record ->> '$.result' ISNULL ORDER BY sequence DESC LIMIT -1 OFFSET ?2"
        );
        Ok(self.rows(&query, (service, kept))?.into_iter().map(|(id,)| id).collect())
    }
}
