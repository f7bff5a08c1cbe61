//! A tree as a plain map, with ways to make one at random, store it and put it on disk.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use hotcell_protocol::TreePath;
use hotcell_store::{Change, Digest, Item, Kind, Node, Store, TreeBuilder, diff};
use tempfile::TempDir;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry(pub Kind, pub Vec<u8>);
pub type Model = BTreeMap<TreePath, Entry>;

pub const DIRECTORY: Entry = Entry(Kind::Directory, Vec::new());

pub fn file(bytes: impl AsRef<[u8]>) -> Entry {
    Entry(Kind::File, bytes.as_ref().to_vec())
}

pub fn script(bytes: impl AsRef<[u8]>) -> Entry {
    Entry(Kind::Executable, bytes.as_ref().to_vec())
}

pub fn link(target: impl AsRef<[u8]>) -> Entry {
    Entry(Kind::Symlink, target.as_ref().to_vec())
}

pub fn path(bytes: impl AsRef<[u8]>) -> TreePath {
    TreePath::new(bytes.as_ref()).unwrap()
}

pub fn model<const N: usize>(entries: [(&str, Entry); N]) -> Model {
    let mut model = Model::new();
    for (name, entry) in entries {
        put(&mut model, path(name), entry);
    }
    model
}

/// Replaces whatever is at `path`, and makes its parents directories.
pub fn put(model: &mut Model, path: TreePath, entry: Entry) {
    remove(model, &path);
    for parent in std::iter::successors(path.parent(), TreePath::parent) {
        model.insert(parent, DIRECTORY);
    }
    model.insert(path, entry);
}

pub fn remove(model: &mut Model, path: &TreePath) {
    model.retain(|other, _| !other.as_path().starts_with(path.as_path()));
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Returns `base` with random changes. The few names and lines make paths collide and contents
/// repeat.
pub fn mutate(rng: &mut Rng, base: &Model) -> Model {
    const NAMES: [&[u8]; 7] = [b"a", b"b", b"a.b", b"c d", b"\xff\n", b"q\"\\ \t", b"-\xc3\xaf"];
    const LINES: [&[u8]; 8] =
        [b"one\n", b"two\n", b"\n", b"  x\r\n", b"-- a/b\n", b"\\ x\n", b"\xfe\n", b"end"];
    let mut model = base.clone();
    for _ in 0..rng.usize(1..14) {
        let names: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.choice(NAMES).unwrap()).collect();
        let fresh = path(names.join(&b'/'));
        let (old_path, old) = match rng.choice(&model) {
            Some((path, entry)) => (path.clone(), entry.clone()),
            None => (fresh.clone(), DIRECTORY),
        };
        let place = if rng.u8(..3) == 0 { old_path.clone() } else { fresh };
        let text: Vec<_> = (0..rng.usize(..40)).map(|_| rng.choice(LINES).unwrap()).collect();
        match rng.u8(..11) {
            0 => remove(&mut model, &old_path),
            1 => {
                remove(&mut model, &old_path);
                put(&mut model, place, old);
            }
            2 => put(&mut model, place, DIRECTORY),
            3 => put(&mut model, place, link(rng.choice([".", "..", "one\n", "x y/z"]).unwrap())),
            4 => put(
                &mut model,
                place,
                file([vec![0], noise(rng.u64(..), rng.usize(..200))].concat()),
            ),
            5 => put(&mut model, place, file("")),
            6 => put(&mut model, old_path, script(old.1)),
            7 | 8 => {
                let mut bytes = old.1;
                for _ in 0..3 {
                    let at = rng.usize(..=bytes.len());
                    bytes.splice(at..at, rng.choice(LINES).unwrap().iter().copied());
                }
                put(&mut model, old_path, file(bytes));
            }
            _ => put(&mut model, place, file(text.concat())),
        }
    }
    model
}

pub fn random_pair(seed: u64) -> (Model, Model) {
    let mut rng = Rng::with_seed(seed);
    let before = mutate(&mut rng, &Model::new());
    let after = mutate(&mut rng, &before);
    (before, after)
}

pub fn write_dir(model: &Model, root: &Path) {
    for (path, Entry(kind, bytes)) in model {
        let path = root.join(path.as_path());
        match kind {
            Kind::Directory => fs::create_dir(path).unwrap(),
            Kind::Symlink => symlink(OsStr::from_bytes(bytes), path).unwrap(),
            Kind::File | Kind::Executable => {
                fs::write(&path, bytes).unwrap();
                let mode = if *kind == Kind::File { 0o644 } else { 0o755 };
                fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
            }
        }
    }
}

pub fn on_disk(model: &Model) -> TempDir {
    let dir = TempDir::new().unwrap();
    write_dir(model, dir.path());
    dir
}

/// Reads a directory into a model, leaving out `.git`.
pub fn read_dir(root: &Path) -> Model {
    let mut model = Model::new();
    let mut directories = vec![root.to_owned()];
    while let Some(directory) = directories.pop() {
        for found in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            let (place, metadata) = (found.path(), found.metadata().unwrap());
            let entry = if found.file_name() == ".git" {
                continue;
            } else if metadata.is_dir() {
                directories.push(place.clone());
                DIRECTORY
            } else if metadata.is_symlink() {
                link(fs::read_link(&place).unwrap().into_os_string().into_vec())
            } else {
                let kind = Kind::file(metadata.permissions().mode() & 0o100 != 0);
                Entry(kind, fs::read(&place).unwrap())
            };
            model.insert(path(place.strip_prefix(root).unwrap().as_os_str().as_bytes()), entry);
        }
    }
    model
}

impl Entry {
    pub fn item(&self) -> Item {
        match self {
            Self(Kind::Directory, _) => Item::empty_directory(),
            Self(kind, bytes) => {
                Item { kind: *kind, size: bytes.len() as u64, digest: Digest::of_blob(bytes) }
            }
        }
    }
}

pub struct Fixture {
    pub store: Store,
    pub dir: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self { store: Store::open(dir.path()).unwrap(), dir }
    }

    pub fn tree(&self, model: &Model) -> Digest {
        let mut batch = self.store.batch();
        let mut builder = TreeBuilder::new(&self.store, Node::empty_digest());
        for (path, entry) in model {
            if *entry != DIRECTORY {
                batch.put_blob(entry.1.as_slice(), entry.1.len() as u64).unwrap();
            }
            builder.insert(path, entry.item()).unwrap();
        }
        let root = builder.finish(|node| batch.put_node(node)).unwrap();
        batch.commit().unwrap();
        root
    }

    /// Runs `sql` on the closed store's database, with `digest` as `?1`.
    pub fn tamper(self, sql: &str, digest: Digest) -> Self {
        let Self { store, dir } = self;
        drop(store);
        let database = rusqlite::Connection::open(dir.path().join("objects.db")).unwrap();
        assert_eq!(database.execute(sql, [digest.0]).unwrap(), 1);
        drop(database);
        Self { store: Store::open(dir.path()).unwrap(), dir }
    }

    pub fn damage_row(self, digest: Digest) -> Self {
        let sql = "UPDATE contents SET bytes = x'00'
                   WHERE id = (SELECT content FROM objects WHERE digest = ?1)";
        self.tamper(sql, digest)
    }

    pub fn large_file(&self, digest: Digest) -> PathBuf {
        self.dir.path().join("large").join(digest.hex())
    }

    pub fn changes(&self, before: &Model, after: &Model) -> Vec<Change> {
        diff(&self.store, self.tree(before), self.tree(after)).unwrap()
    }
}
