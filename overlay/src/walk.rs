//! Turns an overlay's upper directory into a manifest of changes.
//!
//! The walk looks at up to three directories for each directory of the workspace. `upper` holds
//! what was written. `lower` is the directory of the base that shows through it: after a rename
//! that is another directory, and after a deletion there is none. `before` is the directory that
//! the base has at the same path. If `lower` is `before`, only the names in `upper` can have
//! changed. Otherwise the whole directory is listed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Instant;

use hotcell_protocol::export::{Entry, SpecialKind};
use hotcell_protocol::limits::{MAX_CHANGED_PATHS, MAX_MANIFEST_BYTES};
use hotcell_protocol::{ExportOptions, TreePath};
use rustix::fs::{FileType, Stat};

use crate::Error;
use crate::layer::{Directory, Layer, file_type, is_whiteout};
use crate::rules::Rules;

const GITIGNORE: &[u8] = b".gitignore";
/// The most that an entry takes on the wire besides its paths.
const ENTRY_OVERHEAD_BYTES: usize = 32;

/// Which changes a manifest lists.
pub(crate) struct Selection<'a> {
    pub options: &'a ExportOptions,
    /// Paths that are never ignored, besides those of the base.
    pub synced: HashSet<&'a TreePath>,
    /// The only top-level names to look at, or `None` for all.
    pub top_names: Option<&'a [&'a str]>,
}

pub(crate) fn manifest(
    upper: &Layer,
    base: &Layer,
    selection: &Selection<'_>,
    deadline: Option<Instant>,
) -> Result<Vec<Entry>, Error> {
    let options = selection.options;
    let mut walk = Walk {
        upper,
        base,
        selection,
        rules: Rules::new(&options.outer_rules),
        base_rules: Rules::new(&options.outer_rules),
        entries: Vec::new(),
        manifest_bytes: 0,
        ignored: BTreeMap::new(),
        ignored_count: 0,
        deadline,
    };
    let root = MergedDirectory {
        path: None,
        upper: upper.directory(None)?,
        lower: base.directory(None)?,
        before: base.directory(None)?,
        fresh: false,
        ignored: Ignored::default(),
    };
    walk.visit_directory(&root)?;
    for (top, (files, bytes)) in std::mem::take(&mut walk.ignored) {
        walk.push(&top, 0, Entry::Ignored { top: top.clone(), files, bytes })?;
    }
    Ok(walk.entries)
}

struct Walk<'a> {
    upper: &'a Layer,
    base: &'a Layer,
    selection: &'a Selection<'a>,
    rules: Rules,
    /// The ignore rules of the base, before the task could change them.
    base_rules: Rules,
    entries: Vec<Entry>,
    manifest_bytes: usize,
    /// The count and the total size of the ignored files under each top-level entry.
    ignored: BTreeMap<TreePath, (u64, u64)>,
    ignored_count: u64,
    deadline: Option<Instant>,
}

struct MergedDirectory {
    path: Option<TreePath>,
    upper: Option<Directory>,
    lower: Option<Directory>,
    before: Option<Directory>,
    /// Whether the directory is listed in full, because the base's does not show through. The same
    /// then holds for all its subdirectories.
    fresh: bool,
    ignored: Ignored,
}

#[derive(Clone, Copy, Default)]
struct Ignored {
    now: bool,
    by_base_rules: bool,
}

/// One entry of a directory, as the merged workspace shows it.
struct MergedEntry<'a> {
    stat: Stat,
    /// The upper or lower directory that holds the entry.
    directory: &'a Directory,
    in_upper: bool,
}

impl MergedDirectory {
    fn names(&self) -> Result<BTreeSet<Vec<u8>>, Error> {
        let mut names = BTreeSet::new();
        for side in self.upper.iter().chain(self.lower.iter().filter(|_| self.fresh)) {
            names.extend(side.names()?);
        }
        Ok(names)
    }

    fn find(&self, name: &[u8]) -> Result<Option<MergedEntry<'_>>, Error> {
        for (side, in_upper) in [(&self.upper, true), (&self.lower, false)] {
            if let Some(directory) = side
                && let Some(stat) = directory.stat(name)?
            {
                return Ok((!is_whiteout(&stat)).then_some(MergedEntry {
                    stat,
                    directory,
                    in_upper,
                }));
            }
        }
        Ok(None)
    }
}

impl Walk<'_> {
    fn visit_directory(&mut self, merged: &MergedDirectory) -> Result<(), Error> {
        let mut names = merged.names()?;
        if let Some(wanted) = self.selection.top_names.filter(|_| merged.path.is_none()) {
            names.retain(|name| wanted.iter().any(|it| it.as_bytes() == name));
        }
        if names.is_empty() || self.selection.options.include_ignored {
            return names.iter().try_for_each(|name| self.visit_name(merged, name));
        }
        let now = merged.find(GITIGNORE)?.map(|found| found.directory);
        for (rules, side) in
            [(&mut self.rules, now), (&mut self.base_rules, merged.before.as_ref())]
        {
            let text = side.map(|directory| directory.ignore_file(GITIGNORE)).transpose()?;
            rules.enter(merged.path.as_ref(), &text.unwrap_or_default())?;
        }
        for name in names {
            self.visit_name(merged, &name)?;
        }
        self.rules.leave();
        self.base_rules.leave();
        Ok(())
    }

    fn visit_name(&mut self, merged: &MergedDirectory, name: &[u8]) -> Result<(), Error> {
        let path = TreePath::child(merged.path.as_ref(), name)?;
        self.check_deadline(&path)?;
        let before = merged.before.as_ref().map(|before| before.stat(name)).transpose()?.flatten();
        let Some(found) = merged.find(name)? else {
            return self.delete(merged, &path, before);
        };
        let is_directory = file_type(&found.stat) == FileType::Directory;
        let ignored = Ignored {
            now: !self.selection.options.include_ignored
                && (merged.ignored.now || self.rules.ignores(&path, is_directory)),
            by_base_rules: merged.ignored.by_base_rules
                || self.base_rules.ignores(&path, is_directory),
        };
        // A path that the base has is never ignored. A file that replaces a directory, or the
        // reverse, counts as new.
        let in_base = before
            .is_some_and(|stat| (file_type(&stat) == FileType::Directory) == is_directory)
            || self.selection.synced.contains(&path);
        if ignored.now && !in_base {
            self.ignored_count += 1;
            if !ignored.by_base_rules {
                self.push(&path, 0, Entry::HiddenByTask { path: path.clone() })?;
            }
            self.count_ignored(merged, &path, &found)?;
            return self.delete(merged, &path, before);
        }
        if !is_directory {
            return self.visit_leaf(&path, &found);
        }

        let child = self.open_child(merged, &path, &found, ignored)?;
        let (start, ignored_count) = (self.entries.len(), self.ignored_count);
        self.push(&path, 0, Entry::Directory { path: path.clone(), fresh: child.fresh })?;
        self.visit_directory(&child)?;
        // A new directory that holds only ignored files, such as `__pycache__`, is left out too.
        let holds_nothing = self.entries[start + 1..]
            .iter()
            .all(|entry| matches!(entry, Entry::HiddenByTask { .. }));
        if !in_base && holds_nothing && self.ignored_count > ignored_count {
            self.entries.remove(start);
            self.delete(merged, &path, before)?;
        }
        Ok(())
    }

    fn visit_leaf(&mut self, path: &TreePath, found: &MergedEntry<'_>) -> Result<(), Error> {
        let special = |kind| (0, Entry::Special { path: path.clone(), kind });
        let (extra_bytes, entry) = match file_type(&found.stat) {
            _ if !found.in_upper => {
                let from = TreePath::child(found.directory.path.as_ref(), path.name())?;
                (from.as_bytes().len(), Entry::Moved { path: path.clone(), from })
            }
            FileType::RegularFile => {
                let executable = found.stat.st_mode & 0o100 != 0;
                let size = found.stat.st_size.cast_unsigned();
                (0, Entry::File { path: path.clone(), executable, size })
            }
            FileType::Symlink => {
                let target = found.directory.symlink_target(path.name())?;
                (target.len(), Entry::Symlink { path: path.clone(), target })
            }
            FileType::Socket => special(SpecialKind::Socket),
            FileType::Fifo => special(SpecialKind::Fifo),
            _ => special(SpecialKind::Device),
        };
        self.push(path, extra_bytes, entry)
    }

    fn delete(
        &mut self,
        merged: &MergedDirectory,
        path: &TreePath,
        before: Option<Stat>,
    ) -> Result<(), Error> {
        if before.is_some() && !merged.fresh {
            self.push(path, 0, Entry::Deleted { path: path.clone() })?;
        }
        Ok(())
    }

    fn open_child(
        &self,
        parent: &MergedDirectory,
        path: &TreePath,
        found: &MergedEntry<'_>,
        ignored: Ignored,
    ) -> Result<MergedDirectory, Error> {
        let upper = if found.in_upper { self.upper.directory(Some(path.clone()))? } else { None };
        let beside = |name: &[u8]| TreePath::child(parent.lower.as_ref()?.path.as_ref(), name).ok();
        // A redirect that is not a valid `TreePath` leads into a `.git`, which is never exported.
        let lower_path = if upper.as_ref().map_or(Ok(false), Directory::is_opaque)? {
            None
        } else {
            match upper.as_ref().map_or(Ok(None), Directory::redirect)?.as_deref() {
                Some([b'/', from_root @ ..]) => TreePath::new(from_root).ok(),
                Some(old_name) => beside(old_name),
                None => beside(path.name()),
            }
        };
        let in_base =
            |path: Option<TreePath>| path.map_or(Ok(None), |path| self.base.directory(Some(path)));
        let lower = in_base(lower_path)?;
        let before = in_base(parent.before.as_ref().map(|_| path.clone()))?;
        let in_place = lower.as_ref().is_some_and(|lower| lower.path.as_ref() == Some(path));
        let fresh = parent.fresh || !in_place;
        Ok(MergedDirectory { path: Some(path.clone()), upper, lower, before, fresh, ignored })
    }

    /// Counts the ignored files and their bytes without opening them. Paths past the length or
    /// depth limit are skipped, because ignored output must not fail a diff.
    fn count_ignored(
        &mut self,
        parent: &MergedDirectory,
        path: &TreePath,
        found: &MergedEntry<'_>,
    ) -> Result<(), Error> {
        self.check_deadline(path)?;
        let (files, bytes) = self.ignored.entry(path.top()).or_default();
        if file_type(&found.stat) != FileType::Directory {
            *files += 1;
            *bytes = bytes.saturating_add(found.stat.st_size.cast_unsigned());
            return Ok(());
        }
        let merged = self.open_child(parent, path, found, parent.ignored)?;
        for name in merged.names()? {
            if let (Ok(path), Some(found)) =
                (TreePath::child(Some(path), &name), merged.find(&name)?)
            {
                self.count_ignored(&merged, &path, &found)?;
            }
        }
        Ok(())
    }

    fn check_deadline(&self, path: &TreePath) -> Result<(), Error> {
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return Err(Error::Limit(format!("the time for a diff has run out at \"{path}\"")));
        }
        Ok(())
    }

    fn push(&mut self, path: &TreePath, extra_bytes: usize, entry: Entry) -> Result<(), Error> {
        self.manifest_bytes += ENTRY_OVERHEAD_BYTES + path.as_bytes().len() + extra_bytes;
        if self.entries.len() >= MAX_CHANGED_PATHS || self.manifest_bytes > MAX_MANIFEST_BYTES {
            return Err(Error::Limit(format!(
                "the changes pass the limit of {MAX_CHANGED_PATHS} paths or {MAX_MANIFEST_BYTES} \
                 bytes of names at \"{path}\""
            )));
        }
        self.entries.push(entry);
        Ok(())
    }
}
