//! Blobs and trees in S3, one object each. As in a store, a tree is there only after all that it
//! names, so one question about a root answers for everything below it.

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
/// A larger blob is asked for before it is sent, and never held in memory.
pub(super) const SMALL_BYTES: u64 = 256 << 10;
const MAX_REMEMBERED: usize = 500_000;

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
            Ok(self.bundles_with(tenant, digest).await?.is_empty().then_some(digest))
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
                let (_held, owner) = (tenant.fetch_and_pin(&[tree], &[]).await?, tenant.clone());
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

pub trait ObjectKey {
    /// Its key in the bucket.
    fn key(self, tenant: &str) -> String;
}

impl ObjectKey for Object {
    fn key(self, tenant: &str) -> String {
        let kind = if self.is_tree { "trees" } else { "blobs" };
        format!("{}/{kind}/{}", tenant_prefix(tenant), self.digest.hex())
    }
}
