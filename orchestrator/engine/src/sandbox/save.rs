//! Takes from a sandbox what a template of it needs.

use std::sync::Arc;

use hotcell_api::{Code, Result};
use hotcell_tenant::Tenant;

use super::Sandboxes;
use crate::template::SavedRoot;

impl Sandboxes {
    /// Saves what the sandbox has changed outside its workspace. The sandbox goes on.
    pub async fn save_root(self: &Arc<Self>, tenant: &Arc<Tenant>, id: &str) -> Result<SavedRoot> {
        let live = self.live_sandbox(tenant, id).await?;
        let template = live.plan.find_template(&self.catalog, tenant)?;
        if live.plan.template_digest != Some(template.digest) {
            return Err(Code::Conflict.because(
                "`hotcell setup` has replaced the sandbox's template since it started; prepare a new sandbox",
            ));
        }
        tenant.require_open()?;
        let layer = tempfile::NamedTempFile::new_in(self.runtime.scratch())?.into_temp_path();
        let saved = async move {
            let _in_use = live.wake().await?;
            let _alone = live.workspace.write().await;
            let digest = live.guest()?.export_root(&layer, live.tenant.room_for_layers()).await?;
            Ok(SavedRoot { template, layer, digest })
        };
        tenant.run_detached(saved).await
    }
}
