//! The benchmark's report: the figures, and each ratio next to its goal.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use hotcell_api::{PooledGuest, Status};
use serde::Serialize;

use super::goals::{Bound, Goal};
use super::latency::Tasks;
use super::load::{Burst, Density, Sustained, private_mib};
use super::samples::Pair;
use crate::terminal::{print_line, print_list};

#[derive(Serialize)]
pub struct Report {
    pub emulated: bool,
    firecracker: String,
    #[serde(flatten)]
    pub tasks: Tasks,
    /// The median private memory of a pooled VM, from the large pool if there was one.
    pub pooled_private_mib: f64,
    pooled_vms: usize,
    /// Tasks against the same command in a live sandbox, as `PROGRAM_on_TEMPLATE`.
    pub programs: BTreeMap<String, Pair>,
    pub build: Option<Pair>,
    pub build_in_sandbox: Option<Pair>,
    pub fork: Option<Pair>,
    pub fork_private_mib: Option<f64>,
    pub refill: Option<Pair>,
    pub sustained: Option<Sustained>,
    pub client: Option<Pair>,
    pub burst: Option<Burst>,
    pub density: Option<Density>,
    pub goals: Vec<Goal>,
    /// The requested measures that cannot be taken here, each with the reason.
    pub skipped: Vec<String>,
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
        let (programs, build, build_in_sandbox, fork, fork_private_mib) = Default::default();
        let (pooled_private_mib, pooled_vms) = (private_mib(&pooled), pooled.len());
        Ok(Self {
            emulated,
            firecracker,
            tasks,
            pooled_private_mib,
            pooled_vms,
            programs,
            build,
            build_in_sandbox,
            fork,
            fork_private_mib,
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

    pub fn print(&self) -> Result<()> {
        let Tasks {
            bare_exec,
            warm_task,
            unexpected_task,
            restore_task,
            cold_task,
            runc_run,
            runsc_run,
            unjailed_restore,
        } = &self.tasks;
        let measures = [
            ("bare_exec", Some(bare_exec)),
            ("warm_task", Some(warm_task)),
            ("unexpected_task", Some(unexpected_task)),
            ("restore_task", Some(restore_task)),
            ("cold_task", Some(cold_task)),
            ("runc_run", runc_run.as_ref()),
            ("runsc_run", runsc_run.as_ref()),
            ("unjailed_restore", unjailed_restore.as_ref()),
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
        print_list(&self.goals, false, ["GOAL", "VALUE", "RANGE", "BOUND", "MET"], |goal| {
            let bound = match goal.bound {
                Bound::AtMost(most) => format!("at most {most:.3}"),
                Bound::AtLeast(least) => format!("at least {least:.3}"),
            };
            let met = goal.met.map_or("-", |met| if met { "yes" } else { "no" });
            let range = format!("{:.3} to {:.3}", goal.range[0], goal.range[1]);
            [goal.name.clone(), format!("{:.3}", goal.value), range, bound, met.into()]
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
