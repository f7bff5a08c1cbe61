//! `hotcell bench`. `docs/performance.md` gives the method.

pub mod bare;
mod client_share;
mod latency;
mod load;
mod report;
mod runtimes;
mod samples;
mod workload;

use anyhow::Result;
use clap::ValueEnum;

use self::load::BenchTenant;
use self::report::Report;
pub use self::samples::percentile;
use self::workload::Workload;
pub use self::workload::await_quiet;
use crate::arguments::Bench;
use crate::client::Client;
use crate::terminal::{print_json, step};

/// What can be measured besides single tasks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// The same command under a bare runc and runsc
    Runtimes,
    /// A task while the pool refills
    Refill,
    /// Tasks a second, for longer than the pool lasts
    Sustained,
    /// The client's own time on a large repository
    Client,
    /// As many tasks at once as a large pool holds
    Burst,
    /// Memory, CPU and speed of many VMs that idle
    Density,
}

pub fn run(options: &Bench, json: bool) -> Result<u8> {
    let wants = |part| !options.quick && (options.only.is_empty() || options.only.contains(&part));
    let (repository, runs) = (workload::write_repository()?, options.runs);
    let workload = Workload::upload(Client::connect()?, repository.path(), &options.template)?;
    let status = workload.await_quiet()?;

    let mut skipped = Vec::new();
    let runtimes = match wants(Part::Runtimes) {
        true => runtimes::prepare(&workload, &status, &mut skipped)?,
        false => Vec::new(),
    };
    let tasks = step("single tasks", |_| latency::measure_tasks(&workload, &runtimes, runs))?;
    drop(runtimes);
    let mut report = Report::new(status, tasks, workload.pooled()?, skipped)?;
    if wants(Part::Refill) {
        report.refill = Some(step("refill", |_| latency::measure_refill(&workload, runs))?);
    }
    if wants(Part::Sustained) {
        report.sustained = Some(step("sustained", |_| load::sustain(&workload, runs))?);
    }
    if wants(Part::Client) {
        report.client = Some(step("client", |_| client_share::measure(&workload, options))?);
    }
    if wants(Part::Burst) || wants(Part::Density) {
        let bench_tenant = step("a pool of its own", |_| BenchTenant::open(&workload, options))?;
        if wants(Part::Burst) {
            report.burst = Some(step("burst", |_| bench_tenant.burst(options.burst))?);
        }
        if wants(Part::Density) {
            report.set_density(step("density", |progress| bench_tenant.idle(options, progress))?);
        }
    }
    report.evaluate_goals();
    if json { print_json(&report) } else { report.print() }.map(|()| 0)
}
