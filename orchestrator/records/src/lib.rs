//! The daemon's SQLite database. Each record is stored as JSON, next to the columns used to find
//! it.

mod events;
mod history;
mod jobs;
mod kinds;
mod resealing;
mod roots;
mod schema;
mod services;
mod shared;
mod unsynced;
mod usage;
mod volumes;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use hotcell_api::{Code, Error, Result, Task};
use hotcell_evidence::HostKeys;
use hotcell_home::Disk;
use hotcell_locks::{GroupCommit, Lock, MeteredMutex};
use hotcell_store::supervision;
use hotcell_sync::{KeyedMutex, blocking, require_client};
use rusqlite::{Connection, OptionalExtension, Params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use self::events::EventWatchers;
pub use self::history::{charged_bytes, tenant_name};
pub use self::services::{InstanceRow, ServiceRecord};
pub use self::shared::{ADMINISTRATION, Content, DISOWNED, REMOVALS, ReplicaState, Table};
pub use self::unsynced::UnsyncedFile;
pub use self::usage::UsageRecord;
pub use self::volumes::VolumeRecord;

/// A page ends early once its records are this large.
const PAGE_BYTES: usize = 4 << 20;

pub trait Record: Serialize + DeserializeOwned + Send + 'static {
    const TABLE: &str;

    fn key(&self) -> String;

    /// Returns the id of the sandbox that the record belongs to, or an empty string.
    fn parent(&self) -> &str {
        ""
    }

    /// Returns false if a restarted daemon must resume the record's work.
    fn is_finished(&self) -> bool {
        true
    }
}

/// What a write survives once it has returned.
#[derive(Clone, Copy)]
pub enum Durability {
    PowerLoss,
    /// The write does not wait for the disk. This suits records of running VMs, which do not
    /// survive a power loss either.
    DaemonCrash,
}

/// A record with its position and its length.
type Positioned<R> = (i64, usize, R);

/// Selects one page of a list.
#[derive(Debug, Clone, Copy)]
pub struct Paging {
    before: i64,
    limit: usize,
    scan_bytes: usize,
}

impl Paging {
    pub const MAX_LIMIT: u32 = 1000;

    pub fn new(cursor: Option<&str>, limit: Option<u32>) -> Result<Self> {
        let before = cursor.map_or(Ok(i64::MAX), str::parse).map_err(|_| Self::bad_cursor())?;
        Ok(Self { before, limit: Self::limit(limit)? as usize, scan_bytes: usize::MAX })
    }

    /// Ends the page early once `scan_bytes` of records have been examined.
    pub fn scanning(self, scan_bytes: usize) -> Self {
        Self { scan_bytes, ..self }
    }

    /// Returns a page of the `rows` that match `wanted`, and the next cursor.
    fn fill<R>(
        self,
        rows: impl Iterator<Item = Result<Positioned<R>>>,
        wanted: impl Fn(&R) -> bool,
    ) -> Result<(Vec<R>, Option<String>)> {
        let (mut page, mut bytes, mut scanned, mut last) = (Vec::new(), 0, 0, 0);
        for row in rows {
            let (position, length, record) = row?;
            let is_wanted = wanted(&record);
            let is_full = page.len() == self.limit || bytes > PAGE_BYTES;
            if (is_wanted && is_full) || scanned > self.scan_bytes {
                return Ok((page, Some(last.to_string())));
            }
            if is_wanted {
                page.push(record);
                bytes += length;
            }
            (scanned, last) = (scanned + length, position);
        }
        Ok((page, None))
    }

    pub fn limit(wanted: Option<u32>) -> Result<u32> {
        match wanted.unwrap_or(100) {
            limit @ 1..=Self::MAX_LIMIT => Ok(limit),
            _ => Err(Code::InvalidRequest
                .because(format!("limit must be from 1 to {}", Self::MAX_LIMIT))),
        }
    }

    pub fn bad_cursor() -> Error {
        Code::InvalidRequest.because("cursor: pass the next_cursor of the page before")
    }
}

/// An unfinished record, with the job needed to resume its work.
pub struct Unfinished<R, J> {
    pub tenant: String,
    pub record: R,
    pub job: J,
}

#[derive(Clone)]
pub struct Records {
    /// Nobody waits for the disk while holding this lock, except when SQLite empties its log.
    database: Arc<MeteredMutex<Connection>>,
    commits: Arc<GroupCommit>,
    committed: Arc<Notify>,
    pub event_watchers: Arc<EventWatchers>,
    keys: Arc<HostKeys>,
    disk: Arc<Disk>,
    /// All tenants share the database, so each gets one lookup and one scan at a time.
    lookups: Arc<KeyedMutex>,
    scans: Arc<KeyedMutex>,
}

impl Records {
    /// Opens and migrates the database.
    pub fn open(path: &Path, keys: Arc<HostKeys>, disk: Arc<Disk>) -> Result<Self> {
        let database = Connection::open(path)?;
        // `secure_delete` keeps deleted data from lingering in free pages.
        database.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = INCREMENTAL;
             PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;",
        )?;
        database.set_prepared_statement_cache_capacity(192);
        schema::migrate(&database, path)?;
        // A database of the first release can shrink only after it has been written anew once.
        if database.pragma_query_value(None, "auto_vacuum", |row| row.get::<_, u8>(0))? == 0
            && let Err(error) = database.execute_batch("VACUUM")
        {
            tracing::warn!(%error, "cannot rewrite the database; the next start tries again");
        }
        database.execute_batch("PRAGMA synchronous = NORMAL")?;
        let (committed, event_watchers, lookups, scans) = Default::default();
        let database = MeteredMutex::new(Lock::Records, database).into();
        let commits = GroupCommit::of_database(path).into();
        let records =
            Self { database, commits, committed, event_watchers, keys, disk, lookups, scans };
        records.write_now(Durability::PowerLoss, |tables| tables.seal_plain_jobs())?;
        if let Err(error) = records.read_now(|tables| tables.forget_deleted()) {
            tracing::error!(%error, "cannot empty the database's log");
        }
        Ok(records)
    }

    #[cfg(test)]
    pub fn open_in(directory: &Path) -> Result<Self> {
        let disk = Disk::new(&hotcell_home::Home(directory.into()), Default::default());
        Self::open(
            &directory.join("records.db"),
            HostKeys::open(&directory.join("keys"))?.into(),
            disk.into(),
        )
    }

    /// Runs `change` in one transaction, and blocks the calling thread.
    pub fn write_now<T>(
        &self,
        durability: Durability,
        change: impl FnOnce(&Tables<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut database = self.database.lock();
        let transaction = database.transaction()?;
        let tables = Tables(&transaction, &self.keys, RefCell::default());
        let (value, with_events) = (change(&tables)?, tables.2.into_inner());
        transaction.commit()?;
        if matches!(durability, Durability::PowerLoss) {
            self.commits.note_commit();
            drop(database);
            self.await_durable()?;
        }
        self.committed.notify_one();
        with_events.iter().for_each(|tenant| self.event_watchers.notify(tenant));
        Ok(value)
    }

    /// The error is never that of a full disk, since a caller must not repeat a committed change.
    fn await_durable(&self) -> Result<()> {
        let flushed = self.commits.await_durable(|| self.peek(|tables| tables.forget_deleted()));
        flushed.map_err(|error| {
            Code::Internal.because(format!("the database cannot be written to disk: {error}"))
        })
    }

    /// Returns when something has been written since the last call.
    pub async fn committed(&self) {
        self.committed.notified().await;
    }

    /// Runs `look`, and returns once all that it can have seen is as durable as its writer asked.
    pub fn read_now<T>(&self, look: impl FnOnce(&Tables<'_>) -> Result<T>) -> Result<T> {
        let seen = self.peek(look)?;
        self.await_durable().map(|()| seen)
    }

    /// Like [`Records::read_now`], but may see a change that is still on its way to the disk.
    pub fn peek<T>(&self, look: impl FnOnce(&Tables<'_>) -> Result<T>) -> Result<T> {
        look(&Tables(&self.database.lock(), &self.keys, RefCell::default()))
    }

    pub async fn write<T: Send + 'static>(
        &self,
        durability: Durability,
        change: impl FnOnce(&Tables<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let records = self.clone();
        blocking(move || records.write_now(durability, change)).await
    }

    /// Writes a change that accepted work depends on. If the disk is full, it retries until there
    /// is room.
    pub async fn persist(
        &self,
        durability: Durability,
        change: impl Fn(&Tables<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let change = Arc::new(change);
        let attempt = || {
            let change = change.clone();
            self.write(durability, move |tables| change(tables))
        };
        self.disk.retry_while_full(attempt).await.map_err(|error| {
            tracing::error!(%error, "cannot write a record");
            Code::Internal.because(format!("its record could not be saved: {error}"))
        })
    }

    /// Empties the write-ahead log if `policy` has secrets. The log would otherwise keep them,
    /// encrypted, after the work has finished.
    pub async fn erase_secrets(&self, policy: &hotcell_api::Policy) {
        let records = self.clone();
        if !policy.secrets.is_empty()
            && let Err(error) =
                blocking(move || records.read_now(|tables| tables.forget_deleted())).await
        {
            tracing::error!(%error, "cannot empty the database's log");
        }
    }

    pub async fn find<R: Record>(&self, tenant: &str, key: &str) -> Result<Option<R>> {
        let (owner, key) = (tenant.to_owned(), key.to_owned());
        self.look_up(tenant, move |tables| tables.find(&owner, &key)).await
    }

    /// Runs `look` on a blocking thread, one lookup per tenant at a time. What it finds is durable.
    pub async fn look_up<T: Send + 'static>(
        &self,
        tenant: &str,
        look: impl FnOnce(&Tables<'_>) -> Result<Option<T>> + Send + 'static,
    ) -> Result<Option<T>> {
        let (records, turn) = (self.clone(), self.lookups.lock(tenant).await);
        blocking(move || {
            let found = (records.peek(look)?, turn).0;
            found.map(|found| records.await_durable().map(|()| found)).transpose()
        })
        .await
    }

    /// Runs `walk` on a blocking thread, one scan per tenant at a time. Dropping the future stops
    /// the scan.
    pub async fn scanning<T: Send + 'static>(
        &self,
        tenant: &str,
        walk: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (records, turn) = (self.clone(), self.scans.lock(tenant).await);
        let stop = CancellationToken::new();
        let _stop_on_drop = stop.clone().drop_guard();
        blocking(move || {
            let _turn = turn;
            let supervisor = move |_| require_client(&stop);
            let found = supervision::supervise(Box::new(supervisor), || walk(&records))?;
            records.await_durable().map(|()| found)
        })
        .await
    }

    /// Returns a page of the records that match `wanted`, newest first, and the next cursor.
    /// Without a tenant, it lists the records of all tenants.
    pub async fn page<R: Record>(
        &self,
        tenant: Option<&str>,
        parent: &str,
        paging: Paging,
        wanted: impl Fn(&R) -> bool + Send + 'static,
    ) -> Result<(Vec<R>, Option<String>)> {
        let (owner, parent) = (tenant.map(str::to_owned), parent.to_owned());
        self.scanning(tenant.unwrap_or_default(), move |records| {
            paging.fill(records.scan(owner.as_deref(), &parent, paging.before), wanted)
        })
        .await
    }

    /// Like [`Records::page`], for finished tasks, with the one that has ended last first.
    pub async fn page_by_end(
        &self,
        tenant: &str,
        paging: Paging,
        wanted: impl Fn(&Task) -> bool + Send + 'static,
    ) -> Result<(Vec<Task>, Option<String>)> {
        let owner = tenant.to_owned();
        self.scanning(tenant, move |records| {
            let order = (schema::END_POSITION, "finished AND");
            paging.fill(records.scan_by(order, Some(&owner), "", paging.before), wanted)
        })
        .await
    }

    /// Like [`Records::page`], but reads only the records with these keys.
    pub async fn page_among<R: Record>(
        &self,
        tenant: &str,
        keys: Vec<String>,
        paging: Paging,
        wanted: impl Fn(&R) -> bool + Send + 'static,
    ) -> Result<(Vec<R>, Option<String>)> {
        let owner = tenant.to_owned();
        self.scanning(tenant, move |records| {
            let query = format!("SELECT sequence FROM {} WHERE id = ?1", R::TABLE);
            let mut positions = BTreeSet::<i64>::new();
            for key in keys {
                let row = records.peek(|tables| tables.row(&query, [key]))?;
                positions.extend(row.map(|(position,): (i64,)| position));
            }
            let rows = positions.range(..paging.before).rev().filter_map(|&position| {
                let row = records.scan(Some(&owner), "", position + 1).next();
                // If the record was deleted meanwhile, the scan returns an older one. Skip that.
                row.filter(|row| !matches!(row, Ok((found, ..)) if *found != position))
            });
            paging.fill(rows, wanted)
        })
        .await
    }

    /// Iterates over records, newest first. It blocks, but locks the database for only one record
    /// at a time.
    pub fn all<R: Record>(
        &self,
        tenant: Option<&str>,
        parent: &str,
    ) -> impl Iterator<Item = Result<R>> {
        self.scan(tenant, parent, i64::MAX).map(|row| row.map(|(_, _, record)| record))
    }

    pub fn scan<R: Record>(
        &self,
        tenant: Option<&str>,
        parent: &str,
        before: i64,
    ) -> impl Iterator<Item = Result<Positioned<R>>> {
        self.scan_by(("sequence", ""), tenant, parent, before)
    }

    /// `position` and `condition` are pieces of SQL.
    fn scan_by<R: Record>(
        &self,
        (position, condition): (&'static str, &'static str),
        tenant: Option<&str>,
        parent: &str,
        before: i64,
    ) -> impl Iterator<Item = Result<Positioned<R>>> {
        let owner = if tenant.is_some() { "tenant = ?1" } else { "?1 IS NULL" };
        let query = format!(
            "SELECT {position}, record FROM {} WHERE {condition} {owner} AND parent = ?2 AND {position} < ?3
             ORDER BY {position} DESC LIMIT 1",
            R::TABLE
        );
        let mut before = Some(before);
        std::iter::from_fn(move || {
            let values = (tenant, parent, before.take()?);
            let Some(row) = self.peek(|it| it.row::<(i64, String)>(&query, values)).transpose()
            else {
                return self.await_durable().err().map(Err);
            };
            Some(row.and_then(|(position, text)| {
                supervision::before_step(0)?;
                before = Some(position);
                Ok((position, text.len(), serde_json::from_str(&text)?))
            }))
        })
    }
}

/// Queries on the locked database. Every `tenant` argument is a tenant's id, not its name, because
/// a name can be reused. The last field lists the tenants that have got an event.
pub struct Tables<'a>(&'a Connection, &'a HostKeys, RefCell<Vec<String>>);

impl Tables<'_> {
    /// Inserts a record and returns its size. Its position is a timestamp, because a counter would
    /// reveal how active other tenants are.
    pub fn insert<R: Record>(&self, tenant: &str, record: &R, job: &impl Serialize) -> Result<u64> {
        let (table, text) = (R::TABLE, serde_json::to_string(record)?);
        let now = position_at(SystemTime::now());
        self.execute(
            &format!(
                "INSERT INTO {table} (sequence, id, tenant, parent, finished, record, job)
                 VALUES (MAX(?, (SELECT COALESCE(MAX(sequence), 0) + 1 FROM {table})), ?, ?, ?, ?, ?, ?)"
            ),
            (now, record.key(), tenant, record.parent(), record.is_finished(), &text, self.encode_job(job)?),
        )?;
        Ok(text.len() as u64)
    }

    /// Updates a record, and erases its job if the record is finished.
    pub fn update<R: Record>(&self, record: &R) -> Result<()> {
        self.execute(
            &format!(
                "UPDATE {} SET record = ?2, finished = ?3, job = IIF(?3, NULL, job) WHERE id = ?1",
                R::TABLE
            ),
            (record.key(), serde_json::to_string(record)?, record.is_finished()),
        )
    }

    pub fn update_job<R: Record>(&self, record: &R, job: &impl Serialize) -> Result<()> {
        self.execute(
            &format!(
                "UPDATE {} SET record = ?2, job = ?3 WHERE id = ?1 AND NOT finished",
                R::TABLE
            ),
            (record.key(), serde_json::to_string(record)?, self.encode_job(job)?),
        )
    }

    pub fn find<R: Record>(&self, tenant: &str, key: &str) -> Result<Option<R>> {
        let text = self.column(R::TABLE, "record", (key, tenant))?;
        Ok(text.map(|text| serde_json::from_str(&text)).transpose()?)
    }

    pub fn job<R: Record, J: DeserializeOwned>(
        &self,
        tenant: &str,
        key: &str,
    ) -> Result<Option<J>> {
        self.column(R::TABLE, "job", (key, tenant))?.map(|job| self.decode_job(job)).transpose()
    }

    fn column(
        &self,
        table: &str,
        column: &str,
        key_and_tenant: (&str, &str),
    ) -> Result<Option<String>> {
        let query = format!("SELECT {column} FROM {table} WHERE id = ?1 AND tenant = ?2");
        Ok(self.row::<(Option<String>,)>(&query, key_and_tenant)?.and_then(|(text,)| text))
    }

    /// Returns the unfinished records of all tenants, oldest first.
    pub fn unfinished<R: Record, J: DeserializeOwned>(&self) -> Result<Vec<Unfinished<R, J>>> {
        self.unfinished_of(None)
    }

    pub fn unfinished_of<R: Record, J: DeserializeOwned>(
        &self,
        tenant: Option<&str>,
    ) -> Result<Vec<Unfinished<R, J>>> {
        self.readable_unfinished(tenant, |_| false)
    }

    /// Returns unfinished records. An unreadable one is an error, unless `may_skip` accepts its id.
    pub fn readable_unfinished<R: Record, J: DeserializeOwned>(
        &self,
        tenant: Option<&str>,
        may_skip: impl Fn(&str) -> bool,
    ) -> Result<Vec<Unfinished<R, J>>> {
        let owner = if tenant.is_some() { "tenant = ?1" } else { "?1 IS NULL" };
        let query = format!(
            "SELECT id, tenant, record, job FROM {} WHERE {owner} AND NOT finished ORDER BY sequence",
            R::TABLE
        );
        let mut statement = self.0.prepare(&query)?;
        let rows = statement.query([tenant])?.and_then(|row| {
            let (id, tenant, record, job): (String, String, String, String) = row.try_into()?;
            let read = || -> Result<_> {
                let (record, job) = (serde_json::from_str(&record)?, self.decode_job(job)?);
                Ok(Unfinished { tenant, record, job })
            };
            match read() {
                Err(error) if may_skip(&id) => {
                    tracing::error!(id, %error, "a record is left out");
                    Ok(None)
                }
                read => read.map(Some),
            }
        });
        rows.filter_map(Result::transpose).collect()
    }

    fn execute(&self, statement: &str, values: impl Params) -> Result<()> {
        self.0.prepare_cached(statement)?.execute(values)?;
        Ok(())
    }

    fn row<T>(&self, query: &str, values: impl Params) -> Result<Option<T>>
    where
        T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
    {
        Ok(self.0.prepare_cached(query)?.query_row(values, |row| row.try_into()).optional()?)
    }

    fn rows<T>(&self, query: &str, values: impl Params) -> Result<Vec<T>>
    where
        T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
    {
        let mut statement = self.0.prepare_cached(query)?;
        Ok(statement.query_map(values, |row| row.try_into())?.collect::<Result<_, _>>()?)
    }
}

/// Returns the position of a record that is inserted at this time.
pub fn position_at(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

/// Generates an unguessable id that starts with the letter `kind`.
pub fn new_id(kind: char) -> Result<String> {
    Ok(format!("{kind}{}", hotcell_runtime::random_hex::<8>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_shrinks_when_records_go_also_if_it_was_not_made_to() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("records.db");
        schema::migrate(&Connection::open(&path).unwrap(), &path).unwrap();
        let records = Records::open_in(dir.path()).unwrap();
        let size_after = |statement: &str| {
            records.read_now(|it| it.execute(statement, []).and(it.forget_deleted())).unwrap();
            path.metadata().unwrap().len()
        };
        let insert = "INSERT INTO audit VALUES (1, 'a', 't', '', 1, hex(zeroblob(2000000)), NULL)";
        assert!(size_after(insert) > 4_000_000);
        assert!(size_after("DELETE FROM audit") < 400_000);
    }

    #[test]
    fn pages_that_end_early_miss_and_repeat_nothing() {
        let (mut pages, mut cursor) = (Vec::new(), None::<String>);
        loop {
            let paging = Paging::new(cursor.as_deref(), Some(2)).unwrap().scanning(35);
            let rows = (1..=12).rev().filter(|it| *it < paging.before).map(|it| Ok((it, 10, it)));
            let (page, next) = paging.fill(rows, |it| [12, 11, 10, 1].contains(it)).unwrap();
            pages.push(page);
            let Some(next) = next else { break };
            cursor = Some(next);
        }
        assert_eq!(pages, [vec![12, 11], vec![10], vec![], vec![1]]);
    }
}
