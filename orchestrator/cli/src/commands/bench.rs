//! `hotcell bench`. `docs/performance.md` gives the method.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hotcell_engine::model::{
    BareExecReport, BareExecRequest, CommandSpec, Start, Status, TaskRequest, Timings, milliseconds,
};
use serde::Serialize;

use super::input::Input;
use crate::arguments::Bench;
use crate::client::Client;
use crate::terminal::{print_json, print_line, step};

const FILES: usize = 800;
const EDITED_FILE: &str = "src/0/0.txt";
/// It writes a new text each time, so that no task's diff is in the store already.
const SCRIPT: &str = "read id < /proc/sys/kernel/random/uuid; echo $id >> src/0/0.txt";

#[derive(Serialize)]
struct Measure {
    p50_ms: f64,
    p99_ms: f64,
    runs: usize,
    /// The median as the client saw it: with the API, and with the last write of the record.
    #[serde(skip_serializing_if = "Option::is_none")]
    round_trip_p50_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    phases_p50_ms: Option<Timings>,
}

#[derive(Serialize)]
struct Report {
    emulated: bool,
    firecracker: String,
    bare_exec: Measure,
    warm_task: Measure,
    restore_task: Measure,
    cold_task: Measure,
    pooled_private_mib: f64,
}

pub fn run(options: &Bench, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let repository = tempfile::tempdir()?;
    write_repository(repository.path())?;
    let mut input = Input::of_directory(repository.path())?;
    input.spec.template = options.template.clone();
    let command =
        CommandSpec { argv: ["sh", "-c", SCRIPT].map(Into::into).to_vec(), ..Default::default() };
    let request = TaskRequest { command, sandbox: input.spec.clone(), verify_diff: false };
    // Uploads the repository and makes its drive.
    input.with_upload(&client, || client.run_task(&request, |_| Ok(())))?;

    let status = await_quiet(&client)?;
    let bare = BareExecRequest { task: request.clone(), runs: options.runs };
    let bare: BareExecReport = step("bare_exec", |_| client.post(&["bench", "exec"], &bare))?;
    let private = bare.pooled_private_bytes.iter().map(|&bytes| bytes as f64 / f64::from(1 << 20));
    ensure!(private.len() > 0, "the pool is empty; set pool to 2 or more under [templates.NAME]");
    let measure = |name, start, runs| step(name, |_| measure_tasks(&client, &request, start, runs));
    let report = Report {
        emulated: status.emulated,
        firecracker: status.firecracker,
        pooled_private_mib: (percentile(private, 50) * 10.0).round() / 10.0,
        bare_exec: Measure::of(&bare.samples_ms),
        warm_task: measure("warm_task", Start::Pool, options.runs)?,
        restore_task: measure("restore_task", Start::Restore, options.runs.div_ceil(2))?,
        cold_task: measure("cold_task", Start::Boot, options.runs.div_ceil(6))?,
    };
    if json { print_json(&report) } else { print_table(&report) }.map(|()| 0)
}

fn write_repository(root: &Path) -> Result<()> {
    for index in 0..FILES {
        let directory = root.join(format!("src/{}", index / 40));
        fs::create_dir_all(&directory)?;
        fs::write(
            directory.join(format!("{index}.txt")),
            format!("line of file {index}\n").repeat(100),
        )?;
    }
    Ok(())
}

fn measure_tasks(
    client: &Client,
    request: &TaskRequest,
    start: Start,
    runs: u16,
) -> Result<Measure> {
    let mut request = request.clone();
    request.sandbox.start = start;
    let (mut timings, mut round_trips) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        await_quiet(client)?;
        let started = Instant::now();
        let task = client.run_task(&request, |_| Ok(()))?;
        round_trips.push(milliseconds(started.elapsed()));
        task.run.error.map_or(Ok(()), Err).context("a task of the benchmark failed")?;
        let edited =
            matches!(task.changes.as_deref(), Some([change]) if change.path.path == EDITED_FILE);
        ensure!(
            edited && task.run.exit_code == Some(0),
            "the task {} did not make its edit",
            task.task
        );
        ensure!(
            task.start == Some(start),
            "another client took the pool's VMs; measure on a quiet host"
        );
        timings.push(task.timings_ms);
    }
    let median = |phase: fn(&Timings) -> f64| percentile(timings.iter().map(phase), 50);
    Ok(Measure {
        round_trip_p50_ms: Some(percentile(round_trips.into_iter(), 50)),
        phases_p50_ms: Some(Timings {
            queue: median(|timings| timings.queue),
            drive: median(|timings| timings.drive),
            claim: median(|timings| timings.claim),
            attach: median(|timings| timings.attach),
            exec: median(|timings| timings.exec),
            diff: median(|timings| timings.diff),
            total: median(|timings| timings.total),
        }),
        ..Measure::of(&timings.iter().map(|timings| timings.total).collect::<Vec<_>>())
    })
}

/// Waits until the pools are full and nothing is being prepared or torn down.
pub fn await_quiet(client: &Client) -> Result<Status> {
    let deadline = Instant::now() + Duration::from_mins(5);
    while Instant::now() < deadline {
        sleep(Duration::from_millis(200));
        let status = client.status(Duration::from_secs(30))?;
        if let Some(error) = status.templates.iter().find_map(|template| template.error.as_ref()) {
            bail!("{error}");
        }
        if status.pool.ready >= status.pool.target
            && status.background_work + status.active_tasks == 0
        {
            return Ok(status);
        }
    }
    bail!("the daemon stays busy; measure on a quiet host")
}

impl Measure {
    fn of(samples: &[f64]) -> Self {
        let at = |rank| percentile(samples.iter().copied(), rank);
        let runs = samples.len();
        Self { p50_ms: at(50), p99_ms: at(99), runs, round_trip_p50_ms: None, phases_p50_ms: None }
    }
}

/// By nearest rank, so it is always one of the samples.
pub fn percentile(samples: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut sorted: Vec<f64> = samples.collect();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

fn print_table(report: &Report) -> Result<()> {
    print_line(format_args!(
        "{:<14}{:>10}{:>10}{:>7}{:>16}",
        "", "p50 ms", "p99 ms", "runs", "p50 / warm_task"
    ))?;
    for (name, measure) in [
        ("bare_exec", &report.bare_exec),
        ("warm_task", &report.warm_task),
        ("restore_task", &report.restore_task),
        ("cold_task", &report.cold_task),
    ] {
        let Measure { p50_ms, p99_ms, runs, .. } = measure;
        let ratio = p50_ms / report.warm_task.p50_ms;
        print_line(format_args!("{name:<14}{p50_ms:>10.1}{p99_ms:>10.1}{runs:>7}{ratio:>16.2}"))?;
    }
    print_line(format_args!("private memory of a pooled VM: {} MiB", report.pooled_private_mib))?;
    if report.emulated {
        print_line("emulated: only the ratios say anything about real hardware, and only roughly")?;
    }
    Ok(())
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
