//! The ratios that the benchmark judges, each with its bound.

use serde::Serialize;

use super::latency::Tasks;
use super::load::{Burst, Sustained};
use super::report::Report;
use super::samples::{Measure, Pair, percentile};

#[derive(Serialize)]
pub struct Goal {
    pub name: String,
    /// The median of the repeats, and their least and greatest value.
    pub value: f64,
    pub range: [f64; 2],
    #[serde(flatten)]
    pub bound: Bound,
    /// Whether the goal is met, or `None` if the figure is meaningless under emulation.
    pub met: Option<bool>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

pub fn evaluate(repeats: &[Report]) -> Vec<Goal> {
    let Some(last) = repeats.last() else { return Vec::new() };
    let all: Vec<_> = repeats.iter().flat_map(figures).collect();
    let judge = |(name, _, bound): (String, f64, Bound)| {
        let at = |rank| percentile(all.iter().filter(|it| it.0 == name).map(|it| it.1), rank);
        let (value, range) = (at(50), [at(0), at(100)]);
        let is_met = match bound {
            Bound::AtMost(most) => value <= most,
            Bound::AtLeast(least) => value >= least,
        };
        let met = (!last.emulated || name != "idle_cpu_percent").then_some(is_met);
        Goal { name, value, range, bound, met }
    };
    figures(last).into_iter().map(judge).collect()
}

fn figures(report: &Report) -> Vec<(String, f64, Bound)> {
    use Bound::{AtLeast, AtMost};
    let Tasks { bare_exec, warm_task, unexpected_task, restore_task, .. } = &report.tasks;
    let Tasks { runc_run, runsc_run, unjailed_restore, .. } = &report.tasks;
    // The headline is the worse of a repository that is mounted ahead and one that is not.
    let warm = if warm_task.p50_ms > unexpected_task.p50_ms { warm_task } else { unexpected_task };
    let against = |baseline: &Measure| warm.p50_ms / baseline.p50_ms;
    let unjailed = unjailed_restore.as_ref().map(|it| restore_task.p50_ms / it.p50_ms);
    let burst = |it: &Burst| it.total_ms / (f64::from(it.tasks) * it.single_p50_ms);
    let sustained = |it: &Sustained| it.per_second * it.restore_task.p50_ms / 1000.0;
    let density = report.density.as_ref();
    let figures = [
        ("warm_to_bare_exec", Some(against(bare_exec)), AtMost(3.0)),
        ("warm_to_restore", Some(against(restore_task)), AtMost(1.0 / 6.0)),
        ("warm_to_runc", runc_run.as_ref().map(against), AtMost(1.0 / 3.0)),
        ("warm_to_runsc", runsc_run.as_ref().map(against), AtMost(1.0 / 12.0)),
        ("warm_p99_to_p50", Some(warm.p99_ms / warm.p50_ms), AtMost(2.0)),
        ("restore_to_unjailed", unjailed, AtMost(1.25)),
        ("restored_build_to_booted", report.build.as_ref().map(Pair::ratio), AtMost(1.1)),
        ("sandbox_build_to_booted", report.build_in_sandbox.as_ref().map(Pair::ratio), AtMost(1.1)),
        ("fork_to_restore", report.fork.as_ref().map(Pair::ratio), AtMost(1.5)),
        ("fork_private_mib", report.fork_private_mib, AtMost(20.0)),
        ("aged_to_fresh", density.map(|it| it.aged_task.ratio()), AtMost(1.2)),
        ("refilling_to_quiet", report.refill.as_ref().map(Pair::ratio), AtMost(1.5)),
        ("burst_to_singles", report.burst.as_ref().map(burst), AtMost(1.2)),
        ("sustained_to_restore_rate", report.sustained.as_ref().map(sustained), AtLeast(0.8)),
        ("pooled_private_mib", Some(report.pooled_private_mib), AtMost(10.0)),
        ("idle_cpu_percent", density.map(|it| it.idle_cpu_percent), AtMost(0.1)),
        ("last_restore_to_first", density.map(|it| it.restore.ratio()), AtMost(1.3)),
        ("client_to_git_status", report.client.as_ref().map(Pair::ratio), AtMost(1.5)),
    ];
    let measured =
        figures.into_iter().filter_map(|(name, value, bound)| Some((name.into(), value?, bound)));
    let programs = report.programs.iter().map(|(name, it)| (name.clone(), it.ratio(), AtMost(1.5)));
    measured.chain(programs).collect()
}
