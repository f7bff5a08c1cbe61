//! Lists what belongs to the tree, without reading any file but ignore rules and indexes.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use hotcell_protocol::{TreePath, is_git_dir};
use hotcell_store::Kind;
use rustix::fs::{AtFlags, Dir, FileType, OFlags};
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
    /// An index into [`Scan::files`].
    File(usize),
    Symlink(Vec<u8>),
}

#[derive(PartialEq)]
pub(super) struct Scan {
    pub listing: Listing<Leaf>,
    pub files: Vec<FoundFile>,
}

/// Without a `view`, everything but `.git` belongs to the tree.
pub(super) fn scan(root: &Root, view: Option<GitView>, notices: &mut Notices) -> Result<Scan> {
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
    first: &Scan,
    directories: &DirectoryStamps,
) -> Result<()> {
    let changed = directories.iter().find(|(path, stamp)| {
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
    notices: &'a mut Notices,
    budget: Budget,
    files: Vec<FoundFile>,
    directories: DirectoryStamps,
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
        notices: &'a mut Notices,
    ) -> Result<(Scan, DirectoryStamps)> {
        let budget = Budget::default();
        let mut scanner = Self { root, notices, budget, files: vec![], directories: vec![] };
        let opened = scanner.list(root.fd(), None)?;
        let listing = scanner.contents(&opened, view.cloned())?;
        Ok((Scan { listing, files: scanner.files }, scanner.directories))
    }

    fn list<'d>(&mut self, fd: BorrowedFd<'d>, path: Option<&'d TreePath>) -> Result<Opened<'d>> {
        let failed = |cause: Errno| self.root.failure(path, cause);
        let stamp = Stamp::from(&rustix::fs::fstat(fd).map_err(failed)?);
        let mut entries = Vec::new();
        for entry in Dir::read_from(fd).map_err(failed)? {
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
        self.directories.push((path.cloned(), stamp));
        Ok(Opened { fd, path, entries })
    }

    fn contents(&mut self, dir: &Opened, mut view: Option<GitView>) -> Result<Listing<Leaf>> {
        if let Some(view) = view.as_mut().filter(|view| !view.is_ignored())
            && dir.file_type(ignore::FILE_NAME.as_bytes()) == Some(FileType::RegularFile)
        {
            let file = self.root.join(dir.path).join(ignore::FILE_NAME);
            let fd = open_entry(dir.fd, ignore::FILE_NAME.as_bytes(), OFlags::empty())
                .map_err(|cause| Error::unreadable(&file, cause))?;
            view.add_rules(ignore::read_open(fd.into(), &file)?);
        }
        let mut listing = Listing::new();
        for (name, file_type) in dir.entries.iter().filter(|(name, _)| !is_git_dir(name)) {
            let path = || TreePath::child(dir.path, name);
            let entry = if *file_type == FileType::Directory {
                match view.as_ref().map(|view| view.enter(name)) {
                    Some(None) => continue,
                    entered => self.subdirectory(dir.fd, &path()?, entered.flatten())?,
                }
                .map(|inner| (Draft::Directory(inner), 0))
            } else if view.as_ref().is_none_or(|view| view.includes_file(name)) {
                self.leaf(dir.fd, path()?)?.map(|(leaf, size)| (Draft::Leaf(leaf), size))
            } else {
                None
            };
            if let Some((draft, size)) = entry {
                self.budget.charge(&path()?, size, listing.len())?;
                listing.insert(name.clone(), draft);
            }
        }
        Ok(listing)
    }

    /// Returns `None` if git would not see the directory, because nothing in it belongs to the
    /// tree.
    fn subdirectory(
        &mut self,
        parent: BorrowedFd,
        path: &TreePath,
        entered: Option<(GitView, IndexStatus)>,
    ) -> Result<Option<Listing<Leaf>>> {
        let fd = open_entry(parent, path.name(), OFlags::DIRECTORY)
            .map_err(|cause| self.root.failure(Some(path), cause))?;
        let dir = self.list(fd.as_fd(), Some(path))?;
        if !matches!(entered, Some((_, IndexStatus::HoldsTrackedFiles)))
            && dir.file_type(b".git").is_some()
            && let Some(nested) = GitView::of_nested(&self.root.join(Some(path)))?
        {
            return self.contents(&dir, Some(nested)).map(Some);
        }
        let Some((view, status)) = entered else {
            return self.contents(&dir, None).map(Some);
        };
        if status == IndexStatus::Submodule {
            self.notices.push(format!(
                "the submodule \"{path}\" is not checked out, so it is an empty directory; \
                 run `git submodule update --init` to include it"
            ));
            return Ok(Some(Listing::new()));
        }
        Ok(Some(self.contents(&dir, Some(view))?).filter(|listing| !listing.is_empty()))
    }

    /// Returns a file or symlink with its size. Any other kind of entry is left out with a notice.
    fn leaf(&mut self, parent: BorrowedFd, path: TreePath) -> Result<Option<(Leaf, u64)>> {
        let failed = |cause: Errno| self.root.failure(Some(&path), cause);
        let stat =
            rustix::fs::statat(parent, path.name(), AtFlags::SYMLINK_NOFOLLOW).map_err(failed)?;
        let what = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                let (kind, stamp) = (Kind::file(stat.st_mode & 0o100 != 0), Stamp::from(&stat));
                self.files.push(FoundFile { path, kind, stamp });
                return Ok(Some((Leaf::File(self.files.len() - 1), stamp.size)));
            }
            FileType::Symlink => {
                let target = match rustix::fs::readlinkat(parent, path.name(), Vec::new()) {
                    Err(Errno::INVAL) => return Err(self.root.changed(Some(&path))),
                    target => target.map_err(failed)?.into_bytes(),
                };
                let size = target.len() as u64;
                return Ok(Some((Leaf::Symlink(target), size)));
            }
            FileType::Directory => return Err(self.root.changed(Some(&path))),
            FileType::Fifo => "FIFO",
            FileType::Socket => "socket",
            _ => "device",
        };
        self.notices.push(format!("the {what} \"{path}\" is left out"));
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
