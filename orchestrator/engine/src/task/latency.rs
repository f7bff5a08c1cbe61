//! How long a tenant's recent tasks took.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_api::{Code, Outcome, Result, Task, Timings, timestamp};
use hotcell_tenant::Tenant;
use serde::Serialize;
use utoipa::ToSchema;

use super::Tasks;

const MIN_WINDOW_MS: u64 = 60_000;
const MAX_WINDOW_MS: u64 = 366 * 86_400_000;
const STEPS: u64 = 60;
const MAX_TASKS: usize = 10_000;
/// The scan is limited in bytes too, since one record can have a megabyte of arguments.
const MAX_BYTES: usize = 64 << 20;

/// Of the finished tasks that got a guest, and that Hotcell did not fail.
#[derive(Debug, Serialize, ToSchema)]
pub struct Latency {
    /// Null if there is no such task.
    pub whole: Option<Spread>,
    /// A sixtieth of the window.
    pub step_ms: u64,
    /// Oldest first, by when a task was accepted. Those without a task are left out.
    pub steps: Vec<LatencyStep>,
    /// Some of the figures are from an emulated host.
    pub emulated: bool,
    /// The window holds more than 10,000 tasks or 64 MiB of records, and only the newest count.
    pub truncated: bool,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct LatencyStep {
    pub start: String,
    #[serde(flatten)]
    pub spread: Spread,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Spread {
    pub tasks: usize,
    /// Each of a task's `timings_ms`, and `overhead`, which is `total` without `exec`.
    #[schema(value_type = BTreeMap<String, Percentiles>)]
    pub timings_ms: BTreeMap<&'static str, Percentiles>,
}

/// By nearest rank, so each is a time that was measured.
#[derive(Debug, PartialEq, Serialize, ToSchema)]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Tasks {
    pub async fn latency(&self, tenant: &Tenant, window_ms: u64) -> Result<Latency> {
        if !(MIN_WINDOW_MS..=MAX_WINDOW_MS).contains(&window_ms) {
            return Err(Code::InvalidRequest.because(format!(
                "window_ms must be from {MIN_WINDOW_MS}, a minute, to {MAX_WINDOW_MS}, 366 days"
            )));
        }
        let owner = tenant.id.clone();
        let since = timestamp(SystemTime::now() - Duration::from_millis(window_ms));
        let step_ms = window_ms / STEPS;
        let scan = self.records.scanning(&tenant.id, move |records| {
            let mut steps = BTreeMap::<_, Vec<_>>::new();
            let (mut emulated, mut truncated, mut bytes) = (false, false, 0);
            for (seen, row) in records.scan::<Task>(Some(&owner), "", i64::MAX).enumerate() {
                let (_, length, task) = row?;
                if task.run.created_at < since {
                    break;
                } else if seen == MAX_TASKS || bytes > MAX_BYTES {
                    truncated = true;
                    break;
                }
                bytes += length;
                let has_run = task.run.outcome.is_some_and(|outcome| outcome != Outcome::Failed);
                if has_run && task.start.is_some() {
                    emulated |= task.emulated;
                    let start = start_of_step(&task.run.created_at, step_ms);
                    steps.entry(start).or_default().push(task.timings_ms);
                }
            }
            let all: Vec<_> = steps.values().flatten().copied().collect();
            let steps = steps
                .into_iter()
                .filter_map(|(start, tasks)| Some(LatencyStep { start, spread: spread(&tasks)? }));
            Ok(Latency {
                whole: spread(&all),
                step_ms,
                steps: steps.collect(),
                emulated,
                truncated,
            })
        });
        scan.await
    }
}

/// Steps count from the epoch, so a task stays in its step from one request to the next.
fn start_of_step(time: &str, step_ms: u64) -> String {
    let time = humantime::parse_rfc3339(time).unwrap_or(UNIX_EPOCH);
    let at = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    timestamp(UNIX_EPOCH + Duration::from_millis(at - at % step_ms))
}

fn spread(tasks: &[Timings]) -> Option<Spread> {
    let of = |name, time: fn(&Timings) -> f64| {
        Some((name, percentiles(tasks.iter().map(time).collect())?))
    };
    let timings = [
        of("queue", |it| it.queue)?,
        of("drive", |it| it.drive)?,
        of("claim", |it| it.claim)?,
        of("attach", |it| it.attach)?,
        of("exec", |it| it.exec)?,
        of("diff", |it| it.diff)?,
        of("total", |it| it.total)?,
        of("overhead", |it| ((it.total - it.exec) * 1000.0).round().max(0.0) / 1000.0)?,
    ];
    Some(Spread { tasks: tasks.len(), timings_ms: timings.into() })
}

fn percentiles(mut times: Vec<f64>) -> Option<Percentiles> {
    times.sort_by(f64::total_cmp);
    let at =
        |percent: usize| times.get((times.len() * percent).div_ceil(100).checked_sub(1)?).copied();
    Some(Percentiles { p50: at(50)?, p95: at(95)?, p99: at(99)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let up_to = |most| percentiles((1..=most).rev().map(f64::from).collect());
        assert_eq!(up_to(0), None);
        assert_eq!(up_to(3), Some(Percentiles { p50: 2.0, p95: 3.0, p99: 3.0 }));
        assert_eq!(up_to(200), Some(Percentiles { p50: 100.0, p95: 190.0, p99: 198.0 }));
    }

    #[test]
    fn a_step_starts_at_a_multiple_of_its_length() {
        assert_eq!(start_of_step("2026-01-01T10:29:59.999Z", 900_000), "2026-01-01T10:15:00.000Z");
    }
}
