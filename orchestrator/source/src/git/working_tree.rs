//! Makes git in the guest judge a working tree as the user's git does.
//!
//! The guest has the bytes that are on disk, and the commit has what git's conversions made of them.
//! Without the same conversions such files would look modified, and `git stash` or `git checkout`
//! would replace them by their committed form.

use std::collections::BTreeMap;
use std::sync::Arc;

use gix::bstr::{BStr, ByteSlice};
use gix::index::State;
use gix::index::entry::{Flags, Mode};
use hotcell_protocol::{TreePath, escape};
use hotcell_store::{Digest, Item, Kind};

use super::attributes::Attributes;
use super::lfs::{self, Pointer};
use super::repository::GitContext;
use crate::directory::Root;
use crate::error::Result;
use crate::notices::Notices;
use crate::objects::Objects;

const SKIPPED: Flags = Flags::SKIP_WORKTREE.union(Flags::EXTENDED);

/// A working tree that has been read.
pub(crate) struct WorkingTree<'a> {
    pub root: &'a Root,
    pub tree: Digest,
}

/// What the guest's `.git` needs besides the commit.
#[derive(Default)]
pub(super) struct Additions {
    pub config: String,
    /// Extra files, by their paths inside the `.git`.
    pub files: BTreeMap<String, Item>,
}

impl WorkingTree<'_> {
    /// Works out the extra settings and files, and marks the entries of `index` that git must leave
    /// alone.
    pub(super) fn additions(
        &self,
        repository: &gix::Repository,
        index: &mut State,
        objects: &mut Objects,
        notices: &mut Notices,
    ) -> Result<Additions> {
        let top = self.root.join(None);
        let mut attributes = Attributes::new(repository, &top)?;
        let (file, hash) = (repository.git_dir().join("index"), repository.object_hash());
        let users_index = gix::index::File::at_or_default(file, hash, false, Default::default())
            .reading(repository, "the index")?;
        let git_dir = Arc::new(Root::open(repository.common_dir(), None)?);
        let mut additions = Additions { config: settings(repository), files: BTreeMap::new() };
        let (mut outer_attributes, mut uses_lfs) = (String::new(), false);
        for (entry, path) in index.entries_mut_with_paths() {
            entry.flags |= user_flags(&users_index, path);
            if !matches!(entry.mode, Mode::FILE | Mode::FILE_EXECUTABLE) {
                continue;
            }
            let conversion = attributes.of(path)?;
            if !conversion.outer.is_empty() {
                outer_attributes +=
                    &format!("{} {}\n", pattern_for(path), conversion.outer.join(" "));
            }
            let Some(filter) = conversion.filter else { continue };
            let path = TreePath::new(path.to_vec())?;
            let blob =
                repository.find_blob(entry.id).reading(repository, &format!("\"{path}\""))?;
            let on_disk =
                objects.leaf_at(self.tree, &path).filter(|item| item.kind != Kind::Symlink);
            uses_lfs |= filter == "lfs";
            if on_disk.is_some_and(|item| item.digest == Digest::of_blob(&blob.data)) {
                continue;
            }
            if filter == "lfs" {
                let Some(pointer) = Pointer::parse(&blob.data) else { continue };
                let unchanged = on_disk.filter(|&item| pointer.points_to(self.root, &path, item));
                if let Some(item) = unchanged.or_else(|| pointer.add_object(&git_dir, objects)) {
                    additions
                        .files
                        .insert(pointer.object_path(), Item { kind: Kind::File, ..item });
                    continue;
                }
            }
            if !entry.flags.contains(SKIPPED) {
                entry.flags |= SKIPPED;
                notices.push(format!(
                    "git in the sandbox leaves \"{path}\" alone, as the filter {} cannot restore it \
                     there; changes to it still come back in the diff",
                    escape(&filter)
                ));
            }
        }
        if uses_lfs {
            additions.config += lfs::CONFIG;
            let script = objects.add_bytes(Kind::File, lfs::FILTER.into());
            additions.files.insert(lfs::FILTER_FILE.into(), script);
        }
        if !outer_attributes.is_empty() {
            let lines = objects.add_bytes(Kind::File, outer_attributes.into());
            additions.files.insert("info/attributes".into(), lines);
        }
        Ok(additions)
    }
}

/// The settings that decide whether a file counts as modified, where they are not git's defaults.
fn settings(repository: &gix::Repository) -> String {
    let config = repository.config_snapshot();
    let is = |key, word: &str| {
        config.string(key).is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()))
    };
    let lines = [
        (config.boolean("core.autocrlf") == Some(true), "\tautocrlf = true\n"),
        (is("core.autocrlf", "input"), "\tautocrlf = input\n"),
        (is("core.eol", "crlf"), "\teol = crlf\n"),
        (config.boolean("core.fileMode") == Some(false), "\tfileMode = false\n"),
        (config.boolean("core.symlinks") == Some(false), "\tsymlinks = false\n"),
    ];
    let lines: String =
        lines.into_iter().filter_map(|(applies, line)| applies.then_some(line)).collect();
    if lines.is_empty() { lines } else { format!("[core]\n{lines}") }
}

/// The flags that the user's index has for a path, from a sparse checkout or from `git update-index
/// --skip-worktree` or `--assume-unchanged`.
fn user_flags(index: &State, path: &BStr) -> Flags {
    let above = path.find_iter("/").map(|slash| path[..=slash].as_bstr());
    // A sparse index has one entry for a whole directory.
    let mut candidates = [path].into_iter().chain(above.filter(|_| index.is_sparse()));
    let flags =
        candidates.find_map(|it| index.entry_by_path(it)).map_or(Flags::empty(), |it| it.flags);
    let skipped = if flags.contains(Flags::SKIP_WORKTREE) { SKIPPED } else { Flags::empty() };
    skipped | (flags & Flags::ASSUME_VALID)
}

/// A quoted pattern that matches this one path.
fn pattern_for(path: &[u8]) -> String {
    let escaped = path.iter().map(|&byte| match byte {
        b'*' | b'?' | b'[' | b'\\' => format!("\\\\\\{byte:03o}"),
        b' '..=b'~' if byte != b'"' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"/{}\"", escaped.collect::<String>())
}
