//! Takes the measurements for `hotcell bench` that an ordinary task cannot give.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotcell_api::{
    BareExecReport, BareExecRequest, Code, PooledGuest, PooledGuests, Result, milliseconds,
};
use hotcell_guests::{
    Admission, Catalog, Guest, GuestServices, Guests, HostResources, Planner, Pools, Workspace,
    plan_command, wire_command,
};
use hotcell_home::config::Config;
use hotcell_protocol::{Reply, Request, Status};
use hotcell_runtime::host::Cost;
use hotcell_sync::blocking;
use hotcell_tenant::Tenant;

use crate::sandbox::Sandboxes;

/// The time limit for all runs together.
const TOTAL_TIMEOUT: Duration = Duration::from_mins(5);

/// Measures guests from inside the daemon.
pub struct Bench {
    config: Arc<Config>,
    admission: Arc<Admission>,
    catalog: Arc<Catalog>,
    pools: Arc<Pools>,
    planner: Arc<Planner>,
    guests: Arc<Guests>,
    sandboxes: Arc<Sandboxes>,
}

impl Bench {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        sandboxes: &Arc<Sandboxes>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            admission: host.admission.clone(),
            catalog: below.catalog.clone(),
            pools: below.pools.clone(),
            planner: below.planner.clone(),
            guests: below.guests.clone(),
            sandboxes: sandboxes.clone(),
        })
    }

    pub async fn pooled_guests(&self, tenant: &Tenant) -> Result<PooledGuests> {
        let (pools, sandboxes) = (self.pools.all(), self.sandboxes.running_guests(tenant));
        blocking(move || {
            let mut guests = Vec::new();
            for pool in pools {
                guests.extend(pool.processes().iter().map(|pids| {
                    let Cost { private_bytes, cpu_ns, wakeups } = Cost::of(pids);
                    let (template, profile) = (pool.template.digest, pool.profile);
                    let snapshot = pool.snapshot_name();
                    PooledGuest { template, profile, snapshot, private_bytes, cpu_ns, wakeups }
                }));
            }
            let measure =
                |(id, guest): (_, Arc<Guest>)| (id, Cost::of(&guest.processes()).private_bytes);
            Ok(PooledGuests {
                guests,
                sandbox_private_bytes: sandboxes.into_iter().map(measure).collect(),
            })
        })
        .await
    }

    /// Runs a command again and again in one guest.
    pub async fn bare_exec(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        request: BareExecRequest,
    ) -> Result<BareExecReport> {
        let plan = self
            .planner
            .plan(tenant, &request.task.sandbox, request.task.command.user.as_deref())
            .await?;
        let limits = &self.config.tasks;
        let command = wire_command(
            &plan_command(
                plan.settings.complete(request.task.command),
                limits,
                Some(limits.timeout),
            )?,
            limits,
            false,
        )?;
        tenant.require_open()?;
        let trees = plan.pin_inputs(tenant).await?;
        let mut ticket = self.admission.request(tenant, plan.load(&self.catalog, tenant)?, 1)?;
        ticket.admitted().await;
        let (service, owner) = (self.clone(), tenant.clone());
        let measure = tenant.run_detached(async move {
            let _held = (trees, ticket);
            let recorder = service.guests.new_recorder(&owner, "", &plan);
            recorder.discard_events();
            let guest =
                Guest::open_sandbox(&service.guests, &recorder, &plan, Workspace::Blank).await?;
            let (mut samples_ms, deadline) =
                (Vec::new(), tokio::time::Instant::now() + TOTAL_TIMEOUT);
            // The first run only warms the guest up, and is not counted.
            for _ in 0..=request.runs {
                let started = Instant::now();
                let exec = guest.link().call(Request::Exec(command.clone()));
                match tokio::time::timeout_at(deadline, exec.reply()).await {
                    Ok(Ok(Reply::Exited(exit))) if exit.status == Status::Code(0) => {}
                    _ => {
                        return Err(Code::InvalidRequest
                            .because("the command failed, or the runs took over five minutes"));
                    }
                }
                samples_ms.push(milliseconds(started.elapsed()));
            }
            samples_ms.remove(0);
            Ok(BareExecReport { samples_ms })
        });
        measure.await
    }
}
