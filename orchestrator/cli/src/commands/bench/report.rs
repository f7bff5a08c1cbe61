//! The benchmark's report: the figures, and each ratio next to its goal.

use anyhow::{Result, ensure};
use hotcell_api::{PooledGuest, Status};
use serde::Serialize;

use super::latency::Tasks;
use super::load::{Burst, Density, Sustained, private_mib};
use super::samples::{Measure, Pair};
use crate::terminal::{print_line, print_list};

#[derive(Serialize)]
pub struct Report {
    emulated: bool,
    firecracker: String,
    #[serde(flatten)]
    tasks: Tasks,
    /// The median private memory of a pooled VM, from the large pool if there was one.
    pooled_private_mib: f64,
    pooled_vms: usize,
    pub refill: Option<Pair>,
    pub sustained: Option<Sustained>,
    pub client: Option<Pair>,
    pub burst: Option<Burst>,
    density: Option<Density>,
    goals: Vec<Goal>,
    /// The requested measures that cannot be taken here, each with the reason.
    skipped: Vec<String>,
}

#[derive(Serialize)]
struct Goal {
    name: &'static str,
    value: f64,
    #[serde(flatten)]
    bound: Bound,
    /// Whether the goal is met, or `None` if the figure is meaningless under emulation.
    met: Option<bool>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Report {
    pub fn new(
        Status { emulated, firecracker, .. }: Status,
        tasks: Tasks,
        pooled: Vec<PooledGuest>,
        skipped: Vec<String>,
    ) -> Result<Self> {
        ensure!(!pooled.is_empty(), "the pool is empty; set pool under [templates.NAME]");
        let (refill, sustained, client, burst, density, goals) = Default::default();
        let (pooled_private_mib, pooled_vms) = (private_mib(&pooled), pooled.len());
        Ok(Self {
            emulated,
            firecracker,
            tasks,
            pooled_private_mib,
            pooled_vms,
            refill,
            sustained,
            client,
            burst,
            density,
            goals,
            skipped,
        })
    }

    pub fn set_density(&mut self, density: Density) {
        (self.pooled_private_mib, self.pooled_vms) = (density.private_mib, density.vms);
        self.density = Some(density);
    }

    pub fn evaluate_goals(&mut self) {
        use Bound::{AtLeast, AtMost};
        let Tasks { bare_exec, warm_task, restore_task, runc_run, runsc_run, .. } = &self.tasks;
        let against = |baseline: &Measure| warm_task.p50_ms / baseline.p50_ms;
        let burst = |it: &Burst| it.total_ms / (f64::from(it.tasks) * it.single_p50_ms);
        let sustained = |it: &Sustained| it.per_second * it.restore_task.p50_ms / 1000.0;
        let density = self.density.as_ref();
        let goals = [
            ("warm_to_bare_exec", Some(against(bare_exec)), AtMost(3.0)),
            ("warm_to_restore", Some(against(restore_task)), AtMost(1.0 / 6.0)),
            ("warm_to_runc", runc_run.as_ref().map(against), AtMost(1.0 / 3.0)),
            ("warm_to_runsc", runsc_run.as_ref().map(against), AtMost(1.0 / 12.0)),
            ("warm_p99_to_p50", Some(warm_task.p99_ms / warm_task.p50_ms), AtMost(2.0)),
            ("aged_to_fresh", density.map(|it| it.aged_task.ratio()), AtMost(1.2)),
            ("refilling_to_quiet", self.refill.as_ref().map(Pair::ratio), AtMost(1.5)),
            ("burst_to_singles", self.burst.as_ref().map(burst), AtMost(1.2)),
            ("sustained_to_restore_rate", self.sustained.as_ref().map(sustained), AtLeast(0.8)),
            ("pooled_private_mib", Some(self.pooled_private_mib), AtMost(10.0)),
            ("idle_cpu_percent", density.map(|it| it.idle_cpu_percent), AtMost(0.1)),
            ("last_restore_to_first", density.map(|it| it.restore.ratio()), AtMost(1.3)),
            ("client_to_git_status", self.client.as_ref().map(Pair::ratio), AtMost(2.0)),
        ];
        let evaluate_goals = |(name, value, bound): (&'static str, Option<f64>, Bound)| {
            let (value, is_meaningful) = (value?, !(self.emulated && name == "idle_cpu_percent"));
            Some(Goal { name, value, bound, met: is_meaningful.then(|| bound.admits(value)) })
        };
        self.goals = goals.into_iter().filter_map(evaluate_goals).collect();
    }

    pub fn print(&self) -> Result<()> {
        let Tasks {
            bare_exec,
            warm_task,
            unexpected_task,
            restore_task,
            cold_task,
            runc_run,
            runsc_run,
        } = &self.tasks;
        let measures = [
            ("bare_exec", Some(bare_exec)),
            ("warm_task", Some(warm_task)),
            ("unexpected_task", Some(unexpected_task)),
            ("restore_task", Some(restore_task)),
            ("cold_task", Some(cold_task)),
            ("runc_run", runc_run.as_ref()),
            ("runsc_run", runsc_run.as_ref()),
        ];
        let measures: Vec<_> =
            measures.into_iter().filter_map(|(name, measure)| Some((name, measure?))).collect();
        print_list(&measures, false, ["MEASURE", "P50 MS", "P99 MS", "RUNS"], |(name, it)| {
            let [p50, p99] = [it.p50_ms, it.p99_ms].map(|ms| format!("{ms:.1}"));
            [(*name).into(), p50, p99, it.runs.to_string()]
        })?;
        if let Some(phases) = &warm_task.phases_p50_ms {
            print_line(format_args!(
                "warm_task: queue {:.1}, drive {:.1}, claim {:.1}, attach {:.1}, exec {:.1}, diff {:.1}",
                phases.queue, phases.drive, phases.claim, phases.attach, phases.exec, phases.diff
            ))?;
        }
        print_line("")?;
        print_list(&self.goals, false, ["GOAL", "VALUE", "BOUND", "MET"], |goal| {
            let bound = match goal.bound {
                Bound::AtMost(most) => format!("at most {most:.3}"),
                Bound::AtLeast(least) => format!("at least {least:.3}"),
            };
            let met = goal.met.map_or("-", |met| if met { "yes" } else { "no" });
            [goal.name.into(), format!("{:.3}", goal.value), bound, met.into()]
        })?;
        print_line(format_args!("memory is that of one in {} pooled VMs", self.pooled_vms))?;
        if let Some(Density { idle_wakeups_per_second: wakeups, .. }) = self.density {
            print_line(format_args!("an idle VM wakes {wakeups:.2} times a second"))?;
        }
        self.skipped
            .iter()
            .try_for_each(|what| print_line(format_args!("not measured: {what}")))?;
        if self.emulated {
            print_line(
                "emulated: only the ratios say anything about real hardware, and only roughly",
            )?;
        }
        Ok(())
    }
}

impl Bound {
    fn admits(self, value: f64) -> bool {
        match self {
            Self::AtMost(most) => value <= most,
            Self::AtLeast(least) => value >= least,
        }
    }
}
