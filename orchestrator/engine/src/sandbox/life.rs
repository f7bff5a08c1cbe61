//! The life of one sandbox: its adoption after a restart, the wait for its end, and that end.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{
    Code, Command, EndReason, Error, Result, Sandbox, SandboxState, time_until, timestamp, word,
};
use hotcell_evidence::ledger::Head;
use hotcell_guests::{Exported, GRACE, Guest};
use hotcell_protocol::host::Link;
use hotcell_records::Durability;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::Tenant;
use tokio::time::{sleep, timeout};

use super::Sandboxes;
use super::commands::CommandJob;
use super::driver::Cause;
use super::live::{Attached, LiveSandbox, SandboxJob};
use crate::logs::remove_logs;

/// The wall clock can jump, so no wait for an expiry is longer than this.
const CLOCK_CHECK: Duration = Duration::from_secs(30);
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

    pub(super) async fn live(self: Arc<Self>) {
        let (reason, error) = loop {
            let (reason, error) = self.await_end().await;
            match (reason, &error) {
                (EndReason::Failed, Some(error)) if self.fall_back(error).await => {}
                (EndReason::Shutdown, _) if self.pause_anyhow(Cause::Shutdown).await.is_ok() => {
                    return self.ended.cancel();
                }
                _ => break (reason, error),
            }
        };
        self.conclude(reason, error).await;
    }

    async fn conclude(&self, reason: EndReason, mut error: Option<Error>) {
        self.ending.cancel();
        if self.tenant.deleted.is_cancelled() {
            self.hang_up("the VM was stopped");
        }
        let _alone = self.workspace.write().await;
        let _writes = self.tenant.pin_new_objects();
        let mut last = None;
        if self.keeps_diff.get() != Some(&false) && !self.tenant.deleted.is_cancelled() {
            last = self.final_export(&mut error).await;
        }
        self.running.close();
        if !self.is_paused() {
            // The commands have been killed, and their last output is on its way.
            let _ = timeout(GRACE, self.running.wait()).await;
        }
        self.hang_up("the sandbox has ended");
        self.running.wait().await;
        let ledger = self.close_ledger(last.clone().map(|(exported, _)| exported)).await;
        let ledger = ledger.map_err(|failure| _ = error.get_or_insert(failure)).ok();

        let _editing = self.editing.lock().await;
        let mut record = Sandbox {
            checkpoints: Vec::new(),
            ports: Vec::new(),
            paused_at: None,
            notices: Vec::new(),
            ledger,
            ..self.record()
        };
        let diff = last
            .map(|(exported, salvaged)| record.next_diff(exported.tree, exported.notes, salvaged));
        (record.state, record.ended_at) = (SandboxState::Ended, Some(timestamp(SystemTime::now())));
        (record.end_reason, record.error) = (Some(reason), error);
        self.tenant.discount_bytes(std::mem::take(&mut record.stored_bytes));
        let (tenant_id, saved) = (self.tenant.id.clone(), record.clone());
        let save = self.service.records.persist(Durability::PowerLoss, move |tables| {
            diff.iter().try_for_each(|diff| tables.insert_diff(&tenant_id, diff).map(drop))?;
            tables.update(&saved)
        });
        let is_saved = save.await.map_err(|failure| record.error = Some(failure)).is_ok();
        self.service.records.erase_secrets(&record.policy).await;
        record.error.iter().for_each(|error| self.service.metrics.count_failure("sandbox", error));
        tracing::info!(
            sandbox = self.id,
            tenant = self.tenant.name,
            reason = word(reason),
            "sandbox ended"
        );
        let directory = self.tenant.paths.checkpoints_of(&self.id);
        if is_saved {
            let _ = blocking(move || Ok(hotcell_runtime::remove_path(&directory)?)).await;
        }
        let link = self.link();
        *lock(&self.attached) = Attached { link, ..Attached::default() };
        if self.moved.is_cancelled() {
            let _ = remove_logs(&self.tenant.paths, &self.id);
        }
        let _ = self.publish().await;
        *lock(&self.trees) = None;
        self.record.send_replace(record);
        self.service.live.remove(&self.tenant, &self.id);
        self.ended.cancel();
    }

    async fn close_ledger(&self, last: Option<Exported>) -> Result<Head> {
        let (recorder, base) = (self.recorder.clone(), self.plan.base);
        let note_diff = move || {
            let Some(Exported { tree, mut notes, .. }) = last else { return Ok(()) };
            recorder.note_result(
                &notes.describe(&recorder.tenant.store, base, tree)?,
                &[],
                &notes.withheld,
            );
            Ok(())
        };
        let noted = blocking(note_diff).await;
        let (head, _) = self.recorder.close(Durability::PowerLoss).await?;
        noted.map(|()| head)
    }

    async fn await_end(self: &Arc<Self>) -> (EndReason, Option<Error>) {
        tokio::select! {
            biased;
            () = self.ending.cancelled() => (EndReason::Stopped, None),
            () = self.tenant.deleted.cancelled() => (EndReason::Stopped, None),
            error = self.failed() => (EndReason::Failed, Some(error)),
            error = self.expired() => (EndReason::Expired, error),
            () = self.drained() => (EndReason::Shutdown, None),
            never = self.pause_when_idle() => match never {},
            never = self.sample_regularly() => match never {},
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
        loop {
            // With the lock, so that an extension which is reported has counted.
            let editing = self.editing.lock().await;
            let runs_out = self.runs_out_while_paused();
            let left = Some(record.borrow_and_update())
                .filter(|it| it.paused_at.is_none() || runs_out)
                .map_or(CLOCK_CHECK, |it| time_until(&it.expires_at));
            let pause = lock(&self.job).e2b_options.pause_on_expiry.filter(|_| failure.is_none());
            if left.is_zero() && pause.is_none() {
                self.ending.cancel();
                return failure;
            }
            drop(editing);
            if let Some(pause) = pause.filter(|_| left.is_zero()) {
                let explain = |it: Error| it.code.because(format!("it could not be paused: {it}"));
                failure = self.pause_as_expired(pause).await.err().map(explain);
            }
            let _ = timeout(left.min(CLOCK_CHECK), record.changed()).await;
        }
    }

    /// A daemon that drains waits for the commands that a client is attached to.
    async fn drained(&self) {
        self.service.lifecycle.draining.cancelled().await;
        while !self.service.lifecycle.stopping.is_cancelled()
            && !self.is_paused()
            && self.is_followed()
        {
            sleep(DRAIN_POLL).await;
        }
    }

    pub(super) fn is_followed(&self) -> bool {
        lock(&self.commands).values().any(|command| command.execution.is_followed())
    }

    /// The workspace as it is left, and whether a clean VM had to salvage it.
    pub(super) async fn final_export(&self, error: &mut Option<Error>) -> Option<(Exported, bool)> {
        if self.is_paused() {
            return self.export_paused().await.map_err(|failure| *error = Some(failure)).ok();
        }
        let guest = lock(&self.attached).guest.clone()?;
        let failure = match guest.finish(false).await {
            Ok(exported) => return Some((exported, false)),
            Err(failure) => failure,
        };
        let can_salvage =
            failure.code == Code::GuestFailed && self.keeps_diff.get() != Some(&false);
        error.get_or_insert(failure);
        match can_salvage {
            true => guest.export_in_clean_room().await.ok().map(|exported| (exported, true)),
            false => None,
        }
    }
}
