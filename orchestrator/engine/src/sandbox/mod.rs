//! Sandboxes: a guest that runs many commands. This is what callers can do with one as a whole.

mod checkpoints;
mod commands;
mod diffs;
mod files;
mod fork;
mod labels;
mod life;
mod live;
mod pause;
mod ports;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_protocol::Request;
use tokio::time::timeout;

pub(crate) use self::commands::CommandJob;
pub use self::files::{FileReader, FileWriter, Files, Watcher};
pub(crate) use self::live::{Job, LiveSandbox};
use crate::admission::{Load, Ticket};
use crate::guest::{Guest, Plan, Workspace, check_env, expect_done};
use crate::home::create_dir;
use crate::model::{Sandbox, SandboxPage, SandboxRequest, SandboxState, SandboxUpdate, timestamp};
use crate::records::{Paging, Survives};
use crate::{Code, Engine, Error, Result, Tenant, lock, new_id};

const LEAST_IDLE: Duration = Duration::from_secs(1);

fn has_ended(id: &str) -> Error {
    Code::Conflict.because(format!(
        "the sandbox {id} has ended; `hotcell sandbox diff {id}` shows its last diff"
    ))
}

/// Removes a sandbox whose maker never learnt of it.
struct Unclaimed(Option<Arc<LiveSandbox>>);

impl Unclaimed {
    fn claim(mut self) -> Option<Sandbox> {
        self.0.take().map(|live| live.record())
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(live) = self.0.take() {
            tokio::spawn(async move { live.engine.remove_sandbox(&live.tenant, &live.id).await });
        }
    }
}

impl Engine {
    /// Returns once it runs and is on record.
    pub async fn create_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        request: SandboxRequest,
    ) -> Result<Sandbox> {
        let plan = Plan::new(self, tenant, &request.sandbox)?;
        let lifetime = self.lifetime(request.lifetime_ms)?;
        labels::check(&request.labels)?;
        check_env(&request.env)?;
        if request.pause_after_idle_ms.is_some_and(|idle| Duration::from_millis(idle) < LEAST_IDLE)
        {
            return Err(Code::InvalidRequest
                .because("a sandbox can pause after a second of idleness at the earliest"));
        }
        self.require_open_for(tenant)?;
        let trees = plan.take_hold(tenant).await?;
        let ticket = self.admit(tenant, plan.load(self, tenant)?).await?;

        let (engine, owner) = (self.clone(), tenant.clone());
        let made = self.to_its_end(tenant, async move {
            let _trees = trees;
            let guest = Guest::open_sandbox(&engine, &owner, &plan, Workspace::Blank).await?;
            let job = Job::new(plan, request.env, guest.placement.clone());
            let record = Sandbox {
                labels: request.labels,
                pause_after_idle_ms: request.pause_after_idle_ms,
                resume_on_use: request
                    .resume_on_use
                    .unwrap_or(request.pause_after_idle_ms.is_some()),
                ..engine.new_sandbox(&job, lifetime)?
            };
            engine.enrol_sandbox(&owner, record, job, guest, ticket).await
        });
        made.await?.claim().ok_or_else(Error::stopping)
    }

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
        self.to_its_end(tenant, async move {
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

    /// Kills every process, makes the workspace its base again, and starts the template's service.
    /// The rest of the guest stays.
    pub async fn reset_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        self.to_its_end(tenant, async move {
            let _in_use = live.wake().await?;
            let _alone = live.workspace.write().await;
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
    pub async fn stop_sandbox(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Sandbox> {
        let live = lock(&tenant.sandboxes).get(id).cloned();
        if let Some(live) = live {
            if live.is_paused() && live.require_not_ending().is_ok() {
                // If no diff can be taken, its checkpoint is the only copy, and must stay.
                self.to_its_end(tenant, live.clone().take_diff()).await?;
            }
            live.end(true).await?;
        }
        self.sandbox(tenant, id).await
    }

    /// Ends it, and deletes its record, logs and diffs.
    pub async fn remove_sandbox(self: &Arc<Self>, tenant: &Arc<Tenant>, id: &str) -> Result<()> {
        let id = self.sandbox(tenant, id).await?.sandbox;
        let (engine, owner) = (self.clone(), tenant.clone());
        self.to_its_end(tenant, async move {
            let live = lock(&owner.sandboxes).get(&id).cloned();
            if let Some(live) = live {
                live.end(false).await?;
            }
            crate::blocking(move || engine.forget_sandbox(&owner, &id)).await
        })
        .await
    }

    async fn live_sandbox(&self, tenant: &Tenant, id: &str) -> Result<Arc<LiveSandbox>> {
        let live = lock(&tenant.sandboxes).get(id).cloned();
        match live {
            Some(live) => {
                live.ready.cancelled().await;
                Ok(live)
            }
            None => Err(has_ended(&self.sandbox(tenant, id).await?.sandbox)),
        }
    }

    /// Waits for room on the host, but not for the tenant's own guests to end.
    async fn admit(&self, tenant: &Tenant, load: Load) -> Result<Ticket> {
        self.admission.require_quota(tenant, load)?;
        let mut ticket = self.admission.request(tenant, load, 1)?;
        let admitted = self
            .draining
            .run_until_cancelled(timeout(self.config.sandboxes.queue_timeout, ticket.admitted()));
        admitted.await.ok_or_else(Error::stopping)?.map_err(|_| {
            Code::Busy
                .because("the host had no room within sandboxes.queue_timeout; try again later")
        })?;
        Ok(ticket)
    }

    async fn enrol_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        record: Sandbox,
        job: Job,
        guest: Guest,
        ticket: Ticket,
    ) -> Result<Unclaimed> {
        let (tenant_id, saved, vm) =
            (tenant.id.clone(), (record.clone(), job.clone()), job.placement.vm.clone());
        let live = LiveSandbox::enter(self, tenant, record, job);
        live.embody(guest, ticket);
        let logs = tenant.logs_of(&live.id);
        let recorded = self.records.write(Survives::PowerLoss, move |tables| {
            let bytes = tables.insert(&tenant_id, &saved.0, &saved.1)?;
            create_dir(&logs, 0o700)?;
            Ok(bytes)
        });
        tenant.count_bytes(
            recorded.await.inspect_err(|_| drop(lock(&tenant.sandboxes).remove(&live.id)))?,
        );
        live.ready.cancel();
        self.spawn(tenant, live.clone().live());
        tracing::info!(sandbox = live.id, tenant = tenant.name, vm, "sandbox created");
        Ok(Unclaimed(Some(live)))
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

    fn new_sandbox(&self, job: &Job, lifetime: Duration) -> Result<Sandbox> {
        let (Job { plan, placement, .. }, now) = (job, SystemTime::now());
        Ok(Sandbox {
            sandbox: new_id('s')?,
            state: SandboxState::Running,
            end_reason: None,
            error: None,
            labels: Default::default(),
            profile: "microvm".into(),
            emulated: self.emulated,
            template: plan.template.clone(),
            template_digest: plan.template_digest,
            vcpus: placement.size.vcpus,
            memory_mib: placement.size.memory_mib,
            start: placement.start,
            created_at: timestamp(now),
            expires_at: timestamp(now + lifetime),
            paused_at: None,
            ended_at: None,
            pause_after_idle_ms: None,
            resume_on_use: false,
            forked_from: None,
            checkpoints: Vec::new(),
            ports: Vec::new(),
            stored_bytes: 0,
            base: plan.base,
            ignore_rules: plan.export.outer_rules.clone(),
            last_diff: None,
            result: None,
        })
    }
}

impl Sandbox {
    /// Its lifetime does not run while it is paused.
    fn own_now(&self) -> SystemTime {
        self.paused_at
            .as_deref()
            .and_then(|at| humantime::parse_rfc3339(at).ok())
            .unwrap_or_else(SystemTime::now)
    }
}
