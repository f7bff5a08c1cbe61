//! Looks in a tree for signs that it builds or carries native code, or runs scripts on install.

use std::collections::VecDeque;
use std::io::Read;
use std::ops::ControlFlow;
use std::sync::Mutex;

use hotcell_protocol::escape_start;
use hotcell_store::{Digest, Item, Kind, Node, Store, visit_changes};

use crate::{Result, lock};

const REMEMBERED_TREES: usize = 256;
/// What is too much to read counts as a sign, so that padding hides nothing.
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_READ_BYTES: u64 = 256 << 20;

const SOURCES: [&str; 13] =
    ["c", "cc", "cpp", "cxx", "m", "mm", "s", "asm", "pyx", "rs", "go", "zig", "cu"];
const BINARIES: [&str; 6] = ["so", "a", "o", "ko", "node", "whl"];
const BUILD_FILES: [&str; 6] =
    ["binding.gyp", "CMakeLists.txt", "Cargo.toml", "meson.build", "extconf.rb", "configure.ac"];
const INSTALL_HOOKS: [&str; 4] = ["preinstall", "install", "postinstall", "prepare"];

/// The answers for one tenant's latest trees.
#[derive(Default)]
pub struct Scans(Mutex<VecDeque<(Digest, Option<String>)>>);

impl Scans {
    pub fn known(&self, tree: Digest) -> Option<Option<String>> {
        lock(&self.0).iter().find(|(known, _)| *known == tree).map(|(_, sign)| sign.clone())
    }

    /// The first sign, in words. It blocks.
    pub fn find_sign(&self, store: &Store, tree: Digest) -> Result<Option<String>> {
        let (mut sign, mut allowance) = (None, MAX_READ_BYTES);
        let _ = visit_changes(store, Node::empty_digest(), tree, |change| {
            let Some(file) =
                change.after.filter(|item| matches!(item.kind, Kind::File | Kind::Executable))
            else {
                return Ok(ControlFlow::Continue(()));
            };
            let path = change.path.as_bytes();
            let name =
                String::from_utf8_lossy(path.rsplit(|byte| *byte == b'/').next().unwrap_or(path));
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
            sign = found.map(|what| format!("{what} ({})", escape_start(path, 200)));
            Ok(if sign.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let mut known = lock(&self.0);
        known.truncate(REMEMBERED_TREES - 1);
        known.push_front((tree, sign.clone()));
        Ok(sign)
    }
}

/// `read` gives nothing for a file that is too large.
fn judge(
    name: &str,
    file: Item,
    read: impl FnOnce() -> hotcell_store::Result<Option<Vec<u8>>>,
) -> hotcell_store::Result<Option<&'static str>> {
    let extension =
        name.rsplit_once('.').map(|(_, last)| last.to_ascii_lowercase()).unwrap_or_default();
    let (what, shows_it): (_, fn(&[u8]) -> bool) = match name {
        "setup.py" => return Ok(Some("an install script")),
        "package.json" => ("an install script", has_install_hook),
        "package-lock.json" | "npm-shrinkwrap.json" | "pnpm-lock.yaml" => {
            ("a dependency's install script", locks_an_install_script)
        }
        _ if BUILD_FILES.contains(&name)
            || SOURCES.contains(&&*extension)
            || BINARIES.contains(&&*extension)
            || name.contains(".so.") =>
        {
            return Ok(Some("native code"));
        }
        _ if file.kind == Kind::Executable => {
            ("native code", |bytes| bytes.starts_with(b"\x7fELF"))
        }
        _ => return Ok(None),
    };
    Ok(read()?.map_or(Some("a file that is too much to inspect"), |bytes| {
        shows_it(&bytes).then_some(what)
    }))
}

/// A package manager may read what this parser cannot, so that counts too.
fn has_install_hook(manifest: &[u8]) -> bool {
    let manifest = serde_json::from_slice::<serde_json::Value>(manifest);
    manifest.map_or(true, |manifest| {
        INSTALL_HOOKS.iter().any(|hook| manifest["scripts"].get(hook).is_some())
    })
}

fn locks_an_install_script(lock_file: &[u8]) -> bool {
    let text = String::from_utf8_lossy(lock_file);
    text.contains("\"hasInstallScript\"") || text.contains("requiresBuild: true")
}

#[cfg(test)]
mod tests {
    use super::*;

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
            ("package-lock.json", false, "{}", None),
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
