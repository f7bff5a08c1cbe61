//! Encrypts again all that an earlier key has encrypted, so that this key opens nothing in the database.

use hotcell_api::Result;
use serde_json::Value;

use crate::{Durability, Records, Tables, jobs};

/// Each table whose records hold a tenant's ciphertext, and the field that is one or a map of them.
const RECORDS: [(&str, &str); 3] =
    [("evidence", "sealed_request"), ("services", "requests"), ("webhooks", "sealed_key")];
/// Other work gets the database after this many rows.
const BATCH: u32 = 200;

impl Records {
    /// A host in a fleet has only its jobs under its own key. This blocks.
    pub fn reseal(&self, stands_alone: bool) -> Result<()> {
        for table in jobs::TABLES {
            self.rewrite((table, "job"), |tables, _, job| {
                tables.seal_variables(tables.unseal_variables(job)?)
            })?;
        }
        for (table, field) in RECORDS.into_iter().filter(|_| stands_alone) {
            self.rewrite((table, "record"), |tables, tenant, record| {
                let mut record: Value = serde_json::from_str(&record)?;
                record.get_mut(field).map_or(Ok(()), |it| tables.reseal_value(tenant, it))?;
                Ok(record.to_string())
            })?;
        }
        self.write_now(Durability::PowerLoss, |_| Ok(()))?;
        self.read_now(|tables| tables.forget_deleted())
    }

    /// `change` gets the tenant and the column's text.
    fn rewrite(
        &self,
        (table, column): (&str, &str),
        change: impl Fn(&Tables<'_>, &str, String) -> Result<String>,
    ) -> Result<()> {
        let next = format!(
            "SELECT sequence, tenant, {column} FROM {table} WHERE sequence > ?1 ORDER BY sequence LIMIT {BATCH}"
        );
        let update = format!("UPDATE {table} SET {column} = ?2 WHERE sequence = ?1");
        let mut position = Some(i64::MIN);
        while let Some(after) = position {
            position = self.write_now(Durability::DaemonCrash, |tables| {
                let rows = tables.rows::<(i64, String, Option<String>)>(&next, [after])?;
                let last = rows.last().map(|row| row.0);
                for (sequence, tenant, text) in rows {
                    let Some(text) = text.filter(|it| it.contains("sealed") || column == "record")
                    else {
                        continue;
                    };
                    // What no key opens cannot leak, and must not keep the rest under an old key.
                    let Ok(changed) = change(tables, &tenant, text) else { continue };
                    tables.unshared(|| tables.execute(&update, (sequence, changed)))?;
                }
                Ok(last)
            })?;
        }
        Ok(())
    }
}

impl Tables<'_> {
    fn reseal_value(&self, tenant: &str, value: &mut Value) -> Result<()> {
        match value {
            Value::Object(map) => {
                map.values_mut().try_for_each(|it| self.reseal_value(tenant, it))?
            }
            Value::String(sealed) if !sealed.is_empty() => {
                let ring = self.1.ring();
                *sealed = ring.seal(tenant, ring.unseal(tenant, sealed)?)?;
            }
            _ => {}
        }
        Ok(())
    }
}
