//! Uploads and fetches a tenant's objects and files, on one host or across a fleet.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use hotcell_api::Result;
use hotcell_records::Table;
use hotcell_store::supervision::supervise;
use hotcell_store::{Digest, Item, Node, pack};
use hotcell_sync::blocking;
use tokio_util::sync::CancellationToken;

use super::share::WorkClass;
use super::{GcPin, Tenant};

/// An upload checks the free disk space again after this many bytes.
const ROOM_CHECK_BYTES: u64 = 1 << 20;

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
}

/// The authoritative storage for objects and files. In a fleet, this host's store is only a cache
/// of it.
#[async_trait]
pub trait Objects: Send + Sync {
    /// Returns whether this host's disk always has every object and file that a record refers to.
    fn is_complete(&self) -> bool;

    /// Returns the `digests` that a client must upload.
    async fn missing(&self, tenant: &Arc<Tenant>, digests: Vec<Digest>) -> Result<Vec<Digest>>;

    /// Given objects that are `absent` from this host's store, returns those that exist nowhere
    /// else either.
    async fn lost(&self, tenant: &Tenant, absent: Vec<Digest>) -> Result<Vec<Digest>>;

    /// Fetches objects, and all that they refer to, into this host's store. Unknown objects are
    /// skipped.
    async fn fetch(&self, tenant: &Arc<Tenant>, objects: Vec<Object>) -> Result<()>;

    /// Fetches the files of a record whose paths are at or below `under`.
    async fn fetch_files(
        &self,
        tenant: &Tenant,
        table: Table,
        id: &str,
        under: &Path,
    ) -> Result<()>;

    /// Fetches the ledger of a finished task or sandbox.
    async fn fetch_ledger(&self, tenant: &Tenant, id: &str) -> Result<()>;

    /// Makes the objects of an upload available to every host.
    async fn publish_upload(&self, tenant: &Arc<Tenant>, objects: HashSet<Object>) -> Result<()>;

    /// Makes the input trees of new work available to every host.
    async fn publish_trees(&self, tenant: &Arc<Tenant>, trees: Vec<Digest>) -> Result<()>;
}

/// The storage of a standalone host, whose own disk has everything.
pub struct LocalObjects;

#[async_trait]
impl Objects for LocalObjects {
    fn is_complete(&self) -> bool {
        true
    }

    async fn missing(&self, tenant: &Arc<Tenant>, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        tenant.compute(WorkClass::Short, move |it| Ok(it.store.missing(&digests)?)).await
    }

    async fn lost(&self, _: &Tenant, absent: Vec<Digest>) -> Result<Vec<Digest>> {
        Ok(absent)
    }

    async fn fetch(&self, _: &Arc<Tenant>, _: Vec<Object>) -> Result<()> {
        Ok(())
    }

    async fn fetch_files(&self, _: &Tenant, _: Table, _: &str, _: &Path) -> Result<()> {
        Ok(())
    }

    async fn fetch_ledger(&self, _: &Tenant, _: &str) -> Result<()> {
        Ok(())
    }

    async fn publish_upload(&self, _: &Arc<Tenant>, _: HashSet<Object>) -> Result<()> {
        Ok(())
    }

    async fn publish_trees(&self, _: &Arc<Tenant>, _: Vec<Digest>) -> Result<()> {
        Ok(())
    }
}

impl Tenant {
    /// Stores a pack, and returns the number of its objects.
    pub async fn upload(self: &Arc<Self>, pack: impl Read + Send + 'static) -> Result<u64> {
        self.require_room()?;
        let (turn, owner) = (self.upload_turn().await, self.clone());
        let stop = CancellationToken::new();
        let _stop_on_drop = stop.clone().drop_guard();
        let (count, objects, _turn) = blocking(move || {
            let (mut objects, supervisor) = (HashSet::new(), owner.share.supervisor(stop));
            Ok((supervise(supervisor, || owner.import(pack, &mut objects))?, objects, turn))
        })
        .await?;
        self.objects().publish_upload(self, objects).await.map(|()| count)
    }

    /// Returns the `digests` that a client must upload.
    pub async fn missing(self: &Arc<Self>, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        self.objects().missing(self, digests).await
    }

    /// Fetches the objects that this host lacks, and pins all against GC until the pin is dropped.
    pub async fn fetch_and_pin(
        self: &Arc<Self>,
        trees: &[Digest],
        blobs: &[Digest],
    ) -> Result<GcPin> {
        let pin = self.pin_after_gc([trees, blobs].concat()).await;
        let objects =
            trees.iter().copied().map(Object::tree).chain(blobs.iter().copied().map(Object::blob));
        self.objects().fetch(self, objects.collect()).await.map(|()| pin)
    }

    /// Like [`Tenant::fetch_and_pin`], for reading objects that a record refers to. A complete
    /// store keeps those anyway, so there it returns `None` without waiting for a running GC.
    pub async fn fetch_to_read(
        self: &Arc<Self>,
        trees: &[Digest],
        blobs: &[Digest],
    ) -> Result<Option<GcPin>> {
        if self.objects().is_complete() {
            return Ok(None);
        }
        self.fetch_and_pin(trees, blobs).await.map(Some)
    }

    /// See [`Objects::fetch_files`].
    pub async fn fetch_files(&self, table: Table, id: &str, under: &Path) -> Result<()> {
        self.objects().fetch_files(self, table, id, under).await
    }

    /// Waits for a running GC to end, then pins `roots`. So either a GC sees the pin, or the caller
    /// sees what that GC deleted.
    pub async fn pin_after_gc(&self, roots: Vec<Digest>) -> GcPin {
        let _no_collection = self.collecting.read().await;
        self.pin_trees(roots)
    }

    /// Imports a pack. An object that would exceed the quota or fill the disk is refused before it
    /// is read. If the store is a cache, this also lists the imported `objects` and fetches the
    /// others that their trees refer to.
    fn import(self: &Arc<Self>, pack: impl Read, objects: &mut HashSet<Object>) -> Result<u64> {
        let (before, mut announced, mut checked) = (self.stored_bytes(), 0, 0);
        let admit = |size: u64| {
            let size = size.min(1 << 48);
            announced += size;
            let incoming = self.incoming_bytes.fetch_add(size, Ordering::Relaxed) + size;
            // Take the larger of two underestimates: the first misses uploads in progress, and the
            // second misses those that ended after this one began.
            self.require_storage((self.stored_bytes() + size).max(before + incoming))
                .map_err(io::Error::other)?;
            if announced - checked >= ROOM_CHECK_BYTES {
                checked = announced;
                self.disk().require_room(size).map_err(io::Error::other)?;
            }
            Ok(())
        };
        let observe = |digest, node: Option<&Node>| {
            if self.objects().is_complete() {
                return Ok(());
            }
            objects.insert(Object { digest, is_tree: node.is_some() });
            let named = node.iter().flat_map(|node| node.entries().values().map(Object::of));
            let others: Vec<_> = named.filter(|object| !objects.contains(object)).collect();
            if others.is_empty() {
                return Ok(());
            }
            tokio::runtime::Handle::current()
                .block_on(self.objects().fetch(self, others))
                .map_err(io::Error::other)
        };
        let imported = pack::import_observed(&self.store, pack, admit, observe);
        self.incoming_bytes.fetch_sub(announced, Ordering::Relaxed);
        Ok(imported?)
    }
}
