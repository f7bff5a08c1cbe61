//! Encodes jobs for storage. A job is the data needed to run or resume a record's work. Its
//! environment variables are encrypted, so their values never reach the database or its log.

use hotcell_api::{Code, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Tables;

/// Every object of this name, at any depth of a job, is encrypted.
const FIELD: &str = "env";
/// The secrets in a field of this name are encrypted already, but perhaps before the last rotation.
const SECRETS: &str = "sealed";
/// The only key of an encrypted object. No variable's name can have an `=`.
const SEALED: &str = "=sealed";
/// The encryption context, which separates these ciphertexts from others under the same key.
const CONTEXT: &str = "variables of a job";
pub(super) const TABLES: [&str; 4] = ["tasks", "sandboxes", "commands", "snapshots"];

impl Tables<'_> {
    pub(super) fn encode_job(&self, job: &impl Serialize) -> Result<String> {
        self.seal_variables(serde_json::to_string(job)?)
    }

    pub(super) fn decode_job<J: DeserializeOwned>(&self, stored: String) -> Result<J> {
        Ok(serde_json::from_str(&self.unseal_variables(stored)?)?)
    }

    pub(super) fn seal_variables(&self, job: String) -> Result<String> {
        rewrite(job, &|variables| {
            Ok(json!({ SEALED: self.1.own_ring().seal(CONTEXT, serde_json::to_vec(&variables)?)? }))
        })
    }

    pub(super) fn unseal_variables(&self, job: String) -> Result<String> {
        rewrite(job, &|variables| {
            let Some(sealed) = variables[SEALED].as_str() else { return Ok(variables) };
            let plain = self.1.own_ring().unseal(CONTEXT, sealed).map_err(|error| {
                Code::Internal.because(format!(
                    "a record cannot be decrypted: {error}; restore data/host-keys.json"
                ))
            })?;
            Ok(serde_json::from_slice(&plain)?)
        })
    }

    /// Encrypts the variables of jobs that an earlier release stored as plain text.
    pub(super) fn seal_plain_jobs(&self) -> Result<()> {
        for table in TABLES {
            let plain = format!(
                "SELECT id, job FROM {table}
                 WHERE NOT finished AND instr(job, '\"{FIELD}\":{{\"') AND NOT instr(job, '\"{SEALED}\"')"
            );
            for (id, job) in self.rows::<(String, String)>(&plain, [])? {
                let update = format!("UPDATE {table} SET job = ?2 WHERE id = ?1");
                self.execute(&update, (id, self.seal_variables(job)?))?;
            }
        }
        Ok(())
    }
}

fn rewrite(job: String, change: &impl Fn(Value) -> Result<Value>) -> Result<String> {
    let starts = [(FIELD, "{\""), (SECRETS, "\""), (SECRETS, "{")];
    if !starts.iter().any(|(name, start)| job.contains(&format!("\"{name}\":{start}"))) {
        return Ok(job);
    }
    let mut job = serde_json::from_str(&job)?;
    rewrite_below(&mut job, change)?;
    Ok(job.to_string())
}

fn rewrite_below(value: &mut Value, change: &impl Fn(Value) -> Result<Value>) -> Result<()> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| rewrite_below(item, change)),
        Value::Object(fields) => fields.iter_mut().try_for_each(|(name, field)| {
            let has_variables = name == FIELD && field.as_object().is_some_and(|it| !it.is_empty());
            if has_variables || (name == SECRETS && !field.is_null()) {
                change(field.take()).map(|changed| *field = changed)
            } else {
                rewrite_below(field, change)
            }
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::{Content, Table};
    use crate::{Durability, Records};

    #[test]
    fn variables_come_back_whole_and_are_in_no_file_whoever_wrote_them() {
        let dir = tempfile::tempdir().unwrap();
        let job = |value| json!({ "command": { "env": { "V": value } }, "plan": { "env": {} } });
        let is_on_disk = |value: &str| {
            let mut files = std::fs::read_dir(dir.path()).unwrap().map(|it| it.unwrap().path());
            files.any(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).contains(value))
        };
        let insert = "INSERT INTO tasks (id, tenant, finished, record, job) VALUES ('old', 't', 0, '{}', ?1)";
        let earlier = Records::open_in(dir.path()).unwrap();
        earlier
            .read_now(|tables| tables.execute(insert, [job("of-a-release").to_string()]))
            .unwrap();
        drop(earlier);
        assert!(is_on_disk("of-a-release"));

        let records = Records::open_in(dir.path()).unwrap();
        records.read_now(|tables| tables.act_as("here")).unwrap();
        let (record, shared) = ("{}".into(), Some(job("of-the-fleet").to_string()));
        let content = Content { record, job: shared, ..Content::default() };
        let write = |tables: &Tables<'_>| tables.overwrite(Table::Task, "new", Some(&content));
        records.write_now(Durability::PowerLoss, write).unwrap();
        for (id, value) in [("old", "of-a-release"), ("new", "of-the-fleet")] {
            let stored = records.read_now(|tables| tables.content(Table::Task, id)).unwrap();
            assert_eq!(stored.unwrap().job, Some(job(value).to_string()));
            assert!(!is_on_disk(value));
        }
    }
}
