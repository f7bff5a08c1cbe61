//! Sandboxes: a guest that runs many commands. This is what callers can do with one as a whole.

mod checkpoints;
mod commands;
mod create;
mod diffs;
mod files;
mod fork;
mod labels;
mod life;
mod live;
mod manner;
mod moving;
mod passes;
mod pause;
mod ports;
mod recovery;
mod snapshots;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{
    Code, Error, Profile, Result, Rule, Sandbox, SandboxPage, SandboxState, SandboxUpdate,
    timestamp,
};
use hotcell_protocol::Request;
use hotcell_records::{Paging, REMOVALS};
use hotcell_sync::{blocking, lock};
use tokio::time::timeout;

pub(crate) use self::commands::CommandJob;
pub use self::commands::RunningCommand;
pub use self::create::CreateSandbox;
pub use self::files::{FileReader, FileWriter, Files, Watcher};
pub(crate) use self::live::{LiveSandbox, SandboxJob};
pub use self::manner::{ActiveSandbox, E2bOptions, ExpiryPause};
pub(crate) use self::moving::sandbox_dependencies;
pub use self::passes::is_same;
pub use self::snapshots::Snapshot;
pub use self::usage::Sample;
use crate::admission::{Load, Ticket};
use crate::containment::Filters;
use crate::engine::Engine;
use crate::fleet::IndexedWork;
use crate::guest::{Guest, Plan, Workspace, expect_done, may_be_root};
use crate::template::SettingsExt;
use crate::tenancy::Tenant;

fn has_ended(id: &str) -> Error {
    Code::Conflict.because(format!(
        "the sandbox {id} has ended; `hotcell sandbox diff {id}` shows its last diff"
    ))
}

fn has_moved() -> Error {
    Code::Unavailable.because("the sandbox has just gone to another host; try again")
}

fn awaits_host(id: &str, host: &str) -> Error {
    Code::Unavailable.because(format!(
        "the sandbox's files are on the host {host}, which is lost; it goes on when that host is back, \
         unless you give them up with `hotcell sandbox rollback`, `stop` or `rm {id}`"
    ))
}

fn require_snapshots(plan: &Plan) -> Result<()> {
    match plan.routing.profile {
        Profile::Microvm => Ok(()),
        profile => Err(Code::ProfileUnavailable.because(format!(
            "the profile {profile} has no snapshots, so it cannot fork or take a checkpoint; use --profile microvm"
        ))),
    }
}

impl Engine {
    pub async fn sandbox(&self, tenant: &Tenant, id: &str) -> Result<Sandbox> {
        if let Some(live) = lock(&tenant.sandboxes).get(id) {
            return Ok(live.record());
        }
        let recorded = self.records.find(&tenant.id, id).await?;
        recorded.ok_or_else(|| Error::absent("sandbox", id, "hotcell sandbox list --all"))
    }

    /// Those in one of `states` that have all of `labels`, each `NAME=VALUE` or `NAME`.
    pub async fn sandboxes(
        &self,
        tenant: &Tenant,
        states: Vec<SandboxState>,
        labels: Vec<String>,
        paging: Paging,
    ) -> Result<SandboxPage> {
        let wanted = move |sandbox: &Sandbox| {
            states.contains(&sandbox.state)
                && labels.iter().all(|wanted| labels::matches(&sandbox.labels, wanted))
        };
        let (sandboxes, next_cursor) =
            self.records.page(Some(&tenant.id), "", paging, wanted).await?;
        Ok(SandboxPage { sandboxes, next_cursor })
    }

    pub async fn update_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        update: SandboxUpdate,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        let lifetime =
            update.lifetime_ms.map(|lifetime| self.lifetime(Some(lifetime))).transpose()?;
        self.run_detached(tenant, async move {
            let edited = live.edit(|record, _| {
                live.require_not_ending()?;
                if let Some(lifetime) = lifetime {
                    record.expires_at = timestamp(record.own_now() + lifetime);
                }
                labels::update(&mut record.labels, update.labels)
            });
            edited.await
        })
        .await
    }

    /// Returns once the new rules hold, also for connections that are open. Without `filters`, it
    /// keeps those that it has.
    pub async fn set_network(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        allow: Vec<Rule>,
        filters: Option<Filters>,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        self.require_within_ceiling(tenant, &allow)?;
        self.run_detached(tenant, async move {
            let _one_at_a_time = live.rewiring.lock().await;
            if !allow.is_empty() {
                let SandboxJob { plan: mut wider, has_had_root, .. } = lock(&live.job).clone();
                wider.containment.policy.network.allow = allow.clone();
                let root = has_had_root || may_be_root(wider.settings.user.as_deref());
                live.engine.require_fit(&live.tenant, &wider, root).await?;
            }
            let edited = live.edit(|record, job| {
                live.require_not_ending()?;
                record.policy.network.allow = allow.clone();
                let containment = &mut job.plan.containment;
                containment.policy = record.policy.clone();
                filters.map_or(Ok(()), |it| {
                    containment.replace_filters(&live.engine, &live.tenant, it)
                })
            });
            let record = edited.await?;
            let reach = lock(&live.job).plan.containment.reach(&live.engine, &live.tenant)?;
            live.recorder.set_rules(reach).await;
            Ok(record)
        })
        .await
    }

    /// Kills every process, makes the workspace its base again, and starts the template's service.
    /// The rest of a microVM stays. A container cannot remount its workspace, so a new one takes its place.
    pub async fn reset_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        self.run_detached(tenant, async move {
            let _in_use = live.wake().await?;
            let _alone = live.workspace.write().await;
            if live.plan.routing.profile != Profile::Microvm {
                let ticket =
                    live.engine.admission.occupy(&live.tenant, live.guest()?.placement.size.load());
                live.guest()?.note_root_changes().await?;
                let guest =
                    Guest::open_sandbox(&live.recorder, &live.plan, Workspace::Blank).await?;
                let reset = live.switch_guest(guest, ticket, Some("the sandbox was reset")).await;
                live.sweep_checkpoints().await;
                return reset;
            }
            let (link, limits) = (live.guest()?.link().clone(), &live.engine.config.tasks);
            let slow = |_| {
                Code::GuestFailed.because(
                    "the guest did not reset within tasks.diff_timeout; remove the sandbox",
                )
            };
            expect_done(
                timeout(limits.diff_timeout, link.call(Request::Reset).reply())
                    .await
                    .map_err(slow)??,
            )?;
            live.plan.settings.service(limits)?.start(&link).await?;
            Ok(live.record())
        })
        .await
    }

    /// Ends it with a final diff. For one that has ended it does nothing.
    pub async fn stop_sandbox(self: &Arc<Self>, tenant: &Arc<Tenant>, id: &str) -> Result<Sandbox> {
        self.stop_awaiting_host(tenant, id).await?;
        let live = lock(&tenant.sandboxes).get(id).cloned();
        if let Some(live) = live {
            live.await_ready().await;
            if live.is_paused() && live.require_not_ending().is_ok() {
                // If no diff can be taken, its checkpoint is the only copy, and must stay.
                self.run_detached(tenant, live.clone().take_diff()).await?;
            }
            live.end(true).await?;
        }
        self.sandbox(tenant, id).await
    }

    /// Ends it, and deletes its record, logs and diffs.
    pub async fn remove_sandbox(self: &Arc<Self>, tenant: &Arc<Tenant>, id: &str) -> Result<()> {
        self.stop_awaiting_host(tenant, id).await?;
        let Sandbox { sandbox: id, ended_at, .. } = self.sandbox(tenant, id).await?;
        let is_elsewhere = |it: IndexedWork| it.holder != self.host_name();
        if ended_at.is_none()
            && self.fleet.as_ref().and_then(|it| it.work_index.get(&id)).is_some_and(is_elsewhere)
        {
            return Err(has_moved());
        }
        let (engine, owner) = (self.clone(), tenant.clone());
        self.run_detached(tenant, async move {
            let live = lock(&owner.sandboxes).get(&id).cloned();
            if let Some(live) = live {
                live.end(false).await?;
            }
            let forgetter = engine.clone();
            blocking(move || forgetter.forget_sandbox(&owner, &id)).await?;
            engine.publish_batch(REMOVALS).await
        })
        .await
    }

    async fn live_sandbox(&self, tenant: &Tenant, id: &str) -> Result<Arc<LiveSandbox>> {
        let live = lock(&tenant.sandboxes).get(id).cloned();
        match live {
            Some(live) => {
                live.await_ready().await;
                Ok(live)
            }
            None => match self.sandbox(tenant, id).await? {
                Sandbox { ended_at: None, .. } if self.fleet.is_some() => {
                    Err(self.awaited_host(id).map_or_else(has_moved, |host| awaits_host(id, &host)))
                }
                Sandbox { sandbox, .. } => Err(has_ended(&sandbox)),
            },
        }
    }

    /// Waits for room on the host, but not for the tenant's own guests to end.
    async fn admit(&self, tenant: &Tenant, load: Load) -> Result<Ticket> {
        let mut ticket = self.ticket_within_quota(tenant, load).await?;
        let admitted = self
            .draining
            .run_until_cancelled(timeout(self.config.sandboxes.queue_timeout, ticket.admitted()));
        admitted.await.ok_or_else(Error::stopping)?.map_err(|_| {
            Code::Busy
                .because("the host had no room within sandboxes.queue_timeout; try again later")
        })?;
        Ok(ticket)
    }

    fn lifetime(&self, wanted_ms: Option<u64>) -> Result<Duration> {
        let limits = &self.config.sandboxes;
        let lifetime = wanted_ms.map_or(limits.lifetime, Duration::from_millis);
        if lifetime.is_zero() || lifetime > limits.max_lifetime {
            return Err(Code::LimitExceeded.because(format!(
                "the lifetime must be from 1ms to {} (sandboxes.max_lifetime)",
                humantime::format_duration(limits.max_lifetime)
            )));
        }
        Ok(lifetime)
    }
}
