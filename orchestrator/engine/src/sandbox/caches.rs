//! A sandbox publishes its caches when it is asked to, since it has no exit status that could decide.

use std::sync::Arc;

use hotcell_api::{CacheList, Code, Result, Trust};
use hotcell_tenant::Tenant;

use super::Sandboxes;

impl Sandboxes {
    /// The caches get the keys of the dependency files that the workspace has now.
    pub async fn publish_caches(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<CacheList> {
        let live = self.live_sandbox(tenant, id).await?;
        if live.plan.containment.policy.trust == Trust::External {
            return Err(Code::Forbidden.because(
                "external code publishes no cache; make the sandbox with --trust semi or internal",
            ));
        }
        tenant.require_room()?;
        let published = async move {
            let _in_use = live.wake().await?;
            let (_alone, _writes) = (live.workspace.write().await, live.tenant.pin_new_objects());
            let guest = live.guest()?;
            let exported = guest.export(live.upstream().base).await?;
            let caches = (guest.placement.caches.clone(), exported.tree);
            let mut caches =
                live.service.drives.rekey_caches(&live.tenant, &live.plan, caches).await?;
            let failures = guest.publish_caches(&mut caches, &exported.written).await;
            match failures.is_empty() {
                true => Ok(CacheList { caches }),
                false => Err(Code::Conflict.because(failures.join("; "))),
            }
        };
        tenant.run_detached(published).await
    }
}
