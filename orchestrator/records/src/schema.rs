//! The database's version is the number of migrations that it has had. Each is one transaction, and
//! none may change once it is released.

use std::path::Path;

use hotcell_api::{Code, Result};
use rusqlite::Connection;

const MIGRATIONS: &[fn() -> String] = &[
    tasks,
    tenants_and_sandboxes,
    templates,
    evidence,
    snapshots,
    fleet,
    roots,
    unsynced_files,
    volumes,
    usage_and_events,
    services_and_builds,
];

fn tasks() -> String {
    "CREATE TABLE tasks (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        tenant TEXT NOT NULL,
        finished INTEGER NOT NULL,
        record TEXT NOT NULL
    );
    CREATE INDEX tasks_of_tenant ON tasks (tenant, sequence);"
        .into()
}

fn tenants_and_sandboxes() -> String {
    // Tasks of the first format have no job and cannot be resumed, so unfinished ones fail.
    let mut script = "
        UPDATE tasks SET finished = 1, record = json_set(record,
            '$.state', 'finished', '$.outcome', 'failed', '$.exit_code', 125,
            '$.finished_at', strftime('%Y-%m-%dT%H:%M:%fZ'),
            '$.error', json_object('code', 'interrupted',
                'message', 'the daemon died during the task; run it again'))
        WHERE NOT finished;
        ALTER TABLE tasks ADD parent TEXT NOT NULL DEFAULT '';
        ALTER TABLE tasks ADD job TEXT;
        ALTER TABLE tasks ADD cancelled INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE tasks ADD idempotency_key TEXT;
        ALTER TABLE tasks ADD request_hash TEXT;
        CREATE UNIQUE INDEX tasks_by_idempotency_key ON tasks (tenant, idempotency_key)
        WHERE idempotency_key IS NOT NULL;"
        .to_owned();
    script.extend(["sandboxes", "commands", "diffs", "tenants", "keys", "audit"].map(table));
    script
}

fn templates() -> String {
    table("templates")
}

fn evidence() -> String {
    table("evidence")
}

fn snapshots() -> String {
    table("snapshots")
}

fn fleet() -> String {
    "CREATE TABLE shared (
        kind TEXT NOT NULL,
        id TEXT NOT NULL,
        tenant TEXT NOT NULL,
        revision INTEGER NOT NULL,
        holder TEXT,
        about TEXT,
        batch TEXT NOT NULL,
        changed INTEGER NOT NULL,
        noted_at INTEGER NOT NULL,
        PRIMARY KEY (kind, id)
    );
    CREATE INDEX shared_of_tenant ON shared (tenant);
    CREATE INDEX shared_changes ON shared (batch, changed) WHERE changed;
    CREATE TABLE parcelled (
        tenant TEXT NOT NULL,
        digest BLOB NOT NULL,
        parcel TEXT NOT NULL,
        start INTEGER NOT NULL,
        end INTEGER NOT NULL,
        PRIMARY KEY (tenant, digest, parcel)
    ) WITHOUT ROWID;
    CREATE TABLE mirror (id INTEGER PRIMARY KEY, revision INTEGER NOT NULL);"
        .into()
}

/// From this format on, the variables in jobs are encrypted too.
fn roots() -> String {
    let mut script = "
        CREATE TABLE roots (
            owner TEXT NOT NULL,
            digest TEXT NOT NULL,
            tenant TEXT NOT NULL,
            PRIMARY KEY (owner, digest)
        ) WITHOUT ROWID;
        CREATE INDEX roots_by_digest ON roots (tenant, digest);"
        .to_owned();
    let note = |row: &str, source: &str| {
        format!(
            "INSERT OR IGNORE INTO roots SELECT {row}.id, value, {row}.tenant
             FROM {source} json_each(json_array({row}.record ->> '$.base', {row}.record ->> '$.result',
                 {row}.record ->> '$.git_dir', {row}.record ->> '$.git_result',
                 {row}.job ->> '$.plan.base', {row}.job ->> '$.plan.git_dir'))
             WHERE value NOTNULL;
             INSERT OR IGNORE INTO roots SELECT {row}.id, value ->> '$.tree', {row}.tenant
             FROM {source} json_each(COALESCE({row}.record -> '$.policy.volumes',
                 {row}.job -> '$.plan.containment.policy.volumes'));
             INSERT OR IGNORE INTO roots SELECT {row}.id, value ->> '$.digest', {row}.tenant
             FROM {source} json_each({row}.record, '$.artifacts');"
        )
    };
    for table in ["tasks", "sandboxes", "diffs", "snapshots"] {
        let (existing, new) = (note("it", &format!("{table} it,")), note("NEW", ""));
        script += &format!(
            "{existing}
            CREATE TRIGGER roots_of_new_{table} AFTER INSERT ON {table} BEGIN {new} END;
            CREATE TRIGGER roots_of_changed_{table} AFTER UPDATE OF record ON {table} BEGIN {new} END;
            CREATE TRIGGER roots_of_deleted_{table} AFTER DELETE ON {table}
            BEGIN DELETE FROM roots WHERE owner = OLD.id; END;"
        );
    }
    script
}

fn unsynced_files() -> String {
    "CREATE TABLE unsynced_files (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT,
        tenant TEXT NOT NULL,
        task TEXT NOT NULL,
        name TEXT NOT NULL,
        content BLOB NOT NULL
    );
    CREATE INDEX unsynced_files_of_task ON unsynced_files (task);
    CREATE TRIGGER unsynced_files_of_deleted_tasks AFTER DELETE ON tasks
    BEGIN DELETE FROM unsynced_files WHERE task = OLD.id; END;"
        .into()
}

fn volumes() -> String {
    table("volumes")
}

/// The `parent` of a row of usage is its hour.
fn usage_and_events() -> String {
    let mut script = ["usage", "events", "webhooks"].map(table).concat();
    script += "
        DROP INDEX usage_of_tenant;
        CREATE INDEX usage_of_tenant ON usage (tenant, parent, id);
        CREATE INDEX usage_by_hour ON usage (parent, id);
        CREATE INDEX large_usage ON usage (tenant) WHERE length(record) > 4096;
        CREATE INDEX large_events ON events (tenant) WHERE length(record) > 4096;
        CREATE INDEX shared_events ON shared (tenant, revision) WHERE kind = 'events';";
    script
}

/// Orders finished tasks by their end: its milliseconds, and then six digits that break ties.
pub(crate) const END_POSITION: &str = "(COALESCE(CAST(round((julianday(record ->> '$.finished_at') - 2440587.5) * 86400000) AS INTEGER), 0) * 1000000 + sequence % 1000000)";

fn services_and_builds() -> String {
    let script = ["services", "builds"].map(table).concat();
    format!(
        "{script}
        CREATE INDEX instances ON sandboxes (record ->> '$.instance.service_id', finished,
            record ->> '$.instance.key_hash', record ->> '$.instance.revision', record ->> '$.state');
        CREATE INDEX tasks_by_end ON tasks (tenant, {END_POSITION}) WHERE finished;"
    )
}

fn table(name: &str) -> String {
    format!(
        "CREATE TABLE {name} (
            sequence INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            tenant TEXT NOT NULL,
            parent TEXT NOT NULL,
            finished INTEGER NOT NULL,
            record TEXT NOT NULL,
            job TEXT
        );
        CREATE INDEX {name}_of_tenant ON {name} (tenant, parent, sequence);"
    )
}

pub fn migrate(database: &Connection, path: &Path) -> Result<()> {
    let version: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let pending = MIGRATIONS.get(version as usize..).ok_or_else(|| {
        Code::Conflict.because(format!(
            "{} has format {version}, which a newer Hotcell wrote; upgrade Hotcell",
            path.display()
        ))
    })?;
    for (migration, next) in pending.iter().zip(version + 1..) {
        let migration = migration();
        database
            .execute_batch(&format!("BEGIN; {migration} PRAGMA user_version = {next}; COMMIT;"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use hotcell_api::{Outcome, Task};

    use super::*;
    use crate::Records;

    /// A task record in the first format.
    const TASK: &str = r#"{"task":"ID","state":"STATE","outcome":"exited","exit_code":3,
        "command_exit_code":3,"error":null,"profile":"microvm","emulated":true,"template":"base",
        "argv":["false"],"created_at":"2026-01-01T00:00:00.000Z","finished_at":null,
        "base":"blake3:af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262",
        "result":null,"ignored":[],"hidden_by_task":[],"special":[],"escaping_symlinks":[],
        "diff_verified":null,"salvaged":false,"artifacts":[],"stdout_truncated":true,
        "stderr_truncated":false,"notices":[],"start":"pool","timings_ms":{"total":1.5}}"#;

    #[test]
    fn the_first_format_opens_whole_and_a_newer_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("records.db");
        let old = Connection::open(&path).unwrap();
        old.execute_batch(&format!("{} PRAGMA user_version = 1;", tasks())).unwrap();
        for (id, state) in [("t1", "finished"), ("t2", "queued")] {
            let record = TASK.replace("ID", id).replace("STATE", state);
            let insert =
                "INSERT INTO tasks (id, tenant, finished, record) VALUES (?, 'default', ?, ?)";
            old.execute(insert, (id, state == "finished", record)).unwrap();
        }
        drop(old);

        let records = Records::open_in(dir.path()).unwrap();
        let tasks: Vec<Task> = records.all(Some("default"), "").map(Result::unwrap).collect();
        let [cut, done] = tasks.try_into().unwrap();
        assert_eq!((done.run.exit_code, done.run.stdout_truncated), (Some(3), true));
        assert_eq!(
            (cut.run.outcome, cut.run.error.unwrap().code),
            (Some(Outcome::Failed), Code::Interrupted)
        );
        assert!(records.read_now(|tables| tables.unfinished::<Task, ()>()).unwrap().is_empty());
        assert!(records.read_now(|tables| tables.is_root("default", done.base)).unwrap());
        drop(records);

        Connection::open(&path).unwrap().pragma_update(None, "user_version", 1000).unwrap();
        assert!(Records::open_in(dir.path()).err().unwrap().message.contains("upgrade Hotcell"));
    }
}
