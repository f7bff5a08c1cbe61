//! `hotcell bench`. `docs/performance.md` gives the method.

pub mod bare;
mod client_share;
mod forks;
mod goals;
mod latency;
mod live;
mod load;
mod programs;
mod report;
mod rotation;
mod runtimes;
mod samples;
mod unjailed;
mod workload;

use anyhow::{Context, Result};
use clap::ValueEnum;

use self::load::BenchTenant;
use self::report::Report;
use self::rotation::Rotation;
pub use self::samples::percentile;
use self::unjailed::Unjailed;
use self::workload::Workload;
pub use self::workload::await_quiet;
use crate::arguments::Bench;
use crate::client::Client;
use crate::terminal::{print_json, step};

/// What can be measured besides single tasks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// The same command under a bare runc and runsc, and in a Firecracker without a jail
    Runtimes,
    /// Tasks of Python, Node.js, git and gcc
    Programs,
    /// A build that touches much memory
    Build,
    /// The time and the memory of forks
    Forks,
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
    let repository = workload::write_repository(0)?;
    let workload = Workload::upload(Client::connect()?, repository.path(), &options.template)?;
    let rotation = step("repositories", |_| Rotation::upload(&workload))?;
    let reports = (0..options.repeat).map(|_| measure(options, &workload, &rotation));
    let mut reports = reports.collect::<Result<Vec<_>>>()?;
    let goals = goals::evaluate(&reports);
    let mut report = reports.pop().context("nothing was measured")?;
    report.goals = goals;
    if json { print_json(&report) } else { report.print() }.map(|()| 0)
}

fn measure(options: &Bench, workload: &Workload, rotation: &Rotation) -> Result<Report> {
    let wants = |part| !options.quick && (options.only.is_empty() || options.only.contains(&part));
    let runs = options.runs;
    let status = workload.await_quiet()?;

    let mut skipped = Vec::new();
    let runtimes = match wants(Part::Runtimes) {
        true => runtimes::prepare(workload, &status, &mut skipped)?,
        false => Vec::new(),
    };
    let unjailed = wants(Part::Runtimes).then(|| Unjailed::prepare(workload, &status));
    let unjailed = unjailed.and_then(|it| or_skip(it, "unjailed_restore", &mut skipped));
    let baselines = (&runtimes[..], unjailed.as_ref());
    let tasks =
        step("single tasks", |_| latency::measure_tasks(workload, rotation, baselines, runs))?;
    drop(runtimes);
    let mut report = Report::new(status, tasks, workload.pooled()?, skipped)?;
    let templates = [Some(workload.template()), options.second_template.as_deref()];
    for template in templates.into_iter().flatten().filter(|_| wants(Part::Programs)) {
        let title = format!("programs on {template}");
        let pairs = step(&title, |_| programs::measure(workload, rotation, template, runs));
        report.programs.extend(or_skip(pairs, &title, &mut report.skipped).into_iter().flatten());
    }
    if wants(Part::Build) {
        let build = step("build", |_| programs::measure_build(workload, runs));
        let pairs = or_skip(build, "build", &mut report.skipped);
        (report.build, report.build_in_sandbox) = pairs.map(<(_, _)>::from).unzip();
    }
    if wants(Part::Forks) {
        report.fork = Some(step("fork", |_| forks::measure_time(workload, runs))?);
        let memory = step("memory of forks", |_| forks::measure_private_mib(workload));
        report.fork_private_mib = or_skip(memory, "fork_private_mib", &mut report.skipped);
    }
    if wants(Part::Refill) {
        report.refill = Some(step("refill", |_| latency::measure_refill(workload, runs))?);
    }
    if wants(Part::Sustained) {
        report.sustained = Some(step("sustained", |_| load::sustain(workload, runs))?);
    }
    if wants(Part::Client) {
        report.client = Some(step("client", |_| client_share::measure(workload, options))?);
    }
    if wants(Part::Burst) || wants(Part::Density) {
        let bench_tenant = step("a pool of its own", |_| BenchTenant::open(workload, options))?;
        if wants(Part::Burst) {
            report.burst = Some(step("burst", |_| bench_tenant.burst(options.burst))?);
        }
        if wants(Part::Density) {
            report.set_density(step("density", |progress| bench_tenant.idle(options, progress))?);
        }
    }
    Ok(report)
}

/// Notes why a measure cannot be taken, such as that the template lacks its program.
fn or_skip<T>(measured: Result<T>, name: &str, skipped: &mut Vec<String>) -> Option<T> {
    measured.inspect_err(|error| skipped.push(format!("{name}: {error:#}"))).ok()
}
