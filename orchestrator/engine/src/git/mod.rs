//! All that needs git runs in a helper guest: fetching a URL, merging commits and making a bundle.
//! The daemon only lays out stored trees for the helper, and picks from the tree that it leaves.

mod bundle;
mod fetch;
mod merge;

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use hotcell_api::{Code, Result};
use hotcell_protocol::TreePath;
use hotcell_store::{Change, Digest, Item, Kind, Node, Nodes, Store, TreeBuilder, diff, lookup};
use hotcell_tenant::{GcPin, Tenant, WorkClass};

pub use self::bundle::{Bundle, BundleSource, make_bundle};
pub use self::fetch::fetch_repository;
pub(crate) use self::merge::merge_upstream;

/// Stores `base` with each of the `parts` in it.
async fn compose(
    tenant: &Arc<Tenant>,
    base: Digest,
    parts: impl FnOnce(&Store) -> Result<Vec<(&'static str, Item)>> + Send + 'static,
) -> Result<(Digest, GcPin)> {
    let written = tenant.pin_new_objects();
    let composed = tenant.compute(WorkClass::Long, move |Tenant { store, .. }| {
        let (mut tree, parts, mut batch) =
            (TreeBuilder::new(store, base), parts(store)?, store.batch());
        for (name, part) in parts {
            tree.insert(&path(name)?, part)?;
        }
        let tree = tree.finish(|node| batch.put_node(node))?;
        batch.commit()?;
        Ok(tree)
    });
    Ok((composed.await?, written))
}

/// Stores `tree` without the entries of its directory `inside` that `is_unwanted`.
fn without(
    store: &Store,
    (tree, inside): (Digest, Option<&str>),
    is_unwanted: impl Fn(&[u8], &Item) -> bool,
) -> Result<Item> {
    let inside = inside.map(path).transpose()?;
    let directory =
        inside.as_ref().map_or(Ok(Some(Item::directory(tree))), |it| lookup(store, tree, it))?;
    let directory =
        directory.filter(Item::is_directory).map_or(Node::empty_digest(), |it| it.digest);
    let (mut rest, mut batch) = (TreeBuilder::new(store, tree), store.batch());
    for (name, _) in
        store.node(directory)?.entries().iter().filter(|(name, item)| is_unwanted(name, item))
    {
        rest.remove(&TreePath::child(inside.as_ref(), name).map_err(hotcell_store::Error::from)?)?;
    }
    let rest = rest.finish(|node| batch.put_node(node))?;
    batch.commit()?;
    Ok(Item::directory(rest))
}

/// Stores paths as git's `-z` writes them.
fn store_paths(store: &Store, paths: impl Iterator<Item = Vec<u8>>) -> Result<Item> {
    let (bytes, mut batch) =
        (Vec::from_iter(paths.flat_map(|path| path.into_iter().chain([0]))), store.batch());
    let size = bytes.len() as u64;
    let digest = batch.put_blob(bytes.as_slice(), size)?;
    batch.commit()?;
    Ok(Item { kind: Kind::File, size, digest })
}

/// Reads the first of the paths that a helper has written in that way.
fn read_paths(store: &Store, workspace: Digest, name: &str) -> Result<Vec<TreePath>> {
    const MAX_BYTES: u64 = 1 << 20;
    let mut bytes = Vec::new();
    store
        .blob(output(store, workspace, name, false)?.digest)?
        .1
        .take(MAX_BYTES)
        .read_to_end(&mut bytes)?;
    let paths =
        bytes.split_inclusive(|byte| *byte == 0).filter_map(|path| path.strip_suffix(b"\0"));
    Ok(paths.filter_map(|path| TreePath::new(path).ok()).collect())
}

/// Each file and symlink that differs between two trees, as it is in each.
type FileChanges = BTreeMap<TreePath, [Option<Item>; 2]>;

fn file_changes(store: &Store, before: Digest, after: Digest) -> Result<FileChanges> {
    let files = |change: Change| {
        let sides = [change.before, change.after].map(|side| side.filter(|it| !it.is_directory()));
        (sides != [None; 2]).then_some((change.path, sides))
    };
    Ok(diff(store, before, after)?.into_iter().filter_map(files).collect())
}

/// Finds what a helper must have left.
fn output(store: &Store, workspace: Digest, name: &str, is_directory: bool) -> Result<Item> {
    let found =
        lookup(store, workspace, &path(name)?)?.filter(|it| it.is_directory() == is_directory);
    found.ok_or_else(|| {
        Code::GuestFailed.because(format!("the guest that ran git has left no {name}"))
    })
}

fn path(text: &str) -> Result<TreePath> {
    Ok(TreePath::new(text).map_err(hotcell_store::Error::from)?)
}
