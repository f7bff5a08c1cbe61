//! Has git list and pack the objects of a local repository. Git runs in an empty repository that
//! borrows those objects, so it reads no setting of the user's or of that repository, and writes
//! nothing there.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use gix::ObjectId;
use gix::bstr::ByteSlice;
use hotcell_protocol::escape_start;
use tempfile::TempDir;

use crate::error::{Error, Result, show};

pub(super) const PACK_FILE: &str = "pack";
pub(super) const INDEX_FILE: &str = "idx";
const CONFIG: &str = "[core]
repositoryFormatVersion = 1
bare = true
commitGraph = false
fsync = none
[pack]
writeReverseIndex = false
";

pub(super) struct Packer<'a> {
    source: &'a gix::Repository,
    dir: TempDir,
}

/// What goes into a pack.
pub(super) enum Contents<'a> {
    /// These commits with their files, except what the tree `without` has.
    Commits { commits: &'a [ObjectId], without: Option<ObjectId> },
    /// These objects, and nothing that they name.
    Objects(&'a BTreeSet<ObjectId>),
}

impl<'a> Packer<'a> {
    /// `parent` must be on the filesystem where the packs are to lie. `shallow` lists the commits
    /// whose parents the source lacks.
    pub fn new(
        source: &'a gix::Repository,
        shallow: &BTreeSet<ObjectId>,
        parent: &Path,
    ) -> Result<Self> {
        let lay_out = || -> io::Result<TempDir> {
            let dir = tempfile::tempdir_in(parent)?;
            let at = |name| dir.path().join(name);
            ["refs", "objects/info"].into_iter().try_for_each(|it| fs::create_dir_all(at(it)))?;
            // Through a link, so that the path needs no quoting.
            symlink(std::path::absolute(source.common_dir())?.join("objects"), at("source"))?;
            fs::write(at("objects/info/alternates"), "../source\n")?;
            fs::write(at("HEAD"), "ref: refs/heads/none\n")?;
            let format = match source.object_hash() {
                gix::hash::Kind::Sha256 => "[extensions]\nobjectFormat = sha256\n",
                _ => "",
            };
            fs::write(at("config"), format!("{CONFIG}{format}"))?;
            if !shallow.is_empty() {
                fs::write(at("shallow"), lines("", shallow))?;
            }
            Ok(dir)
        };
        Ok(Self { source, dir: lay_out().map_err(Error::Temporary)? })
    }

    /// Lists the commits that `tip` reaches and `base` does not, the newest first. Git goes by dates
    /// for that, and lists too many if they are wrong. To be `exact` costs a walk of all history.
    pub fn commits_between(
        &self,
        base: ObjectId,
        tip: ObjectId,
        exact: bool,
    ) -> Result<Vec<ObjectId>> {
        let list = |revisions: String| -> Result<Vec<_>> {
            let parse = |line| ObjectId::from_hex(line).map_err(|_| self.failure(line));
            self.git(&["rev-list", "--stdin"], &revisions)?.lines().map(parse).collect()
        };
        let mut commits = list(format!("{tip}\n^{base}\n"))?;
        if exact {
            let older = BTreeSet::from_iter(list(format!("{base}\n"))?);
            commits.retain(|commit| !older.contains(commit));
        }
        Ok(commits)
    }

    /// Writes [`PACK_FILE`] and [`INDEX_FILE`] in `target`, and returns the pack's checksum.
    pub fn pack(&self, contents: &Contents, target: &Path) -> Result<String> {
        // With one thread, the same repository gives the same bytes.
        let mut arguments = vec!["pack-objects", "-q", "--delta-base-offset", "--threads=1", "new"];
        let input = match contents {
            Contents::Objects(ids) => lines("", *ids),
            // Marked as shallow, a commit does not bring its parents along.
            Contents::Commits { commits, without } => {
                arguments.insert(1, "--revs");
                lines("--shallow ", *commits) + &lines("", *commits) + &lines("^", without)
            }
        };
        let checksum = self.git(&arguments, &input)?.trim().to_str_lossy().into_owned();
        for name in [PACK_FILE, INDEX_FILE] {
            let written = self.dir.path().join(format!("new-{checksum}.{name}"));
            fs::rename(written, target.join(name)).map_err(Error::Temporary)?;
        }
        Ok(checksum)
    }

    fn git(&self, arguments: &[&str], input: &str) -> Result<Vec<u8>> {
        let write = |mut file: File| {
            file.write_all(input.as_bytes()).and_then(|()| file.rewind()).map(|()| file)
        };
        let stdin = tempfile::tempfile_in(&self.dir).and_then(write).map_err(Error::Temporary)?;
        let mut git = Command::new("git");
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        git.envs([("GIT_DIR", "."), ("GIT_CONFIG_NOSYSTEM", "1")]).current_dir(&self.dir);
        let output = git.args(arguments).stdin(stdin).output().map_err(|cause| {
            Error::Invalid(format!("cannot run git, which --with-git needs: {cause}; install git"))
        })?;
        if output.status.success() { Ok(output.stdout) } else { Err(self.failure(&output.stderr)) }
    }

    fn failure(&self, cause: &[u8]) -> Error {
        Error::Git(format!(
            "cannot pack the history of \"{}\": {}; check the repository with `git fsck`, and if it \
             is a partial clone, fetch what it lacks or give a smaller --depth",
            show(self.source.git_dir()),
            escape_start(cause.trim(), 300)
        ))
    }
}

pub(super) fn lines<'a>(prefix: &str, ids: impl IntoIterator<Item = &'a ObjectId>) -> String {
    ids.into_iter().map(|id| format!("{prefix}{id}\n")).collect()
}
