//! The read-only drives that show a tree to a guest: a base, and perhaps a small delta on top.
//!
//! A tree that is close to a cached one reuses that one's base. A VM can read its block devices
//! directly, so every file that is not in its tree is first removed from the base. A container has
//! no device: the host mounts the drives, and the delta hides those files.

mod cache;
mod cache_key;
mod caches;
mod delta;
mod mapped;
mod times;
mod volumes;

use std::io::Write;
use std::sync::Arc;

use bytesize::ByteSize;
use hotcell_api::{Code, Profile, Result};
use hotcell_runtime::drive::{Drive, Image, ImageEntries, ImageEntry, ImageSource};
use hotcell_runtime::{Runtime, fingerprint};
use hotcell_store::{Digest, Item, Kind, Nodes, Store};
use hotcell_sync::blocking;
use hotcell_tenant::Tenant;

use self::cache::{DriveCache, DriveContent, Pin, Requester};
use self::caches::FoundCaches;
pub use self::caches::UNUSED_LIFE;
use self::delta::{Base, Delta, USUAL_COST};
use self::mapped::MappedFiles;
use self::times::Times;
use crate::plan::Plan;
use crate::pool::Pools;
use crate::resources::HostResources;
use crate::template::Catalog;

/// A copy of a drive is about this many times cheaper than writing one from the store.
const COPY_SPEEDUP: u64 = 4;

/// The drives for one guest. They stay cached, and charged to the tenant, until this is dropped.
pub struct Layers {
    pub repository: Drive,
    pub delta: Option<Drive>,
    pub caches: FoundCaches,
    /// The space that the workspace drive needs for memory-mapped files, which are copied up in
    /// advance.
    mapped_bytes: u64,
    _pins: Vec<Pin>,
}

/// A request for the drives of one tree.
struct Wanted {
    requester: Requester,
    tree: Digest,
    git_dir: Option<Digest>,
    times: Times,
    owner: (u32, u32),
}

/// Gives guests the drives of their trees and caches.
pub struct DriveProvider {
    runtime: Arc<Runtime>,
    catalog: Arc<Catalog>,
    pools: Arc<Pools>,
    cache: DriveCache,
}

impl DriveProvider {
    pub(crate) fn new(
        host: &HostResources,
        catalog: &Arc<Catalog>,
        pools: &Arc<Pools>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            runtime: host.runtime.clone(),
            catalog: catalog.clone(),
            pools: pools.clone(),
            cache: DriveCache::open(
                &host.home.cache(),
                host.config.drives.cache_size,
                host.disk.clone(),
            )?,
        }))
    }

    /// Evicts idle drives until the cache is within its limits.
    pub fn trim(&self) {
        self.cache.trim();
    }

    /// Removes the idle drives of trees that the tenant no longer has, and the warm VMs that have
    /// mounted them. Returns the bytes freed.
    pub fn forget_lost_trees(&self, tenant: &Tenant) -> Result<u64> {
        let freed = self.cache.forget_lost_trees(tenant)?;
        self.pools.all().iter().for_each(|pool| pool.remove_stale());
        Ok(freed)
    }

    pub fn forget_tenant(&self, tenant: &Tenant) -> Result<()> {
        self.cache.forget_tenant(tenant)?;
        self.pools.all().iter().for_each(|pool| pool.remove_stale());
        Ok(())
    }

    /// Provides the drives of the tree and the caches for a guest that runs commands.
    pub async fn layers(self: &Arc<Self>, tenant: &Arc<Tenant>, plan: &Plan) -> Result<Layers> {
        let _trees = tenant.fetch_to_read(&plan.trees(), &[]).await?;
        let template = plan.find_template(&self.catalog, tenant)?;
        self.pools.fetch_template(tenant, &template).await?;
        let caches = self.find_caches(tenant, plan).await?;
        let times = Times::after(tenant, &template, &caches.uses, plan.base).await?;
        let is_vm = plan.routing.profile == Profile::Microvm;
        let requester = Requester { tenant: tenant.clone(), is_vm, is_within_quota: true };
        let wanted = Wanted {
            requester,
            tree: plan.base,
            git_dir: plan.git_dir,
            times,
            owner: plan.settings.owner(),
        };
        let layers = Layers { caches, ..self.provide(wanted).await? };
        let layers = self.add_volumes(layers, (tenant, plan), true).await?;
        // An eighth of the drive is left for filesystem metadata.
        if !plan.read_only && layers.mapped_bytes > plan.disk_bytes / 8 * 7 {
            return Err(Code::LimitExceeded.because(format!(
                "there are {} of databases, which are copied to the workspace's drive so that \
                 programs can share them; raise --disk, or give --read-only",
                ByteSize(layers.mapped_bytes)
            )));
        }
        Ok(layers)
    }

    /// Provides the drives for a VM that only exports a workspace. The quota is not enforced, so
    /// that a tenant never loses its changes to it.
    pub async fn layers_to_inspect(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        plan: &Plan,
    ) -> Result<Layers> {
        let _trees = tenant.fetch_to_read(&plan.trees(), &[]).await?;
        let requester = Requester { tenant: tenant.clone(), is_vm: true, is_within_quota: false };
        let times = Times::default();
        let (tree, git_dir, owner) = (plan.base, plan.git_dir, plan.settings.owner());
        let mut layers = self.provide(Wanted { requester, tree, git_dir, times, owner }).await?;
        if plan.containment.policy.written_volumes().next().is_none() {
            return Ok(layers);
        }
        layers.caches.drives = vec![None; plan.containment.policy.caches.len()];
        self.add_volumes(layers, (tenant, plan), false).await
    }

    async fn provide(self: &Arc<Self>, wanted: Wanted) -> Result<Layers> {
        // Concurrent requests for one tree wait for the first one, and then reuse its drives.
        let name = format!("{} {}", wanted.requester.tenant.id, wanted.tree);
        let (turn, provider) = (self.cache.locks.lock(&name).await, self.clone());
        blocking(move || {
            let _turn = turn;
            let (base, pin, delta) = match wanted.reuse_base(&provider.cache)? {
                Some(reused) => reused,
                None => wanted.write_base(&provider.cache)?,
            };
            wanted.add_delta(&provider.cache, &base, pin, &delta)
        })
        .await
    }
}

impl Wanted {
    fn store(&self) -> &Store {
        &self.requester.tenant.store
    }

    /// Lists cached bases with their deltas, the cheapest first. Those above `max_cost` may be left
    /// out.
    fn choices(&self, cache: &DriveCache, max_cost: u64) -> Vec<(u64, Arc<Base>, Delta)> {
        let mut choices = Vec::new();
        for (base, is_idle) in
            cache.candidates(&self.requester.tenant, self.tree, self.times.oldest, self.owner)
        {
            // Skip a base whose delta is too large, or whose tree GC has deleted.
            let Ok(Some(delta)) =
                Delta::between(self.store(), &base, self.tree, &self.times, max_cost)
            else {
                continue;
            };
            let needs_copy = self.requester.is_vm && !delta.foreign.is_empty() && !is_idle;
            let copied = if needs_copy { base.drive.identity.bytes / COPY_SPEEDUP } else { 0 };
            let is_exact = delta.is_empty();
            choices.push((delta.cost() + copied, base, delta));
            if is_exact {
                break;
            }
        }
        choices.sort_by_key(|(cost, ..)| *cost);
        choices
    }

    /// Picks the cached base from which the tree is cheapest to make, if any is close enough.
    fn reuse_base(&self, cache: &DriveCache) -> Result<Option<(Arc<Base>, Pin, Delta)>> {
        // A comparison with another repository's base is long, so first find a cost to stop it at.
        let mut choices = self.choices(cache, USUAL_COST);
        let least = choices.first().map_or(u64::MAX, |(cost, ..)| *cost);
        if least > USUAL_COST {
            choices = self.choices(cache, least);
        }
        for (_, base, mut delta) in choices {
            let reused = if self.requester.is_vm && !delta.foreign.is_empty() {
                cache.shrink(&self.requester, &base, std::mem::take(&mut delta.foreign))
            } else {
                cache.pin(&self.requester, &base.drive.path)?.map(|pin| (base, pin))
            };
            if let Some((base, pin)) = reused {
                return Ok(Some((base, pin, delta)));
            }
        }
        Ok(None)
    }

    fn write_base(&self, cache: &DriveCache) -> Result<(Arc<Base>, Pin, Delta)> {
        let (tree, source) = (self.tree, StoreSource(self.store()));
        // With a cache, the base gets an old time, so that unchanged files are not rebuilt.
        let incremental = match self.times.has_cache {
            true => Delta::of_times(self.store(), tree, &self.times)?,
            false => None,
        };
        let (time, delta) = match incremental {
            Some(delta) => (self.times.oldest, delta),
            None => (self.times.newest().max(times::now()), Delta::default()),
        };
        let image = Image::of(ImageEntry::StoredDirectory(tree));
        let image = image.measure(&source)?;
        let room = cache.make_room(&self.requester, image.bytes())?;
        let mapped = MappedFiles::of_tree(self.store(), tree)?;
        let drive = image.write(&cache.new_base_path(&self.requester.tenant)?, time, self.owner)?;
        let base = Arc::new(Base {
            drive,
            tree,
            time,
            owner: self.owner,
            mapped,
            left_out: Default::default(),
        });
        let pin = cache.insert(room, &base.drive, DriveContent::Base(base.clone()));
        Ok((base, pin, delta))
    }

    fn add_delta(
        &self,
        cache: &DriveCache,
        base: &Base,
        pin: Pin,
        delta: &Delta,
    ) -> Result<Layers> {
        let mapped = delta.mapped_files(self.store(), base)?;
        let mut layers = Layers {
            repository: base.drive.clone(),
            delta: None,
            caches: FoundCaches::default(),
            mapped_bytes: mapped.bytes(),
            _pins: vec![pin],
        };
        if delta.is_empty() && mapped.is_empty() && self.git_dir.is_none() {
            return Ok(layers);
        }
        let inputs = serde_json::to_vec(&(self.tree, self.git_dir, delta.times()))?;
        let path = base.drive.path.with_extension(format!("{}.delta", fingerprint(&[&inputs])));
        if let Some(pin) = cache.pin(&self.requester, &path)? {
            layers._pins.push(pin);
            return Ok(Layers { delta: Some(Drive::open(&path)?), ..layers });
        }
        let (mut image, source) = (delta.image(), StoreSource(self.store()));
        self.git_dir.inspect(|git_dir| image.add_git_dir(*git_dir));
        if !mapped.is_empty() {
            image.list_mapped_files(mapped.paths());
        }
        let image = image.measure(&source)?;
        let room = cache.make_room(&self.requester, image.bytes())?;
        let drive = image.write(&path, base.time, base.owner)?;
        let trees = [self.tree].into_iter().chain(self.git_dir).collect();
        let content = DriveContent::Delta { base: base.drive.path.clone(), trees };
        layers._pins.push(cache.insert(room, &drive, content));
        Ok(Layers { delta: Some(drive), ..layers })
    }
}

struct StoreSource<'a>(&'a Store);

impl ImageSource<Digest> for StoreSource<'_> {
    type Error = anyhow::Error;

    fn list(&self, directory: &Digest) -> anyhow::Result<ImageEntries<Digest>> {
        let entries = self.0.node(*directory)?.into_entries().into_iter();
        Ok(entries.map(|(name, item)| (name, image_entry(item).into())).collect())
    }

    fn copy(&self, content: &Digest, mut target: &mut dyn Write) -> anyhow::Result<()> {
        Ok(self.0.copy_blob(*content, &mut target)?)
    }
}

fn image_entry(Item { kind, size, digest: content }: Item) -> ImageEntry<Digest> {
    match kind {
        Kind::Directory => ImageEntry::StoredDirectory(content),
        Kind::Symlink => ImageEntry::Symlink { size, content },
        _ => ImageEntry::File { executable: kind == Kind::Executable, size, content },
    }
}
