//! Templates that other hosts have made. Each host fetches the images, and takes its own snapshot.

use std::sync::Arc;

use hotcell_api::Result;
use hotcell_guests::{Template, TemplateRecord};
use hotcell_records::{ADMINISTRATION, Table};
use hotcell_runtime::remove_path;
use hotcell_sync::{KeyedGuard, lock};
use hotcell_tenant::{Guard, Tenant};

use super::Templates;

/// A lock that keeps all others, on any host, from changing a tenant's templates.
pub(super) struct Naming {
    _here: KeyedGuard,
    _everywhere: Guard,
}

impl Templates {
    pub(super) async fn naming(&self, tenant: &Tenant) -> Result<Naming> {
        let _here = self.naming_locks.lock(&tenant.id).await;
        let _everywhere = self.replication.lock(&format!("names-{}", tenant.id)).await?;
        Ok(Naming { _here, _everywhere })
    }

    pub(super) async fn publish_templates(&self, tenant: &Tenant) -> Result<()> {
        self.replication.publish_batch(&Table::Template.batch_of(&tenant.id)).await?;
        self.replication.publish_batch(ADMINISTRATION).await
    }

    /// Reloads a tenant's templates from the database, and prefetches the named ones for their
    /// pools. It blocks.
    pub(crate) fn refresh_templates(self: &Arc<Self>, tenant: &Arc<Tenant>) -> Result<()> {
        let records =
            self.records.all(Some(&tenant.id), "").collect::<Result<Vec<TemplateRecord>>>()?;
        for template in self.catalog.of(&tenant.id) {
            if records.iter().all(|record| record.digest != template.digest) {
                self.pools.forget_template(&template);
                remove_path(template.directory())?;
            }
        }
        for record in records {
            let (is_named, new) = (!record.names.is_empty(), Template::of(tenant, record.clone()));
            let template = self.catalog.insert(new.into());
            *lock(&template.record) = record;
            self.pools.resize_pool(&template);
            if is_named && !template.is_here() {
                let (service, tenant) = (self.clone(), tenant.clone());
                self.lifecycle.spawn_until_halted(async move {
                    if let Err(error) = service.pools.fetch_template(&tenant, &template).await {
                        tracing::warn!(template = %template.digest, %error, "cannot fetch a template before its use");
                    }
                });
            }
        }
        Ok(())
    }
}
