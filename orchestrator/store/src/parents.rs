//! Reference counts: how many stored trees refer to each object. They let [`Store::release`] find
//! unused objects without walking the whole store.
//!
//! A count may be too high, which only leaves an object for the next full collection. It is never
//! too low, unless a tree is listed in `uncounted`.

use std::collections::BTreeSet;

use rusqlite::{Connection, OptionalExtension};

use crate::objects::readable_node;
use crate::{Digest, Node, Result};

const SCHEMA: &str = "
    -- Keyed by the first 8 bytes of a digest, so that a new tree dirties few pages.
    CREATE TABLE parents (child INTEGER PRIMARY KEY, count INTEGER NOT NULL);
    -- Trees that were unreadable when the counts were first made.
    CREATE TABLE uncounted (digest BLOB PRIMARY KEY) WITHOUT ROWID;
";

/// Builds the counts for a store that has none yet.
pub(crate) fn create(database: &Connection) -> Result<()> {
    database.execute_batch(SCHEMA)?;
    let mut trees = database.prepare("SELECT digest FROM objects WHERE is_tree")?;
    for digest in trees.query_map([], |row| row.get(0).map(Digest))? {
        let digest = digest?;
        match readable_node(database, digest)? {
            Some(node) => count(database, &node)?,
            None => _ = database.execute("INSERT INTO uncounted VALUES (?1)", [digest.0])?,
        }
    }
    Ok(())
}

/// Counts the references of a tree that is being written. An existing tree is counted only if it
/// was unreadable before.
pub(crate) fn add(database: &Connection, tree: Digest, node: &Node, is_new: bool) -> Result<()> {
    if take_uncounted(database, tree)? || is_new { count(database, node) } else { Ok(()) }
}

/// Removes the references of a tree that is about to be deleted. Returns its node, unless that is
/// unreadable or was never counted.
pub(crate) fn remove(database: &Connection, tree: Digest) -> Result<Option<Node>> {
    if take_uncounted(database, tree)? {
        return Ok(None);
    }
    let Some(node) = readable_node(database, tree)? else { return Ok(None) };
    let mut delete =
        database.prepare_cached("DELETE FROM parents WHERE child = ?1 AND count = 1")?;
    let mut lower =
        database.prepare_cached("UPDATE parents SET count = count - 1 WHERE child = ?1")?;
    for child in children(&node) {
        if delete.execute([child])? == 0 {
            lower.execute([child])?;
        }
    }
    Ok(Some(node))
}

pub(crate) fn has_any(database: &Connection, digest: Digest) -> Result<bool> {
    let mut statement = database.prepare_cached("SELECT 1 FROM parents WHERE child = ?1")?;
    Ok(statement.exists([key(digest)])?)
}

pub(crate) fn are_complete(database: &Connection) -> Result<bool> {
    Ok(database.query_row("SELECT 1 FROM uncounted", [], |_| Ok(())).optional()?.is_none())
}

fn count(database: &Connection, node: &Node) -> Result<()> {
    let mut raise = database.prepare_cached(
        "INSERT INTO parents VALUES (?1, 1) ON CONFLICT DO UPDATE SET count = count + 1",
    )?;
    children(node).into_iter().try_for_each(|child| Ok(raise.execute([child]).map(drop)?))
}

fn take_uncounted(database: &Connection, tree: Digest) -> Result<bool> {
    Ok(database.prepare_cached("DELETE FROM uncounted WHERE digest = ?1")?.execute([tree.0])? > 0)
}

fn children(node: &Node) -> BTreeSet<i64> {
    node.entries().values().map(|item| key(item.digest)).collect()
}

fn key(Digest([a, b, c, d, e, f, g, h, ..]): Digest) -> i64 {
    i64::from_le_bytes([a, b, c, d, e, f, g, h])
}
