//! Uploads blobs and trees to S3, one object each. A tree is uploaded only after everything below
//! it, so the presence of a root proves that the whole tree is there.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};
use hotcell_api::Result;
use hotcell_store::{Digest, Node, Nodes, Store};
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Object, Tenant};

use super::{Fleet, tenant_prefix};

pub(super) const AT_ONCE: usize = 32;
/// A larger blob is checked for in S3 before it is uploaded, and is never held in memory.
pub(super) const SMALL_BYTES: u64 = 256 << 10;
const MAX_REMEMBERED: usize = 500_000;

/// An object that may have to be sent.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub object: Object,
    /// The object's size, or 0 if that is unknown.
    pub bytes: u64,
    /// The tree at the same path in the base, which S3 already has.
    counterpart: Option<Digest>,
    /// Whether to upload the object without first checking S3 for it.
    is_likely_new: bool,
}

impl Candidate {
    pub fn new(object: Object, base: Option<Digest>) -> Self {
        Self { object, bytes: 0, counterpart: base, is_likely_new: base.is_some() }
    }
}

/// Runs `work` on [`AT_ONCE`] items at a time, and returns the results in order.
pub(super) async fn each<T, U, F>(items: Vec<T>, work: impl FnMut(T) -> F) -> Result<Vec<U>>
where
    F: Future<Output = Result<U>>,
{
    let all: Vec<_> = items.into_iter().map(work).collect();
    stream::iter(all).buffered(AT_ONCE).try_collect().await
}

impl Fleet {
    /// Returns the digests that S3 does not have as objects of their own.
    pub async fn missing(&self, tenant: &Tenant, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let ask = |digest| async move {
            let is_there = self.has(tenant, Object::blob(digest)).await?
                || self.has(tenant, Object::tree(digest)).await?;
            Ok((!is_there).then_some(digest))
        };
        Ok(each(digests, ask).await?.into_iter().flatten().collect())
    }

    /// Returns the digests that S3 has neither as objects of their own nor in a bundle.
    pub async fn lost(&self, tenant: &Tenant, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        let ask = |digest| async move {
            Ok(self.bundles_with(tenant, digest).await?.is_empty().then_some(digest))
        };
        self.missing(tenant, each(digests, ask).await?.into_iter().flatten().collect()).await
    }

    /// Ensures that S3 has the input trees of new work, bypassing the cache of known objects.
    /// Uploads a tree that only a bundle or this host has. The caller holds an upload guard.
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
                let (_held, owner) = (tenant.fetch_and_pin(&[tree], &[]).await?, tenant.clone());
                blocking(move || owner.require_sound_tree(field, tree)).await?;
                self.share(tenant, vec![object], None).await?;
            }
        }
        Ok(())
    }

    /// Uploads what S3 lacks of `roots`, skipping what they share with `base`. The caller holds an
    /// upload guard.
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

    /// Uploads the objects of a client's pack. They were reported missing, so S3 is not asked
    /// again.
    pub async fn share_upload(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        objects: HashSet<Object>,
    ) -> Result<()> {
        let _uploading = self.begin_upload(&tenant.id).await?;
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
        // The sweeping host may delete the object, and die before it tells us to clear this cache.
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

/// Adds to `below` the entries of a tree that differ from its counterpart in the base. Returns the
/// tree's height, or 0 for a blob.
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

pub trait ObjectKey {
    /// The object's key in the bucket.
    fn key(self, tenant: &str) -> String;
}

impl ObjectKey for Object {
    fn key(self, tenant: &str) -> String {
        let kind = if self.is_tree { "trees" } else { "blobs" };
        format!("{}/{kind}/{}", tenant_prefix(tenant), self.digest.hex())
    }
}
