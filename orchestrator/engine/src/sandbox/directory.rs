//! Where sandboxes are that do not run on this host, and how one changes hosts.

use std::sync::Arc;

use async_trait::async_trait;
use hotcell_api::{Command, Error, Result, Sandbox};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;

use super::Sandboxes;
use super::commands::CommandJob;
use super::e2b::ActiveSandbox;
use super::live::{LiveSandbox, SandboxJob};

#[async_trait]
pub trait SandboxDirectory: Send + Sync {
    /// Whether another host holds this sandbox, which has not ended.
    fn is_elsewhere(&self, id: &str) -> bool;

    /// Why a sandbox that has not ended is not on this host. `None` if no other host can have it.
    fn why_absent(&self, id: &str) -> Option<Error>;

    /// For a request that has no use for a sandbox's files: if those are on a lost host, the sandbox
    /// comes here without them.
    async fn take_from_lost_host(&self, tenant: &Arc<Tenant>, id: &str) -> Result<()>;

    /// The tenant's sandboxes on other hosts, or `only` that one. It blocks.
    fn active_elsewhere(&self, tenant: &Tenant, only: Option<&str>) -> Vec<ActiveSandbox>;

    /// The sandboxes of other hosts, each with the keys that hold an access token for it.
    fn token_holders_elsewhere(&self) -> Vec<(String, Vec<String>)>;
}

/// Every sandbox is on this host.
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

    /// Goes on with a sandbox of another host, and with its unfinished commands. `lost` says why it
    /// has no guest. It blocks.
    pub fn adopt(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        sandbox: (Sandbox, SandboxJob),
        commands: Vec<(Command, CommandJob)>,
        lost: Error,
    ) {
        LiveSandbox::adopt(self, tenant, sandbox, commands, Some(lost));
    }

    /// Ends this host's guest of a sandbox that another host holds now. Nothing that this host writes
    /// of it counts any more.
    pub fn abandon(&self, tenant: &Tenant, id: &str) {
        let Some(live) = self.live.get(tenant, id) else { return };
        live.keeps_diff.get_or_init(|| false);
        live.moved.cancel();
        live.ending.cancel();
        live.hang_up("another host has the sandbox");
    }

    /// If this host has abandoned the sandbox, returns once it is done with it.
    pub async fn await_abandoned(&self, tenant: &Tenant, id: &str) {
        if let Some(live) = self.live.get(tenant, id).filter(|live| live.moved.is_cancelled()) {
            live.ended.cancelled().await;
        }
    }

    /// Runs `work` if the sandbox is paused and unused, and keeps it so meanwhile.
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
        if live.is_paused() && !live.ending.is_cancelled() { work.await } else { Ok(()) }
    }

    pub fn running_command_ids(&self, tenant: &Tenant, id: &str) -> Vec<String> {
        let live = self.live.get(tenant, id);
        live.map(|live| lock(&live.commands).keys().cloned().collect()).unwrap_or_default()
    }
}

impl LiveSandbox {
    /// Tells other hosts of its changes, and of the room that it has freed. What cannot be told now
    /// is told later.
    pub(super) async fn publish(&self) -> Result<()> {
        let (replication, tenant) = (&self.service.replication, &self.tenant);
        tokio::try_join!(replication.publish(&self.id), tenant.quotas().report(tenant)).map(drop)
    }
}
