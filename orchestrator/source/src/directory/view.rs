//! Decides what git sees in one directory of a working tree: what the index tracks, and what no
//! rule ignores.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use gix::bstr::ByteSlice;
use gix::index::entry::Mode;
use hotcell_protocol::OuterIgnoreRules;

use crate::error::Result;
use crate::git::ignore::{self, Rules};
use crate::git::repository::{GitContext, Location, open_if_present};
use crate::notices::Notices;

/// What the index says of a directory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IndexStatus {
    HoldsTrackedFiles,
    Submodule,
    Untracked,
}

#[derive(Clone)]
pub(super) struct GitView {
    tracked: Arc<Tracked>,
    rules: Rules,
    /// The directory's path in its repository, with a final slash; empty at the top.
    prefix: Vec<u8>,
    /// Whether this directory is ignored. No rule can then include anything below it again.
    ignored: bool,
}

impl GitView {
    /// The view of the repository whose top is `top`, if there is one.
    // An open repository takes kilobytes of stack, which must stay out of the recursive scan.
    #[inline(never)]
    pub fn of_nested(top: &Path) -> Result<Option<Self>> {
        open_if_present(&top.join(".git"))?.map(|nested| Self::at_top(&nested, top)).transpose()
    }

    fn at_top(repository: &gix::Repository, top: &Path) -> Result<Self> {
        let rules = Rules::of_repository(repository, top)?;
        let tracked = Arc::new(Tracked::read(repository, top, rules.ignores_case())?);
        Ok(Self { tracked, rules, prefix: Vec::new(), ignored: false })
    }

    /// The view of `path`, which `location` describes. `None` if git sees nothing there.
    pub fn at(location: &Location, path: &Path) -> Result<Option<Self>> {
        let mut directory = location.top.as_deref().unwrap_or(path).to_owned();
        let mut view = Self::at_top(&location.repository, &directory)?;
        for name in &location.subdirectory {
            let file = directory.join(ignore::FILE_NAME);
            // As in git, a `.gitignore` that is a symlink does not count.
            if !file.is_symlink() {
                view.add_rules(ignore::read(&file)?);
            }
            match view.enter(name.as_bytes()) {
                None | Some((_, IndexStatus::Submodule)) => return Ok(None),
                Some((inner, _)) => view = inner,
            }
            directory.push(name);
        }
        Ok(Some(view))
    }

    pub fn outer_rules(&self, notices: &mut Notices) -> OuterIgnoreRules {
        self.rules.to_outer(&self.prefix, notices)
    }

    pub fn is_ignored(&self) -> bool {
        self.ignored
    }

    /// Adds this directory's `.gitignore`.
    pub fn add_rules(&mut self, patterns: Vec<u8>) {
        self.rules.push(&self.prefix, patterns);
    }

    pub fn includes_file(&self, name: &[u8]) -> bool {
        let path = [&self.prefix, name].concat();
        self.tracked.has(&path) || !(self.ignored || self.rules.ignore(&path, false))
    }

    /// The view of a subdirectory. `None` if it is ignored and nothing in it is tracked.
    pub fn enter(&self, name: &[u8]) -> Option<(Self, IndexStatus)> {
        let mut path = [&self.prefix, name].concat();
        let ignored = self.ignored || self.rules.ignore(&path, true);
        let status = self.tracked.status(&path);
        if ignored && status == IndexStatus::Untracked {
            return None;
        }
        path.push(b'/');
        let (tracked, rules) = (self.tracked.clone(), self.rules.clone());
        Some((Self { tracked, rules, prefix: path, ignored }, status))
    }
}

/// The paths in an index.
#[derive(Default)]
struct Tracked {
    ignore_case: bool,
    /// The index is searched in place, which is much faster than copying its paths.
    index: Option<gix::index::File>,
    /// Paths that a search of `index` could miss, because of letter case or a sparse index.
    entries: HashSet<Vec<u8>>,
    submodules: HashSet<Vec<u8>>,
    directories: HashSet<Vec<u8>>,
}

impl Tracked {
    fn read(repository: &gix::Repository, top: &Path, ignore_case: bool) -> Result<Self> {
        // `repository.index()` is avoided, because it obeys GIT_INDEX_FILE even in a submodule.
        let (file, hash) = (repository.git_dir().join("index"), repository.object_hash());
        // Git does not verify the index's checksum either.
        let index = gix::index::File::at_or_default(file, hash, true, Default::default())
            .reading(repository, "the index")?;
        let mut tracked = Self { ignore_case, ..Self::default() };
        let mut last_parent = None;
        for entry in index.entries() {
            let path = entry.path(&index);
            if !entry.mode.is_sparse() {
                let parent = path.rfind_byte(b'/').map(|slash| &path[..slash]);
                let is_new_parent = std::mem::replace(&mut last_parent, parent) != parent;
                if ignore_case || is_new_parent || entry.mode.is_submodule() {
                    tracked.insert(path, entry.mode);
                }
            } else if top.join(OsStr::from_bytes(path)).is_dir() {
                // A sparse index has one entry for a whole directory that should be absent.
                let inner =
                    repository.index_from_tree(&entry.id).reading(repository, "the index")?;
                for entry in inner.entries() {
                    tracked.insert(&[path.as_bytes(), entry.path(&inner)].concat(), entry.mode);
                }
            }
        }
        Ok(Self { index: Some(index), ..tracked })
    }

    fn has(&self, path: &[u8]) -> bool {
        self.index.as_ref().is_some_and(|index| index.entry_range(path.into()).is_some())
            || self.entries.contains(&*self.key(path))
    }

    fn insert(&mut self, path: &[u8], mode: Mode) {
        let path = self.key(path).into_owned();
        let mut rest = path.as_slice();
        while let Some((parent, _)) = rest.rsplit_once_str("/")
            && !self.directories.contains(parent)
        {
            self.directories.insert(parent.to_vec());
            rest = parent;
        }
        if mode.is_submodule() {
            self.submodules.insert(path.clone());
        }
        self.entries.insert(path);
    }

    fn status(&self, directory: &[u8]) -> IndexStatus {
        let key = self.key(directory);
        if self.directories.contains(&*key) {
            IndexStatus::HoldsTrackedFiles
        } else if self.submodules.contains(&*key) {
            IndexStatus::Submodule
        } else {
            IndexStatus::Untracked
        }
    }

    fn key<'a>(&self, path: &'a [u8]) -> Cow<'a, [u8]> {
        if self.ignore_case { path.to_ascii_lowercase().into() } else { path.into() }
    }
}
