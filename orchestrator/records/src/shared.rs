//! Replication state. In a fleet, the database is a local index of the records that all hosts
//! share. The `shared` table tracks each record's revision, the host that holds it, and any change
//! that is not published yet.

use std::collections::HashMap;
use std::ops::Range;

use hotcell_api::Result;
use serde::{Deserialize, Serialize};

use crate::Tables;

/// The batch for changes to tenants, keys and the audit log. Changes within a batch are published
/// in order. Each sandbox has its own batch, named by its id.
pub const ADMINISTRATION: &str = "administration";
pub const REMOVALS: &str = "removals";
/// The batch for usage and events that are dropped, as another host had taken their sandbox.
pub const DISOWNED: &str = "disowned";

/// The tables that a fleet replicates. A receipt is replicated with its task or sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Tenant,
    Key,
    Audit,
    Template,
    Snapshot,
    Sandbox,
    Command,
    Diff,
    Task,
    Volume,
    Usage,
    Event,
    Webhook,
    Service,
    Build,
}

impl Table {
    const ALL: [Self; 15] = {
        use Table::*;
        [
            Tenant, Key, Audit, Template, Snapshot, Command, Diff, Sandbox, Task, Volume, Usage,
            Event, Webhook, Service, Build,
        ]
    };

    pub fn table(self) -> &'static str {
        match self {
            Self::Tenant => "tenants",
            Self::Key => "keys",
            Self::Audit => "audit",
            Self::Template => "templates",
            Self::Snapshot => "snapshots",
            Self::Sandbox => "sandboxes",
            Self::Command => "commands",
            Self::Diff => "diffs",
            Self::Task => "tasks",
            Self::Volume => "volumes",
            Self::Usage => "usage",
            Self::Event => "events",
            Self::Webhook => "webhooks",
            Self::Service => "services",
            Self::Build => "builds",
        }
    }

    pub fn of_table(table: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.table() == table)
    }

    /// Returns the name of a tenant's batch, for the tables that are batched by tenant.
    pub fn batch_of(self, tenant: &str) -> String {
        format!("{} {tenant}", self.table())
    }

    /// Returns an SQL expression for the batch of the row whose alias is `row`.
    fn batch(self, row: &str, is_removal: bool) -> String {
        match self {
            Self::Tenant | Self::Key | Self::Audit => format!("'{ADMINISTRATION}'"),
            Self::Template | Self::Snapshot | Self::Webhook | Self::Service | Self::Build => {
                format!("'{}' || {row}.tenant", self.batch_of(""))
            }
            _ if is_removal => format!("'{REMOVALS}'"),
            Self::Command | Self::Diff => format!("{row}.parent"),
            Self::Sandbox | Self::Task => format!("{row}.id"),
            Self::Usage => format!("({row}.record ->> '$.work')"),
            Self::Event => {
                format!("COALESCE({row}.record ->> '$.task', {row}.record ->> '$.sandbox')")
            }
            // What a sandbox has saved reaches other hosts before its end does.
            Self::Volume => {
                format!(
                    "COALESCE({row}.record ->> '$.writer', '{}' || {row}.tenant)",
                    self.batch_of("")
                )
            }
        }
    }

    /// Returns the table of the task or sandbox that owns this table's rows, and the column that
    /// refers to it. Only the host that holds the owner may write such a row.
    fn owner(self) -> Option<(Self, &'static str)> {
        match self {
            Self::Task | Self::Sandbox => Some((self, "id")),
            Self::Command | Self::Diff => Some((Self::Sandbox, "parent")),
            _ => None,
        }
    }
}

/// A row of a replicated table.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Content {
    pub tenant: String,
    pub parent: String,
    pub sequence: i64,
    pub finished: bool,
    pub record: String,
    pub job: Option<String>,
    pub evidence: Option<String>,
    pub idempotency_key: Option<String>,
    pub request_hash: Option<String>,
}

#[derive(Clone, Default)]
pub struct ReplicaState {
    pub tenant: String,
    /// The revision in the fleet, or 0 if the record was never published.
    pub revision: u64,
    pub holder: Option<String>,
    /// The row's metadata as JSON. It is `None` before the row is published and after it is
    /// deleted.
    pub about: Option<String>,
    /// The batch of the unpublished change, and its position in that batch.
    pub change: Option<(String, i64)>,
}

impl Tables<'_> {
    /// Installs triggers that queue this host's writes for publishing, and that ignore writes to
    /// work held by another host.
    pub fn act_as(&self, host: &str) -> Result<()> {
        let mut script =
            "PRAGMA temp_store = MEMORY; CREATE TEMP TABLE writer (host TEXT);".to_owned();
        let is_own = "(SELECT host FROM writer) NOTNULL";
        for kind in Table::ALL {
            let table = kind.table();
            for (event, row) in [("INSERT", "NEW"), ("UPDATE", "NEW"), ("DELETE", "OLD")] {
                let is_removal = event == "DELETE";
                // A task is written to the fleet first, so only its deletion needs to be queued.
                if is_removal || kind != Table::Task {
                    let note = note_change(kind, row, is_removal, "WHERE true");
                    script += &format!(
                        "CREATE TEMP TRIGGER note_{event}_{table} AFTER {event} ON {table}
                         WHEN {is_own} BEGIN {note} END;"
                    );
                }
                if let Some((owner, column)) = kind.owner().filter(|_| !is_removal) {
                    script += &format!(
                        "CREATE TEMP TRIGGER fence_{event}_{table} BEFORE {event} ON {table}
                         WHEN {is_own} AND EXISTS (SELECT 1 FROM shared WHERE kind = '{}'
                             AND id = NEW.{column} AND holder IS NOT (SELECT host FROM writer))
                         BEGIN SELECT RAISE(IGNORE); END;",
                        owner.table()
                    );
                }
            }
        }
        self.0.execute_batch(&script)?;
        self.execute("INSERT INTO writer VALUES (?1)", [host])
    }

    /// Queues every record for publishing. A host calls this when it founds a fleet.
    pub fn note_all_as_changed(&self) -> Result<()> {
        let note = |kind: Table| {
            note_change(
                kind,
                "it",
                false,
                &format!("FROM {} it WHERE true ORDER BY it.sequence", kind.table()),
            )
        };
        let by_table = Table::ALL.map(note).concat();
        Ok(self.0.execute_batch(&by_table)?)
    }

    /// Returns whether users have stored anything. The default tenant alone does not count.
    pub fn has_users_data(&self) -> Result<bool> {
        let tables = [
            Table::Key,
            Table::Template,
            Table::Snapshot,
            Table::Sandbox,
            Table::Task,
            Table::Volume,
            Table::Usage,
            Table::Webhook,
            Table::Service,
        ];
        let any =
            tables.map(|kind| format!("EXISTS (SELECT 1 FROM {}) OR ", kind.table())).concat();
        let query = format!("SELECT {any} (SELECT COUNT(*) FROM tenants) > 1");
        Ok(self.row(&query, [])?.is_some_and(|(has,)| has))
    }

    pub fn empty_index(&self) -> Result<()> {
        let tables = Table::ALL.map(Table::table).into_iter().chain([
            "evidence",
            "shared",
            "parcelled",
            "mirror",
        ]);
        Ok(self
            .0
            .execute_batch(&tables.map(|it| format!("DELETE FROM {it};")).collect::<String>())?)
    }

    /// Returns the fleet revision up to which this index is complete.
    pub fn mirrored(&self) -> Result<Option<u64>> {
        Ok(self.row("SELECT revision FROM mirror", [])?.map(|(it,): (i64,)| it.cast_unsigned()))
    }

    /// Returns the table, id and revision of the record that the fleet has changed last.
    pub fn newest_replica(&self) -> Result<Option<(Table, String, u64)>> {
        let query =
            "SELECT kind, id, revision FROM shared WHERE revision ORDER BY revision DESC LIMIT 1";
        let newest = self.row::<(String, String, i64)>(query, [])?;
        Ok(newest
            .and_then(|(kind, id, it)| Some((Table::of_table(&kind)?, id, it.cast_unsigned()))))
    }

    /// Returns the id of each key, and whether it is revoked.
    pub fn key_states(&self) -> Result<Vec<(String, bool)>> {
        self.rows("SELECT id, finished FROM keys", [])
    }

    pub fn set_mirrored(&self, revision: u64) -> Result<()> {
        self.execute("REPLACE INTO mirror VALUES (0, ?1)", [revision.cast_signed()])
    }

    pub fn replica(&self, kind: Table, id: &str) -> Result<ReplicaState> {
        let query = "SELECT tenant, revision, holder, about, batch, changed FROM shared WHERE kind = ?1 AND id = ?2";
        let row = self.row::<(_, i64, _, _, String, i64)>(query, (kind.table(), id))?;
        Ok(row.map_or_else(
            ReplicaState::default,
            |(tenant, revision, holder, about, batch, place)| {
                let change = (place > 0).then_some((batch, place));
                ReplicaState { tenant, revision: revision.cast_unsigned(), holder, about, change }
            },
        ))
    }

    pub fn set_replica(&self, kind: Table, id: &str, replica: &ReplicaState) -> Result<()> {
        let ReplicaState { tenant, revision, holder, about, change } = replica;
        let (batch, place) = change.clone().unwrap_or_default();
        self.execute(
            "REPLACE INTO shared VALUES (?, ?, ?, ?, ?, ?, ?, ?, unixepoch())",
            (kind.table(), id, tenant, revision.cast_signed(), holder, about, batch, place),
        )
    }

    /// Clears the pending change, unless the record has changed again since.
    pub fn mark_published(
        &self,
        kind: Table,
        id: &str,
        (batch, place): &(String, i64),
    ) -> Result<()> {
        self.execute(
            "UPDATE shared SET changed = 0 WHERE kind = ? AND id = ? AND batch = ? AND changed = ?",
            (kind.table(), id, batch, place),
        )
    }

    pub fn content(&self, kind: Table, id: &str) -> Result<Option<Content>> {
        let of_task = match kind {
            Table::Task => {
                "(SELECT record FROM evidence WHERE id = ?1), idempotency_key, request_hash"
            }
            Table::Sandbox => "(SELECT record FROM evidence WHERE id = ?1), NULL, NULL",
            _ => "NULL, NULL, NULL",
        };
        let query = format!(
            "SELECT tenant, parent, sequence, finished, record, job, {of_task} FROM {} WHERE id = ?1",
            kind.table()
        );
        let content = self.row(&query, [id])?.map(
            |(
                tenant,
                parent,
                sequence,
                finished,
                record,
                job,
                evidence,
                idempotency_key,
                request_hash,
            )| {
                Content {
                    tenant,
                    parent,
                    sequence,
                    finished,
                    record,
                    job,
                    evidence,
                    idempotency_key,
                    request_hash,
                }
            },
        );
        let Some(mut content) = content else { return Ok(None) };
        // The fleet encrypts whole records, with a key that all hosts have.
        content.job = content.job.map(|job| self.unseal_variables(job)).transpose()?;
        Ok(Some(content))
    }

    /// Stores the fleet's version of a row without queuing it as a local change.
    pub fn overwrite(&self, kind: Table, id: &str, content: Option<&Content>) -> Result<()> {
        self.unshared(|| self.store(kind, id, content))
    }

    /// Runs `change` without the triggers of [`Tables::act_as`], if this host has those.
    pub(crate) fn unshared(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.0.table_exists(Some("temp"), "writer")? {
            return change();
        }
        let host: Option<(String,)> = self.row("SELECT host FROM writer", [])?;
        self.execute("UPDATE writer SET host = NULL", [])?;
        change()?;
        self.execute("UPDATE writer SET host = ?1", [host.map(|(host,)| host)])
    }

    fn store(&self, kind: Table, id: &str, content: Option<&Content>) -> Result<()> {
        self.replace(kind.table(), id, content)?;
        if matches!(kind, Table::Task | Table::Sandbox) {
            let evidence = content.and_then(|task| {
                let (tenant, record) = (task.tenant.clone(), task.evidence.clone()?);
                Some(Content {
                    tenant,
                    record,
                    sequence: task.sequence,
                    finished: true,
                    ..Content::default()
                })
            });
            self.replace("evidence", id, evidence.as_ref())?;
            if let Some(Content { idempotency_key: Some(key), request_hash: Some(hash), .. }) =
                content
            {
                let set = "UPDATE OR IGNORE tasks SET idempotency_key = ?2, request_hash = ?3 WHERE id = ?1";
                self.execute(set, (id, key, hash))?;
            }
        }
        Ok(())
    }

    fn replace(&self, table: &str, id: &str, content: Option<&Content>) -> Result<()> {
        self.execute(&format!("DELETE FROM {table} WHERE id = ?1"), [id])?;
        let Some(Content { tenant, parent, sequence, finished, record, job, .. }) = content else {
            return Ok(());
        };
        let job = job.clone().map(|job| self.seal_variables(job)).transpose()?;
        // Positions are timestamps, so records from two hosts can collide.
        let (taken, mut sequence) =
            (format!("SELECT 1 FROM {table} WHERE sequence = ?1"), *sequence);
        while self.row::<(bool,)>(&taken, [sequence])?.is_some() {
            sequence += 1;
        }
        self.execute(
            &format!("INSERT INTO {table} (sequence, id, tenant, parent, finished, record, job) VALUES (?, ?, ?, ?, ?, ?, ?)"),
            (sequence, id, tenant, parent, finished, record, job),
        )
    }

    pub fn disown_history(&self, sandbox: &str) -> Result<()> {
        let update = "UPDATE shared SET batch = ?2 WHERE changed AND batch = ?1 AND kind IN ('usage', 'events')";
        self.execute(update, (sandbox, DISOWNED))
    }

    /// Whether the last write has changed a row. It has not if another host holds that work.
    pub fn has_written(&self) -> bool {
        self.0.changes() > 0
    }

    /// Records the usage and the event of each task that `host` has finished in the last hour, if
    /// they have not come from there.
    pub fn note_tasks_finished_by(&self, host: &str) -> Result<()> {
        let query = "SELECT tasks.tenant, record FROM shared JOIN tasks USING (id)
            WHERE kind = 'tasks' AND holder = ?1 AND finished AND noted_at > unixepoch() - 3600
            AND tasks.record ->> '$.finished_at' > strftime('%Y-%m-%dT%H:%M', 'now', '-1 hour')
            AND record -> '$.usage' NOTNULL AND NOT EXISTS (SELECT 1 FROM events
                WHERE events.id > tasks.id || '-finished' AND events.id < tasks.id || '-g')";
        for (tenant, task) in self.rows::<(String, String)>(query, [host])? {
            self.note_task_finished(&tenant, &serde_json::from_str(&task)?)?;
        }
        Ok(())
    }

    pub fn changed_batches(&self, limit: u32) -> Result<Vec<String>> {
        let batches =
            self.rows("SELECT DISTINCT batch FROM shared WHERE changed LIMIT ?1", [limit])?;
        Ok(batches.into_iter().map(|(batch,)| batch).collect())
    }

    pub fn changes_in(&self, batch: &str) -> Result<Vec<(Table, String)>> {
        let query = "SELECT kind, id FROM shared WHERE changed AND batch = ?1 ORDER BY changed";
        let changes = self.rows::<(String, String)>(query, [batch])?.into_iter();
        Ok(changes.filter_map(|(kind, id)| Some((Table::of_table(&kind)?, id))).collect())
    }

    pub fn count_changes(&self) -> Result<u32> {
        Ok(self.row("SELECT COUNT(*) FROM shared WHERE changed", [])?.map_or(0, |(count,)| count))
    }

    /// Returns the id, tenant, revision and metadata of each unfinished task and sandbox.
    pub fn unfinished_work(&self) -> Result<Vec<(String, String, i64, String)>> {
        self.rows(
            "SELECT id, tenant, revision, about FROM shared WHERE about ->> '$.post' NOTNULL",
            [],
        )
    }

    pub fn bytes_by_tenant(&self) -> Result<HashMap<String, i64>> {
        let query = "SELECT tenant, SUM(about ->> '$.bytes') FROM shared WHERE about NOTNULL GROUP BY tenant";
        Ok(self.rows(query, [])?.into_iter().collect())
    }

    pub fn metadata_of(&self, tenant: &str) -> Result<Vec<(String,)>> {
        self.rows("SELECT about FROM shared WHERE tenant = ?1 AND about NOTNULL", [tenant])
    }

    /// Records the byte range `part` of an object within a bundle, or deletes the entry for `None`.
    pub fn set_bundled(
        &self,
        object: (&str, [u8; 32], &str),
        part: Option<&Range<u32>>,
    ) -> Result<()> {
        let (tenant, digest, parcel) = object;
        match part {
            Some(part) => self.execute(
                "REPLACE INTO parcelled VALUES (?, ?, ?, ?, ?)",
                (tenant, digest, parcel, part.start, part.end),
            ),
            None => self.execute(
                "DELETE FROM parcelled WHERE tenant = ? AND digest = ? AND parcel = ?",
                object,
            ),
        }
    }

    /// Returns up to three bundles that contain an object, each with the object's byte range.
    pub fn bundles_with(&self, tenant: &str, digest: [u8; 32]) -> Result<Vec<(String, u32, u32)>> {
        self.rows(
            "SELECT parcel, start, end FROM parcelled WHERE tenant = ? AND digest = ? LIMIT 3",
            (tenant, digest),
        )
    }

    /// Returns the table, id and revision of each tombstone that is older than `seconds`.
    pub fn old_marks(&self, seconds: u32) -> Result<Vec<(String, String, i64)>> {
        self.rows(
            "SELECT kind, id, revision FROM shared WHERE about ISNULL AND NOT changed AND noted_at < unixepoch() - ?1",
            [seconds],
        )
    }

    pub fn forget_marks(&self, revision: u64) -> Result<()> {
        let forget = "DELETE FROM shared WHERE about ISNULL AND NOT changed AND revision <= ?1";
        self.execute(forget, [revision.cast_signed()])
    }
}

fn note_change(kind: Table, row: &str, is_removal: bool, source: &str) -> String {
    let (table, batch) = (kind.table(), kind.batch(row, is_removal));
    format!(
        "INSERT INTO shared SELECT '{table}', {row}.id, {row}.tenant, 0, (SELECT host FROM writer), NULL, {batch},
             (SELECT COALESCE(MAX(changed), 0) + 1 FROM shared WHERE changed AND batch = {batch}), 0 {source}
         ON CONFLICT DO UPDATE SET tenant = excluded.tenant, batch = excluded.batch, changed = excluded.changed;"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Durability, Records};

    #[test]
    fn own_writes_wait_in_order_and_those_to_another_hosts_work_are_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let records = Records::open_in(dir.path()).unwrap();
        records.read_now(|tables| tables.act_as("here")).unwrap();
        let check = |tables: &Tables<'_>| {
            let content = |parent: &str| Content {
                parent: parent.into(),
                record: "1".into(),
                ..Content::default()
            };
            tables.replace("sandboxes", "s1", Some(&content("")))?;
            tables.replace("commands", "c1", Some(&content("s1")))?;
            tables.execute("UPDATE sandboxes SET record = '2'", [])?;
            assert_eq!(
                tables.changes_in("s1")?,
                [(Table::Command, "c1".into()), (Table::Sandbox, "s1".into())]
            );

            tables.overwrite(Table::Sandbox, "s1", Some(&content("")))?;
            tables.set_replica(
                Table::Sandbox,
                "s1",
                &ReplicaState { holder: Some("there".into()), ..ReplicaState::default() },
            )?;
            tables.execute("UPDATE sandboxes SET record = '3'", [])?;
            tables.replace("commands", "c2", Some(&content("s1")))?;
            assert_eq!(tables.content(Table::Sandbox, "s1")?.unwrap().record, "1");
            assert!(tables.content(Table::Command, "c2")?.is_none());
            assert_eq!(tables.changes_in("s1")?, [(Table::Command, "c1".into())]);
            Ok(())
        };
        records.write_now(Durability::DaemonCrash, check).unwrap();
    }
}
