//! Finds sandboxes on other hosts, and moves sandboxes between hosts.

use std::sync::Arc;

use async_trait::async_trait;
use hotcell_api::{Command, Error, Result, Sandbox};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;

use super::Sandboxes;
use super::commands::CommandJob;
use super::e2b::ActiveSandbox;
use super::end::Ending;
use super::live::{LiveSandbox, SandboxJob};

#[async_trait]
pub trait SandboxDirectory: Send + Sync {
    /// Whether another host holds this sandbox, which has not ended.
    fn is_elsewhere(&self, id: &str) -> bool;

    /// Explains why an unfinished sandbox is not on this host. Returns `None` on a standalone host.
    fn why_absent(&self, id: &str) -> Option<Error>;

    /// Takes over a sandbox from a lost host without its files, for a request that does not need
    /// them.
    async fn take_from_lost_host(&self, tenant: &Arc<Tenant>, id: &str) -> Result<()>;

    /// Takes over a sandbox that no living host holds, with its files if there are any.
    async fn take_if_unheld(&self, tenant: &Arc<Tenant>, id: &str) -> Result<()>;

    /// The tenant's sandboxes on other hosts, or `only` that one. It blocks.
    fn active_elsewhere(&self, tenant: &Tenant, only: Option<&str>) -> Vec<ActiveSandbox>;

    /// The sandboxes of other hosts, each with the keys that hold an access token for it.
    fn token_holders_elsewhere(&self) -> Vec<(String, Vec<String>)>;
}

/// The directory of a standalone host, where every sandbox is local.
pub struct LocalDirectory;

#[async_trait]
impl SandboxDirectory for LocalDirectory {
    fn is_elsewhere(&self, _: &str) -> bool {
        false
    }

    fn why_absent(&self, _: &str) -> Option<Error> {
        None
    }

    async fn take_from_lost_host(&self, _: &Arc<Tenant>, _: &str) -> Result<()> {
        Ok(())
    }

    async fn take_if_unheld(&self, _: &Arc<Tenant>, _: &str) -> Result<()> {
        Ok(())
    }

    fn active_elsewhere(&self, _: &Tenant, _: Option<&str>) -> Vec<ActiveSandbox> {
        Vec::new()
    }

    fn token_holders_elsewhere(&self) -> Vec<(String, Vec<String>)> {
        Vec::new()
    }
}

impl Sandboxes {
    pub fn is_here(&self, tenant: &Tenant, id: &str) -> bool {
        self.live.get(tenant, id).is_some()
    }

    /// Adopts another host's sandbox and its unfinished commands. `lost` says why it has no guest.
    /// It blocks.
    pub fn adopt(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        sandbox: (Sandbox, SandboxJob),
        commands: Vec<(Command, CommandJob)>,
        lost: Error,
    ) {
        LiveSandbox::adopt(self, tenant, sandbox, commands, Some(lost));
    }

    /// Ends the local guest of a sandbox that another host now holds. Later local writes to the
    /// sandbox no longer count.
    pub fn abandon(&self, tenant: &Tenant, id: &str) {
        let Some(live) = self.live.get(tenant, id) else { return };
        live.begin_to_end(Ending::Moved);
        live.hang_up("another host has the sandbox");
    }

    /// Waits until an abandoned sandbox has been torn down on this host.
    pub async fn await_abandoned(&self, tenant: &Tenant, id: &str) {
        if let Some(live) =
            self.live.get(tenant, id).filter(|it| it.ending() == Some(Ending::Moved))
        {
            live.ended.cancelled().await;
        }
    }

    /// Runs `work` if the sandbox is paused and unused, and keeps it paused meanwhile.
    pub async fn while_paused(
        &self,
        tenant: &Tenant,
        id: &str,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let Some(live) = self.live.get(tenant, id) else { return Ok(()) };
        let (Ok(_alone), Ok(_editing)) = (live.workspace.try_write(), live.editing.try_lock())
        else {
            return Ok(());
        };
        if live.is_paused() && live.ending().is_none() { work.await } else { Ok(()) }
    }

    pub fn running_command_ids(&self, tenant: &Tenant, id: &str) -> Vec<String> {
        let live = self.live.get(tenant, id);
        live.map(|live| lock(&live.commands).keys().cloned().collect()).unwrap_or_default()
    }
}

impl LiveSandbox {
    /// Publishes the sandbox's changes and its tenant's usage. After a failure, both are retried in
    /// the background.
    pub(super) async fn publish(&self) -> Result<()> {
        let (replication, tenant) = (&self.service.replication, &self.tenant);
        tokio::try_join!(replication.publish(&self.id), tenant.quotas().report(tenant)).map(drop)
    }
}
