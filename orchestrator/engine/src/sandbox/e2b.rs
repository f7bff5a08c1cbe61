//! Sandbox behaviour that only clients of the E2B API expect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Result, Sandbox};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};

use super::Sandboxes;
use super::driver::Cause;
use super::end::Ending;
use super::live::{LiveSandbox, SandboxJob};
use super::machine::OnFailure;

/// E2B-specific settings, which are stored with the sandbox and inherited by its forks.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct E2bOptions {
    /// If set, the sandbox pauses instead of ending when its lifetime runs out.
    pub pause_on_expiry: Option<ExpiryPause>,
    /// Whether the sandbox's resource usage is sampled regularly.
    pub is_sampled: bool,
    /// The keys that were given an access token, newest last.
    #[serde(rename = "pass_holders")]
    pub token_holders: Vec<String>,
    /// Data of the server's E2B layer, which the engine does not interpret.
    pub notes: serde_json::Value,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ExpiryPause {
    pub keeps_processes: bool,
    /// The lifetime that the sandbox gets when it resumes.
    pub next_lifetime: Duration,
}

/// A sandbox that runs or is paused, and is not about to end.
pub struct ActiveSandbox {
    pub sandbox: Sandbox,
    pub e2b_options: E2bOptions,
    pub root_disk_bytes: u64,
    /// The template's working directory for commands.
    pub directory: Option<String>,
    pub workspace: String,
    /// The port on which the template's service listens.
    pub service_port: Option<u16>,
    pub env: BTreeMap<String, String>,
}

impl ActiveSandbox {
    pub fn of(sandbox: Sandbox, job: &SandboxJob) -> Self {
        Self {
            sandbox,
            workspace: job.plan.workspace().into(),
            service_port: job.plan.settings.ready.as_ref().and_then(|ready| ready.port),
            env: job.env.clone(),
            e2b_options: job.e2b_options.clone(),
            root_disk_bytes: job.placement.size.root_disk_bytes,
            directory: job.plan.settings.directory.clone(),
        }
    }
}

impl Sandboxes {
    /// Finds an active sandbox on any host.
    pub fn active(&self, tenant: &Tenant, id: &str) -> Option<ActiveSandbox> {
        match self.live.get(tenant, id) {
            Some(live) => live.active(),
            None => self.directory.active_elsewhere(tenant, Some(id)).pop(),
        }
    }

    pub fn all_active(&self, tenant: &Tenant) -> Vec<ActiveSandbox> {
        let here = self.live.of(tenant).into_iter().filter_map(|live| live.active());
        here.chain(self.directory.active_elsewhere(tenant, None)).collect()
    }

    /// Returns the tenant of a sandbox that is on this host.
    pub fn owner_of_sandbox(&self, id: &str) -> Option<Arc<Tenant>> {
        self.live.find(id).map(|live| live.tenant.clone())
    }

    pub async fn change_e2b_options(
        &self,
        tenant: &Tenant,
        id: &str,
        change: impl FnOnce(&mut E2bOptions) + Send + 'static,
    ) -> Result<()> {
        let live = self.live_sandbox(tenant, id).await?;
        tenant
            .run_detached(async move {
                let edited = live.edit(|_, job| {
                    change(&mut job.e2b_options);
                    Ok(())
                });
                edited.await.map(drop)
            })
            .await
    }

    /// Ends a sandbox. Unlike a stop, this also ends a paused one whose last diff cannot be taken,
    /// unless it writes a volume.
    pub async fn end_sandbox(self: &Arc<Self>, tenant: &Arc<Tenant>, id: &str) -> Result<()> {
        self.directory.take_from_lost_host(tenant, id).await?;
        match self.live_sandbox(tenant, id).await? {
            live if live.writes_a_volume() => tenant.run_detached(live.stop()).await,
            live => live.end(Ending::WithDiff).await,
        }
    }

    /// Pauses a sandbox with its files alone, so that it boots again when it resumes.
    pub async fn pause_without_memory(&self, tenant: &Tenant, id: &str) -> Result<()> {
        let live = self.live_sandbox(tenant, id).await?;
        tenant.run_detached(live.clone().pause(None, Cause::Request, OnFailure::Report)).await?;
        let _ = live.publish().await;
        self.replication.publish_batch(id).await
    }
}

impl LiveSandbox {
    fn active(&self) -> Option<ActiveSandbox> {
        self.require_not_ending().ok()?;
        Some(ActiveSandbox::of(self.record(), &lock(&self.job)))
    }
}
