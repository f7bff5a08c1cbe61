//! The regular work for all services: scaling, and the removal of instances that nobody wants.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hotcell_api::{Result, ServiceMode, age_of};
use hotcell_records::{Durability, InstanceRow, ServiceRecord};
use hotcell_sync::{blocking, lock};
use hotcell_tenant::Tenant;
use tokio::time::{sleep, timeout};

use super::Services;
use super::revision::KEPT_INSTANCES;

const TEND_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
const RETIRED_AT_ONCE: usize = 16;
/// A removed service keeps its record for this long, as another host may still be starting an instance.
const TOMBSTONE_LIFE: Duration = Duration::from_hours(1);

impl Services {
    /// Loads the services, and takes over the instances of an earlier daemon. It blocks.
    pub(crate) fn take_over(&self) {
        if let Err(error) = self.reload_all() {
            tracing::error!(%error, "cannot load the services");
        }
        let services = self.all();
        for instance in
            self.launcher.sandboxes.instances().into_iter().filter(|it| it.about.key_hash.is_none())
        {
            // One for a single request may have had that request, and a failed deploy's has no revision.
            let service =
                services.iter().find(|it| it.id == instance.about.service_id).filter(|it| {
                    let present =
                        it.record().revisions.first().map(|it| (it.revision, it.scaling.mode));
                    present == Some((instance.about.revision, ServiceMode::Shared))
                });
            match service {
                Some(service) => service.adopt(instance),
                None => {
                    let launcher = self.launcher.clone();
                    instance
                        .tenant()
                        .clone()
                        .spawn(async move { launcher.retire(&instance).await });
                }
            }
        }
    }

    /// Returns all records, also those of removed services.
    fn reload_all(&self) -> Result<Vec<ServiceRecord>> {
        let records: Vec<ServiceRecord> =
            self.launcher.records.all(None, "").collect::<Result<_>>()?;
        let is_known = |record: &&ServiceRecord| {
            let known = self
                .registry
                .with_id(&record.tenant)
                .and_then(|it| self.find(&it, &record.name).ok());
            let known = known.filter(|it| it.id == record.id).map(|it| it.record());
            known.map_or(record.removed_at.is_some(), |it| it.revisions == record.revisions)
        };
        records
            .iter()
            .filter(|it| !is_known(it))
            .try_for_each(|it| self.reload(&it.tenant, &it.id))?;
        Ok(records)
    }

    pub(crate) async fn tend_regularly(self: Arc<Self>) {
        loop {
            lock(&self.running).retain(|_, service| !service.tenant.deleted.is_cancelled());
            self.all().iter().for_each(|service| service.tend());
            sleep(TEND_INTERVAL).await;
        }
    }

    pub(crate) async fn sweep_regularly(self: Arc<Self>) {
        loop {
            let services = self.clone();
            for record in blocking(move || services.reload_all()).await.unwrap_or_default() {
                let Some(tenant) = self.registry.with_id(&record.tenant) else { continue };
                if let Err(error) = self.sweep_service(&tenant, &record).await {
                    tracing::warn!(service = record.name, %error, "cannot remove a service's old instances");
                }
            }
            let _ = timeout(SWEEP_INTERVAL, self.changed.notified()).await;
        }
    }

    /// Removes the instances of keys that were given up, all those of a removed service, and those
    /// without a key whose host is gone.
    pub(super) async fn sweep_service(
        &self,
        tenant: &Arc<Tenant>,
        record: &ServiceRecord,
    ) -> Result<()> {
        let (launcher, id, is_removed) =
            (&self.launcher, record.id.clone(), record.removed_at.is_some());
        let rows = launcher
            .records
            .look_up(&tenant.id, move |it| it.instances(&id).map(Some))
            .await?
            .unwrap_or_default();
        let is_forgotten = rows.is_empty()
            && record.removed_at.as_deref().is_some_and(|at| age_of(at) > TOMBSTONE_LIFE);
        let (service, is_leader) =
            (self.find(tenant, &record.name).ok(), launcher.replication.is_leader());
        let mut unwanted = Vec::new();
        for InstanceRow { sandbox, revision, has_key } in rows {
            let is_unwanted = is_removed || (has_key && revision < record.keys_since);
            match launcher.sandboxes.instance(tenant, &sandbox) {
                // One that is answering a request ends after that.
                Some(here) => unwanted.extend(Some(here).filter(|here| {
                    (is_unwanted || (!has_key && here.is_paused()))
                        && (is_removed || !service.as_ref().is_some_and(|it| it.has_slot(&sandbox)))
                })),
                None if is_leader && (is_unwanted || !has_key) => {
                    unwanted
                        .extend(launcher.sandboxes.take_unheld_instance(tenant, &sandbox).await?);
                }
                None => {}
            }
        }
        stream::iter(unwanted)
            .for_each_concurrent(RETIRED_AT_ONCE, |it| async move { it.retire().await })
            .await;
        launcher.prune(tenant, &record.id, if is_removed { 0 } else { KEPT_INSTANCES }).await;
        if is_forgotten && is_leader {
            let record = record.clone();
            launcher
                .records
                .write(Durability::DaemonCrash, move |tables| tables.delete(&record))
                .await?;
        }
        Ok(())
    }
}
