//! A sandbox's end: the requests for it, and the steps of the state machine that make it.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{Code, EndReason, Error, Result, Sandbox, SandboxState, timestamp, word};
use hotcell_evidence::ledger::Head;
use hotcell_guests::{Exported, GRACE};
use hotcell_records::Durability;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::GcPin;
use tokio::time::timeout;

use super::checkpoints::CheckpointRef;
use super::driver::{Cause, HAS_ENDED, Transition};
use super::has_moved;
use super::live::{Attached, LiveSandbox};
use super::machine::{End, Event, LastDiff, State};
use crate::logs::remove_logs;

/// A sandbox's end, once it is certain. A later variant overrules an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    WithDiff,
    Removed,
    /// Another host of the fleet has the sandbox now.
    Moved,
}

/// The workspace as the sandbox leaves it.
pub struct FinalExport {
    exported: Exported,
    /// It comes from the drive of a guest that has failed.
    is_salvaged: bool,
    _objects: GcPin,
}

impl LiveSandbox {
    pub(super) fn ending(&self) -> Option<Ending> {
        *self.ending.borrow()
    }

    /// From now on, the sandbox refuses requests.
    pub(super) fn begin_to_end(&self, how: Ending) {
        self.ending.send_modify(|ending| *ending = Some(how).max(*ending));
    }

    /// Nobody wants its files any more.
    pub(super) fn is_given_up(&self) -> bool {
        self.ending() >= Some(Ending::Removed) || self.tenant.deleted.is_cancelled()
    }

    /// Ends it with a last diff. If that cannot be taken, the sandbox stays.
    pub(super) async fn stop(self: Arc<Self>) -> Result<()> {
        let alone = self.workspace.write().await;
        if self.ending().is_some() || self.ended.is_cancelled() {
            drop(alone);
            return self.end(Ending::WithDiff).await;
        }
        let end = End::new(EndReason::Stopped, None, LastDiff::Required);
        let first = State::end(lock(&self.job).paused.clone(), end);
        let stopped = self.drive(first, Transition::default()).await;
        if self.ending().is_some() {
            drop(alone);
            self.end(Ending::WithDiff).await?;
            return stopped
                .map(drop)
                .or_else(|error| if self.is_given_up() { Ok(()) } else { Err(error) });
        }
        let error = stopped.err().or(self.record().error).unwrap_or_else(Error::stopping);
        Err(error.code.because(format!(
            "the sandbox {}, as its last diff would be lost: {error}; or give it up with `hotcell sandbox rm {}{}`",
            if self.is_paused() || self.link().is_closed() { "stays paused" } else { "runs on" },
            self.id,
            if self.writes_a_volume() { " --force" } else { "" },
        )))
    }

    /// Saves the volumes of a sandbox whose time has run out. If that fails, the sandbox is paused, so
    /// that its owner can still get at their files. Returns whether it may end.
    pub(super) async fn save_volumes_or_pause(self: &Arc<Self>) -> bool {
        let live = self.clone();
        let saved = self.tenant.run_detached(async move {
            let Err(error) = live.clone().take_diff().await else {
                return Ok(true);
            };
            live.pause_anyhow(Cause::Request).await?;
            let noted = live.edit(|record, _| {
                let why = format!("its time has run out, but its volumes cannot be saved: {error}");
                record.notices.push(why);
                Ok(())
            });
            noted.await.map(|_| false)
        });
        saved.await.unwrap_or(true)
    }

    /// Ends it whatever becomes of its last diff, and waits for that.
    pub(super) async fn end(&self, how: Ending) -> Result<()> {
        self.begin_to_end(how);
        if self.is_given_up() {
            // Nothing that the guest is busy with is wanted any more.
            self.hang_up("the VM was stopped");
        }
        self.ended.cancelled().await;
        if self.ending() == Some(Ending::Moved) {
            return Err(has_moved());
        }
        // It was left paused, for the next daemon.
        if self.record.borrow().ended_at.is_none() { Err(Error::stopping()) } else { Ok(()) }
    }

    /// Runs the machine to an end that is certain.
    pub(super) async fn conclude(&self, reason: EndReason, error: Option<Error>) {
        self.begin_to_end(Ending::WithDiff);
        if self.tenant.deleted.is_cancelled() {
            self.hang_up("the VM was stopped");
        }
        let _alone = self.workspace.write().await;
        if !self.ended.is_cancelled() {
            let last_diff =
                if self.is_given_up() { LastDiff::Unwanted } else { LastDiff::IfPossible };
            let first =
                State::end(lock(&self.job).paused.clone(), End::new(reason, error, last_diff));
            // The record shows its errors.
            let _ = self.drive(first, Transition::default()).await;
        }
    }

    pub(super) async fn export_at_end(&self, flush: bool) -> Result<Event<Self>> {
        let (guest, _objects) = (self.attached_guest()?, self.tenant.pin_new_objects());
        let base = self.upstream().base;
        self.store_artifacts_if_possible().await;
        let (exported, failure) = match guest.finish(flush, base).await {
            Ok(exported) => (exported, None),
            Err(failure) if failure.code == Code::GuestFailed && !self.is_given_up() => (
                guest.export_in_clean_room(base).await.map_err(|_| failure.clone())?,
                Some(failure),
            ),
            Err(failure) => return Err(failure),
        };
        let is_salvaged = failure.is_some();
        Ok(Event::Diff(FinalExport { exported, is_salvaged, _objects }, failure))
    }

    pub(super) async fn export_pause_at_end(&self, saved: &CheckpointRef) -> Result<Event<Self>> {
        let _objects = self.tenant.pin_new_objects();
        let (exported, is_salvaged) = self.export_paused(saved).await?;
        Ok(Event::Diff(FinalExport { exported, is_salvaged, _objects }, None))
    }

    pub(super) async fn close_ledger(&self, last: Option<&FinalExport>) -> Result<Head> {
        self.begin_to_end(Ending::WithDiff);
        self.running.close();
        if !self.is_paused() {
            // The commands have been killed, and their last output is on its way.
            let _ = timeout(GRACE, self.running.wait()).await;
        }
        self.hang_up(HAS_ENDED);
        self.running.wait().await;
        let (recorder, base) = (self.recorder.clone(), self.upstream().base);
        let last = last.map(|last| last.exported.clone());
        let note_diff = move || {
            let Some(Exported { tree, mut notes, .. }) = last else { return Ok(()) };
            let changes = notes.describe(&recorder.tenant.store, base, tree)?;
            recorder.note_result(&changes, &[], &notes.withheld);
            Ok(())
        };
        let noted = blocking(note_diff).await;
        let head = self.recorder.close(Durability::PowerLoss).await?;
        noted.map(|()| head)
    }

    pub(super) async fn record_end(
        &self,
        end: &End,
        last: Option<&FinalExport>,
        ledger: Option<Head>,
    ) -> Result<()> {
        let _editing = self.editing.lock().await;
        let (mut record, mut job) = self.record_and_job();
        let history = self.read_meter(&mut record, &mut job);
        let mut record = Sandbox {
            state: SandboxState::Ended,
            ended_at: Some(timestamp(SystemTime::now())),
            end_reason: Some(end.reason),
            error: end.error.clone(),
            checkpoints: Vec::new(),
            ports: Vec::new(),
            paused_at: None,
            notices: Vec::new(),
            health: None,
            ledger,
            ..record
        };
        let diff = last.map(|FinalExport { exported, is_salvaged, .. }| {
            record.next_diff((exported.tree, exported.git), exported.notes.clone(), *is_salvaged)
        });
        let receipt = self.receipt((&record, &job), diff.as_ref()).await.unwrap_or_else(|error| {
            record.error.get_or_insert(error);
            None
        });
        self.tenant.discount_bytes(std::mem::take(&mut record.stored_bytes));
        let (tenant_id, saved) = (self.tenant.id.clone(), record.clone());
        let save = self.service.records.persist(Durability::PowerLoss, move |tables| {
            diff.iter().try_for_each(|diff| tables.insert_diff(&tenant_id, diff).map(drop))?;
            if let Some(receipt) = &receipt {
                tables.delete(receipt)?;
                tables.insert(&tenant_id, receipt, &())?;
            }
            tables.update(&saved)?;
            history.write(tables, &saved)
        });
        let outcome = save.await.inspect_err(|failure| record.error = Some(failure.clone()));
        self.service.records.erase_secrets(&record.policy).await;
        record.error.iter().for_each(|error| self.service.metrics.count_failure("sandbox", error));
        let (tenant, reason) = (&self.tenant.name, word(end.reason));
        tracing::info!(sandbox = self.id, tenant, reason, "sandbox ended");
        self.final_record.get_or_init(|| record);
        outcome
    }

    pub(super) async fn remove_files(&self) -> Result<()> {
        let directory = self.tenant.paths.checkpoints_of(&self.id);
        blocking(move || Ok(hotcell_runtime::remove_path(&directory)?)).await
    }

    /// Frees its guest and its quota, and only then lets clients see that it has ended.
    pub(super) async fn leave(&self) {
        let link = self.link();
        *lock(&self.attached) = Attached { link, ..Attached::default() };
        if self.ending() == Some(Ending::Moved) {
            let _ = remove_logs(&self.tenant.paths, &self.id);
        }
        let _ = self.publish().await;
        *lock(&self.trees) = None;
        if let Some(record) = self.final_record.get() {
            self.record.send_replace(record.clone());
        }
        self.service.live.remove(&self.tenant, &self.id);
        self.ended.cancel();
    }
}
