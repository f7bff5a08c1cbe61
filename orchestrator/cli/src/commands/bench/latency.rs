//! Measures one task at a time. Samples alternate with their baselines, so noise affects both
//! alike.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use hotcell_api::{BareExecReport, BareExecRequest, Start};
use hotcell_runtime::OciRuntime;
use serde::Serialize;

use super::rotation::Rotation;
use super::runtimes::Runtime;
use super::samples::{Measure, Pair, timed};
use super::unjailed::Unjailed;
use super::workload::Workload;

/// The slow measures and the batches of `bare_exec` run once in this many rounds.
const STRIDE: u16 = 6;

#[derive(Serialize)]
pub struct Tasks {
    pub bare_exec: Measure,
    pub warm_task: Measure,
    /// A task on a pooled VM that does not have the repository pre-mounted.
    pub unexpected_task: Measure,
    pub restore_task: Measure,
    pub cold_task: Measure,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runc_run: Option<Measure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runsc_run: Option<Measure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unjailed_restore: Option<Measure>,
}

pub fn measure_tasks(
    workload: &Workload,
    rotation: &Rotation,
    (runtimes, unjailed): (&[Runtime], Option<&Unjailed>),
    runs: u16,
) -> Result<Tasks> {
    let (mut bare, mut warm, mut restored, mut cold) = (vec![], vec![], vec![], vec![]);
    let (mut unexpected, mut plain) = (vec![], vec![]);
    workload.trigger_premount()?;
    let mut contained = vec![Vec::new(); runtimes.len()];
    for round in 0..runs {
        if round % STRIDE == 0 {
            workload.await_quiet()?;
            let request =
                BareExecRequest { task: workload.request.clone(), runs: STRIDE.min(runs - round) };
            let report: BareExecReport = workload.client.post(&["bench", "exec"], &request)?;
            bare.extend(report.samples_ms);
        }
        if round % (2 * STRIDE) == 0 {
            cold.push(workload.run_when_quiet(Start::Boot)?);
        }
        if round % 2 == 0 {
            restored.push(workload.run_when_quiet(Start::Restore)?);
            workload.await_quiet()?;
            plain.extend(unjailed.map(Unjailed::run).transpose()?);
        }
        for (runtime, samples) in runtimes.iter().zip(&mut contained).filter(|_| round % 3 == 0) {
            workload.await_quiet()?;
            samples.push(timed(|| runtime.bare.run())?.1);
        }
        warm.push(workload.run_when_quiet(Start::Pool)?);
        unexpected.push(rotation.next(workload).run_when_quiet(Start::Pool)?);
    }
    let under = |wanted| {
        let index = runtimes.iter().position(|runtime| runtime.kind == wanted)?;
        Some(Measure::of(&contained[index]))
    };
    Ok(Tasks {
        bare_exec: Measure::of(&bare),
        warm_task: Measure::of_tasks(&warm),
        unexpected_task: Measure::of_tasks(&unexpected),
        restore_task: Measure::of_tasks(&restored),
        cold_task: Measure::of_tasks(&cold),
        runc_run: under(OciRuntime::Runc),
        runsc_run: under(OciRuntime::Runsc),
        unjailed_restore: unjailed.map(|_| Measure::of(&plain)),
    })
}

/// Compares a task on a quiet host with a second one that runs during the refill after the first.
pub fn measure_refill(workload: &Workload, runs: u16) -> Result<Pair> {
    let pairs = runs.div_ceil(2);
    ensure!(
        workload.pooled()?.len() >= 2,
        "this needs two VMs in the pool; set pool to 2 or more under [templates.NAME]"
    );
    // The refill is timed so that the second tasks can be spread over all its stages.
    workload.run(Start::Pool)?;
    let refill = Duration::from_secs_f64(timed(|| workload.await_quiet())?.1 / 1000.0);
    let (mut busy, mut quiet) = (Vec::new(), Vec::new());
    for pair in 0..pairs {
        quiet.push(workload.run_when_quiet(Start::Pool)?);
        sleep(refill.mul_f64(0.7 * f64::from(pair) / f64::from(pairs)));
        busy.push(workload.run(Start::Pool)?);
    }
    Ok(Pair::of_tasks(&busy, &quiet))
}
