//! The task of one sandbox: its adoption after a restart, and the wait for its end.

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Code, Command, EndReason, Error, Sandbox, time_until};
use hotcell_guests::Guest;
use hotcell_protocol::host::Link;
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::time::{sleep, timeout};

use super::Sandboxes;
use super::commands::CommandJob;
use super::driver::Cause;
use super::end::Ending;
use super::live::{LiveSandbox, SandboxJob};

/// The wall clock can jump, so no wait for an expiry is longer than this.
const CLOCK_CHECK: Duration = Duration::from_secs(30);
const RETRY_RECOVERY: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(100);

impl LiveSandbox {
    /// Goes on with a sandbox of an earlier daemon, and with its unfinished commands. For one of
    /// another host, `lost` says why it has no guest.
    pub fn adopt(
        service: &Arc<Sandboxes>,
        tenant: &Arc<Tenant>,
        (record, job): (Sandbox, SandboxJob),
        commands: Vec<(Command, CommandJob)>,
        lost: Option<Error>,
    ) {
        let recorder = service.guests.resume_recorder(tenant, &record.sandbox, &job.plan);
        let live = Self::enter(service, &recorder, record, job.clone());
        let adopt = || {
            lost.map_or_else(
                || Guest::adopt(&service.guests, &recorder, &job.plan, &job.placement),
                Err,
            )
        };
        match job.paused.is_none().then(adopt) {
            Some(Ok(guest)) => live
                .attach_guest(guest, service.admission.occupy(tenant, job.placement.size.load())),
            Some(Err(lost)) => {
                live.hang_up(&lost.message);
                lock(&live.attached).lost = Some(lost);
            }
            None => lock(&live.attached).link = Link::adopting(),
        }
        let commands: Vec<_> = commands
            .into_iter()
            .map(|(command, job)| (command, Arc::new(job)))
            .map(|(command, job)| (live.enter_command(command, job.clone()), job))
            .collect();
        let (adopter, link, lost) = (live.clone(), live.link(), lock(&live.attached).lost.clone());
        // For a paused sandbox, this waits until it is resumed.
        live.running.spawn(async move {
            let mut calls = link
                .connected()
                .await
                .map(|()| recorder.take_over(&link))
                .map_err(|error| lost.unwrap_or(error.into()));
            for (execution, job) in commands {
                let unsent = || {
                    Code::Interrupted
                        .because("the daemon died before the command started; run it again")
                };
                let call = match &mut calls {
                    Ok(calls) => calls.remove(&execution.record().command).ok_or_else(unsent),
                    Err(error) => Err(error.clone()),
                };
                execution.await_clients();
                adopter.running.spawn(adopter.clone().supervise_to_end(
                    execution,
                    (job, recorder.new_problem_log()),
                    link.clone(),
                    call,
                ));
            }
        });
        tenant.spawn(async move {
            if let Ok(guest) = live.guest() {
                // The daemon may have died in the middle of a checkpoint. A guest that fails here
                // has closed its link.
                let _ = guest.unfreeze(false).await;
            }
            if let Err(error) = live.catch_up().await {
                tracing::warn!(sandbox = live.id, %error, "cannot bring its record up to date");
            }
            live.sweep_checkpoints().await;
            live.ready.cancel();
            live.live().await;
        });
    }

    /// Waits for what happens to the sandbox without a request, until this daemon is done with it.
    pub(super) async fn live(self: Arc<Self>) {
        while !self.ended.is_cancelled() {
            match self.await_end().await {
                (EndReason::Failed, Some(error)) => {
                    let recovered = self.recover(error).await;
                    let Some(error) = recovered.err().filter(|_| self.ending().is_none()) else {
                        continue;
                    };
                    // Its files are safe meanwhile, as the record still names them.
                    tracing::error!(sandbox = self.id, %error, "cannot record the loss of its guest");
                    match self.service.lifecycle.draining.is_cancelled() {
                        true => self.ended.cancel(),
                        false => sleep(RETRY_RECOVERY).await,
                    }
                }
                (EndReason::Shutdown, _) => {
                    let is_paused = self.pause_anyhow(Cause::Shutdown).await.is_ok();
                    let has_drives = lock(&self.job).drives.is_some();
                    match is_paused || (has_drives && self.ending().is_none()) {
                        true => self.ended.cancel(),
                        false => self.conclude(EndReason::Shutdown, None).await,
                    }
                }
                (reason, error) => self.conclude(reason, error).await,
            }
        }
    }

    async fn await_end(self: &Arc<Self>) -> (EndReason, Option<Error>) {
        let mut ending = self.ending.subscribe();
        let is_ending = async { _ = ending.wait_for(Option::is_some).await };
        tokio::select! {
            biased;
            () = is_ending => (EndReason::Stopped, None),
            () = self.tenant.deleted.cancelled() => (EndReason::Stopped, None),
            error = self.failed() => (EndReason::Failed, Some(error)),
            error = self.expired() => (EndReason::Expired, error),
            () = self.drained() => (EndReason::Shutdown, None),
            () = self.forgotten() => (EndReason::Expired, None),
            never = self.supervise_service() => match never {},
            never = self.pause_when_idle() => match never {},
            never = self.sample_regularly() => match never {},
            never = self.save_usage_regularly() => match never {},
        }
    }

    /// A roll-back closes one link and brings another.
    async fn failed(&self) -> Error {
        loop {
            let error = self.link().closed().await;
            let _settled = self.workspace.read().await;
            if self.link().is_closed() {
                let attached = lock(&self.attached);
                let failure = attached.guest.as_ref().and_then(|guest| guest.failure());
                return failure.or(attached.lost.clone()).unwrap_or(error.into());
            }
        }
    }

    /// Returns why it could not be paused, if it was to be.
    async fn expired(self: &Arc<Self>) -> Option<Error> {
        let (mut record, mut failure) = (self.record.subscribe(), None);
        let mut may_end = !self.writes_a_volume();
        loop {
            // With the lock, so that an extension which is reported has counted.
            let editing = self.editing.lock().await;
            let runs_out = self.runs_out_while_paused();
            let left = Some(record.borrow_and_update())
                .filter(|it| it.paused_at.is_none() || runs_out)
                .map_or(CLOCK_CHECK, |it| time_until(&it.expires_at));
            let pause = lock(&self.job).e2b_options.pause_on_expiry.filter(|_| failure.is_none());
            if left.is_zero() && pause.is_none() && !may_end {
                drop(editing);
                may_end = self.save_volumes_or_pause().await;
                continue;
            } else if left.is_zero() && pause.is_none() {
                self.begin_to_end(Ending::WithDiff);
                return failure;
            }
            drop(editing);
            may_end = !self.writes_a_volume();
            if let Some(pause) = pause.filter(|_| left.is_zero()) {
                let explain = |it: Error| it.code.because(format!("it could not be paused: {it}"));
                failure = self.pause_as_expired(pause).await.err().map(explain);
            }
            let _ = timeout(left.min(CLOCK_CHECK), record.changed()).await;
        }
    }

    /// A daemon that drains waits for the commands that a client is attached to, and for the
    /// requests that an instance is answering.
    async fn drained(&self) {
        self.service.lifecycle.draining.cancelled().await;
        while !self.service.lifecycle.stopping.is_cancelled()
            && !self.is_paused()
            && (self.is_followed() || (self.record.borrow().instance.is_some() && self.is_in_use()))
        {
            sleep(DRAIN_POLL).await;
        }
    }

    pub(super) fn is_followed(&self) -> bool {
        lock(&self.commands).values().any(|command| command.execution.is_followed())
    }
}
