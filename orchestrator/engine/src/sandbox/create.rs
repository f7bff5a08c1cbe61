//! From a request to a sandbox that runs and is on record.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::checkpoints::Saved;
use super::{Job, LiveSandbox, Manner, labels};
use crate::admission::{Load, Ticket};
use crate::containment::{Filters, Witness};
use crate::guest::{Guest, Plan, Workspace, check_env};
use crate::home::create_dir;
use crate::model::{CommandSpec, Sandbox, SandboxRequest, SandboxState, timestamp};
use crate::records::Survives;
use crate::{Code, Engine, Error, Result, Tenant, lock, new_id};

const LEAST_IDLE: Duration = Duration::from_secs(1);

/// A request, with what only the front for another API asks for.
#[derive(Default)]
pub struct Order {
    pub request: SandboxRequest,
    pub manner: Manner,
    pub filters: Filters,
}

fn check_caches(plan: &Plan) -> Result<()> {
    let caches = &plan.containment.policy.caches;
    if caches.iter().any(|path| Path::new(path).starts_with(hotcell_protocol::WORKSPACE_DIR)) {
        return Err(Code::InvalidRequest
            .because("a sandbox's caches must be outside /workspace, which a reset replaces"));
    }
    Ok(())
}

/// Removes a sandbox whose maker never learnt of it.
pub(super) struct Unclaimed(pub Option<Arc<LiveSandbox>>);

impl Unclaimed {
    pub fn claim(mut self) -> Option<Sandbox> {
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
        mut order: Order,
    ) -> Result<Sandbox> {
        let mut plan = Plan::new(self, tenant, &order.request.sandbox, None).await?;
        plan.containment.add_filters(self, tenant, std::mem::take(&mut order.filters))?;
        let load = plan.load(self, tenant)?;
        let open = async |witness: Arc<Witness>, plan| {
            Guest::open_sandbox(&witness, &plan, Workspace::Blank).await
        };
        let made = self.start_sandbox(tenant, (plan, load), order, open).await?;
        made.claim().ok_or_else(Error::stopping)
    }

    pub(super) async fn start_sandbox<F: Future<Output = Result<Guest>> + Send>(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        (plan, load): (Plan, Load),
        Order { request, manner, .. }: Order,
        open: impl FnOnce(Arc<Witness>, Plan) -> F + Send + 'static,
    ) -> Result<Unclaimed> {
        let lifetime = self.lifetime(request.lifetime_ms)?;
        labels::check(&request.labels)?;
        check_env(&request.env)?;
        if request.pause_after_idle_ms.is_some_and(|idle| Duration::from_millis(idle) < LEAST_IDLE)
        {
            return Err(Code::InvalidRequest
                .because("a sandbox can pause after a second of idleness at the earliest"));
        }
        check_caches(&plan)?;
        self.require_open_for(tenant)?;
        let witness = Witness::new(self, tenant, &new_id('s')?, &plan);
        witness.require_no_secret_in(&CommandSpec {
            env: request.env.clone(),
            ..Default::default()
        })?;
        let trees = plan.take_hold(tenant).await?;
        if let Some(fleet) = &self.fleet {
            let _sharing = fleet.sharing(&tenant.id).await?;
            fleet.require_trees(tenant, plan.trees()).await?;
        }
        let ticket = self.admit(tenant, load).await?;

        let engine = self.clone();
        self.to_its_end(tenant, async move {
            let _trees = trees;
            let enrol = async {
                let guest = open(witness.clone(), plan.clone()).await?;
                let job = Job {
                    allow_secrets: request.allow_secrets,
                    manner,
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
        })
        .await
    }

    pub(super) async fn enrol_sandbox(
        self: &Arc<Self>,
        witness: &Arc<Witness>,
        mut record: Sandbox,
        mut job: Job,
        guest: Guest,
        ticket: Ticket,
    ) -> Result<Unclaimed> {
        let tenant = &witness.tenant;
        job.drives = Some(Saved::drives_of(witness, &guest).await?);
        record.notices = guest.notices.clone();
        let (tenant_id, saved, vm) =
            (tenant.id.clone(), (record.clone(), job.clone()), job.placement.vm.clone());
        let live = LiveSandbox::enter(witness, record, job);
        live.embody(guest, ticket);
        let logs = tenant.places.logs_of(&live.id);
        let recorded = self.records.write(Survives::PowerLoss, move |tables| {
            let bytes = tables.insert(&tenant_id, &saved.0, &saved.1)?;
            create_dir(&logs, 0o700)?;
            Ok(bytes)
        });
        tenant.count_bytes(recorded.await.inspect_err(|_| {
            lock(&tenant.sandboxes).remove(&live.id);
            let _ = hotcell_runtime::remove_path(&tenant.places.checkpoints_of(&live.id));
        })?);
        live.ready.cancel();
        self.spawn(tenant, live.clone().live());
        tracing::info!(sandbox = live.id, tenant = tenant.name, vm, "sandbox created");
        let made = Unclaimed(Some(live.clone()));
        live.tell_fleet().await.map(|()| made)
    }

    pub(super) fn new_sandbox(&self, id: &str, job: &Job, lifetime: Duration) -> Sandbox {
        let (Job { plan, placement, .. }, now) = (job, SystemTime::now());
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
            host: self.host_name(),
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
            origin: plan.origin.clone(),
            last_diff: None,
            result: None,
            policy: plan.containment.policy.clone(),
            ledger: None,
        }
    }
}
