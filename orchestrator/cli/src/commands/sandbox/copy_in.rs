//! `hotcell sandbox cp` into a sandbox.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use hotcell_api::{Code, JsonPath};
use reqwest::Method;
use serde_json::json;

use super::files::{GuestPath, base_name, ends_with_slash};
use crate::client::{has_code, retry_rate_limited};
use crate::terminal::{note, print_json};

pub fn run(from: &Path, to: &GuestPath<'_>, json: bool) -> Result<u8> {
    let copied = if from == Path::new("-") {
        // Stdin is spooled to a file, so that a rate-limited request can be resent.
        let mut spool = tempfile::tempfile()?;
        io::copy(&mut io::stdin(), &mut spool).context("cannot copy stdin to a temporary file")?;
        write(&spool, to, &[]).map(|()| 1)?
    } else {
        let metadata =
            fs::metadata(from).with_context(|| format!("cannot read {}", from.display()))?;
        let goes_inside = ends_with_slash(&to.path) || to.is_directory()?;
        copy(
            from,
            &metadata,
            &if goes_inside { to.join(base_name(from)) } else { to.clone() },
            true,
        )?
    };
    json.then(|| print_json(&json!({ "copied": copied }))).transpose().map(|_| 0)
}

/// Copies a tree and returns the number of files and symlinks. Only the top path is followed if it
/// is a symlink. `may_exist` is false inside a new directory, which saves a request for each file.
fn copy(from: &Path, metadata: &fs::Metadata, to: &GuestPath<'_>, may_exist: bool) -> Result<u64> {
    let unreadable = || format!("cannot read {}", from.display());
    if metadata.is_dir() {
        let entries = fs::read_dir(from)
            .and_then(Iterator::collect::<io::Result<Vec<_>>>)
            .with_context(unreadable)?;
        if entries.is_empty() {
            // A trailing `/.` is removed, because it would require the directory to exist.
            let mut plain = to.clone();
            plain.path = to.path.components().collect();
            to.client.send(plain.request(Method::POST, Some("mkdir"), &[]))?;
        }
        let may_exist = may_exist && to.is_directory()?;
        return entries
            .iter()
            .map(|entry| {
                copy(&entry.path(), &entry.metadata()?, &to.join(entry.file_name()), may_exist)
            })
            .sum();
    }
    if metadata.is_symlink() {
        let target = JsonPath::of_bytes(
            fs::read_link(from).with_context(unreadable)?.as_os_str().as_bytes(),
        );
        to.client.send(to.request(Method::POST, Some("symlink"), &[]).json(&target))?;
    } else if metadata.is_file() {
        let mode = format!("{:03o}", metadata.permissions().mode() & 0o777);
        // An existing file keeps its mode.
        let mode = (!may_exist || !exists(to)?).then_some(("mode", mode.as_str()));
        write(&File::open(from).with_context(unreadable)?, to, mode.as_slice())?;
    } else {
        note(format_args!("left out {}, which is no file, directory or symlink", from.display()));
        return Ok(0);
    }
    Ok(1)
}

fn exists(guest_path: &GuestPath<'_>) -> Result<bool> {
    match guest_path.stat() {
        Err(error) if has_code(&error, Code::FileNotFound) => Ok(false),
        Ok(entry) if entry.target.is_some() && entry.target_kind.is_none() => {
            bail!(
                "{} is a symlink that leads nowhere; remove it, or name its target",
                guest_path.path.display()
            )
        }
        found => found.map(|_| true),
    }
}

fn write(content: &File, to: &GuestPath<'_>, query: &[(&str, &str)]) -> Result<()> {
    retry_rate_limited(|| {
        to.client
            .upload(to.request(Method::PUT, None, query), PositionedReader(content.try_clone()?, 0))
    })
}

/// Reads a file at its own offset, because the reader of a failed attempt may still be moving the
/// shared one.
struct PositionedReader(File, u64);

impl Read for PositionedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&length| self.1 += length as u64)
    }
}
