//! Tells whether a cache has really changed. Package managers write logs at each run, and rewrite
//! files with the bytes that they had.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use hotcell_protocol::TreePath;
use rustix::fs::FileType;

use crate::Error;
use crate::layer::{Layer, file_type, is_whiteout};

/// The logs and the notes of last use that npm, pip, Cargo and Go keep in their caches, and what
/// ext4 keeps on a drive.
const BOOKKEEPING: [&str; 7] = [
    "lost+found",
    "_logs",
    "_update-notifier-last-checked",
    "selfcheck",
    ".global-cache",
    ".package-cache",
    "trim.txt",
];

/// Whether `upper` changes any name, mode or content of `lower`. If that cannot be told, it does.
pub fn changes_content(upper: &Path, lower: &Path) -> bool {
    let open = |path| Layer::open(path).map(Layer::with_escaped_git_names);
    let compared = || differs(&open(upper)?, &open(lower)?, None, false);
    compared().unwrap_or(true)
}

/// With `hides_lower`, a directory above has been made anew, so nothing shows through.
fn differs(
    upper: &Layer,
    lower: &Layer,
    path: Option<&TreePath>,
    hides_lower: bool,
) -> Result<bool, Error> {
    let (Some(new), Some(old)) = (upper.directory(path.cloned())?, lower.directory(path.cloned())?)
    else {
        return Ok(true);
    };
    if new.redirect()?.is_some() {
        return Ok(true);
    }
    let (hides_lower, mut names) = (hides_lower || new.is_opaque()?, new.names()?);
    if hides_lower {
        names.extend(old.names()?);
        names.sort_unstable();
        names.dedup();
    }
    for name in names.iter().filter(|name| !BOOKKEEPING.iter().any(|it| it.as_bytes() == *name)) {
        let path = TreePath::child(path, name)?;
        let has_changed = match (new.stat(name)?.filter(|it| !is_whiteout(it)), old.stat(name)?) {
            (None, None) => false,
            (Some(now), Some(before)) if now.st_mode == before.st_mode => match file_type(&now) {
                FileType::Directory => differs(upper, lower, Some(&path), hides_lower)?,
                FileType::Symlink => new.symlink_target(name)? != old.symlink_target(name)?,
                FileType::RegularFile if now.st_size == before.st_size => {
                    !starts_alike(upper.open_file(&path)?, lower.open_file(&path)?).unwrap_or(false)
                }
                _ => true,
            },
            _ => true,
        };
        if has_changed {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether `other` starts with all the bytes of `one`.
fn starts_alike(one: impl Read, mut other: impl Read) -> std::io::Result<bool> {
    let (mut one, mut theirs) = (BufReader::with_capacity(64 << 10, one), Vec::new());
    loop {
        let ours = one.fill_buf()?;
        theirs.resize(ours.len(), 0);
        other.read_exact(&mut theirs)?;
        if ours != theirs || ours.is_empty() {
            return Ok(ours.is_empty());
        }
        one.consume(theirs.len());
    }
}
