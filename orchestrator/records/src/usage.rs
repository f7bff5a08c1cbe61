//! The table of usage. A row holds totals, not increments, so writing it twice counts nothing twice.

use std::time::SystemTime;

use hotcell_api::{Labels, Result, Task, WorkUsage, timestamp};
use serde::{Deserialize, Serialize};

use crate::history::charged_bytes;
use crate::{Record, Tables};

/// What one task or sandbox has used in one hour, with one set of labels.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UsageRecord {
    pub work: String,
    /// It tells the rows of one id apart, and counts from 0 for each sandbox.
    pub part: u64,
    /// Such as `2030-01-31T23`.
    pub hour: String,
    pub labels: Labels,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub usage: WorkUsage,
}

impl UsageRecord {
    pub fn hour_of(time: SystemTime) -> String {
        timestamp(time).chars().take("2030-01-31T23".len()).collect()
    }

    /// A task counts in the hour in which its result is recorded, so no past hour changes.
    pub(crate) fn of_task(task: &Task) -> Self {
        Self {
            work: task.task.clone(),
            part: birth_of(task),
            hour: Self::hour_of(SystemTime::now()),
            labels: task.labels.clone(),
            vcpus: task.vcpus.unwrap_or(0),
            memory_mib: task.memory_mib.unwrap_or(0),
            usage: task.usage,
        }
    }
}

/// The digits of a task's time of creation. In a fleet, an idempotency key brings the id of a deleted
/// task back, so the id alone is not unique.
pub(crate) fn birth_of(task: &Task) -> u64 {
    task.run.created_at.replace(|it: char| !it.is_ascii_digit(), "").parse().unwrap_or(0)
}

impl Record for UsageRecord {
    const TABLE: &str = "usage";

    fn key(&self) -> String {
        format!("{}-{}", self.work, self.part)
    }

    fn parent(&self) -> &str {
        &self.hour
    }
}

impl Tables<'_> {
    /// Returns the bytes that this adds to the tenant's storage.
    pub fn put_usage(&self, tenant: &str, usage: &UsageRecord) -> Result<u64> {
        let (id, text) = (usage.key(), serde_json::to_string(usage)?);
        let update = "UPDATE usage SET parent = ?2, record = ?3 WHERE id = ?1";
        self.execute(update, (id, &usage.hour, &text))?;
        match self.0.changes() {
            0 => self.insert(tenant, usage, &()).map(|_| charged_bytes(&text)),
            _ => Ok(0),
        }
    }

    /// Returns the next few rows after the hour and id `after`, and before the hour `until`. Each
    /// comes with the id of its tenant.
    pub fn usage_after(
        &self,
        tenant: Option<&str>,
        (hour, id): (&str, &str),
        until: &str,
    ) -> Result<Vec<(String, String)>> {
        let owner = if tenant.is_some() { "tenant = ?1" } else { "?1 IS NULL" };
        let query = format!(
            "SELECT tenant, record FROM usage WHERE {owner} AND (parent, id) > (?2, ?3) AND parent < ?4
             ORDER BY parent, id LIMIT 100"
        );
        self.rows(&query, (tenant, hour, id, until))
    }
}
