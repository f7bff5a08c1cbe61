//! Makes, finds and deletes tenants.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use hotcell_api::{
    Code, DEFAULT_TENANT, Error, Quota, QuotaOverrides, Result, TenantPage, TenantReport,
    TenantRequest, check_name, timestamp,
};
use hotcell_home::Home;
use hotcell_records::{ADMINISTRATION, Durability, Paging, REMOVALS, Records, Table};
use hotcell_runtime::{random_hex, remove_path};
use hotcell_sync::{blocking, lock};

use super::keys::Caller;
use super::places::TenantPaths;
use super::tenant::{Tenant, TenantRecord, public};
use crate::containment::check_rule_count;
use crate::engine::Engine;
use crate::fleet::Fleet;

const ERASE_PAUSE: Duration = Duration::from_secs(5);

pub struct Tenants {
    pub default: Arc<Tenant>,
    by_name: Mutex<BTreeMap<String, Arc<Tenant>>>,
    /// Held while tenants or keys change.
    changing: Mutex<()>,
}

impl Tenants {
    /// Also completes each deletion that an earlier daemon began. In a fleet,
    /// [`Engine::refresh_tenant`] does that.
    pub fn open(
        home: &Home,
        records: &Records,
        quota: Quota,
        fleet: &Option<Arc<Fleet>>,
    ) -> Result<Self> {
        let open = |record| Tenant::open(home, records, record, quota, fleet.clone()).map(Arc::new);
        let mut by_name = BTreeMap::new();
        for record in records.all::<TenantRecord>(None, "") {
            let record = record?;
            if record.is_being_deleted && fleet.is_none() {
                erase(home, records, &record.id)?;
            } else {
                by_name.insert(record.name.clone(), open(record)?);
            }
        }
        let default = match by_name.get(DEFAULT_TENANT) {
            Some(default) => default.clone(),
            None => {
                let record = new_record(DEFAULT_TENANT.into(), DEFAULT_TENANT);
                records.write_now(Durability::PowerLoss, |tables| {
                    tables.insert(&record.id, &record, &())
                })?;
                open(record)?
            }
        };
        by_name.insert(DEFAULT_TENANT.into(), default.clone());
        if fleet.is_some() {
            // They were deleted while this host was away.
            let directories =
                std::fs::read_dir(TenantPaths::of(home, "").0)?.flatten().map(|it| it.path());
            let mut unknown =
                directories.filter(|path| by_name.values().all(|it| it.paths.0 != *path));
            unknown.try_for_each(|path| remove_path(&path))?;
        }
        Ok(Self { default, by_name: Mutex::new(by_name), changing: Mutex::default() })
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        lock(&self.by_name).values().cloned().collect()
    }

    pub fn with_id(&self, id: &str) -> Option<Arc<Tenant>> {
        self.named(id.split('.').next()?).filter(|tenant| tenant.id == id)
    }

    fn named(&self, name: &str) -> Option<Arc<Tenant>> {
        lock(&self.by_name).get(name).cloned()
    }
}

fn new_record(id: String, name: &str) -> TenantRecord {
    let (created_at, overrides) = (timestamp(SystemTime::now()), QuotaOverrides::default());
    TenantRecord {
        id,
        name: name.into(),
        created_at,
        overrides,
        is_being_deleted: false,
        ceiling: public(),
        floor: None,
        waived: Default::default(),
    }
}

fn erase(home: &Home, records: &Records, id: &str) -> Result<()> {
    remove_path(&TenantPaths::of(home, id).0)?;
    records.write_now(Durability::PowerLoss, |tables| {
        tables.empty_tenant(id)?;
        tables.delete_tenant(id)
    })?;
    records.read_now(|tables| tables.forget_deleted())
}

impl Engine {
    pub fn tenant(&self, caller: &Caller, name: &str) -> Result<TenantReport> {
        Ok(self.report(&*self.visible_tenant(caller, name)?))
    }

    /// All for an operator, and otherwise the caller's own.
    pub async fn tenants(&self, caller: &Caller, paging: Paging) -> Result<TenantPage> {
        let (records, next_cursor) =
            self.records.page(caller.reach(), "", paging, |_| true).await?;
        let report = |record: TenantRecord| Some(self.report(&*self.tenants.with_id(&record.id)?));
        Ok(TenantPage { tenants: records.into_iter().filter_map(report).collect(), next_cursor })
    }

    /// Makes the tenant if there is none. A lower quota ends nothing that runs.
    pub async fn set_tenant(
        self: &Arc<Self>,
        caller: &Caller,
        name: String,
        request: TenantRequest,
    ) -> Result<TenantReport> {
        request.ceiling.as_deref().map(|rules| check_rule_count(rules)).transpose()?;
        let (engine, caller) = (self.clone(), caller.clone());
        self.administer(move || {
            let tenant = engine.ensure_tenant(&caller, &name)?;
            let mut record =
                TenantRecord { overrides: request.overrides, ..lock(&tenant.record).clone() };
            record.ceiling = request.ceiling.clone().unwrap_or(record.ceiling);
            record.floor = request.floor.or(record.floor);
            record.waived = request.waived.clone().unwrap_or(record.waived);
            engine.records.write_now(Durability::PowerLoss, |tables| {
                tables.update(&record)?;
                caller.audit(
                    tables,
                    "tenant.set",
                    (&tenant.id, &name),
                    &serde_json::to_string(&request)?,
                )
            })?;
            engine.take_record(&tenant, record);
            Ok(engine.report(&tenant))
        })
        .await
    }

    /// Returns once its keys, guests, records and objects are gone. Its audit log stays.
    pub async fn delete_tenant(self: &Arc<Self>, caller: &Caller, name: String) -> Result<()> {
        if name == DEFAULT_TENANT {
            return Err(Code::Conflict
                .because("the tenant \"default\" operates the host, and cannot be deleted"));
        }
        let (engine, caller) = (self.clone(), caller.clone());
        let deletion = self.work.spawn(async move {
            let doomer = engine.clone();
            let (doomed, erased) = (name.clone(), async {
                let tenant = engine.administer(move || doomer.mark_deleted(&caller, &name)).await?;
                engine.erase_tenant(&tenant).await
            });
            erased.await.inspect_err(|_| {
                let is_left = |it: &Arc<Tenant>| it.deleted.is_cancelled() && it.fleet.is_some();
                if let Some(tenant) = engine.tenants.named(&doomed).filter(is_left) {
                    engine.keep_erasing(tenant);
                }
            })
        });
        deletion.await.map_err(anyhow::Error::from)?
    }

    async fn erase_tenant(self: &Arc<Self>, tenant: &Arc<Tenant>) -> Result<()> {
        tenant.work.close();
        tenant.work.wait().await;
        self.admission.forget(tenant);
        self.catalog.forget_tenant(tenant);
        if let Some(fleet) = &self.fleet {
            fleet.erase_tenant(&tenant.id).await?;
        }
        let (engine, id, tenant) = (self.clone(), tenant.id.clone(), tenant.clone());
        blocking(move || {
            let _alone = lock(&engine.tenants.changing);
            engine.drives.forget_tenant(&tenant)?;
            engine.catalog.pools().iter().for_each(|pool| pool.remove_stale());
            erase(&engine.home, &engine.records, &tenant.id)?;
            lock(&engine.tenants.by_name).retain(|_, other| other.id != tenant.id);
            Ok(())
        })
        .await?;
        let [templates, snapshots] =
            [Table::Template, Table::Snapshot].map(|kind| kind.batch_of(&id));
        for batch in [REMOVALS, &templates, &snapshots, ADMINISTRATION] {
            self.publish_batch(batch).await?;
        }
        Ok(())
    }

    /// Each host of a fleet does, so that the last to write anything of the tenant's removes it.
    fn keep_erasing(self: &Arc<Self>, tenant: Arc<Tenant>) {
        let engine = self.clone();
        self.spawn_until_halted(async move {
            while let Err(error) = engine.erase_tenant(&tenant).await {
                tracing::warn!(tenant = tenant.name, %error, "cannot erase a tenant; trying on");
                tokio::time::sleep(ERASE_PAUSE).await;
            }
        });
    }

    /// Makes a tenant, its keys and its templates what the index says, after another host's change.
    /// It blocks.
    pub(crate) fn refresh_tenant(self: &Arc<Self>, id: &str) -> Result<()> {
        let _alone = lock(&self.tenants.changing);
        let name = id.split('.').next().unwrap_or_default();
        let record = self.records.read_now(|tables| tables.find::<TenantRecord>(id, name))?;
        let (known, record) = (self.tenants.with_id(id), record.filter(|it| !it.is_being_deleted));
        let Some(record) = record else {
            known.iter().for_each(|tenant| self.start_erasing(tenant));
            return Ok(());
        };
        let tenant = match known {
            Some(tenant) => tenant,
            None => {
                let tenant = self.open_tenant(record.clone())?;
                let namesake = lock(&self.tenants.by_name).insert(name.into(), tenant.clone());
                namesake.iter().for_each(|namesake| self.start_erasing(namesake));
                tenant
            }
        };
        self.take_record(&tenant, record);
        self.keys.refresh(&self.records, &tenant)?;
        self.refresh_templates(&tenant)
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

    fn open_tenant(&self, record: TenantRecord) -> Result<Arc<Tenant>> {
        let (quota, fleet) = (self.config.quotas.quota(), self.fleet.clone());
        Tenant::open(&self.home, &self.records, record, quota, fleet).map(Arc::new)
    }

    fn take_record(&self, tenant: &Tenant, record: TenantRecord) {
        tenant.ceiling.send_replace(record.ceiling.clone());
        *lock(&tenant.record) = record;
        self.admission.note_quota(tenant);
        self.resize_pools_of(tenant);
    }

    /// One change at a time in all of a fleet, and each to its end even if its caller leaves.
    pub(super) async fn administer<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let engine = self.clone();
        let administered = tokio::spawn(async move {
            let _everywhere = match &engine.fleet {
                Some(fleet) => Some(fleet.lock(ADMINISTRATION).await?),
                None => None,
            };
            let here = engine.clone();
            let changed = blocking(move || {
                let _alone = lock(&here.tenants.changing);
                change()
            });
            let changed = changed.await?;
            engine.publish_batch(ADMINISTRATION).await.map(|()| changed)
        });
        administered.await.map_err(anyhow::Error::from)?
    }

    /// To anybody but an operator, another tenant looks like one that does not exist.
    pub(super) fn visible_tenant(&self, caller: &Caller, name: &str) -> Result<Arc<Tenant>> {
        let tenant = self.tenants.named(name).filter(|tenant| !tenant.deleted.is_cancelled());
        tenant
            .filter(|tenant| caller.reach().is_none_or(|own| own == tenant.id))
            .ok_or_else(|| Error::absent("tenant", name, "hotcell tenant list"))
    }

    pub(super) fn ensure_tenant(&self, caller: &Caller, name: &str) -> Result<Arc<Tenant>> {
        check_name("tenant", name)?;
        match self.tenants.named(name) {
            Some(tenant) if tenant.deleted.is_cancelled() => {
                return Err(Code::Conflict
                    .because("that tenant is being deleted; try again when it is gone"));
            }
            Some(tenant) => return Ok(tenant),
            None => self.disk.require_room(0)?,
        }
        let record = new_record(format!("{name}.{}", random_hex::<6>()?), name);
        let directory = TenantPaths::of(&self.home, &record.id).0;
        let made = self.open_tenant(record.clone()).and_then(|tenant| {
            self.records.write_now(Durability::PowerLoss, |tables| {
                tables.insert(&record.id, &record, &())?;
                caller.audit(tables, "tenant.create", (&record.id, name), "")
            })?;
            Ok(tenant)
        });
        let tenant = made.inspect_err(|_| drop(remove_path(&directory)))?;
        lock(&self.tenants.by_name).insert(name.to_owned(), tenant.clone());
        Ok(tenant)
    }

    /// From here on the deletion happens, even if the daemon dies. It may be asked for again.
    fn mark_deleted(&self, caller: &Caller, name: &str) -> Result<Arc<Tenant>> {
        let tenant = self
            .tenants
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
