//! The tasks or the sandboxes that this daemon is running.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hotcell_sync::lock;
use hotcell_tenant::Tenant;

/// Running work, keyed by tenant id and then by the work's own id.
pub struct LiveTable<T>(Mutex<HashMap<String, HashMap<String, Arc<T>>>>);

impl<T> Default for LiveTable<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> LiveTable<T> {
    pub fn get(&self, tenant: &Tenant, id: &str) -> Option<Arc<T>> {
        lock(&self.0).get(&tenant.id)?.get(id).cloned()
    }

    /// Finds work by its id, in any tenant.
    pub fn find(&self, id: &str) -> Option<Arc<T>> {
        lock(&self.0).values().find_map(|own| own.get(id)).cloned()
    }

    pub fn of(&self, tenant: &Tenant) -> Vec<Arc<T>> {
        lock(&self.0).get(&tenant.id).into_iter().flat_map(HashMap::values).cloned().collect()
    }

    pub fn ids(&self, tenant: &Tenant) -> Vec<String> {
        lock(&self.0).get(&tenant.id).into_iter().flat_map(HashMap::keys).cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.0).values().flat_map(HashMap::values).cloned().collect()
    }

    pub fn count(&self, tenant: &Tenant) -> usize {
        lock(&self.0).get(&tenant.id).map_or(0, HashMap::len)
    }

    pub fn insert(&self, tenant: &Tenant, id: String, work: Arc<T>) {
        lock(&self.0).entry(tenant.id.clone()).or_default().insert(id, work);
    }

    /// Returns the removed work, so that it is dropped after the table's lock is released.
    pub fn remove(&self, tenant: &Tenant, id: &str) -> Option<Arc<T>> {
        let mut tenants = lock(&self.0);
        let own = tenants.get_mut(&tenant.id)?;
        let removed = own.remove(id);
        if own.is_empty() {
            tenants.remove(&tenant.id);
        }
        removed
    }
}
