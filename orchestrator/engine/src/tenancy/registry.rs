//! Makes, finds and deletes tenants.

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{
    Code, DEFAULT_TENANT, Error, Result, TenantPage, TenantReport, TenantRequest, check_name,
};
use hotcell_guests::check_rule_count;
use hotcell_home::Home;
use hotcell_records::{ADMINISTRATION, Durability, Paging, REMOVALS, Records, Table, tenant_name};
use hotcell_runtime::{random_hex, remove_path};
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Caller, Tenant, TenantPaths, TenantRecord};

use super::Tenants;

const ERASE_PAUSE: Duration = Duration::from_secs(5);

fn erase(home: &Home, records: &Records, id: &str) -> Result<()> {
    remove_path(&TenantPaths::of(home, id).0)?;
    records.write_now(Durability::PowerLoss, |tables| {
        tables.empty_tenant(id)?;
        tables.delete_tenant(id)
    })?;
    // The journal of logs may have written there again before its rows went.
    remove_path(&TenantPaths::of(home, id).0)?;
    records.read_now(|tables| tables.forget_deleted())
}

impl Tenants {
    pub fn tenant(&self, caller: &Caller, name: &str) -> Result<TenantReport> {
        Ok(self.report(&*self.visible_tenant(caller, name)?))
    }

    /// Lists all tenants for an operator, and only the caller's own for anybody else.
    pub async fn tenants(&self, caller: &Caller, paging: Paging) -> Result<TenantPage> {
        let (records, next_cursor) =
            self.records.page(caller.reach(), "", paging, |_| true).await?;
        let report = |record: TenantRecord| Some(self.report(&*self.registry.with_id(&record.id)?));
        Ok(TenantPage { tenants: records.into_iter().filter_map(report).collect(), next_cursor })
    }

    /// Updates or creates a tenant. Lowering a quota ends no running work.
    pub async fn set_tenant(
        self: &Arc<Self>,
        caller: &Caller,
        name: String,
        mut request: TenantRequest,
    ) -> Result<TenantReport> {
        let expand = |rules| hotcell_guests::expand_sets(&self.config, rules);
        request.ceiling = request.ceiling.map(expand).transpose()?;
        request.ceiling.as_deref().map(check_rule_count).transpose()?;
        if request.ceiling.iter().flatten().any(|rule| rule.download_only) {
            return Err(Code::InvalidRequest.because(
                "a ceiling only names hosts; leave out download+, and give it to the task",
            ));
        }
        let (service, caller) = (self.clone(), caller.clone());
        self.administer(move || {
            let tenant = service.ensure_tenant(&caller, &name)?;
            let mut record =
                TenantRecord { overrides: request.overrides, ..lock(&tenant.record).clone() };
            record.ceiling = request.ceiling.clone().unwrap_or(record.ceiling);
            record.floor = request.floor.or(record.floor);
            record.waived = request.waived.clone().unwrap_or(record.waived);
            service.records.write_now(Durability::PowerLoss, |tables| {
                tables.update(&record)?;
                caller.audit(
                    tables,
                    "tenant.set",
                    (&tenant.id, &name),
                    &serde_json::to_string(&request)?,
                )
            })?;
            service.take_record(&tenant, record);
            Ok(service.report(&tenant))
        })
        .await
    }

    /// Deletes a tenant, and returns once its keys, guests, records and objects are gone. Its audit
    /// log and its usage stay.
    pub async fn delete_tenant(self: &Arc<Self>, caller: &Caller, name: String) -> Result<()> {
        if name == DEFAULT_TENANT {
            return Err(Code::Conflict
                .because("the tenant \"default\" operates the host, and cannot be deleted"));
        }
        let (service, caller) = (self.clone(), caller.clone());
        let deletion = self.lifecycle.work.spawn(async move {
            let doomer = service.clone();
            let (doomed, erased) = (name.clone(), async {
                let tenant =
                    service.administer(move || doomer.mark_deleted(&caller, &name)).await?;
                service.erase_tenant(&tenant).await
            });
            erased.await.inspect_err(|_| {
                let is_left = |it: &Arc<Tenant>| it.deleted.is_cancelled();
                if let Some(tenant) = service.registry.named(&doomed).filter(is_left) {
                    service.keep_erasing(tenant);
                }
            })
        });
        deletion.await.map_err(anyhow::Error::from)?
    }

    async fn erase_tenant(self: &Arc<Self>, tenant: &Arc<Tenant>) -> Result<()> {
        tenant.work.close();
        tenant.work.wait().await;
        self.admission.forget(tenant);
        self.catalog
            .of(&tenant.id)
            .iter()
            .for_each(|template| self.pools.forget_template(template));
        self.replication.erase_tenant(&tenant.id).await?;
        let (service, id, tenant) = (self.clone(), tenant.id.clone(), tenant.clone());
        blocking(move || {
            let _alone = lock(&service.changing);
            service.drives.forget_tenant(&tenant)?;

            erase(&service.home, &service.records, &tenant.id)?;
            service.registry.remove(&tenant.id);
            Ok(())
        })
        .await?;
        let own = [Table::Template, Table::Snapshot, Table::Webhook, Table::Service, Table::Build];
        let own = own.map(|kind| kind.batch_of(&id));
        for batch in
            [REMOVALS].into_iter().chain(own.iter().map(String::as_str)).chain([ADMINISTRATION])
        {
            self.replication.publish_batch(batch).await?;
        }
        Ok(())
    }

    /// Completes the deletions that an earlier daemon began.
    pub(crate) fn resume_deletions(self: &Arc<Self>) {
        let deleted = self.registry.all().into_iter().filter(|it| it.deleted.is_cancelled());
        deleted.for_each(|tenant| self.keep_erasing(tenant));
    }

    /// Erases a tenant in the background, retrying until it succeeds. Every host of a fleet does
    /// this, so the last host to write the tenant's data also removes it.
    fn keep_erasing(self: &Arc<Self>, tenant: Arc<Tenant>) {
        let service = self.clone();
        self.lifecycle.spawn_until_halted(async move {
            while let Err(error) = service.erase_tenant(&tenant).await {
                tracing::warn!(tenant = tenant.name, %error, "cannot erase a tenant; trying on");
                tokio::time::sleep(ERASE_PAUSE).await;
            }
        });
    }

    /// Reloads a tenant, its keys and its templates from the database after another host's change.
    /// It blocks.
    pub fn refresh_tenant(self: &Arc<Self>, id: &str) -> Result<()> {
        let _alone = lock(&self.changing);
        let name = tenant_name(id);
        let record = self.records.read_now(|tables| tables.find::<TenantRecord>(id, name))?;
        let (known, record) = (self.registry.with_id(id), record.filter(|it| !it.is_being_deleted));
        let Some(record) = record else {
            known.iter().for_each(|tenant| self.start_erasing(tenant));
            return Ok(());
        };
        let tenant = match known {
            Some(tenant) => tenant,
            None => {
                let tenant = Tenant::open(&self.context, record.clone())?;
                let namesake = self.registry.insert(tenant.clone());
                namesake.iter().for_each(|namesake| self.start_erasing(namesake));
                tenant
            }
        };
        self.take_record(&tenant, record);
        self.keys.refresh(&self.records, &tenant)?;
        self.templates.refresh_templates(&tenant)
    }

    fn start_erasing(self: &Arc<Self>, tenant: &Arc<Tenant>) {
        if !tenant.deleted.is_cancelled() && tenant.name != DEFAULT_TENANT {
            self.lock_out(tenant);
            self.keep_erasing(tenant.clone());
        }
    }

    fn lock_out(&self, tenant: &Tenant) {
        tenant.deleted.cancel();
        self.keys.revoke_where(|caller| caller.tenant.id == tenant.id);
    }

    fn take_record(&self, tenant: &Tenant, record: TenantRecord) {
        tenant.ceiling.send_replace(record.ceiling.clone());
        *lock(&tenant.record) = record;
        self.admission.note_quota(tenant);
        self.pools.resize_pools_of(tenant);
    }

    /// Runs `change` under a fleet-wide lock and publishes it, even if the caller leaves.
    pub(super) async fn administer<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let service = self.clone();
        let administered = tokio::spawn(async move {
            let _everywhere = service.replication.lock(ADMINISTRATION).await?;
            let here = service.clone();
            let changed = blocking(move || {
                let _alone = lock(&here.changing);
                change()
            });
            let changed = changed.await?;
            service.replication.publish_batch(ADMINISTRATION).await.map(|()| changed)
        });
        administered.await.map_err(anyhow::Error::from)?
    }

    /// To anybody but an operator, another tenant looks like one that does not exist.
    pub(crate) fn visible_tenant(&self, caller: &Caller, name: &str) -> Result<Arc<Tenant>> {
        let tenant = self.registry.named(name).filter(|tenant| !tenant.deleted.is_cancelled());
        tenant
            .filter(|tenant| caller.reach().is_none_or(|own| own == tenant.id))
            .ok_or_else(|| Error::absent("tenant", name, "hotcell tenant list"))
    }

    pub(super) fn ensure_tenant(&self, caller: &Caller, name: &str) -> Result<Arc<Tenant>> {
        check_name("tenant", name)?;
        match self.registry.named(name) {
            Some(tenant) if tenant.deleted.is_cancelled() => {
                return Err(Code::Conflict
                    .because("that tenant is being deleted; try again when it is gone"));
            }
            Some(tenant) => return Ok(tenant),
            None => self.disk.require_room(0)?,
        }
        let record = TenantRecord::new(format!("{name}.{}", random_hex::<6>()?), name);
        let directory = TenantPaths::of(&self.home, &record.id).0;
        let made = Tenant::open(&self.context, record.clone()).and_then(|tenant| {
            self.records.write_now(Durability::PowerLoss, |tables| {
                tables.insert(&record.id, &record, &())?;
                caller.audit(tables, "tenant.create", (&record.id, name), "")
            })?;
            Ok(tenant)
        });
        let tenant = made.inspect_err(|_| drop(remove_path(&directory)))?;
        self.registry.insert(tenant.clone());
        Ok(tenant)
    }

    /// Durably marks a tenant as deleted, so that the deletion survives a crash. It is idempotent.
    fn mark_deleted(&self, caller: &Caller, name: &str) -> Result<Arc<Tenant>> {
        let tenant = self
            .registry
            .named(name)
            .ok_or_else(|| Error::absent("tenant", name, "hotcell tenant list"))?;
        let record = TenantRecord { is_being_deleted: true, ..lock(&tenant.record).clone() };
        self.records.write_now(Durability::PowerLoss, |tables| {
            tables.update(&record)?;
            caller.audit(tables, "tenant.delete", (&tenant.id, name), "")
        })?;
        self.lock_out(&tenant);
        Ok(tenant)
    }

    fn report(&self, tenant: &Tenant) -> TenantReport {
        let record = lock(&tenant.record).clone();
        TenantReport {
            floor: record.floor(),
            name: record.name,
            created_at: record.created_at,
            overrides: record.overrides,
            ceiling: record.ceiling,
            waived: record.waived,
            quota: tenant.quota(),
            usage: self.admission.usage(tenant),
        }
    }
}
