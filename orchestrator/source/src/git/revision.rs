//! Reads the tree of a commit: first its shape and sizes, then its blobs.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use gix::ObjectId;
use gix::objs::tree::EntryKind;
use hotcell_protocol::{TreePath, escape, is_git_dir};
use hotcell_store::{Item, Kind};
use tempfile::TempDir;

use super::database::Database;
use super::git_dir::PendingGitDir;
use super::ignore::{self, Rules};
use super::repository::{self, GitContext, Location};
use super::submodule;
use crate::draft::{Budget, Draft, Listing};
use crate::error::{Error, Result, show};
use crate::notices::Notices;
use crate::objects::{Objects, Origin};
use crate::{Capture, Options};

pub(crate) fn read(path: &Path, revision: &str, options: &Options) -> Result<Capture> {
    let canonical = path.canonicalize().map_err(|cause| Error::unreadable(path, cause))?;
    let location = repository::discover(&canonical)?.ok_or_else(|| {
        Error::Invalid(format!(
            "\"{}\" is in no git repository; name one, or leave out --rev",
            show(&canonical)
        ))
    })?;
    let commit = repository::resolve(&location.repository, revision)?;
    let git_dir = PendingGitDir::of_revision(&location, revision, options)?;
    capture(&location, commit, git_dir, None)
}

/// `temporary` is the repository's directory, if the capture is to own it.
pub(super) fn capture(
    location: &Location,
    commit: ObjectId,
    git_dir: Option<PendingGitDir>,
    temporary: Option<TempDir>,
) -> Result<Capture> {
    let repository = &location.repository;
    let top = location.top.as_deref();
    let scope = Scope::new(repository, top, commit, temporary)?;
    let mut lister = Lister::default();

    let mut rules = Rules::of_repository(repository, top.unwrap_or(repository.git_dir()))?;
    let (mut tree, mut prefix) = (scope.root, Vec::new());
    for name in &location.subdirectory {
        let parent = repository.find_tree(tree).reading(repository, "a tree")?;
        if let Some(file) = parent.find_entry(ignore::FILE_NAME).filter(|e| e.mode().is_blob()) {
            let blob = repository.find_blob(file.object_id()).reading(repository, "a file")?;
            rules.push(&prefix, blob.data.clone());
        }
        let entry = parent.find_entry(name.as_bytes()).filter(|entry| entry.mode().is_tree());
        tree = entry.map(|entry| entry.object_id()).ok_or_else(|| {
            Error::Invalid(format!(
                "the commit {commit} has no directory \"{}\"; name another directory or revision",
                show(&location.subdirectory)
            ))
        })?;
        prefix.extend([name.as_bytes(), b"/"].concat());
    }
    let outer_ignore_rules = rules.to_outer(&prefix, &mut lister.notices);
    let listing = lister.list(&scope, tree, &prefix, None)?;

    let mut objects = Objects::default();
    let (mut digests, mut pointers) = (HashMap::new(), 0);
    let tree = objects.add_tree(listing, &mut |objects, Blob { database, id, kind, size }| {
        let (digest, is_pointer) = match digests.get(&id) {
            Some(&known) => known,
            None => database.digest(id)?,
        };
        digests.insert(id, (digest, is_pointer));
        pointers += u64::from(is_pointer);
        Ok(objects.add_blob(Item { kind, size, digest }, Origin::Git { database, id }))
    })?;
    let mut notices = lister.notices;
    if pointers > 0 {
        notices.push(format!(
            "the commit holds {pointers} Git LFS pointer{}, and the guest gets no more than that; for \
             the content, check the commit out and name that directory",
            if pointers == 1 { "" } else { "s" }
        ));
    }
    let git_dir = git_dir.map(|dir| dir.add_to(None, &mut objects, &mut notices)).transpose()?;
    let repository = location.for_patches()?;
    Ok(Capture {
        objects,
        tree,
        git_dir,
        outer_ignore_rules,
        repository,
        provenance: Some(location.provenance(Some(commit))),
        notices: notices.into_lines(),
    })
}

struct Blob {
    database: Arc<Database>,
    id: ObjectId,
    kind: Kind,
    size: u64,
}

/// The commit that is being listed: the input's, or that of a submodule in it.
struct Scope<'a> {
    repository: &'a gix::Repository,
    top: Option<&'a Path>,
    root: ObjectId,
    database: Arc<Database>,
}

impl<'a> Scope<'a> {
    // This copies the repository on the stack, which must stay out of the recursive listing's
    // frames.
    #[inline(never)]
    fn new(
        repository: &'a gix::Repository,
        top: Option<&'a Path>,
        commit: ObjectId,
        temporary: Option<TempDir>,
    ) -> Result<Self> {
        let root = repository::tree_of(repository, commit)?;
        Ok(Self { repository, top, root, database: Database::new(repository, temporary) })
    }
}

#[derive(Default)]
struct Lister {
    budget: Budget,
    notices: Notices,
}

impl Lister {
    /// `tree` lies at `prefix` in its own repository, and at `parent` in the input.
    fn list(
        &mut self,
        scope: &Scope,
        tree: ObjectId,
        prefix: &[u8],
        parent: Option<&TreePath>,
    ) -> Result<Listing<Blob>> {
        let repository = scope.repository;
        let tree = repository.find_tree(tree).reading(repository, "a tree")?;
        let mut listing = Listing::new();
        for entry in tree.decode().reading(repository, "a tree")?.entries {
            let (name, id) = (&**entry.filename, entry.oid.to_owned());
            if is_git_dir(name) {
                self.notices.push(format!("\"{}{}\" is left out", escape(prefix), escape(name)));
                continue;
            }
            let path = TreePath::child(parent, name)?;
            let blob = |kind| -> Result<_> {
                let header = repository.find_header(id);
                let size = header.reading(repository, &format!("\"{path}\""))?.size();
                Ok((Draft::Leaf(Blob { database: scope.database.clone(), id, kind, size }), size))
            };
            let (draft, size) = match entry.mode.kind() {
                EntryKind::Blob => blob(Kind::File)?,
                EntryKind::BlobExecutable => blob(Kind::Executable)?,
                EntryKind::Link => blob(Kind::Symlink)?,
                EntryKind::Tree => {
                    let prefix = [prefix, name, b"/"].concat();
                    (Draft::Directory(self.list(scope, id, &prefix, Some(&path))?), 0)
                }
                EntryKind::Commit => {
                    let inner = self.submodule(scope, id, &[prefix, name].concat(), &path)?;
                    (Draft::Directory(inner), 0)
                }
            };
            self.budget.charge(&path, size, listing.len())?;
            if listing.insert(name.to_vec(), draft).is_some() {
                return Err(Error::Git(format!(
                    "the commit has \"{path}\" twice; check the repository with `git fsck`"
                )));
            }
        }
        Ok(listing)
    }

    fn submodule(
        &mut self,
        outer: &Scope,
        commit: ObjectId,
        path_in_outer: &[u8],
        path: &TreePath,
    ) -> Result<Listing<Blob>> {
        let found = submodule::find(outer.repository, outer.top, outer.root, path_in_outer, commit);
        let Some(location) = found? else {
            self.notices.push(format!(
                "the submodule \"{path}\" is an empty directory, because its commit is not \
                 here; to include it, run `git submodule update --init` in a local clone"
            ));
            return Ok(Listing::new());
        };
        let scope = Scope::new(&location.repository, location.top.as_deref(), commit, None)?;
        self.list(&scope, scope.root, b"", Some(path))
    }
}
