//! Garbage collection that runs concurrently with tasks. A tree is deleted before its children, in
//! short transactions, so every stored tree is complete at all times, even after a crash.

use std::cmp::Reverse;
use std::time::SystemTime;
use std::{fs, io, mem};

use rusqlite::{Connection, OptionalExtension};

use crate::batch::unix_ms;
use crate::inventory::ListedObject;
use crate::objects::header;
use crate::reach::Reachable;
use crate::{Digest, IoContext, Node, Result, Store, parents};

pub(crate) const OBJECTS_PER_TRANSACTION: usize = 512;
const PAGES_PER_VACUUM: u32 = 2048;

/// What to keep. Roots may be trees or blobs, and need not be in the store.
#[derive(Debug, Clone)]
pub struct Retention {
    /// Everything reachable from these roots is kept.
    pub keep: Vec<Digest>,
    /// Objects reachable only from these roots are removed without waiting for `abandoned_before`.
    pub released: Vec<Digest>,
    /// Objects written at or after this time are kept, with everything reachable from them.
    pub written_before: SystemTime,
    /// An unreachable object is kept as part of an upload in progress, unless it is older than
    /// this.
    pub abandoned_before: SystemTime,
}

/// What was removed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Collected {
    pub objects: u64,
    pub bytes: u64,
}

/// A write barrier: while this exists, batches record their writes for the collector.
struct WriteBarrier<'a>(&'a Store);

impl<'a> WriteBarrier<'a> {
    fn start(store: &'a Store) -> Self {
        *store.recent_writes() = Some(Vec::new());
        Self(store)
    }

    fn take(&self) -> Vec<Digest> {
        self.0.recent_writes().as_mut().map(mem::take).unwrap_or_default()
    }
}

impl Drop for WriteBarrier<'_> {
    fn drop(&mut self) {
        *self.0.recent_writes() = None;
    }
}

impl Store {
    /// Removes what `retention` does not keep, and gives the space back to the file system.
    pub fn collect(&self, retention: &Retention) -> Result<Collected> {
        let _exclusive = self.maintenance();
        let barrier = WriteBarrier::start(self);
        let (mut live, garbage) = self.find_garbage(retention)?;
        let mut collected = Collected::default();
        for group in garbage.chunks(OBJECTS_PER_TRANSACTION) {
            self.sweep(group, &mut live, &barrier, &mut collected)?;
        }
        drop(barrier);
        self.count_stored_bytes()?;
        self.remove_orphan_files(&mut collected)?;
        self.shrink_database()?;
        Ok(collected)
    }

    /// Returns the live objects and the garbage, in which each tree comes before its children.
    fn find_garbage(&self, retention: &Retention) -> Result<(Reachable, Vec<ListedObject>)> {
        let mut objects = self.inventory()?;
        let mut released = Reachable::default();
        released.add(self, retention.released.iter().copied())?;
        let (running, abandoned) =
            (unix_ms(retention.written_before), unix_ms(retention.abandoned_before));
        let young = objects.iter().filter(|object| {
            object.written_at_ms >= running
                || (object.written_at_ms >= abandoned && !released.contains(object.digest))
        });

        let mut live = Reachable::default();
        live.add(self, retention.keep.iter().copied().chain([Node::empty_digest()]))?;
        live.add(self, young.map(|object| object.digest))?;
        objects.retain(|object| !live.may_contain(object.digest, &object.header));
        objects.sort_by_key(|object| Reverse(object.header.totals.depth));
        Ok((live, objects))
    }

    fn sweep(
        &self,
        garbage: &[ListedObject],
        live: &mut Reachable,
        barrier: &WriteBarrier<'_>,
        collected: &mut Collected,
    ) -> Result<()> {
        let mut database = self.database();
        let transaction = database.transaction()?;
        // A tree that was written since the mark phase may refer to objects that were garbage then.
        live.add_while_locked(&transaction, barrier.take())?;
        let mut files = Vec::new();
        for ListedObject { digest, header, .. } in garbage {
            if live.may_contain(*digest, header) {
                continue;
            }
            if header.is_tree {
                parents::remove(&transaction, *digest)?;
            }
            if !delete_object(&transaction, *digest, &mut files)? {
                continue;
            }
            collected.objects += 1;
            collected.bytes += header.size;
        }
        transaction.commit()?;
        // The database stays locked, or a batch could store one of these files again before it is
        // unlinked.
        files.into_iter().try_for_each(|digest| self.remove_large(digest))
    }

    /// Removes large files that have no row, which a crash or a failed batch can leave.
    fn remove_orphan_files(&self, collected: &mut Collected) -> Result<()> {
        let listing = || format!("list {}", self.large_dir().display());
        for entry in fs::read_dir(self.large_dir()).cannot(listing)? {
            let entry = entry.cannot(listing)?;
            let Ok(hash) = blake3::Hash::from_hex(entry.file_name().as_encoded_bytes()) else {
                continue;
            };
            // A batch holds this lock from placing a file until its row is committed.
            let database = self.database();
            if header(&database, hash.into())?.is_none() {
                collected.objects += 1;
                collected.bytes += entry.metadata().map_or(0, |metadata| metadata.len());
                self.remove_large(hash.into())?;
            }
        }
        Ok(())
    }

    pub(crate) fn remove_large(&self, digest: Digest) -> Result<()> {
        let path = self.large_path(digest);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.cannot(|| format!("remove {}", path.display())),
        }
    }

    pub(crate) fn shrink_database(&self) -> Result<()> {
        let free_pages: u32 =
            self.database().pragma_query_value(None, "freelist_count", |row| row.get(0))?;
        for _ in 0..free_pages.div_ceil(PAGES_PER_VACUUM) {
            // The pragma frees one page for each result row, so all the rows must be read.
            self.database().pragma(None, "incremental_vacuum", PAGES_PER_VACUUM, |_| Ok(()))?;
        }
        Ok(self.database().pragma(None, "wal_checkpoint", "TRUNCATE", |_| Ok(()))?)
    }
}

/// Deletes an object's rows, and returns whether it existed. If its content is a file, its digest
/// is added to `files` for the caller to unlink.
pub(crate) fn delete_object(
    database: &Connection,
    digest: Digest,
    files: &mut Vec<Digest>,
) -> Result<bool> {
    let mut statement =
        database.prepare_cached("DELETE FROM objects WHERE digest = ?1 RETURNING content")?;
    let content = statement.query_row([digest.0], |row| row.get::<_, Option<i64>>(0)).optional()?;
    match content {
        Some(Some(id)) => {
            database.prepare_cached("DELETE FROM contents WHERE id = ?1")?.execute([id])?;
        }
        Some(None) => files.push(digest),
        None => {}
    }
    Ok(content.is_some())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Item, Kind};

    fn put_parent(store: &Store, name: &str, item: Item) -> Item {
        let mut batch = store.batch();
        let digest = batch.put_node(Node::new([(name.into(), item)].into()).unwrap()).unwrap();
        batch.commit().unwrap();
        Item::directory(digest)
    }

    #[test]
    fn a_tree_written_in_the_middle_of_a_sweep_saves_what_it_names() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let mut batch = store.batch();
        let digest = batch.put_blob(b"x".as_slice(), 1).unwrap();
        batch.commit().unwrap();
        let inner = put_parent(&store, "file", Item { kind: Kind::File, size: 1, digest });
        let outer = put_parent(&store, "old", inner);

        let later = SystemTime::now() + Duration::from_secs(3600);
        let nothing = Retention {
            keep: vec![],
            released: vec![],
            written_before: later,
            abandoned_before: later,
        };
        let (barrier, mut collected) = (WriteBarrier::start(&store), Collected::default());
        let (mut live, garbage) = store.find_garbage(&nothing).unwrap();
        assert_eq!(garbage.len(), 3);
        store.sweep(&garbage[..1], &mut live, &barrier, &mut collected).unwrap();
        put_parent(&store, "new", inner);
        store.sweep(&garbage[1..], &mut live, &barrier, &mut collected).unwrap();
        assert_eq!(store.missing(&[digest, inner.digest, outer.digest]).unwrap(), [outer.digest]);
    }
}
