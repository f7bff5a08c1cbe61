//! Reads a sandbox's meter: at each change of its record, now and then, and for whoever asks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{Result, Sandbox, SandboxState};
use hotcell_evidence::ledger::Traffic;
use hotcell_records::{Tables, UsageRecord};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::time::sleep;

use super::Sandboxes;
use super::live::{LiveSandbox, SandboxJob};
use super::meter::{Meter, Reading, until_next_hour};

/// A host that goes down loses at most this much of a running sandbox's usage.
const SAVE_INTERVAL: Duration = Duration::from_mins(5);

/// What is written together with a change of a sandbox's record.
pub(super) struct History {
    tenant: Arc<Tenant>,
    state_before: SandboxState,
    pub rows: Vec<UsageRecord>,
}

impl History {
    /// Call it straight after the write of `sandbox`.
    pub fn write(&self, tables: &Tables<'_>, sandbox: &Sandbox) -> Result<()> {
        if !tables.has_written() {
            return Ok(());
        }
        let Self { tenant, state_before, rows } = self;
        for row in rows {
            tenant.count_bytes(tables.put_usage(&tenant.id, row)?);
        }
        tenant.count_bytes(tables.note_sandbox_state(&tenant.id, Some(*state_before), sandbox)?);
        Ok(())
    }
}

impl LiveSandbox {
    /// Brings the usage in copies of its record and its job up to date.
    pub(super) fn read_meter(&self, record: &mut Sandbox, job: &mut SandboxJob) -> History {
        let guest = lock(&self.attached).guest.clone();
        let now = Reading {
            at: SystemTime::now(),
            guest: guest.map(|guest| (guest.placement.vm.clone(), guest.cpu_time())),
            traffic: self.recorder.traffic(),
        };
        let rows = job.meter.as_mut().map(|meter| meter.advance(record, now)).unwrap_or_default();
        History { tenant: self.tenant.clone(), state_before: record.state, rows }
    }

    pub(super) async fn save_usage_regularly(self: &Arc<Self>) -> Infallible {
        let mut hour = UsageRecord::hour_of(SystemTime::now());
        loop {
            sleep(SAVE_INTERVAL.min(until_next_hour(SystemTime::now()) + self.stagger())).await;
            let earlier = std::mem::replace(&mut hour, UsageRecord::hour_of(SystemTime::now()));
            if !self.is_paused() || earlier != hour {
                let live = self.clone();
                // After a failure, the next save has all of it.
                let _ =
                    self.tenant.run_detached(async move { live.edit(|_, _| Ok(())).await }).await;
            }
        }
    }

    /// Keeps all sandboxes from saving at the same moment after each full hour.
    fn stagger(&self) -> Duration {
        Duration::from_millis(u64::from_str_radix(&self.id[1..], 16).unwrap_or(0) % 60_000)
    }

    /// Returns its record with the usage that has not been saved yet, and the rows of that.
    fn unsaved_usage(&self) -> (Sandbox, Vec<UsageRecord>) {
        let (mut record, mut job) = self.record_and_job();
        if let Some(ended) = self.final_record.get() {
            return (Sandbox { usage: ended.usage, ..record }, Vec::new());
        }
        let rows = self.read_meter(&mut record, &mut job).rows;
        (record, rows)
    }
}

pub(super) fn start_meter(record: &Sandbox, job: &mut SandboxJob, traffic: Traffic) {
    let now = Reading { at: SystemTime::now(), guest: None, traffic };
    job.meter.get_or_insert_with(|| Meter::start(record, now));
}

impl Sandboxes {
    /// Like [`Sandboxes::sandbox`], with the usage until now.
    pub async fn metered_sandbox(&self, tenant: &Tenant, id: &str) -> Result<Sandbox> {
        match self.live.get(tenant, id) {
            Some(live) => Ok(live.unsaved_usage().0),
            None => self.sandbox(tenant, id).await,
        }
    }

    /// Returns the newest rows of the sandboxes on this host, each with the id of its tenant.
    pub(crate) fn unsaved_usage(&self, tenant: Option<&str>) -> Vec<(String, UsageRecord)> {
        let mut all = Vec::new();
        for live in self.live.all() {
            if tenant.is_none_or(|tenant| tenant == live.tenant.id) {
                let rows = live.unsaved_usage().1;
                all.extend(rows.into_iter().map(|row| (live.tenant.id.clone(), row)));
            }
        }
        all
    }
}
