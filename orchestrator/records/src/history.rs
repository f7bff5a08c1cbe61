//! What the tables of usage and of events share. Their rows outlive the work that they tell of, and
//! go only with age.

use hotcell_api::Result;

use crate::Tables;

/// A tenant cannot delete these rows, so only those that many labels make larger than this count
/// against its storage. The schema has an index of them.
const FREE_CHARACTERS: usize = 4096;

/// Returns how many of a row's bytes count against its tenant's storage.
pub fn charged_bytes(record: &str) -> u64 {
    if record.chars().count() > FREE_CHARACTERS { record.len() as u64 } else { 0 }
}

/// Returns the name of the tenant with this id.
pub fn tenant_name(id: &str) -> &str {
    id.split_once('.').map_or(id, |(name, _)| name)
}

impl Tables<'_> {
    pub(crate) fn charged_history_bytes(&self, tenant: &str) -> Result<u64> {
        let bytes = ["usage", "events"].into_iter().map(|table| {
            let sum = format!(
                "SELECT COALESCE(SUM(octet_length(record)), 0) FROM {table} INDEXED BY large_{table}
                 WHERE tenant = ?1 AND length(record) > {FREE_CHARACTERS}"
            );
            Ok(self.row::<(i64,)>(&sum, [tenant])?.map_or(0, |(bytes,)| bytes.cast_unsigned()))
        });
        bytes.sum()
    }

    /// Deletes some of the usage and the events that were first written before these positions, and
    /// returns whether there may be more.
    pub fn expire_history(&self, usage_before: i64, events_before: i64) -> Result<bool> {
        const AT_ONCE: u64 = 500;
        let mut has_more = false;
        for (table, before) in [("usage", usage_before), ("events", events_before)] {
            let oldest =
                format!("SELECT sequence FROM {table} WHERE sequence < ?1 LIMIT {AT_ONCE}");
            self.execute(&format!("DELETE FROM {table} WHERE sequence IN ({oldest})"), [before])?;
            has_more |= self.0.changes() == AT_ONCE;
        }
        Ok(has_more)
    }
}
