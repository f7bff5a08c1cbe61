//! A helper is a guest that runs one script of ours on a tenant's tree. It lets real git parse what a
//! tenant or a guest has made, so that the daemon need not.

use std::sync::Arc;

use hotcell_api::{Code, CommandSpec, Result, Routing, SandboxSpec};
use hotcell_runtime::{Tracking, run_to_end};
use hotcell_store::Digest;
use hotcell_tenant::{GcPin, Tenant};
use tokio::time::timeout;

use super::Planner;
use crate::agent::GRACE;
use crate::command::wire_command;
use crate::guest::{Guest, Workspace};
use crate::plan::Plan;

/// A script's last line is its advice, and the lines before are what git said.
const MAX_OUTPUT_BYTES: usize = 2000;

pub struct HelperJob {
    pub spec: SandboxSpec,
    /// That of the work whose files the helper gets. Without it, the helper is routed by `spec`.
    pub routing: Option<Routing>,
    pub script: &'static str,
    pub arguments: Vec<String>,
    /// The code of the error if the script fails. Its output is the message.
    pub failure: Code,
}

impl Planner {
    /// Returns the workspace that the script leaves. The helper ends if this future is dropped.
    pub async fn run_helper(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        job: HelperJob,
    ) -> Result<(Digest, GcPin)> {
        tenant.require_open()?;
        let template = Some(self.catalog.default_built_in()?.digest.to_string());
        let spec = SandboxSpec { template, include_ignored: true, ..job.spec };
        let is_for_work = job.routing.is_some();
        let plan = match job.routing {
            Some(routing) => Plan { routing, ..self.unrouted(tenant, &spec)? },
            None => self.plan(tenant, &spec, None).await?,
        };
        let plan = Plan { agent_is_current: false, ..plan };
        let _inputs = plan.pin_inputs(tenant).await?;
        let load = plan.load(&self.catalog, tenant)?;
        let (mut ticket, _turn) = match self.admission.ticket_within_quota(tenant, load).await {
            // The sandbox that it works for may be what fills the quota.
            Err(error) if is_for_work && error.code == Code::QuotaExceeded => {
                let turn = self.beyond_quota.lock(&tenant.id).await;
                (self.admission.occupy(tenant, load), Some(turn))
            }
            ticket => (ticket?, None),
        };
        timeout(self.config.sandboxes.queue_timeout, ticket.admitted()).await.map_err(|_| {
            Code::Busy
                .because("the host had no room within sandboxes.queue_timeout; try again later")
        })?;

        let recorder = self.guests.new_recorder(tenant, "", &plan);
        recorder.discard_events();
        let problems = recorder.new_problem_log();
        let (guests, planned, opener) = (self.guests.clone(), plan.clone(), recorder.clone());
        // The start of a guest must not be cancelled halfway.
        let opened = tenant.run_detached(async move {
            Guest::open_unrecorded(&guests, &opener, &planned, (Workspace::Blank, Tracking::Off))
                .await
        });
        let guest = opened.await?;

        let limits = &self.config.tasks;
        let argv =
            ["bash", "-c", job.script, "helper"].map(String::from).into_iter().chain(job.arguments);
        let timeout_ms = Some(limits.timeout.as_millis() as u64);
        let command = CommandSpec { argv: argv.collect(), timeout_ms, ..CommandSpec::default() };
        let mut output = Vec::new();
        let keep = |bytes: Vec<u8>| {
            output.extend(bytes);
            output.drain(..output.len().saturating_sub(MAX_OUTPUT_BYTES));
            std::future::ready(())
        };
        let command = wire_command(&command, limits, false)?;
        let ran = run_to_end(guest.link(), "git", command, &recorder.masker, keep);
        let hung = |_| Code::GuestFailed.because("the guest that runs git has hung; try again");
        let ran = timeout(limits.timeout + GRACE, ran).await.map_err(hung)?;
        match ran.map_err(hotcell_api::Error::from) {
            Err(error) if error.code == Code::BuildFailed => {
                let (denials, failures) = recorder.problems_of(&problems).await;
                let said =
                    output.trim_ascii().split(|byte| *byte == b'\n').map(hotcell_protocol::escape);
                let causes =
                    denials.iter().map(|it| format!("{}: {}", it.subject, it.rule)).chain(failures);
                let lines = Vec::from_iter(causes.chain(said).filter(|line| !line.is_empty()));
                Err(job.failure.because(if lines.is_empty() {
                    error.message
                } else {
                    lines.join("\n")
                }))
            }
            ran => {
                let written = ran.map(|()| tenant.pin_new_objects())?;
                Ok((guest.finish(false, plan.base).await?.tree, written))
            }
        }
    }
}
