//! The GC roots: the stored objects that each record refers to. Triggers maintain the `roots`
//! table, so no writer can forget one.

use hotcell_api::Result;
use hotcell_store::Digest;

use crate::Tables;

impl Tables<'_> {
    /// Returns every object that a task, sandbox, diff or snapshot has ever referred to.
    pub fn roots_of(&self, id: &str) -> Result<Vec<Digest>> {
        let digests = self.rows::<(String,)>("SELECT digest FROM roots WHERE owner = ?1", [id])?;
        digests.into_iter().map(|(digest,)| Ok(digest.parse()?)).collect()
    }

    /// Returns whether a record of the tenant refers to this object directly.
    pub fn is_root(&self, tenant: &str, digest: Digest) -> Result<bool> {
        let query = "SELECT 1 FROM roots WHERE tenant = ?1 AND digest = ?2
            UNION ALL SELECT 1 FROM volumes WHERE tenant = ?1 AND record ->> '$.tree' = ?2 LIMIT 1";
        Ok(self.row::<(bool,)>(query, (tenant, digest.to_string()))?.is_some())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Records;

    #[test]
    fn every_object_that_a_record_or_its_job_names_is_a_root_until_the_record_goes() {
        let dir = tempfile::tempdir().unwrap();
        let records = Records::open_in(dir.path()).unwrap();
        let [base, git, result, artifact] = [1, 2, 3, 4].map(|byte| Digest([byte; 32]));
        let check = |tables: &Tables<'_>| {
            for table in ["tasks", "sandboxes", "diffs", "snapshots"] {
                let insert = format!(
                    "INSERT INTO {table} (id, tenant, parent, finished, record, job) VALUES ('x', 't', '', 0, ?1, ?2)"
                );
                let job = json!({ "plan": { "git_dir": git } }).to_string();
                tables
                    .execute(&insert, [json!({ "base": base, "result": null }).to_string(), job])?;
                let done = json!({ "base": base, "result": result, "artifacts": [{ "digest": artifact }] });
                let update = format!("UPDATE {table} SET record = ?1, job = NULL");
                tables.execute(&update, [done.to_string()])?;
                assert_eq!(tables.roots_of("x")?, [base, git, result, artifact], "{table}");
                assert!(tables.is_root("t", git)? && !tables.is_root("other", git)?);
                tables.execute(&format!("DELETE FROM {table}"), [])?;
                assert!(!tables.is_root("t", git)?);
            }
            Ok(())
        };
        records.read_now(check).unwrap();
    }
}
