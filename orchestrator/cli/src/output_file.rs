//! Opens the files that a user names for output.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// Refuses a path that leads through a symlink in a git checkout. A stranger may have committed the
/// link, to have the output written over a file such as `~/.bashrc`.
pub fn check(path: &Path) -> io::Result<()> {
    let is_in_checkout = |link: &Path| link.ancestors().skip(1).any(|it| it.join(".git").exists());
    match std::path::absolute(path)?.ancestors().find(|it| it.is_symlink() && is_in_checkout(it)) {
        Some(link) => Err(io::Error::other(format!(
            "{} is a symlink in a git checkout; name a path without one",
            link.display()
        ))),
        None => Ok(()),
    }
}

pub fn create(path: &Path) -> io::Result<File> {
    check(path)?;
    File::create(path)
}

pub fn write(path: &Path, text: &str) -> io::Result<()> {
    create(path)?.write_all(text.as_bytes())
}
