//! Finds and opens local repositories.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gix::sec::{Permission, Trust};
use hotcell_protocol::{TreePath, escape, is_git_dir};
use hotcell_store::patch::{self, ObjectFormat};

use crate::Provenance;
use crate::error::{Error, Result, show};

/// Where a directory lies in its repository.
pub(crate) struct Location {
    pub repository: gix::Repository,
    /// The top of the working tree. `None` inside a bare repository or a `.git`.
    pub top: Option<PathBuf>,
    /// Empty at the top, and where there is no top.
    pub subdirectory: PathBuf,
}

impl Location {
    pub fn provenance(&self, commit: Option<gix::ObjectId>) -> Provenance {
        let url =
            self.repository.config_snapshot().string("remote.origin.url").map(|it| it.to_string());
        let directory = self.top.as_deref().unwrap_or(self.repository.git_dir()).file_name();
        let name = || directory.unwrap_or_default().to_string_lossy().into_owned();
        Provenance {
            repository: url.map_or_else(name, |url| super::redact::redact(&url, &url)),
            commit: commit.map(|id| id.to_string()),
        }
    }

    pub fn for_patches(&self) -> Result<patch::Repository> {
        let directory = Some(self.subdirectory.as_os_str().as_bytes()).filter(|it| !it.is_empty());
        Ok(patch::Repository {
            directory: directory.map(TreePath::new).transpose()?,
            object_format: match self.repository.object_hash() {
                gix::hash::Kind::Sha256 => ObjectFormat::Sha256,
                _ => ObjectFormat::Sha1,
            },
        })
    }
}

/// Looks upwards from the canonical `path`. As git does, it stays on one file system.
pub(crate) fn discover(path: &Path) -> Result<Option<Location>> {
    let device = |directory: &Path| fs::metadata(directory).map(|metadata| metadata.dev()).ok();
    let start = device(path);
    for directory in path.ancestors().take_while(|directory| device(directory) == start) {
        let dot_git = directory.join(".git");
        if let Some(repository) = open_if_present(&dot_git)? {
            let subdirectory = path.strip_prefix(directory).unwrap_or(path).to_owned();
            if subdirectory.iter().any(|name| is_git_dir(name.as_bytes())) {
                return Ok(None);
            }
            return Ok(Some(Location { repository, top: Some(directory.into()), subdirectory }));
        }
        // Reading such a directory whole would send what its repository ignores.
        if is_link_to_repository(&dot_git) {
            return Err(Error::Git(format!(
                "\"{}\" names a git repository that is not there; run `git worktree repair`, \
                 or remove that file to read the directory whole",
                show(&dot_git)
            )));
        }
        if directory.join("HEAD").is_file()
            && let Some(repository) = open_if_present(directory)?
        {
            return Ok(Some(Location { repository, top: None, subdirectory: PathBuf::new() }));
        }
    }
    Ok(None)
}

/// Opens a git directory, or a file that names one. `None` if git would see no repository.
pub(crate) fn open_if_present(git_dir: &Path) -> Result<Option<gix::Repository>> {
    if let Err(cause) = fs::metadata(git_dir.join("HEAD"))
        && cause.kind() == io::ErrorKind::PermissionDenied
    {
        return Err(Error::unreadable(git_dir, cause));
    }
    if gix::discover::is_git(git_dir).is_err() {
        return Ok(None);
    }
    let mut permissions = gix::open::Permissions::all();
    permissions.config.git_binary = false;
    permissions.attributes.git_binary = false;
    permissions.env.objects = Permission::Deny;
    // Git distrusts other users' repositories because they can configure programs to run. We run
    // none, so the owner does not matter.
    let mut repository = gix::open::Options::default()
        .permissions(permissions)
        .with_enforced_trust(Trust::Full)
        .open_path_as_is(true)
        .open(git_dir)
        .map_err(|cause| {
            Error::Git(format!(
                "cannot open the git repository \"{}\": {}; check it with `git status`",
                show(git_dir),
                explain(&cause)
            ))
        })?;
    // Ignore `git replace`, so that an object's content is always the one that its id names.
    repository.objects.ignore_replacements = true;
    Ok(Some(repository))
}

fn is_link_to_repository(dot_git: &Path) -> bool {
    let mut start = [0; 7];
    dot_git.is_file()
        && File::open(dot_git).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"gitdir:"
}

/// The error and its causes, as one escaped line.
pub(crate) fn explain(error: &gix::Error) -> String {
    let causes: Vec<String> = error.iter_errors().map(ToString::to_string).collect();
    escape(causes.join(": ").as_bytes())
}

/// Names the repository, and the part of it, that an error belongs to.
pub(crate) trait GitContext<T> {
    fn reading(self, repository: &gix::Repository, what: &str) -> Result<T>;
}

impl<T> GitContext<T> for gix::Result<T> {
    fn reading(self, repository: &gix::Repository, what: &str) -> Result<T> {
        self.map_err(|cause| {
            Error::Git(format!(
                "cannot read {what} in \"{}\": {}; check the repository with `git fsck`, and if \
                 it is a partial clone, fetch what it lacks",
                show(repository.git_dir()),
                explain(&cause)
            ))
        })
    }
}

/// The commit that `revision` names, in git's syntax.
pub(crate) fn resolve(repository: &gix::Repository, revision: &str) -> Result<gix::ObjectId> {
    let (shown, git_dir) = (escape(revision.as_bytes()), show(repository.git_dir()));
    let storage = repository.config_snapshot().string("extensions.refStorage");
    if storage.is_some_and(|format| format != "files") {
        return Err(Error::Git(format!(
            "\"{git_dir}\" keeps its references in a reftable, which cannot be read; \
             use --git with a file:// URL, or run `git refs migrate --ref-format=files`"
        )));
    }
    let commit =
        repository.rev_parse_single(revision).and_then(|id| Ok(id.object()?.peel_to_commit()?.id));
    commit.map_err(|cause| {
        Error::Git(format!(
            "\"{shown}\" names no commit in \"{git_dir}\" ({}); name one that `git log` shows",
            escape(cause.probable_cause().to_string().as_bytes())
        ))
    })
}

pub(crate) fn tree_of(
    repository: &gix::Repository,
    commit: gix::ObjectId,
) -> Result<gix::ObjectId> {
    let tree = repository.find_commit(commit).and_then(|commit| Ok(commit.tree_id()?.detach()));
    tree.reading(repository, "a commit")
}

/// The commits whose parents a shallow clone lacks.
pub(crate) fn shallow_commits(repository: &gix::Repository) -> Result<BTreeSet<gix::ObjectId>> {
    let ends = repository.shallow_commits().reading(repository, "the shallow commits")?;
    Ok(ends.iter().flat_map(|ends| ends.iter().copied()).collect())
}
