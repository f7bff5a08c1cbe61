//! Writes objects in batches. Readers never see a partial object, or a tree before its entries.

use std::fs::File;
use std::io::{self, Read};
use std::sync::atomic::Ordering;
use std::time::{SystemTime, UNIX_EPOCH};

use hotcell_protocol::escape;
use hotcell_protocol::limits::MAX_FILE_BYTES;
use rusqlite::{Connection, params};
use tempfile::{NamedTempFile, TempPath};

use crate::objects::{Header, copy_hashing, header};
use crate::{Digest, Error, IoContext, Node, Result, Store, Totals, parents};

/// Blobs up to this size are stored in the database, and larger ones as files.
const MAX_ROW_BYTES: u64 = 256 << 10;
/// How many bytes a batch buffers before it writes them.
const FLUSH_BYTES: usize = 4 << 20;
const BOOKKEEPING_BYTES: usize = 256;

enum Content {
    Row(Vec<u8>),
    File { path: TempPath, size: u64 },
    Tree { node: Node, encoding: Vec<u8> },
}

impl Content {
    fn size(&self) -> u64 {
        match self {
            Self::Row(bytes) | Self::Tree { encoding: bytes, .. } => bytes.len() as u64,
            Self::File { size, .. } => *size,
        }
    }
}

/// A group of writes. No object is guaranteed to be stored until [`Batch::commit`] returns.
pub struct Batch<'a> {
    store: &'a Store,
    pending: Vec<(Digest, Content)>,
    pending_bytes: usize,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store, pending: Vec::new(), pending_bytes: 0 }
    }

    /// Adds a blob of exactly `size` bytes from `source`, and returns its digest.
    pub fn put_blob(&mut self, source: impl Read, size: u64) -> Result<Digest> {
        if size > MAX_FILE_BYTES {
            return Err(Error::Limit(format!(
                "a blob of {size} bytes is past the limit of {MAX_FILE_BYTES}"
            )));
        }
        let storing = || "store a blob";
        let mut source = source.take(size);
        let (digest, content) = if size <= MAX_ROW_BYTES {
            let mut bytes = Vec::with_capacity(size as usize);
            source.read_to_end(&mut bytes).cannot(storing)?;
            (Digest::of_blob(&bytes), Content::Row(bytes))
        } else {
            let mut file = NamedTempFile::new_in(self.store.staging_dir()).cannot(storing)?;
            let (digest, _) = copy_hashing(&mut source, &mut file).cannot(storing)?;
            file.as_file().sync_all().cannot(storing)?;
            (digest, Content::File { path: file.into_temp_path(), size })
        };
        if source.limit() > 0 {
            return Err(io::ErrorKind::UnexpectedEof).cannot(storing);
        }
        self.push(digest, content)
    }

    /// Adds a tree node. Every object that it refers to must be in the store or earlier in this
    /// batch.
    pub fn put_node(&mut self, node: Node) -> Result<Digest> {
        let encoding = node.encode();
        self.push(Node::digest_of_encoding(&encoding), Content::Tree { node, encoding })
    }

    /// Returns once every object is durable.
    pub fn commit(mut self) -> Result<()> {
        self.flush()?;
        self.store.await_durable()
    }

    fn push(&mut self, digest: Digest, content: Content) -> Result<Digest> {
        self.pending_bytes += BOOKKEEPING_BYTES
            + match &content {
                Content::Row(bytes) | Content::Tree { encoding: bytes, .. } => bytes.len(),
                Content::File { .. } => 0,
            };
        self.pending.push((digest, content));
        if self.pending_bytes >= FLUSH_BYTES {
            self.flush()?;
        }
        Ok(digest)
    }

    fn flush(&mut self) -> Result<()> {
        self.pending_bytes = 0;
        let mut database = self.store.database();
        // Other writers, such as the garbage collector, rely on a commit that waits for the disk.
        database.execute_batch("PRAGMA synchronous = NORMAL")?;
        let written = self.write_pending(&mut database);
        database.execute_batch("PRAGMA synchronous = FULL")?;
        written
    }

    fn write_pending(&mut self, database: &mut Connection) -> Result<()> {
        let transaction = database.transaction()?;
        if let Some(recent) = self.store.recent_writes().as_mut() {
            recent.extend(self.pending.iter().map(|(digest, _)| *digest));
        }
        let (mut linked_a_file, mut new_bytes) = (false, 0);
        for (digest, content) in self.pending.drain(..) {
            let is_new = header(&transaction, digest)?.is_none();
            if is_new {
                new_bytes += content.size() + Store::OBJECT_OVERHEAD_BYTES;
            }
            let blob =
                |size| Header { is_tree: false, size, sound: true, totals: Totals::default() };
            match content {
                Content::Row(bytes) => {
                    write_row(&transaction, digest, blob(bytes.len() as u64), Some(&bytes))?;
                }
                Content::File { path, size } => {
                    path.persist(self.store.large_path(digest))
                        .cannot(|| format!("store {digest}"))?;
                    linked_a_file = true;
                    write_row(&transaction, digest, blob(size), None)?;
                }
                Content::Tree { node, encoding } => {
                    let header = tree_header(&transaction, &node, encoding.len() as u64)?;
                    parents::add(&transaction, digest, &node, is_new)?;
                    drop(node);
                    write_row(&transaction, digest, header, Some(&encoding))?;
                }
            }
        }
        if linked_a_file {
            File::open(self.store.large_dir())
                .and_then(|dir| dir.sync_all())
                .cannot(|| "flush the store's directory")?;
        }
        transaction.commit()?;
        self.store.commits.note_commit();
        self.store.stored_bytes.fetch_add(new_bytes, Ordering::Relaxed);
        Ok(())
    }
}

/// Builds a tree's header. Checks each entry against the object that it refers to, and the totals
/// against the limits.
fn tree_header(database: &Connection, node: &Node, size: u64) -> Result<Header> {
    let mut tree = Header { is_tree: true, size, sound: true, totals: Totals::default() };
    for (name, item) in node.entries() {
        let child = header(database, item.digest)?.ok_or(Error::Missing(item.digest))?;
        if child.is_tree != item.is_directory() || (!child.is_tree && child.size != item.size) {
            return Err(Error::Invalid(format!(
                "the entry \"{}\" has another kind or size than {}",
                escape(name),
                item.digest
            )));
        }
        tree.sound &= child.sound;
        tree.totals.add(name, item, child.totals)?;
    }
    Ok(tree)
}

/// Writes an object's row. An existing object gets the new content and time, which repairs any
/// damage and tells the garbage collector that the object is in use again.
fn write_row(
    database: &Connection,
    digest: Digest,
    header: Header,
    content: Option<&[u8]>,
) -> Result<()> {
    let content_id: Option<i64> = content
        .map(|bytes| {
            database
                .prepare_cached(
                    "INSERT OR REPLACE INTO contents
                     VALUES ((SELECT content FROM objects WHERE digest = ?1), ?2)",
                )?
                .insert((digest.0, bytes))
        })
        .transpose()?;
    let Totals { entries, bytes, depth, longest_path } = header.totals;
    database
        .prepare_cached("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
        .execute(params![
            digest.0,
            header.is_tree,
            header.size.cast_signed(),
            unix_ms(SystemTime::now()),
            header.sound,
            entries.cast_signed(),
            bytes.cast_signed(),
            depth.cast_signed(),
            longest_path.cast_signed(),
            content_id,
        ])?;
    Ok(())
}

pub(crate) fn unix_ms(time: SystemTime) -> i64 {
    let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    i64::try_from(elapsed.as_millis()).unwrap_or(i64::MAX)
}
