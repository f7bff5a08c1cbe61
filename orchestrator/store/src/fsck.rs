//! Rehashes every object, and marks those that must be uploaded again.

use std::collections::BTreeSet;
use std::io;

use rusqlite::Connection;
use rustix::io::Errno;

use crate::inventory::ListedObject;
use crate::objects::{header, readable_node};
use crate::{Digest, Error, Result, Store};

const TREES_PER_TRANSACTION: usize = 128;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FsckReport {
    /// The number and, in `bytes`, the total size of the objects that were checked.
    pub objects: u64,
    pub bytes: u64,
    /// Objects whose content is wrong or lost, sorted.
    pub damaged: Vec<Digest>,
    /// Intact trees that reach a damaged object, sorted.
    pub affected_trees: Vec<Digest>,
}

#[derive(Default)]
struct TreeFindings {
    damaged: BTreeSet<Digest>,
    affected: BTreeSet<Digest>,
    changed_a_flag: bool,
}

impl Store {
    /// Checks the whole store, which tasks may use meanwhile. Afterwards [`Store::missing`] reports
    /// every object in the report, and none that has been repaired.
    pub fn fsck(&self) -> Result<FsckReport> {
        let _exclusive = self.maintenance();
        let mut report = FsckReport::default();
        let mut damaged = BTreeSet::new();
        for ListedObject { digest, header, .. } in self.inventory()? {
            report.objects += 1;
            report.bytes += header.size;
            if !header.is_tree {
                let sound = self.is_intact(digest)?;
                if sound != header.sound {
                    set_sound(&self.database(), digest, sound)?;
                }
                if !sound {
                    damaged.insert(digest);
                }
            }
        }
        // The rounds repeat until nothing changes, because a tree that is written during a round
        // may inherit a `sound` flag that the round then changes.
        let trees = loop {
            let findings = self.check_trees()?;
            if !findings.changed_a_flag {
                break findings;
            }
        };
        report.damaged = damaged.union(&trees.damaged).copied().collect();
        report.affected_trees = trees.affected.into_iter().collect();
        Ok(report)
    }

    fn is_intact(&self, blob: Digest) -> Result<bool> {
        match self.copy_blob(blob, &mut io::sink()) {
            Ok(()) => Ok(true),
            Err(Error::Damaged(_)) => Ok(false),
            Err(Error::Io { cause, .. }) if Errno::from_io_error(&cause) == Some(Errno::IO) => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Checks every tree, children first, so that one round propagates damage up to the roots.
    fn check_trees(&self) -> Result<TreeFindings> {
        let mut trees = self.inventory()?;
        trees.retain(|object| object.header.is_tree);
        trees.sort_by_key(|tree| tree.header.totals.depth);
        let mut findings = TreeFindings::default();
        for group in trees.chunks(TREES_PER_TRANSACTION) {
            let mut database = self.database();
            let transaction = database.transaction()?;
            for tree in group {
                let sound = check_tree(&transaction, tree.digest, &mut findings)?;
                findings.changed_a_flag |= set_sound(&transaction, tree.digest, sound)?;
            }
            transaction.commit()?;
        }
        Ok(findings)
    }
}

/// Returns whether the tree and all its children are sound.
fn check_tree(database: &Connection, tree: Digest, findings: &mut TreeFindings) -> Result<bool> {
    let Some(node) = readable_node(database, tree)? else {
        findings.damaged.insert(tree);
        return Ok(false);
    };
    let mut sound = true;
    for item in node.entries().values() {
        let child = header(database, item.digest)?;
        if child.is_none() {
            findings.damaged.insert(item.digest);
        }
        sound &= child.is_some_and(|child| child.sound);
    }
    if !sound {
        findings.affected.insert(tree);
    }
    Ok(sound)
}

/// Sets an object's `sound` flag, and returns whether it changed.
fn set_sound(database: &Connection, digest: Digest, sound: bool) -> Result<bool> {
    let mut statement = database
        .prepare_cached("UPDATE objects SET sound = ?2 WHERE digest = ?1 AND sound != ?2")?;
    Ok(statement.execute((digest.0, sound))? > 0)
}
