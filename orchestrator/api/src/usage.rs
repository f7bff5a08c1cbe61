//! What work has used, to bill by.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a task or a sandbox has used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WorkUsage {
    /// How long it had a guest.
    pub running_seconds: f64,
    pub paused_seconds: f64,
    /// The host's CPU time for that guest.
    pub cpu_seconds: f64,
    /// The bytes that the guest sent on allowed connections. Each counts when it closes.
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// The bytes that it added to storage: a task's changed files, artifacts and output, or a
    /// sandbox's pauses and checkpoints.
    pub stored_bytes: u64,
    /// The size of a sandbox's pause and checkpoints, times how long they were kept.
    pub stored_byte_seconds: f64,
}

impl AddAssign for WorkUsage {
    fn add_assign(&mut self, more: Self) {
        self.running_seconds = add_seconds(self.running_seconds, more.running_seconds);
        self.paused_seconds = add_seconds(self.paused_seconds, more.paused_seconds);
        self.cpu_seconds = add_seconds(self.cpu_seconds, more.cpu_seconds);
        self.sent_bytes = self.sent_bytes.saturating_add(more.sent_bytes);
        self.received_bytes = self.received_bytes.saturating_add(more.received_bytes);
        self.stored_bytes = self.stored_bytes.saturating_add(more.stored_bytes);
        self.stored_byte_seconds = (self.stored_byte_seconds + more.stored_byte_seconds).round();
    }
}

/// Keeps whole microseconds, so that a sum shows no error of rounding.
pub fn add_seconds(one: f64, other: f64) -> f64 {
    ((one + other) * 1e6).round() / 1e6
}

/// A period of the calendar, in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Hour,
    Day,
    Month,
}

/// The sum over one group of tasks and sandboxes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UsageRow {
    pub tenant: String,
    /// With `period`: such as `2030-01`, `2030-01-31` or `2030-01-31T23:00Z`.
    pub period: Option<String>,
    /// With `by_work`: the id of the task or sandbox.
    pub work: Option<String>,
    /// The labels that `by_label` names, or with `by_work` all of them.
    pub labels: BTreeMap<String, String>,
    pub tasks: u64,
    pub sandboxes: u64,
    /// With `by_work`: the size of its guest.
    pub vcpus: Option<u8>,
    pub memory_mib: Option<u32>,
    /// The running seconds, times the size of each guest.
    pub vcpu_seconds: f64,
    pub memory_gib_seconds: f64,
    #[serde(flatten)]
    pub usage: WorkUsage,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UsageReport {
    /// In the order of tenant, period, work and labels.
    pub rows: Vec<UsageRow>,
}
