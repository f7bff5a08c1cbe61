//! Turns a guest's export into a stored tree. The guest is hostile: it names no digest, everything
//! that it sends is bounded, and the host hashes every byte itself.

use std::collections::HashSet;
use std::io::{self, Read};

use bytesize::ByteSize;
use hotcell_api::{
    Code, DiffNotes, Error, IgnoredFiles, JsonPath, MAX_NOTES, Result, SpecialFile, Withheld,
};
use hotcell_evidence::Masker;
use hotcell_protocol::TreePath;
use hotcell_protocol::export::{Entry, read_record};
use hotcell_protocol::limits::{MAX_CHANGED_PATHS, MAX_FILE_BYTES, MAX_MANIFEST_BYTES};
use hotcell_store::{Digest, Item, Kind, Store, TreeBuilder};
use serde::{Deserialize, Serialize};

use super::lookup::PathLookup;
use super::reader::{guest_fault, malformed, store_content};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Exported {
    pub tree: Digest,
    /// The `.git` with the objects and references that the guest has left.
    #[serde(default)]
    pub git: Option<Digest>,
    pub notes: DiffNotes,
    /// Paths that the guest wrote, even if their content equals the base's. The list is cut off at
    /// one more than [`MAX_TIMED_PATHS`].
    #[serde(skip)]
    pub written: Vec<TreePath>,
}

impl Exported {
    pub fn unchanged(tree: Digest) -> Self {
        Self { tree, git: None, notes: DiffNotes::default(), written: Vec::new() }
    }

    pub fn has_diff_of(&self, other: &Self) -> bool {
        (self.tree, self.git, &self.notes) == (other.tree, other.git, &other.notes)
    }
}

/// Stores an export, and returns once it is durable. `max_bytes` bounds the content, which sparse
/// files and hard links could otherwise make far larger than the drive that they came from.
pub fn import(store: &Store, base: Digest, max_bytes: u64, stream: impl Read) -> Result<Exported> {
    import_withholding(store, (base, base), max_bytes, (&Masker::default(), &|_| true), stream)
}

/// Like [`import`], but a path whose name or content holds a secret keeps its version from
/// `fallback`. So does a file that is not `cleared`.
pub(super) fn import_withholding(
    store: &Store,
    (base, fallback): (Digest, Digest),
    max_bytes: u64,
    (masker, cleared): (&Masker, &dyn Fn(&TreePath) -> bool),
    mut stream: impl Read,
) -> Result<Exported> {
    let manifest = read_manifest(&mut stream, max_bytes)?;
    let written = manifest.iter().filter_map(|entry| match entry {
        Entry::File { path, .. } | Entry::Moved { path, .. } | Entry::Deleted { path } => {
            Some(path)
        }
        _ => None,
    });
    let written = written.take(MAX_TIMED_PATHS + 1).cloned().collect();
    let mut original = TreeBuilder::new(store, base);
    let mut tree = TreeBuilder::new(store, base);
    let mut base_items = PathLookup::new(store, fallback);
    let mut unmoved = Vec::new();
    let mut batch = store.batch();
    let mut notes = DiffNotes::default();
    let shown = |path: &TreePath| JsonPath::masked(path, masker);
    for entry in manifest {
        let mut withhold = |tree: &mut TreeBuilder<'_, Store>, path: &TreePath| {
            note(&mut notes.withheld, Withheld { path: shown(path), artifact: false });
            // Put the base's entry back, or the path would count as deleted in a recreated
            // directory.
            base_items.find(path)?.map_or(Ok(()), |item| tree.insert(path, item))
        };
        let edited = match entry {
            Entry::Moved { path, from } if masker.finds(path.as_bytes()) => {
                unmoved.push(from);
                withhold(&mut tree, &path)
            }
            Entry::Directory { path, .. }
            | Entry::Symlink { path, .. }
            | Entry::Special { path, .. }
                if masker.finds(path.as_bytes()) =>
            {
                withhold(&mut tree, &path)
            }
            Entry::Symlink { path, target } if masker.finds(&target) => withhold(&mut tree, &path),
            Entry::Directory { path, fresh: true } => tree.insert(&path, Item::empty_directory()),
            Entry::Directory { path, fresh: false } => tree.ensure_directory(&path),
            Entry::File { path, size, .. } if !cleared(&path) => {
                io::copy(&mut (&mut stream).take(size), &mut io::sink()).map_err(guest_fault)?;
                withhold(&mut tree, &path)
            }
            Entry::File { path, executable, size } => {
                match store_content(&mut batch, &mut stream, (path.as_bytes(), size), masker)? {
                    Some(digest) => {
                        tree.insert(&path, Item { kind: Kind::file(executable), size, digest })
                    }
                    None => withhold(&mut tree, &path),
                }
            }
            Entry::Symlink { path, target } => {
                if target.contains(&0) {
                    return Err(malformed(&format!("the target of \"{path}\"")));
                }
                let size = target.len() as u64;
                let digest = batch.put_blob(target.as_slice(), size)?;
                tree.insert(&path, Item { kind: Kind::Symlink, size, digest })
            }
            Entry::Moved { path, from } => {
                let absent = || malformed(&format!("\"{from}\" is no file of the base"));
                tree.insert(&path, original.leaf(&from)?.ok_or_else(absent)?)
            }
            Entry::Deleted { path } => tree.remove(&path),
            Entry::Special { path, kind } => {
                note(&mut notes.special, SpecialFile { path: shown(&path), kind });
                tree.remove(&path)
            }
            Entry::Ignored { top, files, bytes } => {
                note(&mut notes.ignored, IgnoredFiles { path: shown(&top), files, bytes });
                Ok(())
            }
            Entry::HiddenByTask { path } => {
                note(&mut notes.hidden_by_task, shown(&path));
                Ok(())
            }
            Entry::End => Ok(()),
        };
        edited.map_err(|error| match error {
            hotcell_store::Error::Invalid(what) => malformed(&what),
            other => other.into(),
        })?;
    }
    let mut tree = tree.finish(|node| batch.put_node(node))?;
    batch.commit()?;
    if !unmoved.is_empty() {
        tree = put_back(&mut base_items, tree, &unmoved)?;
    }
    Ok(Exported { tree, git: None, notes, written })
}

/// Restores moved files whose new name was withheld to their old `paths`, unless something else is
/// there now.
fn put_back(base: &mut PathLookup<'_>, result: Digest, paths: &[TreePath]) -> Result<Digest> {
    let store = base.store;
    let mut result_items = PathLookup::new(store, result);
    let (mut tree, mut batch) = (TreeBuilder::new(store, result), store.batch());
    for path in paths {
        if let (Some(item), None) = (base.find(path)?, result_items.find(path)?) {
            match tree.insert(path, item) {
                // A file has replaced one of the path's parent directories.
                Err(hotcell_store::Error::Invalid(_)) => {}
                inserted => inserted?,
            }
        }
    }
    let tree = tree.finish(|node| batch.put_node(node))?;
    batch.commit()?;
    Ok(tree)
}

pub fn note<T>(list: &mut Vec<T>, item: T) {
    if list.len() < MAX_NOTES {
        list.push(item);
    }
}

fn read_manifest(stream: &mut impl Read, max_bytes: u64) -> Result<Vec<Entry>> {
    let (mut manifest, mut manifest_bytes, mut content_bytes) = (Vec::new(), 0, 0);
    // Parents must be listed first, or one entry could create up to 256 directories.
    let mut directories = HashSet::new();
    // A file may move only once, or the tree could become far larger than the disk.
    let mut moved = HashSet::new();
    loop {
        let record = read_record(stream).map_err(guest_fault)?;
        let (entry, length) = record.ok_or_else(|| malformed(&"the manifest is cut short"))?;
        manifest_bytes += length;
        let path = match &entry {
            Entry::End => return Ok(manifest),
            Entry::Ignored { .. } | Entry::HiddenByTask { .. } => None,
            Entry::Directory { path, .. }
            | Entry::File { path, .. }
            | Entry::Symlink { path, .. }
            | Entry::Moved { path, .. }
            | Entry::Deleted { path }
            | Entry::Special { path, .. } => Some(path),
        };
        if path.and_then(TreePath::parent).is_some_and(|parent| !directories.contains(&parent)) {
            return Err(malformed(&"an entry comes before its directory"));
        }
        match &entry {
            Entry::Directory { path, .. } => drop(directories.insert(path.clone())),
            Entry::Moved { from, .. } if !moved.insert(from.clone()) => {
                return Err(malformed(&format!("\"{from}\" has moved twice")));
            }
            Entry::File { path, size, .. } => {
                content_bytes += size.min(&(MAX_FILE_BYTES + 1));
                check_sizes(path, *size, content_bytes, max_bytes)?;
            }
            _ => {}
        }
        if manifest.len() >= MAX_CHANGED_PATHS || manifest_bytes > MAX_MANIFEST_BYTES {
            return Err(malformed(&"the manifest is past its limits"));
        }
        manifest.push(entry);
    }
}

fn check_sizes(path: &TreePath, size: u64, total: u64, max_total: u64) -> Result<()> {
    let problem = if size > MAX_FILE_BYTES {
        let (size, limit) = (ByteSize(size), ByteSize(MAX_FILE_BYTES));
        format!("\"{path}\" has {size}, past the limit of {limit} for a file")
    } else if total > max_total {
        let limit = ByteSize(max_total);
        format!("at \"{path}\" the changed files pass the limit of {limit}, the size of the disk")
    } else {
        return Ok(());
    };
    Err(refused(&problem))
}

pub fn refused(problem: &str) -> Error {
    Code::LimitExceeded.because(format!(
        "the diff is refused: {problem}; have the task delete it or git ignore it"
    ))
}

/// If more files than this need their own modification time, all files count as changed.
pub const MAX_TIMED_PATHS: usize = 10_000;

#[cfg(test)]
mod tests {
    use hotcell_protocol::export::{SpecialKind, write_record};
    use hotcell_store::Node;

    use super::*;

    fn import_entries(entries: &[Entry], content: &[u8]) -> Result<Exported> {
        let dir = tempfile::tempdir().unwrap();
        let mut stream = Vec::new();
        for entry in entries.iter().chain([&Entry::End]) {
            write_record(&mut stream, entry).unwrap();
        }
        stream.extend(content);
        import(&Store::open(dir.path()).unwrap(), Node::empty_digest(), 100, stream.as_slice())
    }

    #[test]
    fn what_is_withheld_stays_as_the_base_has_it() {
        const SECRET: &str = "the-secret-value";
        let path = |text: &str| TreePath::new(text.replace('$', SECRET)).unwrap();
        let file = |name, size| Entry::File { path: path(name), executable: false, size };
        let fresh = |name| Entry::Directory { path: path(name), fresh: true };
        let dir = tempfile::tempdir().unwrap();
        let (store, masker) =
            (Store::open(dir.path()).unwrap(), Masker::new([SECRET.as_bytes()]).unwrap());
        let import = |base, entries: &[Entry], content: &str| {
            let mut stream = Vec::new();
            for entry in entries.iter().chain([&Entry::End]) {
                write_record(&mut stream, entry).unwrap();
            }
            stream.extend(content.as_bytes());
            import_withholding(&store, (base, base), 100, (&masker, &|_| true), stream.as_slice())
                .unwrap()
        };
        let base = [fresh("z"), fresh("z/z"), file("z/z/f", 1)];
        let base = import(Node::empty_digest(), &base, "a").tree;
        let size = SECRET.len() as u64;
        for entries in [
            vec![fresh("z"), fresh("z/z"), file("z/z/f", size)],
            vec![fresh("z"), file("z/z", size)],
            vec![fresh("z"), Entry::Symlink { path: path("z/z"), target: SECRET.into() }],
            vec![fresh("$"), Entry::Special { path: path("$/f"), kind: SpecialKind::Fifo }],
            vec![
                fresh("$"),
                Entry::Moved { path: path("$/f"), from: path("z/z/f") },
                Entry::Deleted { path: path("z") },
            ],
        ] {
            let exported = import(base, &entries, SECRET);
            assert!(exported.tree == base && !exported.notes.withheld.is_empty(), "{entries:?}");
        }
    }

    #[test]
    fn a_hostile_manifest_is_refused_with_its_fault() {
        let path = |text: &str| TreePath::new(text).unwrap();
        let file = |name, size| Entry::File { path: path(name), executable: false, size };
        let directory = |name| Entry::Directory { path: path(name), fresh: true };
        let moved = |name| Entry::Moved { path: path(name), from: path("b") };
        let link = |target: &[u8]| Entry::Symlink { path: path("a"), target: target.to_vec() };
        assert!(import_entries(&[directory("a"), file("a/b", 3)], b"abc").is_ok());
        for (entries, complaint) in [
            (vec![file("a/b", 0)], "before its directory"),
            (vec![directory("a"), link(b"/etc"), file("a/b", 0)], "no directory"),
            (vec![file("a", 4)], "cut short"),
            (vec![file("a", u64::MAX)], "\"a\" has"),
            (vec![file("a", 60), file("b", 60)], "at \"b\""),
            (vec![link(b"x\0y")], "target"),
            (vec![link(b"")], "symlink"),
            (vec![moved("a")], "no file of the base"),
            (vec![moved("a"), moved("c")], "moved twice"),
        ] {
            let error = import_entries(&entries, b"abc").unwrap_err();
            assert!(error.message.contains(complaint), "{error} should say {complaint:?}");
        }
    }
}
