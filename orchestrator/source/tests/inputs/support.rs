use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hotcell_source::{Capture, Depth, Error, GitOptions, Options, Source, read};
use hotcell_store::pack::{self, Object};
use hotcell_store::{Digest, Kind, MemoryNodes, Node, diff};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

/// Every path of a tree, with its kind and content.
pub type Files = BTreeMap<PathBuf, (Kind, Vec<u8>)>;

pub const WITH_GIT: Options =
    Options { cache_dir: None, git: Some(GitOptions { depth: Depth::Usual, author: None }) };

/// `new_repo` keeps the user's excludes out of what the crate reads, too.
const PRELUDE: &str = r#"
    new_repo() {
        git init -q -b main "$@"
        git -C "$1" config core.excludesFile /dev/null; git -C "$1" config core.ignoreCase false
    }
    put() { for path; do mkdir -p "$(dirname "$path")"; echo "$path" >"$path"; done; }
    commit() { git add -A; git commit -q --allow-empty -m "${1:-commit}"; }
"#;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new(script: &str) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        scratch.sh(script);
        scratch
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    pub fn sh(&self, script: &str) -> String {
        self.sh_with_input(script, "")
    }

    /// Runs `script` without the user's git configuration, and returns what it prints.
    pub fn sh_with_input(&self, script: &str, input: &str) -> String {
        let mut child = Command::new("sh")
            .args(["-ec", &format!("{PRELUDE}{script}")])
            .current_dir(self.0.path())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_ALLOW_PROTOCOL", "file")
            .envs(["GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"].map(|key| (key, "Tester")))
            .envs(["GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"].map(|key| (key, "t@example.com")))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{script}\n{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn directory(&self, relative: &str) -> Source {
        Source::Directory(self.path(relative))
    }

    pub fn revision(&self, relative: &str, revision: &str) -> Source {
        Source::Revision { repository: self.path(relative), revision: revision.into() }
    }

    pub fn remote(&self, relative: &str, revision: Option<&str>) -> Source {
        let url = format!("file://{}", self.path(relative).display());
        Source::Remote { url, revision: revision.map(Into::into) }
    }

    pub fn archive(&self, relative: &str) -> Source {
        Source::Archive(self.path(relative))
    }
}

pub fn capture(source: &Source) -> Capture {
    read(source, &Options::default()).unwrap()
}

#[track_caller]
pub fn assert_refused(source: &Source, options: &Options, parts: &[&str]) {
    let message = read(source, options).unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} in {message}");
}

pub fn whole_pack(capture: &Capture) -> Result<Vec<u8>, Error> {
    let mut pack = Vec::new();
    capture.plan_upload(|digests| Ok::<_, Error>(digests.to_vec()))?.write_pack(&mut pack)?;
    Ok(pack)
}

/// What a receiver of the capture finds in the tree `root`.
pub fn files(capture: &Capture, root: Digest) -> Files {
    let (mut nodes, mut blobs) = (MemoryNodes::default(), BTreeMap::new());
    pack::read(whole_pack(capture).unwrap().as_slice(), |object| {
        match object {
            Object::Tree(node) => drop(nodes.insert(node)),
            Object::Blob { content, .. } => {
                let mut bytes = Vec::new();
                content.read_to_end(&mut bytes).unwrap();
                blobs.insert(Digest::of_blob(&bytes), bytes);
            }
        }
        Ok(())
    })
    .unwrap();
    let changes = diff(&nodes, Node::empty_digest(), root).unwrap().into_iter();
    changes
        .map(|change| {
            let item = change.after.unwrap();
            let bytes = if item.is_directory() { vec![] } else { blobs[&item.digest].clone() };
            (change.path.as_path().to_owned(), (item.kind, bytes))
        })
        .collect()
}

/// The files, symlinks and (with a final slash) empty directories, sorted and joined by spaces.
pub fn paths(source: &Source) -> String {
    let capture = capture(source);
    let files = files(&capture, capture.tree());
    let leaves = files.iter().filter(|(path, _)| !files.keys().any(|p| p.parent() == Some(path)));
    let slash = |kind| if kind == Kind::Directory { "/" } else { "" };
    let mut paths: Vec<_> =
        leaves.map(|(path, (kind, _))| format!("{}{}", path.display(), slash(*kind))).collect();
    paths.sort();
    paths.join(" ")
}

pub fn write_out(files: &Files, target: &Path) {
    fs::create_dir_all(target).unwrap();
    for (path, (kind, bytes)) in files {
        let path = target.join(path);
        match kind {
            Kind::Directory => fs::create_dir(path),
            Kind::Symlink => std::os::unix::fs::symlink(OsStr::from_bytes(bytes), path),
            Kind::File => fs::write(path, bytes),
            Kind::Executable => fs::write(&path, bytes)
                .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o755))),
        }
        .unwrap();
    }
}

/// Runs `work` without root's right to read everything. On Linux each thread has its own user.
pub fn as_ordinary_user(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if rustix::process::geteuid().is_root() {
                rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            }
            work();
        });
    });
}
