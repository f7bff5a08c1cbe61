//! Writes the changes that an upper directory holds, as [`hotcell_protocol::export`] describes.
//! Nothing may write to the overlay meanwhile. Symlinks are never followed.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use hotcell_protocol::export::{Entry, write_content, write_record};
use hotcell_protocol::{ExportOptions, ExportPart, TreePath};

use crate::Error;
use crate::layer::Layer;
use crate::walk::{Selection, manifest};

/// The parts of a `.git` that say what has been committed. Settings and hooks never leave a guest.
const GIT_PARTS: [&str; 8] = [
    "HEAD",
    "MERGE_HEAD",
    "objects",
    "packed-refs",
    "rebase-apply",
    "rebase-merge",
    "refs",
    "shallow",
];

/// Exports a workspace without its `.git`.
pub fn export(
    upper: &Path,
    base: &Path,
    options: &ExportOptions,
    target: &mut impl Write,
) -> Result<(), Error> {
    let part =
        ExportPart::Workspace { options: options.clone(), synced: Vec::new(), with_git: false };
    export_part(None, (upper, base), &part, target)
}

/// Gives up at `deadline`. The daemon needs that when it walks a container's workspace itself,
/// because there is no VM that it could kill.
pub fn export_part(
    deadline: Option<Instant>,
    (upper, base): (&Path, &Path),
    part: &ExportPart,
    target: &mut impl Write,
) -> Result<(), Error> {
    let (upper, base) = (Layer::open(upper)?, Layer::open(base)?);
    let options = &ExportOptions { include_ignored: true, ..ExportOptions::default() };
    let all = Selection { options, synced: Default::default(), top_names: None };
    let ExportPart::Workspace { options, synced, with_git } = part else {
        let (upper, base) = (upper.with_escaped_git_names(), base.with_escaped_git_names());
        return send(&upper, &manifest(&upper, &base, &all, deadline)?, target);
    };
    let files = Selection { options, synced: synced.iter().collect(), top_names: None };
    send(&upper, &manifest(&upper, &base, &files, deadline)?, target)?;
    if !with_git {
        return Ok(());
    }
    let root = upper.directory(None)?;
    if root.map_or(Ok(None), |root| root.stat(b".git"))?.is_none() {
        return send(&upper, &[], target);
    }
    match git_changes(&upper, &base, &Selection { top_names: Some(&GIT_PARTS), ..all }, deadline) {
        Some((git_dir, changes)) => send(&git_dir, &changes, target),
        // The workspace's diff must not fail for that, so the `.git` counts as having lost its head.
        None => send(&upper, &[Entry::Deleted { path: TreePath::new("HEAD")? }], target),
    }
}

/// Returns `None` if the `.git` has been removed or replaced, or its changes pass a limit.
fn git_changes(
    upper: &Layer,
    base: &Layer,
    selection: &Selection<'_>,
    deadline: Option<Instant>,
) -> Option<(Layer, Vec<Entry>)> {
    let (upper, base) = (upper.git_dir()?, base.git_dir()?);
    let root = upper.directory(None).ok()??;
    if root.is_opaque().ok()? || root.redirect().ok()?.is_some() {
        return None;
    }
    let mut changes = manifest(&upper, &base, selection, deadline).ok()?;
    // Git touches a pack whenever it finds an object there that it was about to write, and the overlay
    // then copies the whole pack up. A directory that was made anew must be listed whole.
    let is_anew = |entry: &Entry| matches!(entry, Entry::Directory { path, fresh: true } if matches!(path.as_bytes(), b"objects" | b"objects/pack"));
    if !changes.iter().any(is_anew) {
        changes
            .retain(|entry| !matches!(entry, Entry::File { path, .. } if is_pack_of(&base, path)));
    }
    Some((upper, changes))
}

/// A pack is named by its content, so one that the base has is the same.
fn is_pack_of(base: &Layer, path: &TreePath) -> bool {
    path.as_bytes().starts_with(b"objects/pack/pack-") && base.open_file(path).is_ok()
}

fn send(upper: &Layer, manifest: &[Entry], target: &mut impl Write) -> Result<(), Error> {
    for entry in manifest.iter().chain([&Entry::End]) {
        write_record(target, entry).map_err(Error::Send)?;
    }
    target.flush().map_err(Error::Send)?;
    for entry in manifest {
        if let Entry::File { path, size, .. } = entry {
            write_content(target, upper.open_file(path)?, *size).map_err(Error::Send)?;
        }
    }
    target.flush().map_err(Error::Send)
}
