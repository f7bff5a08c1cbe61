//! Derives a cache's key from the files of a tree that declare or lock its dependencies.

use std::ops::ControlFlow;

use hotcell_api::Result;
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Node, Nodes, visit_changes};

/// Lock files, manifests, and the settings of package managers and toolchains.
const NAMES: &str = ".node-version .npmrc .nvmrc .pnpmfile.cjs .python-version .ruby-version \
    .tool-versions .yarnrc .yarnrc.yml Cargo.toml Directory.Build.props Directory.Packages.props \
    Gemfile Package.resolved Package.swift Pipfile Podfile bun.lockb bunfig.toml cabal.project \
    composer.json conanfile.py conanfile.txt deno.json deno.jsonc deps.edn environment.yaml \
    environment.yml go.mod go.sum go.work gradle-wrapper.properties gradle.properties mix.exs \
    npm-shrinkwrap.json package-lock.json package.json package.json5 package.yaml packages.config \
    packages.lock.json pixi.toml pnpm-lock.yaml pnpm-workspace.yaml pom.xml project.clj \
    pubspec.yaml pylock.toml pyproject.toml rebar.config rust-toolchain rust-toolchain.toml \
    setup.cfg setup.py stack.yaml tox.ini uv.toml vcpkg.json";
const ENDINGS: &str = ".cabal .csproj .fsproj .gemspec .gradle .gradle.kts .lock .lockfile .sbt \
    .vbproj .versions.toml";

/// Where package managers keep downloads, by content or by exact version, and compilers their outputs,
/// by a hash of the inputs. What a tool does not ask for is never used, so another tree's is harmless.
const SELF_CHECKING: &str = ".bun/install/cache .cache/ccache .cache/composer .cache/go-build \
    .cache/pip .cache/uv .cache/yarn .cargo/registry .ccache .npm .npm/_cacache .pnpm-store \
    .yarn/berry/cache go/pkg/mod pnpm/store";

/// Whether a cache at `path` gives right results for any tree. One of installed packages does not.
pub fn suits_any_tree(path: &str) -> bool {
    SELF_CHECKING.split_whitespace().any(|ending| std::path::Path::new(path).ends_with(ending))
}

/// Hashes the paths and contents of the tree's dependency files, at any depth.
pub fn dependency_digest(nodes: &impl Nodes, tree: Digest) -> Result<String> {
    let (names, endings) = (words(NAMES), words(ENDINGS));
    let mut hasher = blake3::Hasher::new();
    let _ = visit_changes(nodes, Node::empty_digest(), tree, |change| {
        let name = change.path.name();
        let counts = names.binary_search(&name).is_ok()
            || endings.iter().any(|ending| name.ends_with(ending))
            || is_for_pip(&change.path)
            || is_patch_of_a_package(&change.path);
        if let Some(item) = change.after.filter(|_| counts) {
            hasher.update(change.path.as_bytes()).update(&[0]).update(item.digest.hex().as_bytes());
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(hasher.finalize().to_string())
}

fn words(list: &str) -> Vec<&[u8]> {
    let mut words: Vec<_> = list.split_whitespace().map(str::as_bytes).collect();
    words.sort_unstable();
    words
}

/// Matches pip's files, such as `dev-requirements.txt` and `requirements/test.in`.
fn is_for_pip(path: &TreePath) -> bool {
    (path.name().ends_with(b".txt") || path.name().ends_with(b".in")) && {
        let text = String::from_utf8_lossy(path.as_bytes());
        text.contains("requirements") || text.contains("constraints")
    }
}

/// Matches the dependency patches of patch-package, pnpm, Yarn and Bun.
fn is_patch_of_a_package(path: &TreePath) -> bool {
    path.name().ends_with(b".patch") && path.parent_names().any(|name| name == b"patches")
}

#[cfg(test)]
mod tests {
    use hotcell_store::{Item, Kind, MemoryNodes, TreeBuilder};

    use super::*;

    fn key(path: &str, content: &str) -> String {
        let (nothing, mut nodes) = (MemoryNodes::default(), MemoryNodes::default());
        let mut tree = TreeBuilder::new(&nothing, Node::empty_digest());
        let item = Item { kind: Kind::File, size: 1, digest: Digest::of_blob(content.as_bytes()) };
        tree.insert(&TreePath::new(path).unwrap(), item).unwrap();
        let root = tree.finish(|node| Ok(nodes.insert(node))).unwrap();
        dependency_digest(&nodes, root).unwrap()
    }

    #[test]
    fn manifests_and_lock_files_change_the_key_and_sources_do_not() {
        for path in [
            "package.json",
            "web/package.json",
            "yarn.lock",
            "pyproject.toml",
            "dev-requirements.txt",
            "requirements/test.in",
            "Cargo.toml",
            "go.mod",
            "app/build.gradle.kts",
            "patches/left-pad+1.0.0.patch",
        ] {
            assert_ne!(key(path, "1"), key(path, "2"), "{path}");
        }
        for path in ["index.js", "notes.txt", "data.json", "fix.patch"] {
            assert_eq!(key(path, "1"), key(path, "2"), "{path}");
        }
    }
}
