//! A tenant's objects and files on their way in. In a fleet, this host's copies are a cache.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hotcell_api::Result;
use hotcell_home::Disk;
use hotcell_records::Table;
use hotcell_store::supervision::supervise;
use hotcell_store::{Digest, Node, pack};
use hotcell_sync::blocking;
use tokio_util::sync::CancellationToken;

use super::share::WorkClass;
use super::tenant::{GcPin, Tenant};
use crate::engine::Engine;
use crate::fleet::Object;

/// The free space is looked at again after this many bytes of an upload.
const ROOM_CHECK_BYTES: u64 = 1 << 20;

impl Engine {
    /// Stores a pack, and returns the number of its objects.
    pub async fn upload(
        &self,
        tenant: &Arc<Tenant>,
        pack: impl Read + Send + 'static,
    ) -> Result<u64> {
        self.require_room_for(tenant)?;
        let (turn, owner, disk) = (tenant.upload_turn().await, tenant.clone(), self.disk.clone());
        let stop = CancellationToken::new();
        let _stop_on_drop = stop.clone().drop_guard();
        let (count, objects, _turn) = blocking(move || {
            let (mut objects, supervisor) = (HashSet::new(), owner.share.supervisor(stop));
            Ok((supervise(supervisor, || owner.import(&disk, pack, &mut objects))?, objects, turn))
        })
        .await?;
        if let Some(fleet) = &self.fleet {
            fleet.share_upload(tenant, objects).await?;
        }
        Ok(count)
    }
}

impl Tenant {
    /// Those of `digests` that must be uploaded.
    pub async fn missing(self: &Arc<Self>, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        match &self.fleet {
            Some(fleet) => fleet.missing(self, digests).await,
            None => self.compute(WorkClass::Short, move |it| Ok(it.store.missing(&digests)?)).await,
        }
    }

    /// Either a collection sees the hold, or the caller sees what the collection has left.
    pub(crate) async fn pin_after_gc(&self, roots: Vec<Digest>) -> GcPin {
        let _no_collection = self.collecting.read().await;
        self.pin_trees(roots)
    }

    /// Has them in the store for as long as the answer lives, as far as the tenant has them at all.
    pub async fn fetch_and_pin(
        self: &Arc<Self>,
        trees: &[Digest],
        blobs: &[Digest],
    ) -> Result<GcPin> {
        let hold = self.pin_after_gc([trees, blobs].concat()).await;
        if let Some(fleet) = &self.fleet {
            let objects = trees.iter().copied().map(Object::tree);
            fleet
                .fetch(self, objects.chain(blobs.iter().copied().map(Object::blob)).collect())
                .await?;
        }
        Ok(hold)
    }

    /// The same for reading, which need not wait for a collection on a host that stands alone.
    pub async fn fetch_to_read(
        self: &Arc<Self>,
        trees: &[Digest],
        blobs: &[Digest],
    ) -> Result<Option<GcPin>> {
        match self.fleet {
            Some(_) => self.fetch_and_pin(trees, blobs).await.map(Some),
            None => Ok(None),
        }
    }

    /// Those of a record that lie at or in `under`, if another host has made them.
    pub(crate) async fn fetch_files(&self, kind: Table, id: &str, under: &Path) -> Result<()> {
        match &self.fleet {
            Some(fleet) => fleet.fetch_files(self, kind, id, under).await,
            None => Ok(()),
        }
    }

    /// Refuses each object that would pass the quota or fill the disk, before its bytes are read. In
    /// a fleet it notes the `objects`, and fetches what their trees name besides.
    fn import(
        self: &Arc<Self>,
        disk: &Disk,
        pack: impl Read,
        objects: &mut HashSet<Object>,
    ) -> Result<u64> {
        let (before, mut announced, mut checked) = (self.stored_bytes(), 0, 0);
        let admit = |size: u64| {
            let size = size.min(1 << 48);
            announced += size;
            let incoming = self.incoming_bytes.fetch_add(size, Ordering::Relaxed) + size;
            // Both counts are too low: the first lacks what is under way, the second what has ended.
            self.require_storage((self.stored_bytes() + size).max(before + incoming))
                .map_err(io::Error::other)?;
            if announced - checked >= ROOM_CHECK_BYTES {
                checked = announced;
                disk.require_room(size).map_err(io::Error::other)?;
            }
            Ok(())
        };
        let observe = |digest, node: Option<&Node>| {
            let Some(fleet) = &self.fleet else { return Ok(()) };
            objects.insert(Object { digest, is_tree: node.is_some() });
            let named = node.iter().flat_map(|node| node.entries().values().map(Object::of));
            let others: Vec<_> = named.filter(|object| !objects.contains(object)).collect();
            if others.is_empty() {
                return Ok(());
            }
            tokio::runtime::Handle::current()
                .block_on(fleet.fetch(self, others))
                .map_err(io::Error::other)
        };
        let imported = pack::import_observed(&self.store, pack, admit, observe);
        self.incoming_bytes.fetch_sub(announced, Ordering::Relaxed);
        Ok(imported?)
    }
}
