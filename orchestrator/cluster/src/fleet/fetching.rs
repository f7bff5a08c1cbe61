//! Fetches objects from S3 into this host's store, and checks each against its digest.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hotcell_api::{Code, Error, Result};
use hotcell_store::{Batch, Digest, Node};
use hotcell_sync::blocking;
use hotcell_tenant::{Object, Tenant};

use super::objects::{ObjectKey, SMALL_BYTES, each};
use super::{Fleet, tenant_prefix};

const BLOBS_PER_BATCH: usize = 256;
const MAX_NODE_BYTES: u64 = 1 << 30;

/// The S3 key under which a tree is set aside when an object below it is lost.
pub(super) fn broken_key(tenant: &str, tree: Digest) -> String {
    format!("{}/broken/{}", tenant_prefix(tenant), tree.hex())
}

impl Fleet {
    /// Fetches `roots` and all objects below them that the tenant's store lacks. A root that S3
    /// lacks too is skipped.
    pub async fn fetch(self: &Arc<Self>, tenant: &Arc<Tenant>, roots: Vec<Object>) -> Result<()> {
        let roots = lacking(tenant, roots).await?;
        let Some(first) = roots.first() else { return Ok(()) };
        let _turn = self.locks.lock(&first.key(&tenant.id)).await;
        let mut holds = vec![tenant.pin_new_objects()];
        let (mut nodes, mut blobs, mut absent) = (HashMap::new(), Vec::new(), HashSet::new());
        let (mut level, mut seen) = (roots.clone(), HashSet::new());
        while !level.is_empty() {
            level.retain(|object| seen.insert(*object));
            // Each level is pinned, since a root that is not stored yet keeps nothing from GC.
            holds.push(
                tenant.pin_after_gc(level.iter().map(|object| object.digest).collect()).await,
            );
            let (trees, more): (Vec<_>, Vec<_>) =
                lacking(tenant, level).await?.into_iter().partition(|it| it.is_tree);
            blobs.extend(more);
            level = Vec::new();
            for (tree, node) in
                trees.clone().into_iter().zip(each(trees, |it| self.node(tenant, it.digest)).await?)
            {
                match node {
                    Some(node) => {
                        level.extend(node.entries().values().map(Object::of));
                        nodes.insert(tree.digest, node);
                    }
                    None => _ = absent.insert(tree.digest),
                }
            }
        }
        for group in blobs.chunks(BLOBS_PER_BATCH) {
            absent.extend(self.fetch_blobs(tenant, group.to_vec()).await?);
        }
        let owner = tenant.clone();
        let broken = blocking(move || {
            let mut filling =
                Filling { batch: owner.store.batch(), nodes, absent, broken: Vec::new() };
            roots.iter().try_for_each(|root| filling.add(root.digest))?;
            filling.batch.commit()?;
            Ok(filling.broken)
        });
        self.set_aside(tenant, broken.await?).await
    }

    /// Fetches blobs, and returns the digests of those that are absent or damaged in S3.
    async fn fetch_blobs(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        blobs: Vec<Object>,
    ) -> Result<Vec<Digest>> {
        let disk = &self.engine()?.host.disk;
        let get = |blob: Object| async move {
            if let Some(content) = self.object_from_bundle(tenant, blob.digest).await? {
                return Ok(Ok(Some(content)));
            }
            let Some(download) = self.bucket.get(&blob.key(&tenant.id)).await? else {
                return Ok(Err(blob.digest));
            };
            let (bytes, owner) = (download.bytes, tenant.clone());
            let (digest, small) = if bytes <= SMALL_BYTES {
                let content = download.whole().await?;
                (Digest::of_blob(&content), Some(content))
            } else {
                disk.require_room(bytes)?;
                let reader = download.reader();
                let store = move || {
                    let mut batch = owner.store.batch();
                    let digest = batch.put_blob(reader, bytes)?;
                    Ok(batch.commit().map(|()| digest)?)
                };
                (blocking(store).await?, None)
            };
            if digest != blob.digest {
                self.discard(tenant, blob).await?;
                return Ok(Err(blob.digest));
            }
            Ok(Ok(small))
        };
        let (fetched, owner) = (each(blobs, get).await?, tenant.clone());
        blocking(move || {
            let mut batch = owner.store.batch();
            for content in fetched.iter().flatten().flatten() {
                batch.put_blob(content.as_slice(), content.len() as u64)?;
            }
            batch.commit()?;
            Ok(fetched.into_iter().filter_map(Result::err).collect())
        })
        .await
    }

    /// Reads a tree node from S3. Returns `None` if it is absent or damaged.
    pub(super) async fn node(
        self: &Arc<Self>,
        tenant: &Tenant,
        digest: Digest,
    ) -> Result<Option<Node>> {
        if let Some(encoding) = self.object_from_bundle(tenant, digest).await? {
            return Ok(Node::decode(&encoding).ok().filter(|node| node.digest() == digest));
        }
        let Some(download) = self.bucket.get(&Object::tree(digest).key(&tenant.id)).await? else {
            return Ok(None);
        };
        let encoding =
            if download.bytes <= MAX_NODE_BYTES { download.whole().await? } else { Vec::new() };
        let node = Node::decode(&encoding).ok().filter(|node| node.digest() == digest);
        if node.is_none() {
            self.discard(tenant, Object::tree(digest)).await?;
        }
        Ok(node)
    }

    /// Deletes a damaged object from S3, so that the next upload of it replaces it.
    async fn discard(self: &Arc<Self>, tenant: &Tenant, object: Object) -> Result<()> {
        tracing::error!(tenant = tenant.name, digest = %object.digest, "an object in S3 is damaged");
        self.bucket.delete(vec![object.key(&tenant.id)]).await?;
        self.have_all_forget(&tenant.id).await
    }

    /// Moves trees with lost objects out of `trees/`, so that nobody takes them for complete. The
    /// copies let a sweep still find their other entries. Fails if there was any such tree.
    async fn set_aside(self: &Arc<Self>, tenant: &Tenant, broken: Vec<Node>) -> Result<()> {
        let Some(top) = broken.last().map(Node::digest) else { return Ok(()) };
        for node in broken.iter().rev() {
            let copy = broken_key(&tenant.id, node.digest());
            self.bucket.put(&copy, node.encode().into()).await?;
            self.bucket.delete(vec![Object::tree(node.digest()).key(&tenant.id)]).await?;
        }
        self.have_all_forget(&tenant.id).await?;
        Err(Code::ObjectsMissing
            .because(format!("part of the tree {top} is damaged in S3; upload it again")))
    }
}

/// Returns the objects that the tenant's store lacks or has marked as damaged.
async fn lacking(tenant: &Arc<Tenant>, mut objects: Vec<Object>) -> Result<Vec<Object>> {
    let tenant = tenant.clone();
    blocking(move || {
        let digests: Vec<_> = objects.iter().map(|object| object.digest).collect();
        let missing: HashSet<_> = tenant.store.missing(&digests)?.into_iter().collect();
        objects.retain(|object| missing.contains(&object.digest));
        Ok(objects)
    })
    .await
}

/// Stores fetched tree nodes, children first.
struct Filling<'a> {
    batch: Batch<'a>,
    nodes: HashMap<Digest, Node>,
    absent: HashSet<Digest>,
    /// The trees that have an absent object below them, deepest first.
    broken: Vec<Node>,
}

impl Filling<'_> {
    fn add(&mut self, digest: Digest) -> Result<(), Error> {
        let Some(node) = self.nodes.remove(&digest) else { return Ok(()) };
        node.entries().values().try_for_each(|item| self.add(item.digest))?;
        if node.entries().values().any(|item| self.absent.contains(&item.digest)) {
            self.absent.insert(digest);
            self.broken.push(node);
        } else {
            self.batch.put_node(node)?;
        }
        Ok(())
    }
}
