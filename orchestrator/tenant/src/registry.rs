//! The tenants that this daemon has open.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use hotcell_api::{DEFAULT_TENANT, Result};
use hotcell_records::Durability;
use hotcell_sync::lock;

use crate::record::TenantRecord;
use crate::tenant::{Tenant, TenantContext};

pub struct TenantRegistry {
    pub default: Arc<Tenant>,
    by_name: Mutex<BTreeMap<String, Arc<Tenant>>>,
}

impl TenantRegistry {
    /// Opens every stored tenant, and creates the default one if it is missing. A tenant whose
    /// deletion an earlier daemon began is opened as deleted.
    pub fn open(context: &TenantContext) -> Result<Self> {
        let mut by_name = BTreeMap::new();
        for record in context.records.all::<TenantRecord>(None, "") {
            let tenant = Tenant::open(context, record?)?;
            by_name.insert(tenant.name.clone(), tenant);
        }
        let default = match by_name.get(DEFAULT_TENANT) {
            Some(default) => default.clone(),
            None => {
                let record = TenantRecord::new(DEFAULT_TENANT.into(), DEFAULT_TENANT);
                context.records.write_now(Durability::PowerLoss, |tables| {
                    tables.insert(&record.id, &record, &())
                })?;
                Tenant::open(context, record)?
            }
        };
        by_name.insert(DEFAULT_TENANT.into(), default.clone());
        Ok(Self { default, by_name: Mutex::new(by_name) })
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        lock(&self.by_name).values().cloned().collect()
    }

    pub fn with_id(&self, id: &str) -> Option<Arc<Tenant>> {
        self.named(id.split('.').next()?).filter(|tenant| tenant.id == id)
    }

    pub fn named(&self, name: &str) -> Option<Arc<Tenant>> {
        lock(&self.by_name).get(name).cloned()
    }

    /// Returns the tenant that had the name before, if there was one.
    pub fn insert(&self, tenant: Arc<Tenant>) -> Option<Arc<Tenant>> {
        lock(&self.by_name).insert(tenant.name.clone(), tenant)
    }

    pub fn remove(&self, id: &str) {
        lock(&self.by_name).retain(|_, tenant| tenant.id != id);
    }
}
