//! `hotcell sandbox cp` out of a sandbox. The guest chooses the names inside a directory, so they
//! are written like a diff: never through a symlink, into a `.git`, or over a file that differs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotcell_api::{FileEntry, FileKind, JsonPath};
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Kind, MemoryNodes, Node, TreeBuilder};
use reqwest::Method;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde_json::json;

use super::files::{GuestPath, base_name, ends_with_slash};
use crate::commands::download::write_staged;
use crate::commands::results::report_written;
use crate::screen::{Access, TerminalFilter};
use crate::terminal::{note, print_json};

pub const MAX_ENTRIES: u32 = 1_000_000;

pub fn run(from: &GuestPath<'_>, to: &Path, json: bool) -> Result<u8> {
    if to == Path::new("-") {
        return fetch(from, &mut TerminalFilter::new(io::stdout(), Access::Lines)).map(|_| 0);
    }
    let (named, inside) = (to, to.join(base_name(&from.path)));
    let goes_inside = to.is_dir() || ends_with_slash(to);
    let to = if goes_inside { &inside } else { to };
    if from.is_directory()? {
        return copy_directory(from, to, json);
    }
    // The user did not name this symlink, and an earlier result may have planted it.
    if goes_inside && to.is_symlink() {
        let directory = named.canonicalize()?;
        let stays = |target: PathBuf| {
            target
                .strip_prefix(directory)
                .is_ok_and(|it| TreePath::new(it.as_os_str().as_bytes()).is_ok())
        };
        ensure!(
            to.canonicalize().is_ok_and(stays),
            "{0} is a symlink that leads out of its directory; to write through it, name {0} as the target",
            to.display()
        );
    }
    copy_file(from, to)?;
    json.then(|| print_json(&json!({ "copied": 1 }))).transpose().map(|_| 0)
}

/// Copies a file as `cp` does, but changes the target only once all the content has arrived.
fn copy_file(from: &GuestPath<'_>, to: &Path) -> Result<()> {
    let unwritable = || format!("cannot write {}", to.display());
    let mut existing = match File::options().write(true).open(to) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !to.is_symlink() => {
            let entry = from.stat()?;
            let mode = if entry.kind == FileKind::File { entry.mode & 0o777 } else { 0o666 };
            let mut temp_file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(to.with_file_name("."))
                .with_context(unwritable)?;
            fetch(from, &mut temp_file)?;
            return temp_file.persist(to).map(drop).with_context(unwritable);
        }
        opened => opened.with_context(unwritable)?,
    };
    if !existing.metadata()?.is_file() {
        return fetch(from, &mut TerminalFilter::new(existing, Access::Lines)).map(drop);
    }
    let mut temp_file =
        tempfile::tempfile_in(to.with_file_name(".")).or_else(|_| tempfile::tempfile())?;
    let size = fetch(from, &mut temp_file)?;
    temp_file.rewind()?;
    // The space is reserved first, so that a full disk is noticed while the old content is intact.
    if fallocate(&existing, FallocateFlags::KEEP_SIZE, 0, size) == Err(Errno::NOSPC) {
        return Err(Errno::NOSPC).with_context(unwritable);
    }
    io::copy(&mut temp_file, &mut existing)
        .and_then(|size| existing.set_len(size))
        .with_context(unwritable)
}

fn fetch(file: &GuestPath<'_>, target: &mut impl Write) -> Result<u64> {
    let mut content = file.client.send(file.request(Method::GET, None, &[]))?;
    let size = io::copy(&mut content, target).and_then(|size| target.flush().map(|()| size));
    size.with_context(|| format!("cannot copy {}", file.path.display()))
}

fn copy_directory(from: &GuestPath<'_>, to: &Path, json: bool) -> Result<u8> {
    let (nothing, mut nodes) = (MemoryNodes::default(), MemoryNodes::default());
    let mut tree = TreeBuilder::new(&nothing, Node::empty_digest());
    let mut spool = Spool { file: tempfile::tempfile()?, extents: HashMap::new() };
    let (mut pending, mut entries_left) = (vec![Vec::new()], MAX_ENTRIES);
    while let Some(prefix) = pending.pop() {
        let entries = from.join(OsStr::from_bytes(&prefix)).entries(entries_left)?;
        entries_left = entries_left.saturating_sub(u32::try_from(entries.len())?);
        ensure!(
            entries_left > 0,
            "it has {MAX_ENTRIES} entries or more; copy a part, or an archive of it"
        );
        for entry in entries {
            let name =
                JsonPath { path: entry.name.clone(), path_base64: entry.name_base64.clone() }
                    .bytes()?;
            let relative = [prefix.as_slice(), &name].concat();
            let file = from.join(OsStr::from_bytes(&relative));
            if name.eq_ignore_ascii_case(b".git") || entry.kind == FileKind::Other {
                note(format_args!("left out {}, as a diff would", file.path.display()));
            } else if entry.kind == FileKind::Directory {
                tree.ensure_directory(&TreePath::new(relative.clone())?)?;
                pending.push([relative.as_slice(), b"/"].concat());
            } else {
                tree.insert(&TreePath::new(relative)?, spool.add(&file, &entry)?)?;
            }
        }
    }
    let root = tree.finish(|node| Ok(nodes.insert(node)))?;
    let written =
        write_staged(hotcell_store::diff(&nodes, Node::empty_digest(), root)?, to, |plan| {
            for (start, size) in
                plan.needed().iter().filter_map(|digest| spool.extents.get(digest).copied())
            {
                spool.file.seek(SeekFrom::Start(start))?;
                plan.stage(size, &mut (&spool.file).take(size))?;
            }
            Ok(())
        })?;
    report_written(&written, to, json)
}

/// A temporary file that holds downloaded contents back to back, indexed by digest.
struct Spool {
    file: File,
    extents: HashMap<Digest, (u64, u64)>,
}

impl Spool {
    fn add(&mut self, file: &GuestPath<'_>, entry: &FileEntry) -> Result<Item> {
        let start = self.file.seek(SeekFrom::End(0))?;
        let (kind, size) = match &entry.target {
            Some(target) => {
                (Kind::Symlink, io::copy(&mut target.bytes()?.as_slice(), &mut self.file)?)
            }
            None => (Kind::file(entry.mode & 0o100 != 0), fetch(file, &mut self.file)?),
        };
        self.file.seek(SeekFrom::Start(start))?;
        let digest = blake3::Hasher::new().update_reader(&self.file)?.finalize().into();
        self.extents.insert(digest, (start, size));
        Ok(Item { kind, size, digest })
    }
}
