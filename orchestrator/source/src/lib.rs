//! Turns what the user names (a directory, a git revision, a remote, an archive) into a tree, and
//! sends the objects that the daemon lacks. `docs/inputs.md` says what each input includes.

mod archive;
mod capture;
mod directory;
mod draft;
mod error;
mod git;
mod notices;
mod objects;
mod spool;
mod upload;

use std::path::{Path, PathBuf};

pub use archive::read_archive;
pub use capture::{Capture, Provenance};
pub use error::Error;
pub use git::branch::NewBranch;
pub use git::inflate::inflate_objects;
pub use git::options::{Author, Depth, GitOptions};
pub use git::unpatchable::unpatchable;
pub use upload::Upload;

/// It has no `Debug`, because a URL may hold a password.
#[derive(Clone, PartialEq, Eq)]
pub enum Source {
    /// A git working tree as git sees it, or any other directory whole.
    Directory(PathBuf),
    /// A commit of a local repository. A subdirectory of the repository gives that subtree.
    Revision { repository: PathBuf, revision: String },
    /// A branch, tag or full commit id of a remote repository; by default its `HEAD`.
    Remote { url: String, revision: Option<String> },
    /// A tar file, plain or compressed, or a zip file.
    Archive(PathBuf),
}

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Where digests and git packs are kept. Without it, they are made anew every time.
    pub cache_dir: Option<PathBuf>,
    /// Also make a clean `.git`: see [`Capture::git_dir`].
    pub git: Option<GitOptions>,
}

impl Options {
    /// Returns a directory in the cache, unless it lies in `input` and would become part of it.
    fn cache_outside(&self, input: &Path, name: &str) -> Option<PathBuf> {
        let directory = std::path::absolute(self.cache_dir.as_ref()?).ok()?.join(name);
        let existing = directory.ancestors().find_map(|ancestor| ancestor.canonicalize().ok())?;
        (!existing.starts_with(input)).then_some(directory)
    }
}

/// Reads and hashes `source`, which is never modified.
pub fn read(source: &Source, options: &Options) -> Result<Capture, Error> {
    match source {
        Source::Directory(path) => directory::read(path, options),
        Source::Revision { repository, revision } => {
            git::revision::read(repository, revision, options)
        }
        Source::Remote { url, revision } => git::remote::read(url, revision.as_deref(), options),
        Source::Archive(_) if options.git.is_some() => Err(Error::no_git_dir("an archive is none")),
        Source::Archive(path) => archive::read(path),
    }
}
