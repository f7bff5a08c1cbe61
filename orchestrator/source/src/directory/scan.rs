//! Lists what belongs to the tree, without reading any file but ignore rules and indexes.
//! Directories are listed in parallel.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use hotcell_protocol::{TreePath, is_git_dir};
use hotcell_store::Kind;
use rayon::prelude::*;
use rustix::fs::{AtFlags, FileType, OFlags, RawDir};
use rustix::io::Errno;

use super::root::{Root, Stamp, open_entry};
use super::view::{GitView, IndexStatus};
use crate::draft::{Budget, Draft, Listing};
use crate::error::{Error, Result};
use crate::git::ignore;
use crate::notices::Notices;

#[derive(PartialEq)]
pub(super) struct FoundFile {
    pub path: TreePath,
    pub kind: Kind,
    pub stamp: Stamp,
}

#[derive(PartialEq)]
pub(super) enum Leaf {
    File(FoundFile),
    Symlink(Vec<u8>),
}

/// Without a `view`, everything but `.git` belongs to the tree.
pub(super) fn scan(
    root: &Root,
    view: Option<GitView>,
    notices: &mut Notices,
) -> Result<Listing<Leaf>> {
    let (first, directories) = Scanner::run(root, view.as_ref(), notices)?;
    confirm(root, view.as_ref(), &first, &directories)?;
    Ok(first)
}

/// Lists the tree again if a directory changed during the scan, since a file that moved could have
/// been missed. Ignored files change directories too, so it fails only if the second listing
/// differs.
fn confirm(
    root: &Root,
    view: Option<&GitView>,
    first: &Listing<Leaf>,
    directories: &DirectoryStamps,
) -> Result<()> {
    let changed = directories.par_iter().find_any(|(path, stamp)| {
        let path = path.as_ref().map_or(Path::new("."), TreePath::as_path);
        let stat = rustix::fs::statat(root.fd(), path, AtFlags::SYMLINK_NOFOLLOW);
        !stat.is_ok_and(|stat| Stamp::from(&stat) == *stamp)
    });
    if let Some((path, _)) = changed
        && Scanner::run(root, view, &mut Notices::default())?.0 != *first
    {
        return Err(root.changed(path.as_ref()));
    }
    Ok(())
}

type DirectoryStamps = Vec<(Option<TreePath>, Stamp)>;

struct Scanner<'a> {
    root: &'a Root,
    budget: Budget,
    directories: Mutex<DirectoryStamps>,
}

/// A directory that is open and listed.
struct Opened<'a> {
    fd: BorrowedFd<'a>,
    path: Option<&'a TreePath>,
    /// In name order.
    entries: Vec<(Vec<u8>, FileType)>,
}

impl Opened<'_> {
    fn file_type(&self, name: &[u8]) -> Option<FileType> {
        let index = self.entries.binary_search_by(|(other, _)| other.as_slice().cmp(name)).ok()?;
        Some(self.entries[index].1)
    }
}

impl<'a> Scanner<'a> {
    fn run(
        root: &'a Root,
        view: Option<&GitView>,
        notices: &mut Notices,
    ) -> Result<(Listing<Leaf>, DirectoryStamps)> {
        let scanner = Self { root, budget: Budget::default(), directories: Mutex::default() };
        // A descriptor of its own, since listing a directory moves its position.
        let top =
            open_entry(root.fd(), b".", OFlags::DIRECTORY).map_err(|it| root.failure(None, it))?;
        let listing = scanner.contents(scanner.list(top.as_fd(), None)?, view.cloned(), notices)?;
        Ok((listing, scanner.directories.into_inner().unwrap_or_else(PoisonError::into_inner)))
    }

    // Its buffer must stay out of the recursive calls' stack frames.
    #[inline(never)]
    fn list<'d>(&self, fd: BorrowedFd<'d>, path: Option<&'d TreePath>) -> Result<Opened<'d>> {
        let failed = |cause: Errno| self.root.failure(path, cause);
        let stamp = Stamp::from(&rustix::fs::fstat(fd).map_err(failed)?);
        let (mut entries, mut buffer) = (Vec::new(), [MaybeUninit::uninit(); 32 << 10]);
        let mut directory = RawDir::new(fd, &mut buffer);
        while let Some(entry) = directory.next() {
            let entry = entry.map_err(failed)?;
            let name = entry.file_name().to_bytes();
            if matches!(name, b"." | b"..") {
                continue;
            }
            let file_type = match entry.file_type() {
                FileType::Unknown => {
                    let stat = rustix::fs::statat(fd, name, AtFlags::SYMLINK_NOFOLLOW);
                    FileType::from_raw_mode(stat.map_err(failed)?.st_mode)
                }
                known => known,
            };
            entries.push((name.to_vec(), file_type));
        }
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        self.directories
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((path.cloned(), stamp));
        Ok(Opened { fd, path, entries })
    }

    fn contents(
        &self,
        dir: Opened,
        mut view: Option<GitView>,
        notices: &mut Notices,
    ) -> Result<Listing<Leaf>> {
        if let Some(view) = view.as_mut().filter(|view| !view.is_ignored())
            && dir.file_type(ignore::FILE_NAME.as_bytes()) == Some(FileType::RegularFile)
        {
            let file = self.root.join(dir.path).join(ignore::FILE_NAME);
            let fd = open_entry(dir.fd, ignore::FILE_NAME.as_bytes(), OFlags::empty())
                .map_err(|cause| Error::unreadable(&file, cause))?;
            view.add_rules(ignore::read_open(fd.into(), &file)?);
        }
        let Opened { fd, path: parent, entries } = dir;
        let (mut listed, mut directories) = (Vec::with_capacity(entries.len()), Vec::new());
        for (name, file_type) in entries.into_iter().filter(|(name, _)| !is_git_dir(name)) {
            if file_type == FileType::Directory {
                directories.push(name);
            } else if view.as_ref().is_none_or(|view| view.includes_file(&name)) {
                let leaf = self.leaf(fd, TreePath::child(parent, &name)?, listed.len(), notices)?;
                listed.extend(leaf.map(|leaf| (name, Draft::Leaf(leaf))));
            }
        }
        let enter = |name: Vec<u8>| {
            let entered = view.as_ref().map(|view| view.enter(&name));
            if matches!(entered, Some(None)) {
                return Ok(None);
            }
            let (path, mut notices) = (TreePath::child(parent, &name)?, Notices::default());
            let inner = self.subdirectory(fd, &path, entered.flatten(), &mut notices)?;
            Ok(Some((name, path, inner, notices)))
        };
        let entered: Vec<_> = directories.into_par_iter().map(enter).collect::<Result<_>>()?;
        for (name, path, inner, inner_notices) in entered.into_iter().flatten() {
            notices.append(inner_notices);
            if let Some(inner) = inner {
                self.budget.charge(&path, 0, listed.len())?;
                listed.push((name, Draft::Directory(inner)));
            }
        }
        Ok(Listing::from_iter(listed))
    }

    /// Returns `None` if git would not see the directory, because nothing in it belongs to the
    /// tree.
    fn subdirectory(
        &self,
        parent: BorrowedFd,
        path: &TreePath,
        entered: Option<(GitView, IndexStatus)>,
        notices: &mut Notices,
    ) -> Result<Option<Listing<Leaf>>> {
        let fd = open_entry(parent, path.name(), OFlags::DIRECTORY)
            .map_err(|cause| self.root.failure(Some(path), cause))?;
        let dir = self.list(fd.as_fd(), Some(path))?;
        if !matches!(entered, Some((_, IndexStatus::HoldsTrackedFiles)))
            && dir.file_type(b".git").is_some()
            && let Some(nested) = GitView::of_nested(&self.root.join(Some(path)))?
        {
            return self.contents(dir, Some(nested), notices).map(Some);
        }
        let Some((view, status)) = entered else {
            return self.contents(dir, None, notices).map(Some);
        };
        if status == IndexStatus::Submodule {
            notices.push(format!(
                "the submodule \"{path}\" is not checked out, so it is an empty directory; \
                 run `git submodule update --init` to include it"
            ));
            return Ok(Some(Listing::new()));
        }
        Ok(Some(self.contents(dir, Some(view), notices)?).filter(|listing| !listing.is_empty()))
    }

    /// Returns a file or symlink, which joins `siblings` others. Any other kind of entry is left out
    /// with a notice.
    fn leaf(
        &self,
        parent: BorrowedFd,
        path: TreePath,
        siblings: usize,
        notices: &mut Notices,
    ) -> Result<Option<Leaf>> {
        let failed = |cause: Errno| self.root.failure(Some(&path), cause);
        let stat =
            rustix::fs::statat(parent, path.name(), AtFlags::SYMLINK_NOFOLLOW).map_err(failed)?;
        let what = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                let (kind, stamp) = (Kind::file(stat.st_mode & 0o100 != 0), Stamp::from(&stat));
                self.budget.charge(&path, stamp.size, siblings)?;
                return Ok(Some(Leaf::File(FoundFile { path, kind, stamp })));
            }
            FileType::Symlink => {
                let target = match rustix::fs::readlinkat(parent, path.name(), Vec::new()) {
                    Err(Errno::INVAL) => return Err(self.root.changed(Some(&path))),
                    target => target.map_err(failed)?.into_bytes(),
                };
                self.budget.charge(&path, target.len() as u64, siblings)?;
                return Ok(Some(Leaf::Symlink(target)));
            }
            FileType::Directory => return Err(self.root.changed(Some(&path))),
            FileType::Fifo => "FIFO",
            FileType::Socket => "socket",
            _ => "device",
        };
        notices.push(format!("the {what} \"{path}\" is left out"));
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn a_directory_that_changes_is_an_error_only_if_the_tree_does() {
        let dir = tempfile::tempdir().unwrap();
        let sub = dir.path().join("sub");
        fs::create_dir(&sub).unwrap();
        File::open(&sub).unwrap().set_modified(UNIX_EPOCH).unwrap();
        let root = Root::open(dir.path(), None).unwrap();
        let (first, directories) = Scanner::run(&root, None, &mut Notices::default()).unwrap();

        fs::write(sub.join(".git"), "").unwrap();
        confirm(&root, None, &first, &directories).unwrap();
        fs::write(sub.join("late"), "").unwrap();
        let error = confirm(&root, None, &first, &directories).unwrap_err().to_string();
        assert!(error.contains("sub\" changed while it was read"), "{error}");
    }
}
