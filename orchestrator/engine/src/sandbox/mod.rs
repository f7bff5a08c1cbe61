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
use crate::containment::Witness;
use crate::guest::{Guest, Plan, Workspace, check_env, expect_done, may_be_root};
use crate::home::create_dir;
use crate::model::{
    CommandSpec, NetworkUpdate, Profile, Sandbox, SandboxPage, SandboxRequest, SandboxState,
    SandboxUpdate, timestamp,
};
use crate::records::{Paging, Survives};
use crate::{Code, Engine, Error, Result, Tenant, lock, new_id};

const LEAST_IDLE: Duration = Duration::from_secs(1);

fn has_ended(id: &str) -> Error {
    Code::Conflict.because(format!(
        "the sandbox {id} has ended; `hotcell sandbox diff {id}` shows its last diff"
    ))
}

fn require_snapshots(plan: &Plan) -> Result<()> {
    match plan.routing.profile {
        Profile::Microvm => Ok(()),
        profile => Err(Code::ProfileUnavailable.because(format!(
            "the profile {profile} has no snapshots, so it cannot pause, fork or take a checkpoint; use --profile microvm"
        ))),
    }
}

fn check_policy(plan: &Plan, request: &SandboxRequest) -> Result<()> {
    request.pause_after_idle_ms.map(|_| require_snapshots(plan)).transpose()?;
    let policy = &plan.containment.policy;
    if policy
        .caches
        .iter()
        .any(|path| std::path::Path::new(path).starts_with(hotcell_protocol::WORKSPACE_DIR))
    {
        Err(Code::InvalidRequest
            .because("a sandbox's caches must be outside /workspace, which a reset replaces"))
    } else if policy.gives_secrets()
        && request.pause_after_idle_ms.is_some()
        && !request.allow_secrets
    {
        Err(Code::InvalidRequest.because(
            "a pause would store its secrets in the clear; pass --allow-secrets, or broker them",
        ))
    } else {
        Ok(())
    }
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
        let plan = Plan::new(self, tenant, &request.sandbox, None).await?;
        let lifetime = self.lifetime(request.lifetime_ms)?;
        labels::check(&request.labels)?;
        check_env(&request.env)?;
        if request.pause_after_idle_ms.is_some_and(|idle| Duration::from_millis(idle) < LEAST_IDLE)
        {
            return Err(Code::InvalidRequest
                .because("a sandbox can pause after a second of idleness at the earliest"));
        }
        check_policy(&plan, &request)?;
        self.require_open_for(tenant)?;
        let witness = Witness::new(self, tenant, &new_id('s')?, &plan);
        witness.require_no_secret_in(&CommandSpec {
            env: request.env.clone(),
            ..Default::default()
        })?;
        let trees = plan.take_hold(tenant).await?;
        let ticket = self.admit(tenant, plan.load(self, tenant)?).await?;

        let engine = self.clone();
        let made = self.to_its_end(tenant, async move {
            let _trees = trees;
            let enrol = async {
                let guest = Guest::open_sandbox(&witness, &plan, Workspace::Blank).await?;
                let job = Job {
                    allow_secrets: request.allow_secrets,
                    ..Job::new(plan, request.env, guest.placement.clone())
                };
                let record = Sandbox {
                    labels: request.labels,
                    pause_after_idle_ms: request.pause_after_idle_ms,
                    resume_on_use: request
                        .resume_on_use
                        .unwrap_or(request.pause_after_idle_ms.is_some()),
                    ..engine.new_sandbox(&witness.id, &job, lifetime)
                };
                engine.enrol_sandbox(&witness, record, job, guest, ticket).await
            };
            witness.discard_unless(enrol).await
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

    /// Returns once the new rules hold, also for connections that are open.
    pub async fn set_network(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        NetworkUpdate { allow }: NetworkUpdate,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        self.require_within_ceiling(tenant, &allow)?;
        self.to_its_end(tenant, async move {
            let _one_at_a_time = live.rewiring.lock().await;
            if !allow.is_empty() {
                let Job { plan: mut wider, has_had_root, .. } = lock(&live.job).clone();
                wider.containment.policy.network.allow = allow.clone();
                let root = has_had_root || may_be_root(wider.settings.user.as_deref());
                live.engine.require_fit(&live.tenant, &wider, root).await?;
            }
            let edited = live.edit(|record, job| {
                live.require_not_ending()?;
                record.policy.network.allow = allow.clone();
                job.plan.containment.policy = record.policy.clone();
                Ok(())
            });
            let record = edited.await?;
            live.witness.set_rules(allow).await;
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
        self.to_its_end(tenant, async move {
            let _in_use = live.wake().await?;
            let _alone = live.workspace.write().await;
            if live.plan.routing.profile != Profile::Microvm {
                let ticket =
                    live.engine.admission.occupy(&live.tenant, live.guest()?.placement.size.load());
                live.guest()?.note_root_changes().await?;
                let guest =
                    Guest::open_sandbox(&live.witness, &live.plan, Workspace::Blank).await?;
                return live.go_on_with(guest, ticket, Some("the sandbox was reset")).await;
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
        witness: &Arc<Witness>,
        record: Sandbox,
        job: Job,
        guest: Guest,
        ticket: Ticket,
    ) -> Result<Unclaimed> {
        let tenant = &witness.tenant;
        let (tenant_id, saved, vm) =
            (tenant.id.clone(), (record.clone(), job.clone()), job.placement.vm.clone());
        let live = LiveSandbox::enter(witness, record, job);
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

    fn new_sandbox(&self, id: &str, job: &Job, lifetime: Duration) -> Sandbox {
        let (Job { plan, placement, .. }, now) = (job, SystemTime::now());
        Sandbox {
            sandbox: id.into(),
            state: SandboxState::Running,
            end_reason: None,
            error: None,
            labels: Default::default(),
            profile: plan.routing.profile,
            routing: plan.routing.clone(),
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
            policy: plan.containment.policy.clone(),
            ledger: None,
        }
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
