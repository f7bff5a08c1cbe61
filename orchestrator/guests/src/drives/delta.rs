//! What lies between a base drive and the tree that a guest is to see.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use hotcell_api::Result;
use hotcell_protocol::TreePath;
use hotcell_runtime::drive::{Drive, Image, ImageEntry};
use hotcell_store::{Digest, Item, Store, visit_changes};

use super::image_entry;
use super::mapped::MappedFiles;
use super::times::Times;
use crate::export::PathLookup;

/// Below this, a drive of its own costs less than one more mount in every task.
const SMALL_TREE_ENTRIES: u64 = 256;
const SMALL_TREE_BYTES: u64 = 4 << 20;
/// A delta may hold up to this fraction of its tree.
const DELTA_DIVISOR: u64 = 4;
/// The paths of a delta are held in memory, by [`memory_of`].
const MAX_PATH_MEMORY: u64 = 4 << 20;
/// An entry takes about as long to write as this many bytes.
const ENTRY_COST: u64 = 16 << 10;

/// A drive with a tree on it, all of whose entries have one time.
pub struct Base {
    pub drive: Drive,
    pub tree: Digest,
    /// Paths of the tree that have been removed from the drive, those in removed directories too.
    pub left_out: BTreeSet<TreePath>,
    /// In seconds since 1970.
    pub time: u64,
    /// Those of the whole tree.
    pub mapped: MappedFiles,
}

#[derive(Default)]
pub struct Delta {
    /// What the base lacks, or has with too old a time. An entry without a time gets the base's, so
    /// that what was cached does not decide which of a tree's files is newer.
    entries: BTreeMap<TreePath, (Item, Option<u64>)>,
    /// What the base holds and the tree does not.
    pub foreign: BTreeSet<TreePath>,
}

/// What a delta may still take.
struct Allowance {
    entries: u64,
    bytes: u64,
    memory: u64,
}

impl Allowance {
    fn take(&mut self, path: &TreePath, item: Option<Item>) -> Option<()> {
        self.entries = self.entries.checked_sub(1)?;
        self.bytes = self.bytes.checked_sub(item.map_or(0, |item| item.size))?;
        self.memory = self.memory.checked_sub(memory_of(path))?;
        Some(())
    }

    /// A small tree gets no delta on another tree's base, and any on its own.
    fn of(store: &Store, tree: Digest, is_own_base: bool) -> Result<Self> {
        let totals = store.totals(tree)?;
        let (entries, bytes) =
            (totals.entries.div_ceil(DELTA_DIVISOR), totals.bytes / DELTA_DIVISOR);
        let (entries, bytes) = if is_own_base {
            (entries.max(SMALL_TREE_ENTRIES), bytes.max(SMALL_TREE_BYTES))
        } else if totals.entries < SMALL_TREE_ENTRIES && totals.bytes < SMALL_TREE_BYTES {
            (0, 0)
        } else {
            (entries, bytes)
        };
        Ok(Self { entries, bytes, memory: MAX_PATH_MEMORY })
    }
}

impl Delta {
    /// `None` if it would be too large.
    pub fn between(
        store: &Store,
        base: &Base,
        tree: Digest,
        times: &Times,
    ) -> Result<Option<Self>> {
        let mut allowance = Allowance::of(store, tree, base.tree == tree)?;
        let mut delta = Self::default();
        let compared = visit_changes(store, base.tree, tree, |change| {
            let is_left_out = base.left_out.contains(&change.path);
            if !is_left_out && allowance.take(&change.path, change.after).is_none() {
                return Ok(ControlFlow::Break(()));
            } else if !is_left_out {
                delta.foreign.extend(change.before.map(|_| change.path.clone()));
                delta.entries.extend(change.after.map(|item| (change.path, (item, None))));
            }
            Ok(ControlFlow::Continue(()))
        })?;
        if compared.is_break() {
            return Ok(None);
        }
        let mut finder = PathLookup::new(store, tree);
        for path in &base.left_out {
            let item = finder.find(path)?;
            if allowance.take(path, item).is_none() {
                return Ok(None);
            }
            delta.entries.extend(item.map(|item| (path.clone(), (item, None))));
        }
        delta.with_times(finder, allowance, times, base.time)
    }

    /// For a whole base of `tree` that has the oldest time that `times` allows.
    pub fn of_times(store: &Store, tree: Digest, times: &Times) -> Result<Option<Self>> {
        let allowance = Allowance::of(store, tree, true)?;
        Self::default().with_times(PathLookup::new(store, tree), allowance, times, times.oldest)
    }

    fn with_times(
        mut self,
        mut finder: PathLookup<'_>,
        mut allowance: Allowance,
        times: &Times,
        base_time: u64,
    ) -> Result<Option<Self>> {
        for (path, &time) in times.newer.iter().filter(|(_, time)| **time > base_time) {
            let Some(item) = finder.find(path)? else { continue };
            let is_new = self.entries.insert(path.clone(), (item, Some(time))).is_none();
            if is_new && allowance.take(path, Some(item)).is_none() {
                return Ok(None);
            }
        }
        Ok(Some(self))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.foreign.is_empty()
    }

    /// The work of making it, as a number of bytes.
    pub fn cost(&self) -> u64 {
        let written: u64 = self.entries.values().map(|(item, _)| item.size + ENTRY_COST).sum();
        written + self.foreign.len() as u64 * ENTRY_COST
    }

    /// With its base and its tree, these say all about it.
    pub fn times(&self) -> Vec<(&TreePath, u64)> {
        self.entries.iter().filter_map(|(path, (_, time))| Some((path, (*time)?))).collect()
    }

    pub fn image(&self) -> Image<Digest> {
        let mut image = Image::default();
        for (path, &(item, time)) in &self.entries {
            let entry = match item.is_directory() {
                true => ImageEntry::Directory(BTreeMap::new()),
                false => image_entry(item),
            };
            image.add_with_time(path, entry, time);
        }
        for path in outermost(&self.foreign) {
            if !self.entries.contains_key(path) {
                image.add(path, ImageEntry::Whiteout);
            }
        }
        image
    }

    /// Those of the tree that it makes of `base`.
    pub fn mapped_files(&self, store: &Store, base: &Base) -> Result<MappedFiles> {
        let mut mapped =
            base.mapped.except(|path| self.foreign.contains(path) || base.left_out.contains(path));
        for (path, (item, _)) in &self.entries {
            mapped.consider(store, path, *item)?;
        }
        Ok(mapped)
    }
}

/// Those whose parent is not among them.
pub fn outermost(paths: &BTreeSet<TreePath>) -> Vec<&TreePath> {
    paths.iter().filter(|path| path.parent().is_none_or(|it| !paths.contains(&it))).collect()
}

/// About what a path takes in a map.
pub fn memory_of(path: &TreePath) -> u64 {
    path.as_bytes().len() as u64 + 128
}
