//! Measures a daemon under load: its rate, its `fsync`s, its share of warm starts and its client's
//! time. `benches/on-own-daemon` starts it, and `docs/performance.md` gives the method.
//!
//! Usage: `throughput [TASKS [REPEATS]]`, as root, under `tests/run`.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hotcell_benches::Daemon;
use hotcell_e2e::{Directory, Run, profile, signal, text};
use rustix::process::Signal;
use serde_json::{Value, json};

const CLIENTS: usize = 32;
const FILES: usize = 20_000;
const LONG_TASKS: usize = 2;
const FLUSHES: [&str; 5] = ["fsync", "fdatasync", "syncfs", "sync", "sync_file_range"];

fn main() -> Result<()> {
    let argument =
        |index, default| std::env::args().nth(index).map_or(Ok(default), |it| it.parse());
    let usage = "usage: throughput [TASKS [REPEATS]]";
    let (tasks, repeats) = (argument(1, 400).context(usage)?, argument(2, 3).context(usage)?);
    let mut figures = BTreeMap::<String, Vec<f64>>::new();
    for _ in 0..repeats {
        let mut note = |name: &str, value| figures.entry(name.into()).or_default().push(value);
        // The emulated host has one core.
        let one_core =
            profile::is_container().then(|| Load(Daemon::start(Some("0"), "")).sustain(tasks));
        let daemon = Load(Daemon::start(one_core.map(|_| "0,1"), ""));
        let rate = daemon.sustain(tasks);
        note("tasks_per_second", rate);
        if let Some(one_core) = one_core {
            note("two_cores_to_one", rate / one_core);
            note("client_to_git_status", daemon.client_share());
            note("bare_shells_two_cores_to_one", time_shells("0") / time_shells("0,1"));
            note(
                "fsyncs_per_task",
                daemon.count_flushes(|| _ = daemon.sustain(tasks))? / tasks as f64,
            );
        }
        note("warm_percent", daemon.warm_share(tasks, rate / 2.0) * 100.0);
    }
    for (name, mut values) in figures {
        values.sort_by(f64::total_cmp);
        let [least, median, most] =
            [0, values.len() / 2, values.len() - 1].map(|at| (values[at] * 100.0).round() / 100.0);
        println!("{}", json!({ "measure": name, "median": median, "range": [least, most] }));
    }
    Ok(())
}

/// Returns the seconds that two loops of empty shells take. They share no lock of ours, so this shows
/// how much a second core of this machine can give.
fn time_shells(cores: &str) -> f64 {
    let script = "shells() { for _ in $(seq 3000); do sh -c :; done; }; shells & shells; wait";
    let started = Instant::now();
    Command::new("taskset").args(["--cpu-list", cores, "sh", "-c", script]).run().ok();
    started.elapsed().as_secs_f64()
}

struct Load(Daemon);

impl Load {
    /// Returns tasks a second, timed until the pool is full again.
    fn sustain(&self, tasks: usize) -> f64 {
        let (started, taken) = (Instant::now(), AtomicUsize::new(0));
        // More microVMs than this would only starve each other of the emulated core.
        let clients = if self.0.instance.status()["emulated"] == true { 4 } else { CLIENTS };
        scope(|scope| {
            for _ in 0..clients {
                scope.spawn(|| {
                    while taken.fetch_add(1, Ordering::Relaxed) < tasks {
                        self.0.run_task();
                    }
                });
            }
        });
        self.0.instance.await_quiet();
        tasks as f64 / started.elapsed().as_secs_f64()
    }

    /// Starts tasks at a fixed rate, whether or not earlier ones have ended.
    fn warm_share(&self, tasks: usize, per_second: f64) -> f64 {
        let long = Vec::from_iter((0..LONG_TASKS).map(|_| self.0.api.submit("sleep 1700")));
        let started = Instant::now();
        let warm = scope(|scope| {
            let start = |index: usize| {
                let due = Duration::from_secs_f64((index + 1) as f64 / per_second);
                sleep(due.saturating_sub(started.elapsed()));
                scope.spawn(|| self.0.run_task())
            };
            let running = Vec::from_iter((0..tasks).map(start));
            running
                .into_iter()
                .map(|it| it.join().expect("a task succeeds"))
                .filter(|it| *it)
                .count()
        });
        long.iter()
            .for_each(|id| _ = self.0.api.post(&format!("tasks/{id}/cancel"), json!({})).ok());
        warm as f64 / tasks as f64
    }

    /// Returns the time that `hotcell run` adds to a task on unchanged files, against `git status`.
    fn client_share(&self) -> f64 {
        let repository = Directory::empty();
        (0..FILES).for_each(|at| repository.write(format!("{}/{at}", at / 40), at.to_string()));
        // Neither program trusts the time of a file that is younger than this.
        sleep(Duration::from_secs(3));
        for step in [&["init"][..], &["add", "."], &["-c", "gc.auto=0", "commit", "-qm", "files"]] {
            repository.git(step);
        }
        let sample = |_| {
            self.0.instance.await_quiet();
            let started = Instant::now();
            let task = self.0.instance.result(&repository, &[], "true", 0);
            let own = task["timings_ms"]["total"].as_f64().expect("a task has its time");
            let share = started.elapsed().as_secs_f64() - own / 1000.0;
            self.0.instance.await_quiet();
            let started = Instant::now();
            repository.git(&["status"]);
            share / started.elapsed().as_secs_f64()
        };
        let mut ratios = Vec::from_iter((0..15).map(sample));
        ratios.sort_by(f64::total_cmp);
        ratios[ratios.len() / 2]
    }

    /// Has the kernel count each call by which the daemon or a child of it waits for the disk.
    fn count_flushes(&self, work: impl FnOnce()) -> Result<f64> {
        let events = FLUSHES.map(|call| format!("syscalls:sys_enter_{call}")).join(",");
        let count =
            r#"mount -t tracefs tracefs /sys/kernel/tracing; exec perf stat -j -e "$0" -p "$1""#;
        let mut perf = Command::new("unshare");
        perf.args([
            "--mount",
            "sh",
            "-c",
            count,
            &events,
            &self.0.instance.daemon_pid().to_string(),
        ]);
        let perf = perf.stderr(Stdio::piped()).spawn()?;
        sleep(Duration::from_secs(2));
        work();
        signal(perf.id().cast_signed(), Signal::INT);
        let report = String::from_utf8(perf.wait_with_output()?.stderr)?;
        let lines = report.lines().flat_map(serde_json::from_str::<Value>);
        let counts = Vec::from_iter(lines.flat_map(|it| text(&it["counter-value"]).parse::<f64>()));
        ensure!(counts.len() == FLUSHES.len(), "perf has not counted: {report}");
        Ok(counts.iter().sum())
    }
}
