//! Running copies of a sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Code, ForkRequest, Result, Sandbox, check_labels};
use hotcell_guests::Ticket;
use hotcell_records::new_id;
use hotcell_runtime::Clones;
use hotcell_sync::lock;
use hotcell_tenant::Tenant;

use super::Sandboxes;
use super::checkpoints::{CheckpointRef, memory_of_kind};
use super::create::RemoveOnDrop;
use super::driver::Transition;
use super::live::{LiveSandbox, SandboxJob};
use super::machine::{Purpose, State};

const MAX_COPIES: u32 = 64;

/// What all forks of one request share.
#[derive(Default)]
pub struct ForkOptions {
    lifetime: Duration,
    labels: BTreeMap<String, String>,
    clones: Clones,
}

impl Sandboxes {
    /// Forks a sandbox. Either all requested copies are made, or none.
    pub async fn fork_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        request: ForkRequest,
    ) -> Result<Vec<Sandbox>> {
        let (live, count) = (self.live_sandbox(tenant, id).await?, request.count.unwrap_or(1));
        if !(1..=MAX_COPIES).contains(&count) {
            return Err(
                Code::LimitExceeded.because(format!("count must be from 1 to {MAX_COPIES}"))
            );
        }
        live.require_may_save_memory(request.allow_secrets)?;
        live.require_no_written_volume("be forked")?;
        tenant.require_open()?;
        let (mut tickets, load) = (Vec::new(), lock(&live.job).placement.size.load());
        for _ in 0..count {
            tickets.push(self.admit(tenant, load).await?);
        }
        let made = tenant.run_detached(async move {
            let _alone = live.workspace.write().await;
            live.fork(request, tickets).await
        });
        Ok(made.await?.into_iter().filter_map(RemoveOnDrop::claim).collect())
    }
}

impl LiveSandbox {
    async fn fork(&self, request: ForkRequest, tickets: Vec<Ticket>) -> Result<Vec<RemoveOnDrop>> {
        let fork = ForkOptions {
            lifetime: self.service.lifetime(request.lifetime_ms)?,
            labels: self.record().labels.into_iter().chain(request.labels).collect(),
            clones: if tickets.len() > 1 { Clones::Many } else { Clones::One },
        };
        check_labels(&fork.labels)?;
        let purpose = Purpose::Forks(tickets.len());
        let mut first = self.begin_copy(purpose)?;
        if let Some(name) = &request.checkpoint {
            first = State::copy(Some(self.named(name)?), purpose);
        }
        let memory = Some(memory_of_kind(request.snapshot));
        self.drive(first, Transition { memory, tickets, fork, ..Default::default() }).await
    }

    pub(super) async fn fork_from(
        &self,
        saved: &CheckpointRef,
        options: &ForkOptions,
        ticket: Ticket,
    ) -> Result<RemoveOnDrop> {
        let (service, source) = (&self.service, self.record());
        service.disk.require_room(saved.bytes)?;
        let SandboxJob { plan, env, allow_secrets, e2b_options, .. } = lock(&self.job).clone();
        let recorder = service.guests.new_recorder(&self.tenant, &new_id('s')?, &plan);
        let copy = async {
            let guest = self.clone_of(saved, &recorder, options.clones).await?;
            let job = SandboxJob {
                allow_secrets,
                e2b_options,
                ..SandboxJob::new(plan, env, guest.placement.clone())
            };
            let mut record = Sandbox {
                labels: options.labels.clone(),
                forked_from: Some(self.id.clone()),
                pause_after_idle_ms: source.pause_after_idle_ms,
                resume_on_use: source.resume_on_use,
                ..service.new_sandbox(&recorder.id, &job, options.lifetime)
            };
            saved.upstream_of(&job.plan).put_in(&mut record);
            service.register_sandbox(&recorder, record, job, guest, ticket).await
        };
        recorder.discard_unless(copy).await
    }
}
