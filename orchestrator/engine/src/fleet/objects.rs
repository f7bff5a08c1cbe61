//! Blobs and trees in S3, one object each. As in a store, a tree is there only after all that it
//! names, so one question about a root answers for everything below it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};
use hotcell_store::{Batch, Digest, Item, Node, Nodes, Store};

use super::{Fleet, tenant_prefix};
use crate::{Code, Error, Result, Tenant, blocking, lock};

pub(super) const AT_ONCE: usize = 32;
/// A larger blob is asked for before it is sent, and never held in memory.
const SMALL_BYTES: u64 = 256 << 10;
const BLOBS_PER_BATCH: usize = 256;
const MAX_NODE_BYTES: u64 = 1 << 30;
const MAX_REMEMBERED: usize = 500_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Object {
    pub digest: Digest,
    pub is_tree: bool,
}

impl Object {
    pub fn tree(digest: Digest) -> Self {
        Self { digest, is_tree: true }
    }

    pub fn blob(digest: Digest) -> Self {
        Self { digest, is_tree: false }
    }

    pub fn of(item: &Item) -> Self {
        Self { digest: item.digest, is_tree: item.is_directory() }
    }

    pub(super) fn key(self, tenant: &str) -> String {
        let kind = if self.is_tree { "trees" } else { "blobs" };
        format!("{}/{kind}/{}", tenant_prefix(tenant), self.digest.hex())
    }
}

/// Where a tree is kept that names a lost object.
pub(super) fn broken_key(tenant: &str, tree: Digest) -> String {
    format!("{}/broken/{}", tenant_prefix(tenant), tree.hex())
}

/// An object that may have to be sent.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub object: Object,
    /// As far as that is known.
    pub bytes: u64,
    /// The tree that stands in its place in the base, which S3 has.
    counterpart: Option<Digest>,
    /// To ask would cost as much as to send it.
    is_likely_new: bool,
}

impl Candidate {
    pub fn new(object: Object, base: Option<Digest>) -> Self {
        Self { object, bytes: 0, counterpart: base, is_likely_new: base.is_some() }
    }
}

/// Runs [`AT_ONCE`] at a time, and keeps the order.
pub(super) async fn each<T, U, F>(items: Vec<T>, work: impl FnMut(T) -> F) -> Result<Vec<U>>
where
    F: Future<Output = Result<U>>,
{
    let all: Vec<_> = items.into_iter().map(work).collect();
    stream::iter(all).buffered(AT_ONCE).try_collect().await
}

impl Fleet {
    /// Those of `digests` that S3 lacks.
    pub async fn missing(&self, tenant: &Tenant, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let ask = |digest| async move {
            let is_there = self.has(tenant, Object::blob(digest)).await?
                || self.has(tenant, Object::tree(digest)).await?;
            Ok((!is_there).then_some(digest))
        };
        Ok(each(digests, ask).await?.into_iter().flatten().collect())
    }

    /// The same, less those that are in parcels.
    pub async fn lost(&self, tenant: &Tenant, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let ask = |digest| async move {
            Ok(self.parcels_with(tenant, digest).await?.is_empty().then_some(digest))
        };
        self.missing(tenant, each(digests, ask).await?.into_iter().flatten().collect()).await
    }

    /// For new work: it asks S3 whatever is remembered, and sends a tree that only a parcel or this
    /// host has.
    /// The caller is a sharer.
    pub async fn require_trees(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        trees: Vec<Digest>,
    ) -> Result<()> {
        let trees: Vec<_> =
            trees.into_iter().filter(|tree| *tree != Node::empty_digest()).collect();
        if trees.is_empty() {
            return self.require_bucket().await;
        }
        for (field, tree) in ["base", "git_dir"].into_iter().zip(trees) {
            let object = Object::tree(tree);
            if !self.bucket.has(&object.key(&tenant.id)).await? {
                if self.remembers(tenant, tree) {
                    lock(&self.account(&tenant.id).shared).clear();
                }
                let (_held, owner) = (tenant.gather(&[tree], &[]).await?, tenant.clone());
                blocking(move || owner.require_sound_tree(field, tree)).await?;
                self.share(tenant, vec![object], None).await?;
            }
        }
        Ok(())
    }

    /// Sends what S3 lacks of `roots`. A `base` that they differ little from saves the questions.
    /// The caller is a sharer.
    pub async fn share(
        &self,
        tenant: &Arc<Tenant>,
        roots: Vec<Object>,
        base: Option<Digest>,
    ) -> Result<()> {
        let roots = roots.into_iter().filter(|root| Some(root.digest) != base);
        let candidate = |object| Candidate::new(object, base);
        self.send_down_from(tenant, roots.map(candidate).collect(), base.is_some()).await
    }

    /// For the objects of a pack, which a client sends because they are missing.
    pub async fn share_upload(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        objects: HashSet<Object>,
    ) -> Result<()> {
        let _sharing = self.sharing(&tenant.id).await?;
        let candidate = |object| Candidate { is_likely_new: true, ..Candidate::new(object, None) };
        self.send_down_from(tenant, objects.into_iter().map(candidate).collect(), false).await?;
        self.report(tenant, None).await
    }

    async fn send_down_from(
        &self,
        tenant: &Arc<Tenant>,
        mut level: Vec<Candidate>,
        has_base: bool,
    ) -> Result<()> {
        let (mut seen, mut by_height) = (HashSet::new(), BTreeMap::<u64, Vec<Object>>::new());
        loop {
            level.retain(|it| !self.remembers(tenant, it.object.digest) && seen.insert(it.object));
            if level.is_empty() {
                break;
            }
            let ask = |it: Candidate| async move {
                Ok((it.is_likely_new || !self.has(tenant, it.object).await?).then_some(it))
            };
            let (absent, owner) = (each(level, ask).await?, tenant.clone());
            (level, by_height) = blocking(move || {
                let mut below = Vec::new();
                for candidate in absent.into_iter().flatten() {
                    let height = look_below(&owner.store, candidate, has_base, &mut below)?;
                    by_height.entry(height).or_default().push(candidate.object);
                }
                Ok((below, by_height))
            })
            .await?;
        }
        for objects in by_height.into_values() {
            each(objects, |object| self.put(tenant, object)).await?;
        }
        Ok(())
    }

    async fn put(&self, tenant: &Arc<Tenant>, object: Object) -> Result<()> {
        let owner = tenant.clone();
        let (bytes, content) = blocking(move || match object {
            Object { digest, is_tree: false } => Ok(owner.store.blob(digest)?),
            Object { digest, is_tree: true } => {
                let encoding = owner.store.node(digest)?.encode();
                Ok((encoding.len() as u64, Box::new(std::io::Cursor::new(encoding))))
            }
        })
        .await?;
        self.bucket.put_from(&object.key(&tenant.id), content, bytes).await?;
        self.account(&tenant.id)
            .unreported_bytes
            .fetch_add(bytes + Store::OBJECT_OVERHEAD_BYTES, Relaxed);
        self.remember(tenant, object.digest);
        Ok(())
    }

    /// Brings into the tenant's store what that lacks of `roots`. One that S3 lacks too is left out.
    pub async fn fetch(self: &Arc<Self>, tenant: &Arc<Tenant>, roots: Vec<Object>) -> Result<()> {
        let roots = lacking(tenant, roots).await?;
        let Some(first) = roots.first() else { return Ok(()) };
        let _turn = self.turns.take(&first.key(&tenant.id)).await;
        let mut holds = vec![tenant.hold_writes()];
        let (mut nodes, mut blobs, mut absent) = (HashMap::new(), Vec::new(), HashSet::new());
        let (mut level, mut seen) = (roots.clone(), HashSet::new());
        while !level.is_empty() {
            level.retain(|object| seen.insert(*object));
            // A root that is not here yet protects nothing of what is.
            holds.push(tenant.take_hold(level.iter().map(|object| object.digest).collect()).await);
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

    /// Returns those that are absent or damaged.
    async fn fetch_blobs(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        blobs: Vec<Object>,
    ) -> Result<Vec<Digest>> {
        let disk = &self.engine()?.disk;
        let get = |blob: Object| async move {
            if let Some(content) = self.object_from_parcel(tenant, blob.digest).await? {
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

    /// `None` if it is absent or damaged.
    pub(super) async fn node(
        self: &Arc<Self>,
        tenant: &Tenant,
        digest: Digest,
    ) -> Result<Option<Node>> {
        if let Some(encoding) = self.object_from_parcel(tenant, digest).await? {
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

    /// So that the next upload, or a host that has it, puts it right.
    async fn discard(self: &Arc<Self>, tenant: &Tenant, object: Object) -> Result<()> {
        tracing::error!(tenant = tenant.name, digest = %object.digest, "an object in S3 is damaged");
        self.bucket.delete(vec![object.key(&tenant.id)]).await?;
        self.have_all_forget(&tenant.id).await
    }

    /// Trees that name what is lost must not pass for whole. A copy keeps their other entries known.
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

    async fn has(&self, tenant: &Tenant, object: Object) -> Result<bool> {
        let is_there = self.remembers(tenant, object.digest)
            || self.bucket.has(&object.key(&tenant.id)).await?;
        if is_there {
            self.remember(tenant, object.digest);
        }
        Ok(is_there)
    }

    fn remembers(&self, tenant: &Tenant, digest: Digest) -> bool {
        digest == Node::empty_digest() || lock(&self.account(&tenant.id).shared).contains(&digest)
    }

    fn remember(&self, tenant: &Tenant, digest: Digest) {
        // Its sweeper may take it, and die before it has us forget.
        if self.is_being_swept(&tenant.id) {
            return;
        }
        let account = self.account(&tenant.id);
        let mut shared = lock(&account.shared);
        if shared.len() >= MAX_REMEMBERED {
            shared.clear();
        }
        shared.insert(digest);
    }
}

/// Those that the tenant's store lacks, or has found damaged.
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

/// Adds the entries in which it differs from its counterpart, and returns its height.
pub(super) fn look_below(
    store: &Store,
    candidate: Candidate,
    has_base: bool,
    below: &mut Vec<Candidate>,
) -> Result<u64> {
    let Candidate { object: Object { digest, is_tree: true }, counterpart, .. } = candidate else {
        return Ok(0);
    };
    let earlier = counterpart.and_then(|tree| store.node(tree).ok()).unwrap_or_default();
    for (name, item) in store.node(digest)?.entries() {
        let before = earlier.entries().get(name);
        if before.is_none_or(|before| before.digest != item.digest) {
            below.push(Candidate {
                object: Object::of(item),
                bytes: item.size,
                counterpart: before.filter(|it| it.is_directory()).map(|it| it.digest),
                is_likely_new: has_base && item.size <= SMALL_BYTES,
            });
        }
    }
    Ok(store.totals(digest)?.depth + 1)
}

/// Stores fetched nodes, each after what it names.
struct Filling<'a> {
    batch: Batch<'a>,
    nodes: HashMap<Digest, Node>,
    absent: HashSet<Digest>,
    /// Those above what is absent, the deepest first.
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
