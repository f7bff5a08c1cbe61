//! Computes the delta between a base drive and the tree that a guest should see.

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

/// For a tree below these limits, a new base costs less than mounting a delta in every task.
const SMALL_TREE_ENTRIES: u64 = 256;
const SMALL_TREE_BYTES: u64 = 4 << 20;
/// A delta may be at most its tree's size divided by this.
const DELTA_DIVISOR: u64 = 4;
/// The most memory that a delta's paths may take, as [`memory_of`] estimates it.
const MAX_PATH_MEMORY: u64 = 4 << 20;
/// An entry takes about as long to write as this many bytes.
const ENTRY_COST: u64 = 16 << 10;
/// The cost of the edits between two runs, which rarely touch more entries than this.
pub const USUAL_COST: u64 = 256 * ENTRY_COST;

/// A drive that holds a tree. All of its entries have the same modification time.
pub struct Base {
    pub drive: Drive,
    pub tree: Digest,
    /// Paths of the tree that were removed from the drive, including those inside removed
    /// directories.
    pub left_out: BTreeSet<TreePath>,
    /// The modification time of every entry, in seconds since 1970.
    pub time: u64,
    /// The uid and the gid of every entry.
    pub owner: (u32, u32),
    /// The memory-mapped files of the whole tree, including any in `left_out`.
    pub mapped: MappedFiles,
}

#[derive(Default)]
pub struct Delta {
    /// Entries that the base lacks, or has with too old a time. An entry without a time gets the
    /// base's, so that the choice of base does not affect which file is newer.
    entries: BTreeMap<TreePath, (Item, Option<u64>)>,
    /// Paths whose entry in the base is absent from the tree, or differs from the tree's.
    pub foreign: BTreeSet<TreePath>,
}

/// The remaining size budget of a delta.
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

    /// Returns the budget for a delta of `tree`. A small tree gets none on another tree's base, but
    /// may be covered entirely on its own base.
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
    /// Computes the delta from `base` to `tree`, or returns `None` if it would be too large. It
    /// also gives up once the number of its entries alone costs more than `max_cost`.
    pub fn between(
        store: &Store,
        base: &Base,
        tree: Digest,
        times: &Times,
        max_cost: u64,
    ) -> Result<Option<Self>> {
        let mut allowance = Allowance::of(store, tree, base.tree == tree)?;
        let mut delta = Self::default();
        let compared = visit_changes(store, base.tree, tree, |change| {
            let is_left_out = base.left_out.contains(&change.path);
            let is_too_dear =
                (delta.entries.len() + delta.foreign.len()) as u64 * ENTRY_COST > max_cost;
            if is_too_dear || !is_left_out && allowance.take(&change.path, change.after).is_none() {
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

    /// Computes the delta that only applies newer file times to a new base of `tree` written at
    /// `times.oldest`. Returns `None` if it would be too large.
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

    /// Estimates the cost of writing the delta, in bytes.
    pub fn cost(&self) -> u64 {
        let written: u64 = self.entries.values().map(|(item, _)| item.size + ENTRY_COST).sum();
        written + self.foreign.len() as u64 * ENTRY_COST
    }

    /// Returns the entries that have their own time. With the base and the tree, they identify the
    /// delta.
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

    /// Returns the memory-mapped files of the tree that results from applying this delta to `base`.
    pub fn mapped_files(&self, store: &Store, base: &Base) -> Result<MappedFiles> {
        let mut mapped =
            base.mapped.except(|path| self.foreign.contains(path) || base.left_out.contains(path));
        for (path, (item, _)) in &self.entries {
            mapped.consider(store, path, *item)?;
        }
        Ok(mapped)
    }
}

/// Returns the paths whose parent is not in the set.
pub fn outermost(paths: &BTreeSet<TreePath>) -> Vec<&TreePath> {
    paths.iter().filter(|path| path.parent().is_none_or(|it| !paths.contains(&it))).collect()
}

/// Estimates the memory that a path takes in a map.
pub fn memory_of(path: &TreePath) -> u64 {
    path.as_bytes().len() as u64 + 128
}
