//! One tenant's objects. Small ones are rows of an SQLite database, so that many share one `fsync`,
//! and large ones are files next to it. A tree is stored only after all its children.

use std::fs::{self, File};
use std::io::{self, Cursor, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hotcell_locks::{GroupCommit, Lock, MeteredGuard, MeteredMutex};
use rusqlite::{Connection, OptionalExtension, Row};

use crate::{Batch, Digest, Error, IoContext, Node, Nodes, Result, Totals, parents, supervision};

const FORMAT_VERSION: u32 = 2;
const SCHEMA: &str = "
    CREATE TABLE objects (
        digest BLOB PRIMARY KEY,
        is_tree INTEGER NOT NULL,
        size INTEGER NOT NULL,
        written_at_ms INTEGER NOT NULL,
        -- 0 once it, or something that it names, was found damaged: it may then be sent again.
        sound INTEGER NOT NULL,
        entries INTEGER NOT NULL,
        bytes INTEGER NOT NULL,
        depth INTEGER NOT NULL,
        longest_path INTEGER NOT NULL,
        -- The row of `contents`, or NULL for a blob that is a file.
        content INTEGER
    ) WITHOUT ROWID;
    CREATE TABLE contents (id INTEGER PRIMARY KEY, bytes BLOB NOT NULL);
";

pub struct Store {
    dir: PathBuf,
    database: MeteredMutex<Connection>,
    pub(crate) commits: GroupCommit,
    /// During a collection, the objects written since the collector last looked. Lock this after
    /// `database`.
    recent_writes: Mutex<Option<Vec<Digest>>>,
    /// Keeps `collect`, `release` and `fsck` from running at the same time. Lock this before
    /// `database`.
    maintenance: Mutex<()>,
    /// The cached result of [`Store::stored_bytes`]. Change it only while `database` is locked.
    pub(crate) stored_bytes: AtomicU64,
}

/// An object's row, without its content.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub is_tree: bool,
    pub size: u64,
    pub sound: bool,
    pub totals: Totals,
}

impl Header {
    /// Reads a row that starts with is_tree, size, sound, entries, bytes, depth and longest_path.
    pub fn from_row(row: &Row<'_>) -> rusqlite::Result<Self> {
        let count = |column: usize| row.get(column).map(i64::cast_unsigned);
        Ok(Self {
            is_tree: row.get(0)?,
            size: count(1)?,
            sound: row.get(2)?,
            totals: Totals {
                entries: count(3)?,
                bytes: count(4)?,
                depth: count(5)?,
                longest_path: count(6)?,
            },
        })
    }
}

impl Store {
    /// The bytes that are charged for each object in addition to its content.
    pub const OBJECT_OVERHEAD_BYTES: u64 = 128;

    /// Opens or creates the store in `dir`. Only one process can have it open.
    pub fn open(dir: &Path) -> Result<Self> {
        let store_dir = || format!("prepare the store in {}", dir.display());
        fs::create_dir_all(dir.join("large")).cannot(store_dir)?;

        let path = dir.join("objects.db");
        let mut database = Connection::open(&path)?;
        database.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = INCREMENTAL;
             PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
             PRAGMA journal_size_limit = 8388608; PRAGMA secure_delete = FAST;",
        )?;
        database.set_prepared_statement_cache_capacity(32);
        match database.pragma_query_value(None, "user_version", |row| row.get(0))? {
            older @ 0..FORMAT_VERSION => {
                let transaction = database.transaction()?;
                if older == 0 {
                    transaction.execute_batch(SCHEMA)?;
                }
                parents::create(&transaction)?;
                transaction.pragma_update(None, "user_version", FORMAT_VERSION)?;
                transaction.commit()?;
            }
            FORMAT_VERSION => {}
            newer => {
                return Err(Error::Invalid(format!(
                    "the store in {} has format {newer}, and this Hotcell reads up to \
                     {FORMAT_VERSION}; upgrade Hotcell",
                    dir.display()
                )));
            }
        }
        // Staging is cleared only now that the database is locked. Before, its files could have
        // been another process's uploads.
        let staging = dir.join("staging");
        if staging.exists() {
            fs::remove_dir_all(&staging).cannot(store_dir)?;
        }
        fs::create_dir_all(&staging).cannot(store_dir)?;
        let store = Self {
            dir: dir.to_owned(),
            database: MeteredMutex::new(Lock::Store, database),
            commits: GroupCommit::of_database(&path),
            recent_writes: Mutex::default(),
            maintenance: Mutex::default(),
            stored_bytes: AtomicU64::new(0),
        };
        store.count_stored_bytes()?;
        if !store.missing(&[Node::empty_digest()])?.is_empty() {
            let mut batch = store.batch();
            batch.put_node(Node::default())?;
            batch.commit()?;
        }
        Ok(store)
    }

    /// Returns the total size of all objects, including their overhead.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn count_stored_bytes(&self) -> Result<()> {
        let (database, overhead) = (self.database(), Self::OBJECT_OVERHEAD_BYTES.cast_signed());
        let sum = "SELECT COALESCE(SUM(size + ?1), 0) FROM objects";
        let bytes: i64 = database.query_row(sum, [overhead], |row| row.get(0))?;
        self.stored_bytes.store(bytes.cast_unsigned(), Ordering::Relaxed);
        Ok(())
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::new(self)
    }

    /// Returns those of `digests` that are absent or damaged. If a tree is not returned, nothing
    /// below it is missing either. All that is not returned is durable.
    pub fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>> {
        let mut database = self.database();
        let transaction = database.transaction()?;
        let mut missing = Vec::new();
        for &digest in digests {
            if !header(&transaction, digest)?.is_some_and(|header| header.sound) {
                missing.push(digest);
            }
        }
        drop(transaction);
        drop(database);
        self.await_durable().map(|()| missing)
    }

    pub fn totals(&self, tree: Digest) -> Result<Totals> {
        let header = header(&self.database(), tree)?.filter(|header| header.is_tree);
        Ok(header.ok_or(Error::Missing(tree))?.totals)
    }

    /// Returns a blob's size and content. The whole blob is verified before this returns.
    pub fn blob(&self, digest: Digest) -> Result<(u64, Box<dyn Read + Send>)> {
        if let Some(bytes) = self.checked_row(digest, false)? {
            return Ok((bytes.len() as u64, Box::new(Cursor::new(bytes))));
        }
        let mut file = self.open_large(digest)?;
        let size = copy_checked(digest, &mut file, &mut io::sink())?;
        file.rewind().cannot(|| format!("read {digest}"))?;
        Ok((size, Box::new(file)))
    }

    /// Like [`Store::blob`], but skips the check of a large blob. Use it for one that was just
    /// verified.
    pub fn reopen_blob(&self, digest: Digest) -> Result<(u64, Box<dyn Read + Send>)> {
        if let Some(bytes) = self.checked_row(digest, false)? {
            return Ok((bytes.len() as u64, Box::new(Cursor::new(bytes))));
        }
        let file = self.open_large(digest)?;
        Ok((file.metadata().cannot(|| format!("read {digest}"))?.len(), Box::new(file)))
    }

    /// Copies a blob and verifies it in the same pass. After an error, the caller must discard what
    /// reached `target`.
    pub fn copy_blob(&self, digest: Digest, target: &mut impl Write) -> Result<()> {
        match self.checked_row(digest, false)? {
            Some(bytes) => target.write_all(&bytes).cannot(|| format!("copy {digest}")),
            None => copy_checked(digest, &mut self.open_large(digest)?, target).map(drop),
        }
    }

    pub(crate) fn database(&self) -> MeteredGuard<'_, Connection> {
        // A panic rolls its transaction back, so the connection is still usable.
        self.database.lock()
    }

    /// Waits until the batches that have been written so far are on disk.
    pub(crate) fn await_durable(&self) -> Result<()> {
        let checkpoint = || self.database().pragma(None, "wal_checkpoint", "TRUNCATE", |_| Ok(()));
        Ok(self.commits.await_durable(checkpoint)?)
    }

    pub(crate) fn recent_writes(&self) -> MutexGuard<'_, Option<Vec<Digest>>> {
        self.recent_writes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn maintenance(&self) -> MutexGuard<'_, ()> {
        self.maintenance.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn staging_dir(&self) -> PathBuf {
        self.dir.join("staging")
    }

    pub(crate) fn large_dir(&self) -> PathBuf {
        self.dir.join("large")
    }

    pub(crate) fn large_path(&self, digest: Digest) -> PathBuf {
        self.large_dir().join(digest.hex())
    }

    fn open_large(&self, digest: Digest) -> Result<File> {
        match File::open(self.large_path(digest)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                // If the row is gone too, the blob has just been collected and is not damaged.
                header(&self.database(), digest)?.ok_or(Error::Missing(digest))?;
                Err(Error::Damaged(digest))
            }
            opened => opened.cannot(|| format!("open {digest}")),
        }
    }

    /// Reads and verifies an object's content. Returns `None` if the content is stored as a file.
    fn checked_row(&self, digest: Digest, is_tree: bool) -> Result<Option<Vec<u8>>> {
        if supervision::is_active() {
            let tree = if is_tree { header(&self.database(), digest)? } else { None };
            supervision::before_step(tree.map_or(0, |tree| tree.size))?;
        }
        let row = read_row(&self.database(), digest, is_tree)?;
        check_row(row, digest, is_tree)
    }
}

impl Nodes for Store {
    fn node(&self, digest: Digest) -> Result<Node> {
        if digest == Node::empty_digest() {
            return Ok(Node::default());
        }
        Node::decode(&self.checked_row(digest, true)?.ok_or(Error::Damaged(digest))?)
    }
}

/// Reads a node for a caller that holds the database lock. Returns `None` if the node is damaged or
/// missing.
pub(crate) fn readable_node(database: &Connection, digest: Digest) -> Result<Option<Node>> {
    match read_row(database, digest, true).and_then(|row| check_row(row, digest, true)) {
        Ok(encoding) => Ok(encoding.and_then(|encoding| Node::decode(&encoding).ok())),
        Err(Error::Damaged(_) | Error::Missing(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

fn read_row(database: &Connection, digest: Digest, is_tree: bool) -> Result<Option<Vec<u8>>> {
    database
        .prepare_cached(
            "SELECT CAST(contents.bytes AS BLOB) FROM objects LEFT JOIN contents ON id = content
             WHERE digest = ?1 AND is_tree = ?2",
        )?
        .query_row((digest.0, is_tree), |row| row.get(0))
        .optional()?
        .ok_or(Error::Missing(digest))
}

fn check_row(row: Option<Vec<u8>>, digest: Digest, is_tree: bool) -> Result<Option<Vec<u8>>> {
    let hash = if is_tree { Node::digest_of_encoding } else { Digest::of_blob };
    match row {
        Some(bytes) if hash(&bytes) != digest => Err(Error::Damaged(digest)),
        content => Ok(content),
    }
}

pub(crate) fn header(database: &Connection, digest: Digest) -> Result<Option<Header>> {
    let mut statement = database.prepare_cached(
        "SELECT is_tree, size, sound, entries, bytes, depth, longest_path
         FROM objects WHERE digest = ?1",
    )?;
    Ok(statement.query_row([digest.0], Header::from_row).optional()?)
}

fn copy_checked(digest: Digest, source: &mut File, target: &mut impl Write) -> Result<u64> {
    let (found, size) = copy_hashing(source, target).cannot(|| format!("copy {digest}"))?;
    if found == digest { Ok(size) } else { Err(Error::Damaged(digest)) }
}

/// Copies everything, and returns its digest and size.
pub(crate) fn copy_hashing(
    source: &mut impl Read,
    target: &mut impl Write,
) -> io::Result<(Digest, u64)> {
    let mut hasher = blake3::Hasher::new();
    let mut buffer = vec![0; 128 << 10];
    loop {
        supervision::ask(0)?;
        match source.read(&mut buffer) {
            Ok(0) => return Ok((hasher.finalize().into(), hasher.count())),
            Ok(length) => {
                hasher.update(&buffer[..length]);
                target.write_all(&buffer[..length])?;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
