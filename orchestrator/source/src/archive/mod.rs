//! Reads an archive as a tree. Names stay in memory and contents go to one temporary file, so no
//! entry can choose where anything is written.

mod tar;
mod zip;

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use hotcell_protocol::limits::MAX_PATH_BYTES;
use hotcell_protocol::{OuterIgnoreRules, TreePath, escape, escape_start, is_git_dir};
use hotcell_store::{Item, Kind};

use crate::Capture;
use crate::draft::{Budget, Draft, Listing};
use crate::error::{Error, Result, show};
use crate::notices::Notices;
use crate::objects::Objects;
use crate::spool::SpoolWriter;

const CHUNK_BYTES: usize = 128 << 10;
const MAX_SHOWN_BYTES: usize = 200;

/// An entry of an archive, in any format.
enum Member<'a> {
    Directory,
    File {
        executable: bool,
        size: u64,
        content: &'a mut dyn Read,
    },
    Symlink(&'a [u8]),
    HardLink(&'a [u8]),
    /// A FIFO or a device, by the word for it.
    Special(&'static str),
    Unknown,
}

pub(crate) fn read(path: &Path) -> Result<Capture> {
    let file = File::open(path).map_err(|cause| Error::unreadable(path, cause))?;
    read_archive(file, path, tempfile::tempfile().map_err(Error::Temporary)?)
}

/// Reads a tar or zip archive, and opens no file. Messages call it `name`, and its contents wait in
/// the empty file `spool`.
pub fn read_archive(file: File, name: &Path, spool: File) -> Result<Capture> {
    let mut unpacker = Unpacker {
        archive: name,
        root: Listing::new(),
        objects: Objects::default(),
        spool: SpoolWriter::to(spool),
        buffer: vec![0; CHUNK_BYTES],
        budget: Budget::default(),
        notices: Notices::default(),
        met_git_dir: false,
    };
    // This reads nothing of a pipe, which cannot be a zip archive: those are read from their end.
    let mut magic = [0; 4];
    let _ = file.read_exact_at(&mut magic, 0);
    match &magic {
        b"PK\x03\x04" | b"PK\x05\x06" => zip::read(file, &mut unpacker)?,
        _ => tar::read(file, &mut unpacker)?,
    }
    let Unpacker { root, mut objects, notices, .. } = unpacker;
    let tree = objects.add_tree(root, &mut |_, item| Ok(item))?;
    Ok(Capture {
        repository: Default::default(),
        provenance: None,
        objects,
        tree,
        git_dir: None,
        outer_ignore_rules: OuterIgnoreRules::default(),
        notices: notices.into_lines(),
    })
}

struct Unpacker<'a> {
    archive: &'a Path,
    root: Listing<Item>,
    objects: Objects,
    spool: SpoolWriter,
    buffer: Vec<u8>,
    /// Entries that are later replaced count against the limits too, since they cost the same work.
    budget: Budget,
    notices: Notices,
    met_git_dir: bool,
}

impl Unpacker<'_> {
    fn add(&mut self, name: &[u8], member: Member<'_>) -> Result<()> {
        let (archive, is_directory) = (self.archive, matches!(member, Member::Directory));
        let names = split(name).ok_or_else(|| refusal(archive, name, "leaves the root"))?;
        if let Some(depth) = names.iter().position(|name| is_git_dir(name)) {
            if !std::mem::replace(&mut self.met_git_dir, true) {
                self.notices.push("every .git in the archive is left out".into());
            }
            return if depth > 0 { self.add_directory(&join(&names[..depth])?) } else { Ok(()) };
        }
        if names.is_empty() {
            let unnamed = || refusal(archive, name, "has no name");
            return if is_directory { Ok(()) } else { Err(unnamed()) };
        }
        let path = join(&names)?;
        let item = match member {
            Member::Directory => return self.add_directory(&path),
            Member::File { executable, size, content } => {
                self.charge(&path, size)?;
                self.spool(content, Kind::file(executable), size)?
            }
            Member::Symlink(target) => {
                if !(1..=MAX_PATH_BYTES).contains(&target.len()) || target.contains(&0) {
                    let problem = format!(
                        "needs a symlink target of 1 to {MAX_PATH_BYTES} bytes without NUL"
                    );
                    return Err(refusal(archive, name, &problem));
                }
                self.charge(&path, target.len() as u64)?;
                self.objects.add_bytes(Kind::Symlink, target.to_vec())
            }
            Member::HardLink(target) => {
                let item = split(target).and_then(|names| self.leaf(&names)).ok_or_else(|| {
                    refusal(archive, name, "is a hard link to no earlier file in the archive")
                })?;
                self.charge(&path, item.size)?;
                item
            }
            Member::Special(what) => {
                self.notices.push(format!("the {what} \"{path}\" is left out"));
                self.open_parent(&path)?.0.remove(path.name());
                return Ok(());
            }
            Member::Unknown => return Err(refusal(archive, name, "is of an unknown type")),
        };
        self.open_parent(&path)?.0.insert(path.name().to_vec(), Draft::Leaf(item));
        Ok(())
    }

    /// A directory that is there already keeps its entries.
    fn add_directory(&mut self, path: &TreePath) -> Result<()> {
        let (parent, budget) = self.open_parent(path)?;
        if !matches!(parent.get(path.name()), Some(Draft::Directory(_))) {
            budget.charge(path, 0, parent.len())?;
            parent.insert(path.name().to_vec(), Draft::Directory(Listing::new()));
        }
        Ok(())
    }

    fn charge(&mut self, path: &TreePath, size: u64) -> Result<()> {
        let (parent, budget) = self.open_parent(path)?;
        budget.charge(path, size, parent.len())
    }

    fn spool(&mut self, mut content: impl Read, kind: Kind, size: u64) -> Result<Item> {
        while self.spool.written() < size {
            let length = (size - self.spool.written()).min(CHUNK_BYTES as u64) as usize;
            let chunk = &mut self.buffer[..length];
            content.read_exact(chunk).map_err(|cause| damaged(self.archive, cause))?;
            self.spool.write(chunk)?;
        }
        self.spool.finish_blob(kind, &mut self.objects)
    }

    /// Returns the parent directory of `path`, which is made if it is missing, and the budget.
    fn open_parent(&mut self, path: &TreePath) -> Result<(&mut Listing<Item>, &Budget)> {
        let mut listing = &mut self.root;
        for name in path.parent_names() {
            if !listing.contains_key(name) {
                self.budget.charge(path, 0, listing.len())?;
            }
            let empty = || Draft::Directory(Listing::new());
            listing = match listing.entry(name.to_vec()).or_insert_with(empty) {
                Draft::Directory(inner) => inner,
                Draft::Leaf(item) => {
                    let what = if item.kind == Kind::Symlink { "symlink" } else { "file" };
                    let problem = format!("lies below a {what}");
                    return Err(refusal(self.archive, path.as_bytes(), &problem));
                }
            };
        }
        Ok((listing, &mut self.budget))
    }

    fn leaf(&self, names: &[&[u8]]) -> Option<Item> {
        let (last, parents) = names.split_last()?;
        let mut listing = &self.root;
        for name in parents {
            let Draft::Directory(inner) = listing.get(*name)? else { return None };
            listing = inner;
        }
        let Draft::Leaf(item) = listing.get(*last)? else { return None };
        Some(*item)
    }
}

/// The names in an entry's path. `None` if it is absolute or has a `..`.
fn split(path: &[u8]) -> Option<Vec<&[u8]>> {
    let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let names: Vec<&[u8]> = names.collect();
    (!path.starts_with(b"/") && !names.contains(&b"..".as_slice())).then_some(names)
}

fn join(names: &[&[u8]]) -> Result<TreePath> {
    Ok(TreePath::new(names.join(&b'/'))?)
}

fn refusal(archive: &Path, name: &[u8], problem: &str) -> Error {
    Error::Invalid(format!(
        "the entry \"{}\" in \"{}\" {problem}; make the archive again without it",
        escape_start(name, MAX_SHOWN_BYTES),
        show(archive)
    ))
}

fn damaged(archive: &Path, cause: impl Into<hotcell_tar::Error>) -> Error {
    let problem = match cause.into() {
        hotcell_tar::Error::Io(cause) if cause.raw_os_error().is_some() => {
            return Error::unreadable(archive, cause);
        }
        hotcell_tar::Error::Truncated => "is cut short, or no tar or zip archive".into(),
        cause => {
            let cause: String = cause.to_string().chars().take(MAX_SHOWN_BYTES).collect();
            format!("is damaged, or no tar or zip archive ({})", escape(cause.as_bytes()))
        }
    };
    Error::Invalid(format!("\"{}\" {problem}; make or download it again", show(archive)))
}
