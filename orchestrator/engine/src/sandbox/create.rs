//! Creates sandboxes.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{
    Code, CommandSpec, Error, Instance, Result, Sandbox, SandboxRequest, SandboxState,
    check_labels, timestamp,
};
use hotcell_guests::{Filters, Guest, LedgerRecorder, Plan, Ticket, Workspace, check_env};
use hotcell_home::create_dir;
use hotcell_records::{Durability, Table, new_id};
use hotcell_tenant::{Load, Tenant};

use super::Sandboxes;
use super::checkpoints::CheckpointRef;
use super::e2b::E2bOptions;
use super::live::{LiveSandbox, SandboxJob};

const LEAST_IDLE: Duration = Duration::from_secs(1);
/// The lifetime of an instance, which its service ends.
const FOR_GOOD: Duration = Duration::from_hours(100 * 365 * 24);

/// A sandbox request, with the options that only the E2B API or a service sets.
#[derive(Default)]
pub struct CreateSandbox {
    pub request: SandboxRequest,
    pub e2b_options: E2bOptions,
    pub filters: Filters,
    pub instance: Option<Instance>,
}

fn check_caches(plan: &Plan) -> Result<()> {
    let caches = &plan.containment.policy.caches;
    if caches.iter().any(|path| Path::new(path).starts_with(plan.workspace())) {
        return Err(Code::InvalidRequest.because(format!(
            "a sandbox's caches must be outside {}, which a reset replaces",
            plan.workspace()
        )));
    }
    Ok(())
}

fn discard_files(tenant: &Tenant, id: &str) {
    let _ = hotcell_runtime::remove_path(&tenant.paths.checkpoints_of(id));
}

/// Removes a new sandbox unless it is claimed, so that a caller who leaves strands none.
pub struct RemoveOnDrop(pub Option<Arc<LiveSandbox>>);

impl RemoveOnDrop {
    pub fn claim(mut self) -> Option<Sandbox> {
        self.0.take().map(|live| live.record())
    }
}

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        if let Some(live) = self.0.take() {
            tokio::spawn(
                async move { live.service.remove_sandbox(&live.tenant, &live.id, true).await },
            );
        }
    }
}

impl Sandboxes {
    /// Creates a sandbox, and returns once it is running and recorded.
    pub async fn create_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        mut order: CreateSandbox,
    ) -> Result<Sandbox> {
        let mut plan = self.planner.plan(tenant, &order.request.sandbox, None).await?;
        plan.containment.add_filters(&self.config, tenant, std::mem::take(&mut order.filters))?;
        let made = self.start_from_pool(tenant, plan, order).await?;
        if let Some(live) = &made.0 {
            live.await_listed_service().await;
        }
        made.claim().ok_or_else(Error::stopping)
    }

    pub(super) async fn start_from_pool(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        plan: Plan,
        order: CreateSandbox,
    ) -> Result<RemoveOnDrop> {
        let load = plan.load(&self.catalog, tenant)?;
        let guests = self.guests.clone();
        let open = async move |recorder: Arc<LedgerRecorder>, plan| {
            Guest::open_sandbox(&guests, &recorder, &plan, Workspace::Blank).await
        };
        self.start_sandbox(tenant, (plan, load), order, open).await
    }

    pub(super) async fn start_sandbox<F: Future<Output = Result<Guest>> + Send>(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        (mut plan, load): (Plan, Load),
        CreateSandbox { request, e2b_options, instance, .. }: CreateSandbox,
        open: impl FnOnce(Arc<LedgerRecorder>, Plan) -> F + Send + 'static,
    ) -> Result<RemoveOnDrop> {
        let lifetime =
            if instance.is_some() { FOR_GOOD } else { self.lifetime(request.lifetime_ms)? };
        plan.set_variables(&request.env);
        check_labels(&request.labels)?;
        check_env(&request.env)?;
        if request.pause_after_idle_ms.is_some_and(|idle| Duration::from_millis(idle) < LEAST_IDLE)
        {
            return Err(Code::InvalidRequest
                .because("a sandbox can pause after a second of idleness at the earliest"));
        }
        check_caches(&plan)?;
        tenant.require_open()?;
        let recorder = self.guests.new_recorder(tenant, &new_id('s')?, &plan);
        recorder.require_no_secret_in(&CommandSpec {
            env: request.env.clone(),
            ..Default::default()
        })?;
        let trees = plan.pin_inputs(tenant).await?;
        tenant.objects().publish_trees(tenant, plan.trees()).await?;
        let ticket = self.admit(tenant, load).await?;

        let service = self.clone();
        tenant
            .run_detached(async move {
                let _trees = trees;
                let register = async {
                    // A template's service may take half an hour to get ready.
                    let stopping = &service.lifecycle.stopping;
                    let opened = stopping.run_until_cancelled(open(recorder.clone(), plan.clone()));
                    let guest = opened.await.ok_or_else(Error::stopping)??;
                    let job = SandboxJob {
                        allow_secrets: request.allow_secrets,
                        e2b_options,
                        ..SandboxJob::new(plan, request.env, guest.placement.clone())
                    };
                    let record = Sandbox {
                        labels: request.labels,
                        instance,
                        pause_after_idle_ms: request.pause_after_idle_ms,
                        resume_on_use: request
                            .resume_on_use
                            .unwrap_or(request.pause_after_idle_ms.is_some()),
                        ..service.new_sandbox(&recorder.id, &job, lifetime)
                    };
                    service.register_sandbox(&recorder, record, job, guest, ticket).await
                };
                recorder.discard_unless(register).await
            })
            .await
    }

    pub(super) async fn register_sandbox(
        self: &Arc<Self>,
        recorder: &Arc<LedgerRecorder>,
        mut record: Sandbox,
        mut job: SandboxJob,
        guest: Guest,
        ticket: Ticket,
    ) -> Result<RemoveOnDrop> {
        let tenant = &recorder.tenant;
        job.drives = Some(CheckpointRef::drives_of(recorder, &guest).await?);
        record.notices = guest.notices.clone();
        // The lock keeps other hosts from its volumes until they know of the sandbox.
        let _volumes = match record.policy.written_volumes().next() {
            Some(_) => Some(self.replication.lock(&Table::Volume.batch_of(&tenant.id)).await),
            None => None,
        };
        let _volumes =
            _volumes.transpose().inspect_err(|_| discard_files(tenant, &record.sandbox))?;
        let (tenant_id, vm) = (tenant.id.clone(), job.placement.vm.clone());
        let live = LiveSandbox::enter(self, recorder, record, job);
        let saved = live.record_and_job();
        live.attach_guest(guest, ticket);
        let logs = tenant.paths.logs_of(&live.id);
        let recorded = self.records.write(Durability::PowerLoss, move |tables| {
            for (_, volume) in saved.0.policy.written_volumes() {
                tables.claim_volume(&tenant_id, volume, &saved.0)?;
            }
            let bytes = tables.insert(&tenant_id, &saved.0, &saved.1)?;
            create_dir(&logs, 0o700)?;
            Ok(bytes + tables.note_sandbox_state(&tenant_id, None, &saved.0)?)
        });
        tenant.count_bytes(recorded.await.inspect_err(|_| {
            self.live.remove(tenant, &live.id);
            discard_files(tenant, &live.id);
        })?);
        live.ready.cancel();
        tenant.spawn(live.clone().live());
        tracing::info!(sandbox = live.id, tenant = tenant.name, vm, "sandbox created");
        let made = RemoveOnDrop(Some(live.clone()));
        live.publish().await.map(|()| made)
    }

    pub(super) fn new_sandbox(&self, id: &str, job: &SandboxJob, lifetime: Duration) -> Sandbox {
        let (SandboxJob { plan, placement, .. }, now) = (job, SystemTime::now());
        Sandbox {
            sandbox: id.into(),
            state: SandboxState::Running,
            end_reason: None,
            error: None,
            notices: Vec::new(),
            labels: Default::default(),
            profile: plan.routing.profile,
            routing: plan.routing.clone(),
            emulated: self.emulated,
            host: self.replication.host_name(),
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
            usage: Default::default(),
            base: plan.base,
            git_dir: plan.git_dir,
            ignore_rules: plan.export.outer_rules.clone(),
            origin: plan.origin.clone(),
            last_diff: None,
            result: None,
            policy: plan.containment.policy.clone(),
            ledger: None,
            revision: plan.revision.clone(),
            artifacts: Vec::new(),
            health: (plan.agent_is_current && plan.settings.start.is_some()).then(Default::default),
            instance: None,
        }
    }
}
