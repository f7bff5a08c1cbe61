//! What each table holds, and the queries that concern one table alone.

use std::collections::HashSet;

use hotcell_api::{
    AuditEntry, BuildStatus, Command, Diff, Key, Result, RunState, Sandbox, SandboxState, Task,
    Trust,
};

use crate::{Record, Tables};

/// The tables whose records count as a tenant's stored bytes.
const WORK: [&str; 5] = [Task::TABLE, "evidence", Sandbox::TABLE, Command::TABLE, Diff::TABLE];
const TEMPLATES: &str = "templates";
const SNAPSHOTS: &str = "snapshots";

impl Record for Task {
    const TABLE: &str = "tasks";

    fn key(&self) -> String {
        self.task.clone()
    }

    fn is_finished(&self) -> bool {
        self.run.state == RunState::Finished
    }
}

impl Record for Sandbox {
    const TABLE: &str = "sandboxes";

    fn key(&self) -> String {
        self.sandbox.clone()
    }

    fn is_finished(&self) -> bool {
        self.state == SandboxState::Ended
    }
}

impl Record for Command {
    const TABLE: &str = "commands";

    fn key(&self) -> String {
        self.command.clone()
    }

    fn parent(&self) -> &str {
        &self.sandbox
    }

    fn is_finished(&self) -> bool {
        self.run.state == RunState::Finished
    }
}

impl Record for Diff {
    const TABLE: &str = "diffs";

    fn key(&self) -> String {
        Self::key_of(&self.sandbox, self.diff)
    }

    fn parent(&self) -> &str {
        &self.sandbox
    }
}

/// A key's job column holds the hash of its secret, so revoking the key erases the hash.
impl Record for Key {
    const TABLE: &str = "keys";

    fn key(&self) -> String {
        self.id.clone()
    }

    fn is_finished(&self) -> bool {
        self.revoked_at.is_some()
    }
}

impl Record for AuditEntry {
    const TABLE: &str = "audit";

    fn key(&self) -> String {
        self.id.clone()
    }
}

impl Record for BuildStatus {
    const TABLE: &str = "builds";

    fn key(&self) -> String {
        self.build.clone()
    }
}

impl Tables<'_> {
    pub fn set_idempotency_key(&self, task: &str, key: &str, request_hash: &str) -> Result<()> {
        self.execute(
            "UPDATE tasks SET idempotency_key = ?2, request_hash = ?3 WHERE id = ?1",
            (task, key, request_hash),
        )
    }

    /// Returns the id and the request hash of the task that was submitted with `key`.
    pub fn task_of_idempotency_key(
        &self,
        tenant: &str,
        key: &str,
    ) -> Result<Option<(String, String)>> {
        self.row(
            "SELECT id, request_hash FROM tasks WHERE tenant = ?1 AND idempotency_key = ?2",
            (tenant, key),
        )
    }

    /// Inserts a diff and replaces any with the same number, which the sandbox's previous host may
    /// have written after it lost the sandbox.
    pub fn insert_diff(&self, tenant: &str, diff: &Diff) -> Result<u64> {
        self.delete(diff)?;
        self.insert(tenant, diff, &())
    }

    /// Inserts a build, and deletes the tenant's builds before its newest `kept`.
    pub fn insert_build(&self, tenant: &str, build: &BuildStatus, kept: u32) -> Result<()> {
        self.insert(tenant, build, &())?;
        let old =
            "SELECT id FROM builds WHERE tenant = ?1 ORDER BY sequence DESC LIMIT -1 OFFSET ?2";
        self.execute(&format!("DELETE FROM builds WHERE id IN ({old})"), (tenant, kept))
    }

    pub fn mark_cancelled(&self, task: &str) -> Result<()> {
        self.execute("UPDATE tasks SET cancelled = 1 WHERE id = ?1", [task])
    }

    /// Returns the ids of tasks that were cancelled but have not finished yet.
    pub fn cancelled_tasks(&self) -> Result<HashSet<String>> {
        let mut statement =
            self.0.prepare("SELECT id FROM tasks WHERE cancelled AND NOT finished")?;
        Ok(statement.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// Returns the position and id of the newest task or sandbox at or before `position`.
    pub fn work_at(&self, tenant: &str, position: i64) -> Result<Option<(i64, String)>> {
        let newest = |table| {
            let query = format!(
                "SELECT sequence, id FROM {table} WHERE tenant = ?1 AND sequence <= ?2 ORDER BY sequence DESC LIMIT 1"
            );
            self.row(&query, (tenant, position))
        };
        Ok(newest(Task::TABLE)?.max(newest(Sandbox::TABLE)?))
    }

    pub fn count<R: Record>(&self, tenant: &str) -> Result<u32> {
        let query = format!("SELECT COUNT(*) FROM {} WHERE tenant = ?1", R::TABLE);
        Ok(self.row(&query, [tenant])?.map_or(0, |(count,)| count))
    }

    /// Returns the highest trust of the tenant's keys. Revoked keys count too, because work that
    /// they started may still exist.
    pub fn highest_trust_of_keys(&self, tenant: &str) -> Result<Trust> {
        let query = "SELECT DISTINCT record -> '$.trust' AS trust FROM keys WHERE tenant = ?1 AND trust NOTNULL";
        self.rows::<(String,)>(query, [tenant])?
            .into_iter()
            .try_fold(Trust::External, |highest, (trust,)| {
                Ok(highest.max(serde_json::from_str(&trust)?))
            })
    }

    /// Returns the id of the tenant that owns the key.
    pub fn owner_of_key(&self, key: &str) -> Result<Option<String>> {
        Ok(self.row("SELECT tenant FROM keys WHERE id = ?1", [key])?.map(|(tenant,)| tenant))
    }

    /// The digests of the tenant's own templates that unfinished work or a service needs.
    pub fn templates_in_use(&self, tenant: &str) -> Result<HashSet<String>> {
        let of = |table| {
            format!(
                "SELECT job ->> '$.plan.own_template' AS used FROM {table} WHERE tenant = ?1 AND NOT finished AND used NOTNULL"
            )
        };
        let of_work = [Task::TABLE, Sandbox::TABLE, SNAPSHOTS].map(of).join(" UNION ");
        let mut statement = self.0.prepare(&format!(
            "{of_work} UNION SELECT value ->> '$.template_digest' AS used
             FROM services, json_each(record, '$.revisions') WHERE tenant = ?1 AND used NOTNULL"
        ))?;
        Ok(statement.query_map([tenant], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    pub fn delete<R: Record>(&self, record: &R) -> Result<()> {
        self.execute(&format!("DELETE FROM {} WHERE id = ?1", R::TABLE), [record.key()])
    }

    /// Returns the size of the tenant's records, plus the template and checkpoint files that they
    /// report in `stored_bytes`.
    pub fn record_bytes(&self, tenant: &str) -> Result<u64> {
        let bytes = WORK.into_iter().chain([TEMPLATES, SNAPSHOTS]).map(|table| {
            let sum = format!(
                "SELECT COALESCE(SUM(octet_length(record) + COALESCE(record ->> '$.stored_bytes', 0)), 0) FROM {table} WHERE tenant = ?1"
            );
            Ok(self.row::<(i64,)>(&sum, [tenant])?.map_or(0, |(bytes,)| bytes.cast_unsigned()))
        });
        bytes.chain([self.charged_history_bytes(tenant)]).sum()
    }

    /// Returns the size of a task's record and its evidence.
    pub fn bytes_of_task(&self, id: &str) -> Result<u64> {
        let query = "SELECT COALESCE((SELECT octet_length(record) FROM tasks WHERE id = ?1), 0)
            + COALESCE((SELECT octet_length(record) FROM evidence WHERE id = ?1), 0)";
        Ok(self.row::<(i64,)>(query, [id])?.map_or(0, |(bytes,)| bytes.cast_unsigned()))
    }

    /// Deletes a task or a sandbox, with its evidence, commands and diffs.
    pub fn delete_work(&self, tenant: &str, id: &str) -> Result<()> {
        WORK.into_iter().zip(["id", "id", "id", "parent", "parent"]).try_for_each(
            |(table, column)| {
                self.execute(
                    &format!("DELETE FROM {table} WHERE tenant = ?1 AND {column} = ?2"),
                    (tenant, id),
                )
            },
        )
    }

    /// Deletes all of a tenant's records except the tenant's own record, its audit log and its usage.
    pub fn empty_tenant(&self, tenant: &str) -> Result<()> {
        WORK.into_iter()
            .chain([
                Key::TABLE,
                TEMPLATES,
                SNAPSHOTS,
                "volumes",
                "events",
                "webhooks",
                "services",
                "builds",
            ])
            .try_for_each(|table| {
                self.execute(&format!("DELETE FROM {table} WHERE tenant = ?1"), [tenant])
            })
    }

    pub fn delete_tenant(&self, tenant: &str) -> Result<()> {
        self.execute("DELETE FROM tenants WHERE tenant = ?1", [tenant])
    }

    /// Gives the room of deleted rows back to the disk, and empties the write-ahead log, which would
    /// otherwise keep old versions of them.
    pub fn forget_deleted(&self) -> Result<()> {
        // It writes to the log, so on a full disk it fails, and the next call does it.
        let _ = self.0.pragma_query(None, "incremental_vacuum", |_| Ok(()));
        Ok(self.0.pragma(None, "wal_checkpoint", "TRUNCATE", |_| Ok(()))?)
    }
}
