//! Computes percentiles and ratios from samples.

use std::time::Instant;

use anyhow::Result;
use hotcell_api::{Timings, milliseconds};
use serde::Serialize;

/// The times of one task.
pub struct Sample {
    pub timings: Timings,
    /// Until the client has the result, and until it also has the receipt.
    pub round_trip_ms: f64,
    pub whole_ms: f64,
}

#[derive(Serialize)]
pub struct Measure {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub runs: usize,
    /// The median time of a task without the request for its receipt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_p50_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phases_p50_ms: Option<Timings>,
}

/// A measure and its baseline, which were sampled alternately.
#[derive(Serialize)]
pub struct Pair {
    pub measured: Measure,
    pub baseline: Measure,
}

impl Measure {
    pub fn of(samples: &[f64]) -> Self {
        let at = |rank| percentile(samples.iter().copied(), rank);
        let runs = samples.len();
        Self { p50_ms: at(50), p99_ms: at(99), runs, round_trip_p50_ms: None, phases_p50_ms: None }
    }

    pub fn of_tasks(samples: &[Sample]) -> Self {
        let timings = || samples.iter().map(|sample| &sample.timings);
        let median = |phase: fn(&Timings) -> f64| percentile(timings().map(phase), 50);
        Self {
            round_trip_p50_ms: Some(percentile(samples.iter().map(|it| it.round_trip_ms), 50)),
            phases_p50_ms: Some(Timings {
                queue: median(|timings| timings.queue),
                drive: median(|timings| timings.drive),
                claim: median(|timings| timings.claim),
                attach: median(|timings| timings.attach),
                exec: median(|timings| timings.exec),
                diff: median(|timings| timings.diff),
                total: median(|timings| timings.total),
            }),
            ..Self::of(&samples.iter().map(|sample| sample.whole_ms).collect::<Vec<_>>())
        }
    }
}

impl Pair {
    pub fn of_tasks(measured: &[Sample], baseline: &[Sample]) -> Self {
        Self { measured: Measure::of_tasks(measured), baseline: Measure::of_tasks(baseline) }
    }

    pub fn ratio(&self) -> f64 {
        self.measured.p50_ms / self.baseline.p50_ms
    }
}

/// Runs `work`, and returns its result with its wall time in milliseconds.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let started = Instant::now();
    work().map(|value| (value, milliseconds(started.elapsed())))
}

/// Returns a percentile by the nearest-rank method, so the result is one of the samples.
pub fn percentile(samples: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut sorted: Vec<f64> = samples.collect();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::percentile;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples = || (1..=200).rev().map(f64::from);
        assert_eq!((percentile(samples(), 50), percentile(samples(), 99)), (100.0, 198.0));
        assert_eq!(percentile([7.0, 3.0, 5.0].into_iter(), 99), 7.0);
    }
}
