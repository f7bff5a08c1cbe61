//! Looks in a tree for signs that it builds or carries native code, or runs scripts on install.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::Read;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use hotcell_api::Result;
use hotcell_protocol::{TreePath, escape_start};
use hotcell_store::{Digest, Item, Kind, Node, Store, visit_changes};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio_util::sync::CancellationToken;

const REMEMBERED_TREES: usize = 256;
/// A new tree is compared with this many of the latest, each up to so many changes.
const COMPARED_TREES: usize = 4;
const COMPARED_CHANGES: usize = 256;
/// A file past these read limits counts as a sign, so that padding cannot hide one.
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_READ_BYTES: u64 = 256 << 20;

const SOURCES: [&str; 13] =
    ["c", "cc", "cpp", "cxx", "m", "mm", "s", "asm", "pyx", "rs", "go", "zig", "cu"];
const BINARIES: [&str; 6] = ["so", "a", "o", "ko", "node", "whl"];
const BUILD_FILES: [&str; 6] =
    ["binding.gyp", "CMakeLists.txt", "Cargo.toml", "meson.build", "extconf.rb", "configure.ac"];
const INSTALL_HOOKS: [&str; 4] = ["preinstall", "install", "postinstall", "prepare"];
/// Lock files that do not say which of their packages run code on install.
const SILENT_LOCK_FILES: [&str; 12] = [
    "Gemfile.lock",
    "Pipfile.lock",
    "bun.lock",
    "bun.lockb",
    "composer.lock",
    "deno.lock",
    "mix.lock",
    "pdm.lock",
    "poetry.lock",
    "pylock.toml",
    "uv.lock",
    "yarn.lock",
];
const NPM_LOCK_FILES: [&str; 3] = ["package-lock.json", "npm-shrinkwrap.json", "pnpm-lock.yaml"];
const LOCKED_SCRIPT: &str = "a dependency's install script";
const SILENT_LOCK: &str = "a lock file that does not rule out install scripts";
const NO_LOCK: &str = "dependencies without a lock file";

/// The results of the latest scans, by the id of the tenant, so that no tenant evicts another's.
#[derive(Clone, Default)]
pub struct Scans(Arc<Mutex<HashMap<String, TenantScans>>>);

struct TenantScans {
    deleted: CancellationToken,
    /// Newest first.
    signs: VecDeque<(Digest, Option<String>)>,
}

impl Scans {
    pub fn known(&self, tenant: &Tenant, tree: Digest) -> Option<Option<String>> {
        let scans = lock(&self.0);
        let mut signs = scans.get(&tenant.id)?.signs.iter();
        signs.find(|(known, _)| *known == tree).map(|(_, sign)| sign.clone())
    }

    /// Scans the tree, and remembers the result. It blocks.
    pub fn scan(&self, tenant: &Tenant, tree: Digest) -> Result<Option<String>> {
        let is_same = |earlier| differs_in_plain_files(&tenant.store, earlier, tree);
        let sign = match self.latest_without_sign(tenant).into_iter().any(is_same) {
            true => None,
            false => Self::find_sign(&tenant.store, tree)?,
        };
        let mut scans = lock(&self.0);
        scans.retain(|_, scans| !scans.deleted.is_cancelled());
        let none = || TenantScans { deleted: tenant.deleted.clone(), signs: VecDeque::new() };
        let signs = &mut scans.entry(tenant.id.clone()).or_insert_with(none).signs;
        signs.truncate(REMEMBERED_TREES - 1);
        signs.push_front((tree, sign.clone()));
        Ok(sign)
    }

    fn latest_without_sign(&self, tenant: &Tenant) -> Vec<Digest> {
        let scans = lock(&self.0);
        let signs = scans.get(&tenant.id).into_iter().flat_map(|it| &it.signs);
        signs.filter(|it| it.1.is_none()).map(|it| it.0).take(COMPARED_TREES).collect()
    }

    /// Describes the first sign found in `tree`. This call blocks.
    fn find_sign(store: &Store, tree: Digest) -> Result<Option<String>> {
        let (mut sign, mut allowance) = (None, MAX_READ_BYTES);
        // These collect the directories with a lock file, and the manifests that need one in their
        // own directory or above.
        let (mut locked, mut dependent) = (HashSet::new(), Vec::new());
        let _ = visit_changes(store, Node::empty_digest(), tree, |change| {
            let Some(file) = change.after.filter(is_file) else {
                return Ok(ControlFlow::Continue(()));
            };
            let path = change.path.as_bytes();
            let name = String::from_utf8_lossy(change.path.name());
            let found = judge(&name, file, || {
                let Some(left) =
                    allowance.checked_sub(file.size).filter(|_| file.size <= MAX_FILE_BYTES)
                else {
                    return Ok(None);
                };
                allowance = left;
                let mut bytes = Vec::new();
                let read = store.blob(file.digest)?.1.read_to_end(&mut bytes);
                Ok(read.ok().map(|_| bytes))
            })?;
            if NPM_LOCK_FILES.contains(&&*name) {
                locked.insert(change.path.parent());
            }
            match found {
                Some(NO_LOCK) => dependent.push(change.path),
                _ => sign = found.map(|what| format!("{what} ({})", escape_start(path, 200))),
            }
            Ok(if sign.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let is_locked = |path: &TreePath| {
            let above = std::iter::successors(path.parent(), TreePath::parent);
            above.map(Some).chain([None]).any(|directory| locked.contains(&directory))
        };
        let unlocked = dependent.iter().find(|path| !is_locked(path));
        let sign =
            sign.or(unlocked.map(|it| format!("{NO_LOCK} ({})", escape_start(it.as_bytes(), 200))));

        Ok(sign)
    }
}

fn is_file(item: &Item) -> bool {
    matches!(item.kind, Kind::File | Kind::Executable)
}

/// Whether the trees differ only in a few files that a scan would neither read nor note, so that
/// both give the same result. It is false if `gc` has removed the earlier tree.
fn differs_in_plain_files(store: &Store, earlier: Digest, tree: Digest) -> bool {
    let mut count = 0;
    let compared = visit_changes(store, earlier, tree, |change| {
        let name = String::from_utf8_lossy(change.path.name());
        // A file that is not read counts as a sign if it had to be.
        let is_plain = |file| matches!(judge(&name, file, || Ok(None)), Ok(None));
        let are_plain = change.before.into_iter().chain(change.after).filter(is_file).all(is_plain);
        count += 1;
        Ok(match are_plain && count <= COMPARED_CHANGES {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        })
    });
    compared.is_ok_and(|flow| flow.is_continue())
}

/// Returns the sign that one file gives, if any. `read` returns `None` for a file that is too
/// large.
fn judge(
    name: &str,
    file: Item,
    read: impl FnOnce() -> hotcell_store::Result<Option<Vec<u8>>>,
) -> hotcell_store::Result<Option<&'static str>> {
    let extension =
        name.rsplit_once('.').map(|(_, last)| last.to_ascii_lowercase()).unwrap_or_default();
    let sign_in: fn(&[u8]) -> Option<&'static str> = match name {
        "setup.py" => return Ok(Some("an install script")),
        "package.json" => sign_in_manifest,
        "package-lock.json" | "npm-shrinkwrap.json" => sign_in_npm_lock,
        "pnpm-lock.yaml" => sign_in_pnpm_lock,
        _ if SILENT_LOCK_FILES.contains(&name) => return Ok(Some(SILENT_LOCK)),
        _ if BUILD_FILES.contains(&name)
            || SOURCES.contains(&&*extension)
            || BINARIES.contains(&&*extension)
            || name.contains(".so.") =>
        {
            return Ok(Some("native code"));
        }
        _ if file.kind == Kind::Executable => {
            |bytes| bytes.starts_with(b"\x7fELF").then_some("native code")
        }
        _ => return Ok(None),
    };
    Ok(read()?.map_or(Some("a file that is too much to inspect"), |bytes| sign_in(&bytes)))
}

/// Checks a `package.json`. Invalid JSON counts as a sign, because a package manager may still
/// accept it.
fn sign_in_manifest(manifest: &[u8]) -> Option<&'static str> {
    let manifest = serde_json::from_slice::<serde_json::Value>(manifest).ok().filter(|manifest| {
        INSTALL_HOOKS.iter().all(|hook| manifest["scripts"].get(hook).is_none())
    });
    let Some(manifest) = manifest else { return Some("an install script") };
    ["dependencies", "devDependencies", "optionalDependencies", "peerDependencies"]
        .iter()
        .any(|kind| manifest[kind].as_object().is_some_and(|names| !names.is_empty()))
        .then_some(NO_LOCK)
}

/// Checks an npm lock file. Only format versions 2 and 3 list install scripts.
fn sign_in_npm_lock(lock_file: &[u8]) -> Option<&'static str> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Head {
        lockfile_version: u32,
    }
    if String::from_utf8_lossy(lock_file).contains("\"hasInstallScript\"") {
        return Some(LOCKED_SCRIPT);
    }
    let version = serde_json::from_slice(lock_file).map(|head: Head| head.lockfile_version);
    (!matches!(version, Ok(2 | 3))).then_some(SILENT_LOCK)
}

/// Checks a pnpm lock file. Only format versions 5 and 6 list install scripts; pnpm 9 stopped doing
/// so.
fn sign_in_pnpm_lock(lock_file: &[u8]) -> Option<&'static str> {
    let text = String::from_utf8_lossy(lock_file);
    if text.contains("requiresBuild: true") {
        return Some(LOCKED_SCRIPT);
    }
    let version = text.lines().find_map(|line| line.strip_prefix("lockfileVersion:"));
    let major = version.and_then(|it| it.trim_matches([' ', '\'', '"']).split('.').next());
    (!matches!(major, Some("5" | "6"))).then_some(SILENT_LOCK)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANIFEST: (&str, &str) = ("web/package.json", r#"{"dependencies":{"esbuild":"*"}}"#);
    const LOCK: &str = r#"{"lockfileVersion":3}"#;

    /// A file is executable if its name ends in `x`.
    fn tree_of(store: &Store, files: &[(&str, &str)]) -> Digest {
        let mut batch = store.batch();
        let mut tree = hotcell_store::TreeBuilder::new(store, Node::empty_digest());
        for (path, text) in files {
            let size = text.len() as u64;
            let digest = batch.put_blob(text.as_bytes(), size).unwrap();
            let item = Item { kind: Kind::file(path.ends_with('x')), size, digest };
            tree.insert(&TreePath::new(*path).unwrap(), item).unwrap();
        }
        let tree = tree.finish(|node| batch.put_node(node)).unwrap();
        batch.commit().unwrap();
        tree
    }

    #[test]
    fn dependencies_need_a_lock_file_beside_or_above_them() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        for (lock_file, is_sign) in [("", false), ("web/", false), ("other/", true)] {
            let tree =
                tree_of(&store, &[MANIFEST, (&format!("{lock_file}package-lock.json"), LOCK)]);
            let expected = is_sign.then(|| format!("{NO_LOCK} (web/package.json)"));
            assert_eq!(Scans::find_sign(&store, tree).unwrap(), expected);
        }
    }

    #[test]
    fn a_scan_is_saved_only_where_it_would_give_the_same() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let files = [
            ("docs/notes.md", ""),
            MANIFEST,
            ("package-lock.json", LOCK),
            ("lib/deep/main.c", ""),
            ("bin/x", "#!/bin/sh"),
            ("bin/x", "\x7fELF"),
        ];
        let trees = Vec::from_iter((0..1 << files.len()).map(|bits: usize| {
            let chosen = (0..files.len()).filter(|at| bits >> at & 1 == 1).map(|at| files[at]);
            let tree = tree_of(&store, &Vec::from_iter(chosen));
            (tree, Scans::find_sign(&store, tree).unwrap())
        }));
        for (earlier, known) in &trees {
            for (tree, sign) in &trees {
                assert!(
                    sign == known || !differs_in_plain_files(&store, *earlier, *tree),
                    "{sign:?}"
                );
            }
        }
        assert!(trees.chunks(2).all(|pair| differs_in_plain_files(&store, pair[0].0, pair[1].0)));
        assert!(!differs_in_plain_files(&store, Digest([1; 32]), trees[0].0));
    }

    #[test]
    fn signs_are_told_from_look_alikes() {
        let (native, script) = (Some("native code"), Some("an install script"));
        for (name, is_executable, content, expected) in [
            ("main.C", false, "", native),
            ("libz.so.1", false, "", native),
            ("tool", true, "\x7fELF", native),
            ("tool", true, "#!/bin/sh", None),
            ("notes.css", false, "", None),
            ("c", false, "", None),
            ("package.json", false, r#"{"scripts":{"post\u0069nstall":"x"}}"#, script),
            ("package.json", false, "\u{feff}{}", script),
            ("package.json", false, r#"{"scripts":{"test":"install"},"install":1}"#, None),
            (
                "package-lock.json",
                false,
                r#"{"hasInstallScript":true}"#,
                Some("a dependency's install script"),
            ),
            ("package-lock.json", false, r#"{"lockfileVersion":3}"#, None),
            ("package-lock.json", false, r#"{"lockfileVersion":1}"#, Some(SILENT_LOCK)),
            ("pnpm-lock.yaml", false, "lockfileVersion: '6.0'\n", None),
            (
                "pnpm-lock.yaml",
                false,
                "lockfileVersion: 5.4\n requiresBuild: true",
                Some(LOCKED_SCRIPT),
            ),
            (
                "pnpm-lock.yaml",
                false,
                "lockfileVersion: '9.0'\n  esbuild@0.21.5:",
                Some(SILENT_LOCK),
            ),
            ("yarn.lock", false, "esbuild@^0.21:", Some(SILENT_LOCK)),
            ("bun.lock", false, "{}", Some(SILENT_LOCK)),
            ("bun.lockb", false, "", Some(SILENT_LOCK)),
        ] {
            let file = Item { kind: Kind::file(is_executable), ..Item::empty_directory() };
            assert_eq!(
                judge(name, file, || Ok(Some(content.into()))).unwrap(),
                expected,
                "{name}: {content}"
            );
        }
        assert!(judge("package.json", Item::empty_directory(), || Ok(None)).unwrap().is_some());
    }
}
