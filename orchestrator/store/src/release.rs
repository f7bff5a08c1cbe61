//! Removes the objects of one piece of work, at the cost of those objects.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use rusqlite::{Connection, OptionalExtension};

use crate::batch::unix_ms;
use crate::gc::{OBJECTS_PER_TRANSACTION, delete_object};
use crate::{Collected, Digest, Error, Node, Result, Store, parents};

impl Store {
    /// Removes each of `roots`, and then what it names, unless a stored tree names it, it was written
    /// at or after `written_before`, or `is_needed` says so. What it leaves, [`Store::collect`] finds.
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

    /// Returns the objects that have lost their last parent.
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
        // Still locked, or a batch could put one of these files back before it is unlinked.
        files.into_iter().try_for_each(|digest| self.remove_large(digest))?;
        Ok(orphans)
    }
}

/// Whether it is a tree, and its size.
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
