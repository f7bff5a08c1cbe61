//! The verdict on a task, from its ledger and that of the task which ran its base revision.

use std::sync::Arc;

use hotcell_api::{Code, Profile, Result, RunState, Task, VetRequest, VetResult};
use hotcell_findings::{Analysis, Base, Work, check_acceptance, judge};
use hotcell_guests::Plan;
use hotcell_tenant::{Tenant, WorkClass};
use tokio_util::sync::CancellationToken;

use super::Tasks;

const MAX_ACCEPTANCES: usize = 1000;

impl Tasks {
    pub(super) async fn check_vet(
        &self,
        tenant: &Tenant,
        plan: &Plan,
        request: Option<&VetRequest>,
    ) -> Result<()> {
        let profile = plan.routing.profile;
        if profile != Profile::Microvm {
            return Err(Code::InvalidRequest.because(format!(
                "the profile {profile} cannot see who reads a decoy; use --profile microvm"
            )));
        } else if !self.config.ledger.guest_events {
            return Err(Code::Forbidden.because(
                "this host records nothing that a guest does; an operator can set ledger.guest_events",
            ));
        }
        let Some(VetRequest { base_task, accept, .. }) = request else { return Ok(()) };
        if accept.len() > MAX_ACCEPTANCES {
            return Err(Code::LimitExceeded.because(format!(
                "accept: give at most {MAX_ACCEPTANCES}; use * in their subjects"
            )));
        }
        let invalid = |problem| Code::InvalidRequest.because(format!("accept: {problem}"));
        accept.iter().try_for_each(check_acceptance).map_err(invalid)?;
        match base_task {
            Some(base) => self.recorded_task(tenant, base).await.map(drop),
            None => Ok(()),
        }
    }

    /// Waits for the end of the task that runs the base revision, and reads its ledger.
    pub(super) async fn await_base(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
        cancel: &CancellationToken,
    ) -> Result<Base> {
        let unfinished = || Code::Interrupted.because("it had not finished");
        let ended = self.await_task(tenant, id, self.config.tasks.max_timeout);
        let task = cancel.run_until_cancelled(ended).await.ok_or_else(unfinished)??;
        if task.run.state != RunState::Finished {
            return Err(unfinished());
        }
        tenant.objects().fetch_ledger(tenant, id).await?;
        Ok(Base { analysis: analyse(tenant, Work::of_task(&task)).await?, task })
    }
}

/// `task` has finished, and its ledger is closed.
pub(super) async fn verdict(
    tenant: &Arc<Tenant>,
    (task, request): (&Task, &VetRequest),
    base: Option<Result<Base>>,
) -> VetResult {
    judge(task, request, analyse(tenant, Work::of_task(task)).await, base)
}

/// Runs the rules on a ledger that is on this host.
pub(crate) async fn analyse(tenant: &Arc<Tenant>, work: Work) -> Result<Analysis> {
    let analyse =
        move |tenant: &Tenant| Ok(Analysis::of(&work, &tenant.paths.ledger_of(&work.id))?);
    tenant.compute(WorkClass::Long, analyse).await
}
