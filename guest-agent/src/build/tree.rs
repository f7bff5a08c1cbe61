//! Exports a directory of the image, so that it can be the base of a workspace.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use hotcell_protocol::export::{Entry, write_content, write_record};
use hotcell_protocol::{TreePath, is_git_dir};

/// Exports the files, directories and symlinks below `root`, except `.git`. If `root` is no
/// directory, the tree is empty.
pub fn export(root: &Path, target: &mut impl Write) -> Result<()> {
    let (mut files, mut pending) = (Vec::new(), Vec::from_iter(root.is_dir().then_some(None)));
    while let Some(parent) = pending.pop() {
        let directory =
            parent.as_ref().map_or(root.into(), |it: &TreePath| root.join(it.as_path()));
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            if is_git_dir(entry.file_name().as_bytes()) {
                continue;
            }
            let path = TreePath::child(parent.as_ref(), entry.file_name().as_bytes())?;
            let found = entry.metadata()?;
            let record = if found.is_dir() {
                pending.push(Some(path.clone()));
                Entry::Directory { path, fresh: true }
            } else if found.is_symlink() {
                Entry::Symlink {
                    path,
                    target: fs::read_link(entry.path())?.into_os_string().into_vec(),
                }
            } else if found.is_file() {
                files.push((entry.path(), found.len()));
                Entry::File { path, executable: found.mode() & 0o100 != 0, size: found.len() }
            } else {
                continue;
            };
            write_record(target, &record)?;
        }
    }
    write_record(target, &Entry::End)?;
    for (path, size) in files {
        write_content(target, File::open(path)?, size)?;
    }
    Ok(target.flush()?)
}
