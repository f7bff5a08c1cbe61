//! Garbage collection in S3.
//!
//! A host that has seen an object in S3 may be about to publish a record that refers to it. So a
//! sweep takes the tenant's lock, and waits until each live host's heartbeat says that it has
//! published such records and has paused its uploads.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hotcell_api::{Code, Result};
use hotcell_engine::UPLOAD_TIMEOUT;
use hotcell_fleet::{Entry, KvTable, Listed};
use hotcell_records::{Durability, REMOVALS, Table};
use hotcell_store::{Digest, Node, Nodes, Store};
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Object, Tenant};
use tokio::time::timeout;

use super::fetching::broken_key;
use super::files::file_key;
use super::locks::lock_key;
use super::membership::Member;
use super::objects::{ObjectKey, each};
use super::row::{RowMetadata, key_of};
use super::usage::{Account, usage_key};
use super::{Fleet, id_of_token, tenant_prefix, token};

const SWEEP: &str = "sweep-";
const HORIZON_KEY: &str = "horizon";
/// How long tombstones are kept. A host that is away for longer rebuilds its index.
const MARK_SECONDS: u32 = 7 * 24 * 3600;
const KEYS_PER_DELETE: usize = 500;
const LEASE_TIMEOUT: Duration = Duration::from_secs(20);

/// The objects and files that a set of records refers to.
#[derive(Default)]
pub(super) struct Roots {
    objects: HashSet<Object>,
    files: HashSet<String>,
}

impl Roots {
    fn add(&mut self, about: &RowMetadata) {
        self.objects.extend(about.trees.iter().copied().map(Object::tree));
        self.objects.extend(about.blobs.iter().copied().map(Object::blob));
        self.files.extend(about.file_digests().cloned());
    }

    pub fn add_dropped(&mut self, before: &RowMetadata, after: Option<&RowMetadata>) {
        match after {
            None => self.add(before),
            Some(after) => {
                let kept: HashSet<_> = after.file_digests().collect();
                self.files.extend(before.file_digests().filter(|it| !kept.contains(it)).cloned());
            }
        }
    }
}

/// Holds off any sweep of the tenant until it is dropped.
pub struct UploadGuard {
    fleet: Arc<Fleet>,
    account: Arc<Account>,
    key: String,
}

impl Drop for UploadGuard {
    fn drop(&mut self) {
        *lock(&self.account.sharers) -= 1;
        if self.fleet.is_swept(&self.key) {
            self.fleet.announce();
        }
    }
}

fn sweep_name(tenant: &str) -> String {
    format!("{SWEEP}{tenant}")
}

/// Returns the revision up to which tombstones may have been purged.
pub(super) async fn horizon(hosts: &KvTable) -> Result<u64> {
    let value = hosts.get(HORIZON_KEY).await?.and_then(|entry| entry.value);
    Ok(value.map_or(Ok(0), |value| serde_json::from_slice(&value))?)
}

impl Fleet {
    /// Waits for any sweep of the tenant, and then holds off the next. A caller must not take a
    /// second guard while it holds one, since that can deadlock with a sweep.
    pub async fn begin_upload(self: &Arc<Self>, tenant: &str) -> Result<UploadGuard> {
        let (account, key) = (self.account(tenant), lock_key(&sweep_name(tenant)));
        let (mut changes, mut leased_at) = (self.members.changed.subscribe(), Instant::now());
        loop {
            if self.members.lease().is_some() {
                let mut sharers = lock(&account.sharers);
                if !self.is_swept(&key) {
                    *sharers += 1;
                    return Ok(UploadGuard { fleet: self.clone(), account: account.clone(), key });
                }
                leased_at = Instant::now();
            } else if self.hosts.table.is_down() || leased_at.elapsed() > LEASE_TIMEOUT {
                return Err(Code::Unavailable
                    .because("NATS is unreachable or refuses; try again when it is back"));
            }
            let _ = timeout(self.interval(), changes.changed()).await;
        }
    }

    pub(super) fn is_being_swept(&self, tenant: &str) -> bool {
        self.is_swept(&lock_key(&sweep_name(tenant)))
    }

    fn is_swept(&self, key: &str) -> bool {
        self.members.entry(key).is_some_and(|entry| self.is_held(&entry))
    }

    /// Returns the lock revisions of the sweeps whose tenants have no upload running on this host.
    pub(super) fn stillness(&self) -> Vec<u64> {
        let prefix = lock_key(SWEEP);
        let sweeps = self.members.entries_under(&prefix).into_iter();
        let is_still =
            |key: &str| *lock(&self.account(&id_of_token(&key[prefix.len()..])).sharers) == 0;
        sweeps.filter(|entry| is_still(&entry.key)).map(|entry| entry.revision).collect()
    }

    pub(super) fn note_sweep(self: &Arc<Self>, entry: &Entry) {
        let Some(tenant) = entry.key.strip_prefix(&lock_key(SWEEP)).map(id_of_token) else {
            return;
        };
        let account = self.account(&tenant);
        lock(&account.shared).clear();
        if entry.value.is_some() {
            // The sweeping host catches up after our heartbeat, so it sees all roots released so
            // far. Later ones may be missed, and are kept for the next sweep.
            if !self.is_own_lock(entry) {
                *lock(&account.released) = Roots::default();
            }
            return self.announce();
        }
        account.unreported_bytes.store(0, Relaxed);
        let Ok(engine) = self.engine() else { return };
        if let Some(tenant) = engine
            .guests
            .registry
            .with_id(&tenant)
            .filter(|_| !account.is_cache_due.swap(true, Relaxed))
        {
            tokio::spawn(async move {
                let begin = move || account.is_cache_due.store(false, Relaxed);
                if let Err(error) = engine.collector.collect_cache(&tenant, begin).await {
                    tracing::debug!(%error, "cannot collect this host's cache");
                }
            });
        }
    }

    /// Makes every host clear its cache of which objects are in S3, as a sweep does.
    pub(super) async fn have_all_forget(self: &Arc<Self>, tenant: &str) -> Result<()> {
        let key = lock_key(&sweep_name(tenant));
        lock(&self.account(tenant).shared).clear();
        if !self.is_swept(&key) {
            self.swap_host_entry(&key, None, self.members.entry(&key).map_or(0, |it| it.revision))
                .await?;
        }
        Ok(())
    }

    /// Deletes from S3 what no record refers to, except uploads of the last hour. Returns the
    /// number of objects and bytes removed.
    pub async fn sweep(self: &Arc<Self>, tenant: &Arc<Tenant>) -> Result<(u64, u64)> {
        self.publish_batch(REMOVALS).await?;
        self.publish_batch(&Table::Template.batch_of(&tenant.id)).await?;
        let held = self.lock(&sweep_name(&tenant.id)).await?;
        let lease = self.members.lease();
        self.await_stillness(held.revision).await?;
        self.rows.catch_up().await?;
        if let Some(key) = lock(&self.unreadable).iter().next() {
            return Err(Code::ObjectDamaged.because(format!(
                "this host cannot read the record {key}, so it does not sweep S3; restore that, or delete it in NATS"
            )));
        }

        let released = std::mem::take(&mut *lock(&self.account(&tenant.id).released));
        let (mut live, id) = (Roots::default(), tenant.id.clone());
        for (about,) in self.read(move |tables| tables.metadata_of(&id)).await? {
            live.add(&serde_json::from_str(&about)?);
        }
        let list =
            async |kind| self.bucket.list(&format!("{}/{kind}", tenant_prefix(&tenant.id))).await;
        let (trees, blobs, mut files, broken) =
            tokio::try_join!(list("trees"), list("blobs"), list("files"), list("broken"))?;
        let objects: Vec<_> = named(trees, true).chain(named(blobs, false)).collect();
        let is_young = |it: &Listed| it.written_at.elapsed().unwrap_or_default() < UPLOAD_TIMEOUT;
        let dropped = self.reach(tenant, released.objects).await?;
        let uploads =
            objects.iter().filter(|(object, it)| is_young(it) && !dropped.contains_key(object));
        live.objects.extend(uploads.map(|(object, _)| *object));
        let kept = self.reach(tenant, live.objects).await?;
        // An unreadable tree could refer to any object, so then no object is deleted.
        let unread = kept.iter().find(|(object, below)| object.is_tree && below.is_none());
        unread.inspect(|(tree, _)| tracing::error!(digest = %tree.digest, "a tree is lost, so no object is swept"));
        let (objects, doomed): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(|it| unread.is_some() || kept.contains_key(&it.0));

        let keys = |digests: HashSet<String>| {
            digests.iter().map(|it| file_key(&tenant.id, it)).collect::<HashSet<_>>()
        };
        let (live_files, dropped_files) = (keys(live.files), keys(released.files));
        files.retain(|it| {
            !live_files.contains(&it.key) && (!is_young(it) || dropped_files.contains(&it.key))
        });
        files.extend(
            named(broken, true)
                .filter(|it| unread.is_none() && !kept.contains_key(&it.0))
                .map(|it| it.1),
        );
        let freed = (
            doomed.len() as u64,
            doomed.iter().map(|it| &it.1).chain(&files).map(|it| it.bytes).sum(),
        );
        let mut rounds =
            self.order_of_deletion(tenant, doomed.into_iter().map(|it| it.0).collect()).await?;
        rounds.push(files.into_iter().map(|it| it.key).collect());
        for keys in rounds.iter().flat_map(|round| round.chunks(KEYS_PER_DELETE)) {
            // After a gap in its heartbeats, this host may have been declared lost, which voids its
            // lock.
            if lease.is_none() || self.members.lease() != lease {
                return Err(Code::Unavailable
                    .because("NATS was out of reach during the sweep; run `hotcell gc` again"));
            }
            self.bucket.delete(keys.to_vec()).await?;
        }
        let bytes = objects.iter().map(|(_, it)| it.bytes + Store::OBJECT_OVERHEAD_BYTES).sum();
        self.report(tenant, Some(bytes)).await.map(|()| freed)
    }

    async fn await_stillness(&self, revision: u64) -> Result<()> {
        self.hosts.reach(revision).await?;
        let (mut changes, deadline) =
            (self.members.changed.subscribe(), Instant::now() + 3 * self.timeout);
        loop {
            let is_busy = |it: &Member| it.is_alive() && !it.heartbeat.still.contains(&revision);
            match self.members.filter_map(|name, it| is_busy(it).then(|| name.to_owned())).first() {
                None => return Ok(()),
                Some(host) if Instant::now() > deadline => {
                    return Err(Code::Busy.because(format!(
                        "the records are gone, but the host {host} is still uploading, so S3 was not swept; run `hotcell gc` later"
                    )));
                }
                Some(_) => _ = timeout(self.interval(), changes.changed()).await,
            }
        }
    }

    async fn reach(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        roots: HashSet<Object>,
    ) -> Result<Reached> {
        let (mut reached, mut level) = (Reached::new(), Vec::from_iter(roots));
        while !level.is_empty() {
            level.retain(|object| {
                !reached.contains_key(object) && reached.insert(*object, None).is_none()
            });
            level.retain(|object| object.is_tree);
            let nodes = each(level.clone(), |tree| self.any_copy_of(tenant, tree.digest)).await?;
            for (tree, node) in std::mem::take(&mut level).into_iter().zip(nodes) {
                let Some(node) = node else { continue };
                let below = node.entries().values().map(Object::of);
                reached.insert(tree, Some(below.clone().filter(|object| object.is_tree).collect()));
                level.extend(below);
            }
        }
        Ok(reached)
    }

    async fn any_copy_of(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        tree: Digest,
    ) -> Result<Option<Node>> {
        let owner = tenant.clone();
        if let Some(node) = blocking(move || Ok(owner.store.node(tree).ok())).await? {
            return Ok(Some(node));
        } else if let Some(node) = self.node(tenant, tree).await? {
            return Ok(Some(node));
        }
        let Some(copy) = self.bucket.get(&broken_key(&tenant.id, tree)).await? else {
            return Ok(None);
        };
        Ok(Node::decode(&copy.whole().await?).ok().filter(|node| node.digest() == tree))
    }

    /// Groups the objects' keys into rounds, parents before children, so that an interrupted sweep
    /// leaves no incomplete tree.
    async fn order_of_deletion(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        mut doomed: HashSet<Object>,
    ) -> Result<Vec<Vec<String>>> {
        let subtrees =
            self.reach(tenant, doomed.iter().copied().filter(|it| it.is_tree).collect()).await?;
        let mut rounds = Vec::new();
        while !doomed.is_empty() {
            let named: HashSet<_> = doomed
                .iter()
                .filter_map(|it| subtrees.get(it)?.as_ref())
                .flatten()
                .copied()
                .collect();
            let has_trees = doomed.iter().any(|object| object.is_tree);
            let tops =
                doomed.extract_if(|object| object.is_tree == has_trees && !named.contains(object));
            rounds.push(tops.map(|object| object.key(&tenant.id)).collect());
        }
        Ok(rounds)
    }

    /// Removes a deleted tenant's S3 data, queue lane and usage entry, but not its records.
    pub async fn erase_tenant(self: &Arc<Self>, tenant: &str) -> Result<()> {
        let all = self.bucket.list(&tenant_prefix(tenant)).await?;
        self.bucket.delete(all.into_iter().map(|it| it.key).collect()).await?;
        self.queue.remove_lane(&token(tenant)).await?;
        if let Some(usage) = self.members.entry(&usage_key(tenant)).filter(|it| it.value.is_some())
        {
            self.swap_host_entry(&usage.key, None, usage.revision).await?;
        }
        Ok(())
    }

    /// Purges old tombstones, which tell returning hosts of deletions. Every host purges its index,
    /// and the leader purges NATS too.
    pub async fn forget_old_marks(&self) -> Result<()> {
        let mut reached = horizon(&self.hosts.table).await?;
        if self.members.is_leader() {
            let marks = self.read(|tables| tables.old_marks(MARK_SECONDS)).await?;
            let last = self.read(|tables| tables.mirrored()).await?.unwrap_or(0).cast_signed();
            // Hosts catch up by waiting for the last revision, so that entry must stay.
            let marks: Vec<_> = marks.into_iter().filter(|mark| mark.2 < last).collect();
            reached = marks.iter().map(|mark| mark.2.cast_unsigned()).fold(reached, u64::max);
            self.hosts.table.put(HORIZON_KEY, reached.to_string().into()).await?;
            for (table, id, revision) in marks {
                let Some(kind) = Table::of_table(&table) else { continue };
                self.rows.table.forget(&key_of(kind, &id), revision.cast_unsigned()).await?;
            }
        }
        self.records
            .write(Durability::DaemonCrash, move |tables| tables.forget_marks(reached))
            .await
    }
}

/// The objects reachable from some roots. Each readable tree maps to its subtrees.
type Reached = HashMap<Object, Option<Vec<Object>>>;

fn named(listed: Vec<Listed>, is_tree: bool) -> impl Iterator<Item = (Object, Listed)> {
    listed.into_iter().filter_map(move |it| {
        let digest = format!("blake3:{}", it.key.rsplit('/').next()?).parse().ok()?;
        Some((Object { digest, is_tree }, it))
    })
}
