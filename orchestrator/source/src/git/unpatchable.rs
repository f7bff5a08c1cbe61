//! Finds the changes that `git apply` would reject. Git compares a patch with a file's content
//! after its filters, but Hotcell's patches are made from the bytes on disk.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gix::bstr::ByteSlice;
use hotcell_protocol::TreePath;
use hotcell_store::{Change, Item, Kind};

use super::attributes::Attributes;
use super::lfs::Pointer;
use super::repository::{self, Location};
use crate::error::{Error, Result};

const INSPECTED_BYTES: u64 = 8 << 20;

/// The paths among `changes` that keep their patch from applying to `directory`, where their tree
/// lies. There are none outside a git working tree.
pub fn unpatchable(directory: &Path, changes: &[Change]) -> Result<Vec<TreePath>> {
    let directory =
        directory.canonicalize().map_err(|cause| Error::unreadable(directory, cause))?;
    let Some(Location { repository, top: Some(top), subdirectory }) =
        repository::discover(&directory)?
    else {
        return Ok(Vec::new());
    };
    let (mut attributes, mut paths) = (Attributes::new(&repository, &top)?, Vec::new());
    let file =
        |side: Option<Item>| side.filter(|it| matches!(it.kind, Kind::File | Kind::Executable));
    for Change { path, before, after } in changes {
        let (before, after) = (file(*before), file(*after));
        if before.map(|item| item.digest) == after.map(|item| item.digest) {
            continue;
        }
        let conversion = attributes.of(subdirectory.join(path.as_path()).as_os_str().as_bytes())?;
        // If the task ran on a commit, its patch is against the filtered bytes and applies. The
        // file on disk then has another size.
        let on_disk =
            || before.and_then(|item| start_of(&directory.join(path.as_path()), item.size));
        let is_obstacle = match conversion.filter {
            _ if conversion.has_encoding => true,
            Some(name) if name == "lfs" => {
                on_disk().is_some_and(|bytes| !bytes.is_empty() && Pointer::parse(&bytes).is_none())
            }
            Some(_) => on_disk().is_some(),
            None => conversion.expands_ident && on_disk().is_some_and(|it| it.contains_str("$Id:")),
        };
        paths.extend(is_obstacle.then(|| path.clone()));
    }
    Ok(paths)
}

/// Reads the start of a file. Returns `None` unless it is a regular file of this size.
fn start_of(path: &Path, size: u64) -> Option<Vec<u8>> {
    path.symlink_metadata().ok().filter(|found| found.is_file() && found.len() == size)?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(INSPECTED_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}
