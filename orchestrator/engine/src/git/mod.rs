//! All that needs git runs in a helper guest: fetching a URL, merging commits and making a bundle.
//! The daemon only lays out stored trees for the helper, and picks from the tree that it leaves.

mod bundle;
mod fetch;
mod merge;

use std::sync::Arc;

use hotcell_api::{Code, Result};
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Node, Nodes, Store, TreeBuilder, lookup};
use hotcell_tenant::{GcPin, Tenant, WorkClass};

pub use self::bundle::{BundleSource, make_bundle};
pub use self::fetch::fetch_repository;
pub(crate) use self::merge::{GitChanges, merge_upstream};

/// Stores `base` with each of the `parts` as a directory in it.
async fn compose(
    tenant: &Arc<Tenant>,
    base: Digest,
    parts: impl FnOnce(&Store) -> Result<Vec<(&'static str, Digest)>> + Send + 'static,
) -> Result<(Digest, GcPin)> {
    let written = tenant.pin_new_objects();
    let composed = tenant.compute(WorkClass::Long, move |Tenant { store, .. }| {
        let (mut tree, parts, mut batch) =
            (TreeBuilder::new(store, base), parts(store)?, store.batch());
        for (name, part) in parts {
            tree.insert(&path(name)?, Item::directory(part))?;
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
) -> Result<Digest> {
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
    Ok(rest)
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
