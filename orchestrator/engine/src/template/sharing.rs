//! Templates that other hosts have made. Each host fetches the images, and takes its own snapshot.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hotcell_api::Result;
use hotcell_records::{ADMINISTRATION, Record, Table};
use hotcell_runtime::remove_path;
use hotcell_sync::lock;

use super::{ROOT_FILE, Template, TemplateRecord};
use crate::engine::Engine;
use crate::fleet::{Dependencies, FleetLock};
use crate::tenancy::Tenant;

/// While it lives, nobody else changes a tenant's templates, on any host.
pub(super) struct Naming<'a> {
    _here: tokio::sync::MutexGuard<'a, ()>,
    _everywhere: Option<FleetLock>,
}

pub fn template_dependencies(tenant: &Tenant, record: &TemplateRecord) -> Dependencies {
    Dependencies {
        fixed: vec![tenant.paths.templates().join(record.digest.hex())],
        ..Dependencies::default()
    }
}

impl Template {
    /// One of a tenant's that is on record. In a fleet, its images may have to be fetched.
    pub(super) fn of(tenant: &Tenant, record: TemplateRecord) -> Self {
        let image = tenant.paths.templates().join(record.digest.hex()).join(ROOT_FILE);
        Self { is_here: tenant.fleet.is_none().into(), ..Self::new(record, image) }
    }

    pub fn is_here(&self) -> bool {
        self.is_here.load(Ordering::Relaxed)
    }
}

impl Engine {
    pub(super) async fn naming<'a>(&self, tenant: &'a Tenant) -> Result<Naming<'a>> {
        let _here = tenant.naming.lock().await;
        let _everywhere = match &self.fleet {
            Some(fleet) => Some(fleet.lock(&format!("names-{}", tenant.id)).await?),
            None => None,
        };
        Ok(Naming { _here, _everywhere })
    }

    pub(super) async fn publish_templates(&self, tenant: &Tenant) -> Result<()> {
        self.publish_batch(&Table::Template.batch_of(&tenant.id)).await?;
        self.publish_batch(ADMINISTRATION).await
    }

    pub(crate) async fn fetch_template(
        &self,
        tenant: &Tenant,
        template: &Arc<Template>,
    ) -> Result<()> {
        if !template.is_here() {
            let key = lock(&template.record).key();
            tenant.fetch_files(Table::Template, &key, template.directory()).await?;
            template.is_here.store(true, Ordering::Relaxed);
            self.resize_pool(template);
        }
        Ok(())
    }

    /// Makes the catalog what the index says. Named templates are fetched, for their pools. It blocks.
    pub(crate) fn refresh_templates(self: &Arc<Self>, tenant: &Arc<Tenant>) -> Result<()> {
        let records =
            self.records.all(Some(&tenant.id), "").collect::<Result<Vec<TemplateRecord>>>()?;
        for template in self.catalog.of(&tenant.id) {
            if records.iter().all(|record| record.digest != template.digest) {
                self.catalog.forget(&template);
                remove_path(template.directory())?;
            }
        }
        for record in records {
            let (is_named, new) = (!record.names.is_empty(), Template::of(tenant, record.clone()));
            let template =
                lock(&self.catalog.templates).entry(new.key()).or_insert(new.into()).clone();
            *lock(&template.record) = record;
            self.resize_pool(&template);
            if is_named && !template.is_here() {
                let (engine, tenant) = (self.clone(), tenant.clone());
                self.spawn_until_halted(async move {
                    if let Err(error) = engine.fetch_template(&tenant, &template).await {
                        tracing::warn!(template = %template.digest, %error, "cannot fetch a template before its use");
                    }
                });
            }
        }
        Ok(())
    }
}
