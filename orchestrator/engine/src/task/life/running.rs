//! A task from the start of its command to its diff.

use std::time::{Duration, Instant, SystemTime};

use hotcell_api::{Code, Outcome, Result, Task, Trust, milliseconds};
use hotcell_guests::{
    Ending, ExitContext, Exported, GRACE, Guest, RunExt, artifacts, wire_command,
};
use hotcell_protocol::host::Call;
use hotcell_protocol::{Exit, Reply, Request, Status};
use hotcell_records::Durability;
use hotcell_sync::blocking;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{COMMAND, Started, TaskRunner};
use crate::task::take_diff;

impl TaskRunner {
    /// Returns the diff that the guest reported. A guest that has failed or hung reports none.
    pub(super) async fn supervise_to_end(
        &mut self,
        started: &mut Started,
    ) -> Result<Option<Exported>> {
        let guest = started.guest.clone();
        let (service, spool) = (self.service.clone(), self.spool_file());
        let spooler = started.artifacts.take().map(|call| {
            tokio::spawn(artifacts::spool(
                service.disk.clone(),
                spool,
                call,
                self.job.plan.disk_bytes,
            ))
        });
        let since_claim =
            || SystemTime::now().duration_since(guest.placement.claimed_at).unwrap_or_default();
        let running_for = || since_claim().saturating_sub(guest.attach_time);
        let limit = Duration::from_millis(self.job.command.timeout_ms.unwrap_or_default());
        let deadline = tokio::time::Instant::now() + limit.saturating_sub(running_for()) + GRACE;
        let ending = match &mut started.exec {
            Ok(exec) => {
                let followed = || Code::Internal.because("the command is followed already");
                let first = (exec.take().ok_or_else(followed)?, started.is_installing);
                self.supervise_steps(&guest, first, deadline).await
            }
            Err(error) => Err(error.clone()),
        };
        self.task.timings_ms.exec = milliseconds(running_for());

        self.tenant.hurry_unless_backlogged();
        self.note_step("ended");
        let ended = Instant::now();
        self.pins.push(self.tenant.pin_new_objects());
        let reported = self.report(&guest, ending).await;
        self.note_step("exported");
        let guest_is_well = matches!(reported, Ok(Some(_)));
        if !guest_is_well {
            // That may be why, and then nothing of the guest's can be believed.
            let _ = guest.require_sound_drives().await;
        }
        if let Some(failure) = guest.failure() {
            spooler.iter().for_each(JoinHandle::abort);
            return Err(failure);
        }
        self.await_spooler(&guest, spooler, guest_is_well).await?;
        self.store_artifacts(guest_is_well).await?;
        if let Ok(Some(exported)) = &reported {
            self.publish_caches(&guest, exported).await;
        }
        self.task.timings_ms.diff = milliseconds(ended.elapsed());
        match reported {
            Err(error) if error.code == Code::GuestFailed => {
                self.task.run.fail(error);
                Ok(None)
            }
            reported => reported,
        }
    }

    /// Follows the step that runs. After an install step that succeeds, it closes the network and runs
    /// the command.
    async fn supervise_steps(
        &mut self,
        guest: &Guest,
        (mut exec, mut is_installing): (Call, bool),
        deadline: tokio::time::Instant,
    ) -> Result<Ending> {
        loop {
            let starts = self.job.installed.filter(|_| !is_installing).unwrap_or_default();
            let (link, step) = (guest.link(), (&exec, starts));
            let ending = self.execution.supervise(&self.recorder, link, step, Some(deadline)).await;
            self.execs.push(exec);
            let has_succeeded = matches!(
                ending,
                Ok(Ending::Replied(Reply::Exited(Exit { status: Status::Code(0), .. })))
            );
            if !is_installing {
                return ending;
            } else if !has_succeeded {
                let notice = "the install step failed, so the command did not run";
                self.task.run.notices.push(notice.into());
                return ending;
            }
            self.recorder.set_rules(Default::default()).await;
            let output = self.execution.record().run;
            self.job.installed = Some([output.stdout_bytes, output.stderr_bytes]);
            self.task.install.iter_mut().for_each(|install| install.succeeded = true);
            self.save_job(Durability::DaemonCrash).await?;
            self.execution.publish(self.task.clone());
            let mut command = wire_command(&self.job.command, &self.service.config.tasks, false)?;
            let left = deadline.saturating_duration_since(tokio::time::Instant::now() + GRACE);
            command.timeout = Some(left);
            (exec, is_installing) = (link.call_named(COMMAND, Request::Exec(command)), false);
        }
    }

    /// Notes how the command ended, and takes the diff that the guest reports, if it can.
    async fn report(&mut self, guest: &Guest, ending: Result<Ending>) -> Result<Option<Exported>> {
        let cancelled = self.execution.cancel.is_cancelled();
        let Ending::Replied(reply) = ending? else {
            self.task.run.end_as(if cancelled { Outcome::Cancelled } else { Outcome::TimedOut });
            self.task.run.notices.push("the guest hung, and was stopped".into());
            return Ok(None);
        };
        let context = ExitContext {
            cancelled,
            timeout_ms: self.job.command.timeout_ms,
            plan: &self.job.plan,
            size: guest.placement.size,
            max_processes: self.service.config.tasks.max_processes,
        };
        self.task
            .run
            .record_reply(guest.add_limit_hits(guest.check_for_drive_failure(reply)), &context)?;
        if self.tenant.deleted.is_cancelled() {
            return Err(Code::Interrupted.because("the tenant was deleted"));
        }
        guest.finish(self.job.verify_diff, self.job.plan.base).await.map(Some)
    }

    /// A cache that cannot be published fails no task.
    async fn publish_caches(&mut self, guest: &Guest, exported: &Exported) {
        let Task { run, policy, caches, .. } = &mut self.task;
        if policy.trust == Trust::External
            || (run.outcome, run.exit_code) != (Some(Outcome::Exited), Some(0))
        {
            return;
        }
        run.notices.extend(guest.publish_caches(caches, &exported.written).await);
    }

    async fn await_spooler(
        &mut self,
        guest: &Guest,
        spooler: Option<JoinHandle<Result<()>>>,
        guest_is_well: bool,
    ) -> Result<()> {
        let Some(mut spooler) = spooler else { return Ok(()) };
        let limit = if guest_is_well { GRACE } else { Duration::ZERO };
        let spooled = match timeout(limit, &mut spooler).await {
            Ok(spooled) => spooled,
            // The rest of the artifacts wait for room, and would be lost.
            Err(_) if guest_is_well && let Err(full) = self.service.disk.require_room(0) => {
                spooler.abort();
                return Err(full);
            }
            Err(_) => {
                guest.hang_up();
                spooler.await
            }
        };
        if let Ok(Err(error)) = spooled {
            self.task.run.notices.push(format!("some artifacts were not exported: {error}"));
        }
        Ok(())
    }

    pub(super) async fn store_artifacts(&mut self, guest_is_well: bool) -> Result<()> {
        let (spool, max_bytes) = (self.spool_file(), self.job.plan.disk_bytes);
        // Most tasks have no artifact, and need no thread for them.
        if !spool.exists() || self.job.clean_room.is_some() {
            return Ok(());
        }
        self.pins.push(self.tenant.pin_new_objects());
        let collect = || {
            let (recorder, spool) = (self.recorder.clone(), spool.clone());
            blocking(move || {
                recorder.require_sound()?;
                artifacts::collect(&recorder.tenant.store, &spool, max_bytes, &recorder.masker)
            })
        };
        let artifacts::Collected { artifacts, withheld, deferred, stopped_by } =
            self.service.disk.retry_while_full(collect).await?;
        (self.task.artifacts, self.task.notes.withheld) = (artifacts, withheld);
        let notices = &mut self.task.run.notices;
        notices.extend(deferred.map(|path| {
            format!("from \"{path}\" on, some artifacts were too many or too large to send as they were closed, and waited for the end")
        }));
        if let Some(error) =
            stopped_by.filter(|error| guest_is_well || error.code != Code::GuestFailed)
        {
            notices.push(format!("some artifacts were not exported: {error}"));
        }
        Ok(())
    }

    pub(super) async fn read_in_clean_room(
        &mut self,
        guest: &Guest,
        reported: Option<Exported>,
    ) -> Result<()> {
        self.note_step("clean_room");
        let task = &mut self.task;
        task.diff_verified = self.job.verify_diff.then_some(false);
        let clean = match guest.export_in_clean_room(self.job.plan.base).await {
            Err(error) if reported.is_none() => {
                task.run.notices.push(format!("no change could be salvaged: {error}"));
                return Ok(());
            }
            clean => clean?,
        };
        task.salvaged = reported.is_none();
        task.diff_verified =
            self.job.verify_diff.then(|| reported.is_some_and(|it| it.has_diff_of(&clean)));
        take_diff(task, clean);
        Ok(())
    }
}
