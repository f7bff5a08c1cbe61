//! Downloads a result as a patch that `git apply` accepts in the original repository.

use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use hotcell_api::{Change, Origin, to_base64, word};
use hotcell_store::{Digest, patch};

use super::summary::titled_list;
use crate::client::Client;
use crate::terminal::note;

/// Downloads the whole patch to a temporary file. So a slow reader holds no request open, and a
/// broken download is an error instead of a short patch.
pub fn fetch(client: &Client, base: Digest, result: Digest, origin: &Origin) -> Result<File> {
    let (base, format) = (base.to_string(), word(origin.object_format));
    let directory = origin.parse()?.directory.map(|directory| to_base64(directory.as_bytes()));
    let mut query = vec![("base", base.as_str())];
    query.extend(directory.as_deref().map(|directory| ("directory_base64", directory)));
    query.extend((!origin.is_default()).then_some(("object_format", format.as_str())));
    let mut response = client.open(&["trees", &result.to_string(), "patch"], &query)?;
    let mut download = || {
        let mut file = tempfile::tempfile()?;
        io::copy(&mut response, &mut file)?;
        file.rewind().map(|()| file)
    };
    download().context("cannot download the patch to a temporary file")
}

/// Checks, without changing anything, that a patch can be written to `path`.
pub fn check_writable(path: &Path) -> Result<()> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let checked = match fs::metadata(path) {
        Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(_) => rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(Into::into),
        Err(_) => tempfile::tempfile_in(directory.unwrap_or(Path::new("."))).map(drop),
    };
    crate::output_file::check(path).and(checked).with_context(|| {
        format!("choose another file for --patch: cannot write {}", path.display())
    })
}

pub fn save(mut patch: File, path: &Path) -> Result<()> {
    let unwritable = || format!("cannot write {}", path.display());
    let mut file = crate::output_file::create(path).with_context(unwritable)?;
    if file.is_terminal() {
        return Ok(patch::write_for_terminal(BufReader::new(patch), &mut file, false)?);
    }
    // A failed copy is emptied, because `git apply` may accept a partial patch but not an empty
    // one.
    let copied = io::copy(&mut patch, &mut file).inspect_err(|_| drop(file.set_len(0)));
    copied.map(drop).with_context(unwritable)
}

/// Warns if `git apply` would reject these changes in `directory`, the origin of their tree.
pub fn warn_if_unpatchable(name: &str, changes: &[Change], directory: &Path) {
    let changes: Vec<_> = changes.iter().filter_map(|change| change.clone().parse().ok()).collect();
    let paths = hotcell_source::unpatchable(directory, &changes).unwrap_or_default();
    let title = format!(
        "warning: only `hotcell apply {name} {}` can carry these changes; `git apply` cannot, as \
         git converts these files with Git LFS or another filter",
        directory.display()
    );
    titled_list(&title, &paths, ToString::to_string).into_iter().for_each(note);
}
