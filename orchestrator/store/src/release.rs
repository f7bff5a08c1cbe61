//! Removes the objects of one task or sandbox, in time proportional to their number.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use rusqlite::{Connection, OptionalExtension};

use crate::batch::unix_ms;
use crate::gc::{OBJECTS_PER_TRANSACTION, delete_object};
use crate::{Collected, Digest, Error, Node, Result, Store, parents};

impl Store {
    /// Removes each of `roots` and, recursively, its children. An object is kept if a stored tree
    /// refers to it, if it was written at or after `written_before`, or if `is_needed` returns
    /// true. [`Store::collect`] later finds any garbage that this leaves.
    pub fn release<E: From<Error>>(
        &self,
        roots: &[Digest],
        written_before: SystemTime,
        mut is_needed: impl FnMut(Digest) -> Result<bool, E>,
    ) -> Result<Collected, E> {
        let (_exclusive, mut collected) = (self.maintenance(), Collected::default());
        if !parents::are_complete(&self.database())? {
            return Ok(collected);
        }
        let mut waiting = roots.to_vec();
        while !waiting.is_empty() {
            let mut unneeded = Vec::new();
            for digest in waiting.split_off(waiting.len().saturating_sub(OBJECTS_PER_TRANSACTION)) {
                if digest != Node::empty_digest() && !is_needed(digest)? {
                    unneeded.push(digest);
                }
            }
            waiting.extend(self.remove_unreferenced(&unneeded, written_before, &mut collected)?);
        }
        if collected.objects > 0 {
            self.shrink_database()?;
        }
        Ok(collected)
    }

    /// Removes those of `digests` that no tree refers to. Returns the objects that have lost their
    /// last parent.
    fn remove_unreferenced(
        &self,
        digests: &[Digest],
        written_before: SystemTime,
        collected: &mut Collected,
    ) -> Result<HashSet<Digest>> {
        let mut database = self.database();
        let transaction = database.transaction()?;
        let (mut orphans, mut files, mut removed) = (HashSet::new(), Vec::new(), Vec::new());
        for &digest in digests {
            let Some((is_tree, size)) = find_older(&transaction, digest, written_before)? else {
                continue;
            };
            if parents::has_any(&transaction, digest)? {
                continue;
            }
            let node = if is_tree { parents::remove(&transaction, digest)? } else { None };
            for item in node.iter().flat_map(|node| node.entries().values()) {
                if !parents::has_any(&transaction, item.digest)? {
                    orphans.insert(item.digest);
                }
            }
            delete_object(&transaction, digest, &mut files)?;
            removed.push(size.cast_unsigned());
        }
        transaction.commit()?;
        for size in removed {
            (collected.objects, collected.bytes) = (collected.objects + 1, collected.bytes + size);
            self.stored_bytes.fetch_sub(size + Self::OBJECT_OVERHEAD_BYTES, Ordering::Relaxed);
        }
        // The database stays locked, or a batch could store one of these files again before it is
        // unlinked.
        files.into_iter().try_for_each(|digest| self.remove_large(digest))?;
        Ok(orphans)
    }
}

/// Returns whether the object is a tree, and its size, if it was written before `written_before`.
fn find_older(
    database: &Connection,
    digest: Digest,
    written_before: SystemTime,
) -> Result<Option<(bool, i64)>> {
    let mut statement = database.prepare_cached(
        "SELECT is_tree, size FROM objects WHERE digest = ?1 AND written_at_ms < ?2",
    )?;
    Ok(statement.query_row((digest.0, unix_ms(written_before)), |row| row.try_into()).optional()?)
}
