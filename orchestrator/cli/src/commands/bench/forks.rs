//! Measures how long a fork takes, and how much memory it shares.

use anyhow::{Context, Result};
use hotcell_api::{PooledGuests, Start};

use super::live::LiveSandbox;
use super::samples::{Measure, Pair, timed};
use super::workload::Workload;

const FORKS: u32 = 16;
const FILE: &str = "/dev/shm/data";

/// Starts a sandbox that has this much memory in use, besides its system's.
fn source(workload: &Workload, mebibytes: u32) -> Result<LiveSandbox<'_>> {
    let source = LiveSandbox::create(&workload.client, workload.request.sandbox.clone())?;
    source.run(&["sh", "-c", &format!("yes | head -c {mebibytes}M > {FILE}")])?;
    workload.await_quiet().map(|_| source)
}

/// Times the first fork of a running sandbox to the end of its first command, against a task on an
/// empty pool.
pub fn measure_time(workload: &Workload, runs: u16) -> Result<Pair> {
    let (mut forked, mut restored) = (Vec::new(), Vec::new());
    for _ in 0..runs.div_ceil(3) {
        let source = source(workload, 20)?;
        let (forks, ms) = timed(|| source.fork(1))?;
        forked.push(ms + forks.first().context("there is no fork")?.run(&["true"])?);
        drop((forks, source));
        restored.push(workload.run_when_quiet(Start::Restore)?);
    }
    Ok(Pair { measured: Measure::of(&forked), baseline: Measure::of_tasks(&restored) })
}

/// Returns the most private memory that one of many forks has. Each has run a command, and two have
/// read all that their source had in use.
pub fn measure_private_mib(workload: &Workload) -> Result<f64> {
    let source = source(workload, 200)?;
    let forks = source.fork(FORKS).context("host.memory must have room for 17 guests")?;
    for (index, fork) in forks.iter().enumerate() {
        fork.run(if index < 2 { &["cksum", FILE] } else { &["true"] })?;
    }
    let costs: PooledGuests = workload.client.get(&["bench", "pools"], &[])?;
    let bytes = forks.iter().filter_map(|fork| costs.sandbox_private_bytes.get(&fork.id)).max();
    Ok(*bytes.context("the forks run on another host")? as f64 / f64::from(1 << 20))
}
