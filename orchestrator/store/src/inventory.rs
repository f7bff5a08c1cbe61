//! Lists a store's objects a page at a time, so that tasks can use the database in between.

use crate::objects::Header;
use crate::{Digest, Result, Store};

const PAGE_ROWS: u32 = 4096;

pub(crate) struct ListedObject {
    pub digest: Digest,
    pub header: Header,
    pub written_at_ms: i64,
}

impl Store {
    /// Lists all objects. Those that are written during the listing may be missed.
    pub(crate) fn inventory(&self) -> Result<Vec<ListedObject>> {
        let mut objects: Vec<ListedObject> = Vec::new();
        loop {
            let listed_so_far = objects.len();
            let last = objects.last().map_or_else(Vec::new, |object| object.digest.0.to_vec());
            let database = self.database();
            let mut statement = database.prepare_cached(
                "SELECT is_tree, size, sound, entries, bytes, depth, longest_path, digest,
                        written_at_ms
                 FROM objects WHERE digest > ?1 ORDER BY digest LIMIT ?2",
            )?;
            let mut rows = statement.query((last, PAGE_ROWS))?;
            while let Some(row) = rows.next()? {
                objects.push(ListedObject {
                    header: Header::from_row(row)?,
                    digest: Digest(row.get(7)?),
                    written_at_ms: row.get(8)?,
                });
            }
            if objects.len() == listed_so_far {
                return Ok(objects);
            }
        }
    }
}
