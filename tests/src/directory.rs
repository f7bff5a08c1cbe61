use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Outcome, Run};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Leaf {
    /// A file's digest, and whether the file is executable.
    File(String, bool),
    Symlink(PathBuf),
    Directory,
}

/// The whole content of a directory tree, read without any of Hotcell's code.
pub type Snapshot = BTreeMap<PathBuf, Leaf>;

/// A temporary directory.
pub struct Directory(TempDir);

impl Directory {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with(files: &[(&str, &str)]) -> Self {
        let directory = Self::empty();
        files.iter().for_each(|(path, content)| directory.write(path, content));
        directory
    }

    /// A git repository in which these files are committed, ignored or not.
    pub fn committed(files: &[(&str, &str)]) -> Self {
        let directory = Self::with(files);
        directory.git(&["init", "--quiet", "--template="]);
        directory.git(&["add", "--force", "."]);
        directory.git(&["commit", "--quiet", "--message", "first"]);
        directory
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Returns the path of `name` in this directory as a string, for use as an argument.
    pub fn at(&self, name: &str) -> String {
        self.path().join(name).to_str().unwrap().to_owned()
    }

    pub fn write(&self, path: impl AsRef<[u8]>, content: impl AsRef<[u8]>) {
        let path = self.path().join(OsStr::from_bytes(path.as_ref()));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path().join(path)).unwrap()
    }

    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> Outcome {
        git(self.path()).args(arguments).run().ok()
    }

    /// Runs a script in this directory on the host, as the reference for what it does in a guest.
    #[track_caller]
    pub fn sh(&self, script: &str) {
        Command::new("sh").args(["-c", script]).current_dir(self.path()).run().ok();
    }

    /// Copies the directory, leaving out every `.git`.
    pub fn copy(&self) -> Self {
        let copy = Self::empty();
        for (path, leaf) in self.snapshot() {
            let (from, to) = (self.path().join(&path), copy.path().join(&path));
            match leaf {
                Leaf::File(..) => fs::copy(from, to).map(drop),
                Leaf::Symlink(target) => symlink(target, to),
                Leaf::Directory => fs::create_dir(to),
            }
            .unwrap();
        }
        copy
    }

    pub fn snapshot(&self) -> Snapshot {
        Self::snapshot_of(self.path())
    }

    /// Reads the tree at `root`, leaving out every `.git` and all special files.
    pub fn snapshot_of(root: &Path) -> Snapshot {
        let (mut snapshot, mut pending) = (Snapshot::new(), vec![root.to_owned()]);
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
                let (path, metadata) = (entry.path(), entry.metadata().unwrap());
                let leaf = if entry.file_name().eq_ignore_ascii_case(".git") {
                    continue;
                } else if metadata.is_symlink() {
                    Leaf::Symlink(fs::read_link(&path).unwrap())
                } else if metadata.is_dir() {
                    pending.push(path.clone());
                    Leaf::Directory
                } else if metadata.is_file() {
                    let executable = metadata.permissions().mode() & 0o100 != 0;
                    Leaf::File(crate::digest(fs::read(&path).unwrap()), executable)
                } else {
                    continue;
                };
                snapshot.insert(path.strip_prefix(root).unwrap().to_owned(), leaf);
            }
        }
        snapshot
    }
}

/// Git without the configuration of whoever runs the tests.
pub fn git(directory: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(directory)
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env("GIT_CONFIG_NOSYSTEM", "1");
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.invalid"]);
    git
}
