//! Whether a key has the trust that a request needs.

use std::sync::Arc;

use hotcell_api::{Code, DEFAULT_TENANT, Result, Trust};
use hotcell_guests::HostResources;
use hotcell_records::Records;
use hotcell_tenant::Caller;

use crate::sandbox::Sandboxes;
use crate::task::Tasks;
use crate::tenancy::Tenants;

/// Compares the trust of a key with that of the work that its request can affect.
pub struct Authorizer {
    records: Records,
    tenants: Arc<Tenants>,
    tasks: Arc<Tasks>,
    sandboxes: Arc<Sandboxes>,
}

impl Authorizer {
    pub(crate) fn new(
        host: &HostResources,
        tenants: &Arc<Tenants>,
        tasks: &Arc<Tasks>,
        sandboxes: &Arc<Sandboxes>,
    ) -> Arc<Self> {
        Arc::new(Self {
            records: host.records.clone(),
            tenants: tenants.clone(),
            tasks: tasks.clone(),
            sandboxes: sandboxes.clone(),
        })
    }

    /// Checks that the caller has the trust of a task or sandbox. An unknown id passes, so that the
    /// route reports it.
    pub async fn require_trust_of(&self, caller: &Caller, id: &str) -> Result<()> {
        if caller.may_claim(Trust::Internal).is_ok() {
            return Ok(());
        }
        let policy = match id.starts_with('s') {
            true => self.sandboxes.sandbox(&caller.tenant, id).await.map(|sandbox| sandbox.policy),
            false => self.tasks.task(&caller.tenant, id).await.map(|task| task.record().policy),
        };
        match policy {
            Err(error) if error.code == Code::NotFound => Ok(()),
            policy => caller.may_claim(policy?.trust),
        }
    }

    /// Checks that the caller has the trust of all work in the named tenant, or else in its own. No
    /// work is more trusted than the tenant's most trusted key or, in `default`, than the owner.
    pub async fn require_trust_of_tenant(&self, caller: &Caller, name: Option<&str>) -> Result<()> {
        if caller.trust == Trust::Internal {
            return Ok(());
        }
        let tenant = match name.map(|name| self.tenants.visible_tenant(caller, name)) {
            None => caller.tenant.clone(),
            Some(Ok(tenant)) => tenant,
            Some(Err(_)) => return Ok(()),
        };
        if tenant.name == DEFAULT_TENANT {
            return caller.may_claim(Trust::Internal);
        }
        let id = tenant.id.clone();
        let highest = self.records.scanning(&tenant.id, move |records| {
            records.read_now(|tables| tables.highest_trust_of_keys(&id))
        });
        caller.may_claim(highest.await?)
    }
}
