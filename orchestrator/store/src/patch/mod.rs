//! Renders changes as a patch in git's format, and as text for a terminal. `docs/store.md` has the
//! rules.

mod binary;
mod content;
mod hunks;
mod pairs;
mod quote;
mod stat;
mod terminal;

use std::io::{self, Write};

use content::Content;
pub use content::MAX_TEXT_BYTES;
pub(crate) use content::is_text;
use hotcell_protocol::TreePath;
pub(crate) use hunks::changed_lines;
use pairs::Pair;
use quote::quote;
use serde::{Deserialize, Serialize};
pub use stat::{Delta, FileStat, stat, write_stat};
pub use terminal::write_for_terminal;

use crate::{Change, IoContext, Item, Kind, Result, Store};

/// The hash function that a git repository names its objects by.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectFormat {
    #[default]
    Sha1,
    Sha256,
}

/// The repository that a patch is for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Repository {
    /// The trees' directory in the repository. Git resolves a patch's paths from the top of the
    /// repository, wherever it is run.
    pub directory: Option<TreePath>,
    pub object_format: ObjectFormat,
}

impl Repository {
    fn quote(&self, prefix: &str, path: &TreePath) -> String {
        quote(prefix, self.directory.as_ref(), path)
    }
}

/// Writes what `git diff --binary --full-index -M100%` would. `out` should be buffered.
pub fn write(store: &Store, changes: &[Change], out: &mut impl Write) -> Result<()> {
    write_for(&Repository::default(), store, changes, out)
}

/// Like [`write`], for trees that came from `repository`.
pub fn write_for(
    repository: &Repository,
    store: &Store,
    changes: &[Change],
    out: &mut impl Write,
) -> Result<()> {
    for pair in pairs::pair_up(changes) {
        if pair.changes_type() {
            write_pair(repository, store, &Pair { before: pair.before, after: None, ..pair }, out)?;
            write_pair(repository, store, &Pair { before: None, after: pair.after, ..pair }, out)?;
        } else {
            write_pair(repository, store, &pair, out)?;
        }
    }
    Ok(())
}

fn write_pair(
    repository: &Repository,
    store: &Store,
    pair: &Pair<'_>,
    out: &mut impl Write,
) -> Result<()> {
    if pair.keeps_content() {
        return write_header(repository, pair, out).cannot(writing);
    }
    let (old, new) = (Content::load(store, pair.before)?, Content::load(store, pair.after)?);
    let format = repository.object_format;
    let (old_id, new_id) = (old.git_id(store, format)?, new.git_id(store, format)?);
    let common_mode = match (pair.before, pair.after) {
        (Some(before), Some(after)) if before.kind == after.kind => format!(" {}", mode(after)),
        _ => String::new(),
    };
    write_header(repository, pair, out).cannot(writing)?;
    writeln!(out, "index {old_id}..{new_id}{common_mode}").cannot(writing)?;
    match (old.text(), new.text()) {
        (Some([]), Some([])) => Ok(()),
        (Some(old), Some(new)) => write_labels(repository, pair, out)
            .and_then(|()| hunks::write(old, new, out))
            .cannot(writing),
        _ => {
            writeln!(out, "GIT binary patch").cannot(writing)?;
            binary::write_literal(store, &new, out)?;
            // The second hunk lets `git apply --reverse` work.
            binary::write_literal(store, &old, out)
        }
    }
}

fn write_header(repository: &Repository, pair: &Pair<'_>, out: &mut impl Write) -> io::Result<()> {
    writeln!(
        out,
        "diff --git {} {}",
        repository.quote("a/", pair.old_path),
        repository.quote("b/", pair.path)
    )?;
    match (pair.before, pair.after) {
        (None, Some(after)) => writeln!(out, "new file mode {}", mode(after))?,
        (Some(before), None) => writeln!(out, "deleted file mode {}", mode(before))?,
        (Some(before), Some(after)) if before.kind != after.kind => {
            writeln!(out, "old mode {}\nnew mode {}", mode(before), mode(after))?;
        }
        _ => {}
    }
    if pair.is_rename() {
        let (from, to) = (repository.quote("", pair.old_path), repository.quote("", pair.path));
        writeln!(out, "similarity index 100%\nrename from {from}\nrename to {to}")?;
    }
    Ok(())
}

fn write_labels(repository: &Repository, pair: &Pair<'_>, out: &mut impl Write) -> io::Result<()> {
    for (marker, prefix, side) in [("---", "a/", pair.before), ("+++", "b/", pair.after)] {
        let label =
            side.map_or_else(|| "/dev/null".into(), |_| repository.quote(prefix, pair.path));
        // The tab tells patch(1) where a name with spaces ends.
        let end = if label.contains(' ') { "\t" } else { "" };
        writeln!(out, "{marker} {label}{end}")?;
    }
    Ok(())
}

fn mode(item: Item) -> &'static str {
    match item.kind {
        Kind::File => "100644",
        Kind::Executable => "100755",
        Kind::Symlink => "120000",
        Kind::Directory => "040000",
    }
}

fn writing() -> &'static str {
    "write the patch"
}
