//! Finds the local repository that holds a submodule's commit.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix::ObjectId;
use hotcell_protocol::TreePath;

use super::repository::{Location, open_if_present};
use crate::error::Result;

/// Looks where the submodule at `path` in the tree `root` is checked out, then where git keeps
/// the repositories of submodules that once were.
// An open repository takes kilobytes of stack, which must stay out of the recursive listing.
#[inline(never)]
pub(super) fn find(
    outer: &gix::Repository,
    outer_top: Option<&Path>,
    root: ObjectId,
    path: &[u8],
    commit: ObjectId,
) -> Result<Option<Box<Location>>> {
    // A path that resolves to another has a symlink in it.
    let top = outer_top
        .map(|top| top.join(OsStr::from_bytes(path)))
        .filter(|top| top.canonicalize().is_ok_and(|real| real == *top));
    let mut candidates: Vec<PathBuf> = top.iter().map(|top| top.join(".git")).collect();
    if let Some(name) = name_of(outer, root, path) {
        let homes = [outer.git_dir(), outer.common_dir()];
        candidates.extend(homes.map(|home| home.join("modules").join(name.as_path())));
    }
    for git_dir in candidates {
        if let Some(repository) = open_if_present(&git_dir)?
            && repository.object_hash() == commit.kind()
            && repository.has_object(commit)
        {
            return Ok(Some(Box::new(Location { repository, top, subdirectory: PathBuf::new() })));
        }
    }
    Ok(None)
}

/// The name that `.gitmodules` gives. As a `TreePath` it cannot lead out of `modules`.
fn name_of(outer: &gix::Repository, root: ObjectId, path: &[u8]) -> Option<TreePath> {
    let id = outer.find_tree(root).ok()?.find_entry(".gitmodules")?.object_id();
    let blob = outer.find_blob(id).ok()?;
    let (metadata, options) = (gix::config::file::Metadata::api(), Default::default());
    let file = gix::config::File::from_bytes_no_includes(&blob.data, metadata, options).ok()?;
    let mut sections = file.sections_by_name("submodule")?;
    let section = sections.find(|section| section.value("path").is_some_and(|p| p == path))?;
    TreePath::new(section.header().subsection_name()?.to_vec()).ok()
}
