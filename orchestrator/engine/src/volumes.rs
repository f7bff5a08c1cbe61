//! Named volumes. Each is a stored tree, which its one writer replaces when it saves.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{Code, Result, Volume, VolumePage, VolumeRequest, check_name, timestamp};
use hotcell_guests::HostResources;
use hotcell_protocol::TreePath;
use hotcell_records::{Durability, Paging, REMOVALS, Record, Records, Table, Tables, VolumeRecord};
use hotcell_store::{Item, Node, Store, TreeBuilder};
use hotcell_sync::{KeyedMutex, lock};
use hotcell_tenant::{Caller, Tenant, WorkClass};

use crate::replication::Replication;

const MAX_VOLUMES: u32 = 10_000;

pub struct Volumes {
    records: Records,
    replication: Arc<dyn Replication>,
    /// Held, by the id of a tenant, while one of its volumes changes without a sandbox.
    changing: KeyedMutex,
}

impl Volumes {
    pub(crate) fn new(host: &HostResources, replication: &Arc<dyn Replication>) -> Self {
        Self {
            records: host.records.clone(),
            replication: replication.clone(),
            changing: KeyedMutex::default(),
        }
    }

    pub async fn create(
        &self,
        caller: &Caller,
        VolumeRequest { name, trust, tree }: VolumeRequest,
    ) -> Result<Volume> {
        let (tenant, tree) = (&caller.tenant, tree.unwrap_or_else(Node::empty_digest));
        caller.may_claim(trust)?;
        check_name("volume", &name)?;
        tenant.require_room()?;
        let _tree = tenant.fetch_and_pin(&[tree], &[]).await?;
        tenant.compute(WorkClass::Short, move |it| it.require_sound_tree("tree", tree)).await?;
        let created_at = timestamp(SystemTime::now());
        let volume =
            Volume { name, trust, tree, saved_at: created_at.clone(), created_at, writer: None };
        let _alone = self.lock(tenant).await?;
        let record = VolumeRecord { tenant: tenant.id.clone(), volume: volume.clone() };
        let insert = move |tables: &Tables<'_>| {
            if tables.find::<VolumeRecord>(&record.tenant, &record.key())?.is_some() {
                return Err(
                    Code::Conflict.because("a volume has that name already; choose another")
                );
            } else if tables.count::<VolumeRecord>(&record.tenant)? >= MAX_VOLUMES {
                return Err(Code::LimitExceeded.because(format!(
                    "a tenant can have at most {MAX_VOLUMES} volumes; remove one"
                )));
            }
            tables.insert(&record.tenant, &record, &())
        };
        self.records.write(Durability::PowerLoss, insert).await?;
        self.replication.publish_batch(&Table::Volume.batch_of(&tenant.id)).await.map(|()| volume)
    }

    pub async fn volume(&self, tenant: &Tenant, name: &str) -> Result<Volume> {
        let (owner, name) = (tenant.id.clone(), name.to_owned());
        let find = move |records: &Records| records.peek(|tables| tables.volume(&owner, &name));
        Ok(self.records.scanning(&tenant.id, find).await?.volume)
    }

    pub async fn list(&self, tenant: &Tenant, paging: Paging) -> Result<VolumePage> {
        let (records, next_cursor) =
            self.records.page(Some(&tenant.id), "", paging, |_| true).await?;
        let with_writers = move |database: &Records| {
            let refresh = |it: VolumeRecord| {
                database.peek(|tables| tables.volume(&it.tenant, &it.volume.name)).ok()
            };
            Ok(records.into_iter().filter_map(refresh).map(|it| it.volume).collect())
        };
        Ok(VolumePage {
            volumes: self.records.scanning(&tenant.id, with_writers).await?,
            next_cursor,
        })
    }

    /// Guests that read it keep their files.
    pub async fn remove(&self, caller: &Caller, name: &str) -> Result<()> {
        let (_alone, actor, name) =
            (self.lock(&caller.tenant).await?, caller.clone(), name.to_owned());
        let removed = self.records.write(Durability::PowerLoss, move |tables| {
            let record = tables.idle_volume(&actor.tenant.id, &name)?;
            actor.may_claim(record.volume.trust)?;
            lock(&actor.tenant.released).push(record.volume.tree);
            tables.delete(&record)
        });
        removed.await?;
        self.replication.publish_batch(REMOVALS).await
    }

    /// Puts what `change` returns at `path`, or removes the path for `None`. No sandbox may write the
    /// volume meanwhile. `change` gets the store, and the volume's tree.
    pub async fn edit(
        &self,
        caller: &Caller,
        (name, path): (&str, TreePath),
        change: impl FnOnce(&Store, &Volume) -> Result<Option<Item>> + Send + 'static,
    ) -> Result<Volume> {
        let (tenant, _alone) = (&caller.tenant, self.lock(&caller.tenant).await?);
        let (_written, volume) = (tenant.pin_new_objects(), self.volume(tenant, name).await?);
        caller.may_claim(volume.trust)?;
        let (_tree, earlier) = (tenant.fetch_and_pin(&[volume.tree], &[]).await?, volume.tree);
        let tree = tenant.compute(WorkClass::Long, move |Tenant { store, .. }| {
            let (mut tree, item, mut batch) =
                (TreeBuilder::new(store, earlier), change(store, &volume)?, store.batch());
            match item {
                Some(item) => tree.insert(&path, item)?,
                None => tree.remove(&path)?,
            }
            let tree = tree.finish(|node| batch.put_node(node))?;
            batch.commit()?;
            Ok(tree)
        });
        let (tree, owner, name) = (tree.await?, tenant.id.clone(), name.to_owned());
        let saved = self.records.write(Durability::PowerLoss, move |tables| {
            if tables.idle_volume(&owner, &name)?.volume.tree != earlier {
                return Err(
                    Code::Conflict.because("a sandbox has just written the volume; try again")
                );
            }
            tables.save_volume((&owner, &name), None, tree)?;
            Ok(tables.volume(&owner, &name)?.volume)
        });
        let saved = saved.await?;
        self.replication.publish_batch(&Table::Volume.batch_of(&tenant.id)).await.map(|()| saved)
    }

    async fn lock(&self, tenant: &Tenant) -> Result<impl Sized + use<>> {
        let here = self.changing.lock(&tenant.id).await;
        Ok((here, self.replication.lock(&Table::Volume.batch_of(&tenant.id)).await?))
    }
}
