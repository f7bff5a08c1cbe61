//! Measures pauses, forks and the page server against their baselines.
//! `benches/on-own-daemon` starts it, and `docs/performance.md` gives the method.
//!
//! Usage: `snapshots [RUNS]`, as root, under `tests/run`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::time::Instant;

use anyhow::{Context, Result};
use hotcell_e2e::{Api, Events, Instance, text};
use rustix::fs::{Advice, fadvise};
use serde_json::json;

const DIRTY: &str = "head -c 20M /dev/zero | tr '\\0' x > /dev/shm/dirty";
/// Each measure, with its baseline.
const PAIRS: [(&str, &str); 6] = [
    ("pause_diff", "pause_full"),
    ("fork_diff", "fork_full"),
    ("first_command_diff", "first_command_full"),
    ("first_command_diff", "first_command_reread_full"),
    ("restore_and_command_diff", "restore_and_command_full"),
    ("first_command_unrecorded_diff", "first_command_unrecorded_full"),
];

struct Bench {
    instance: Instance,
    api: Api,
    samples: BTreeMap<String, Vec<f64>>,
}

fn main() -> Result<()> {
    let runs: usize = std::env::args()
        .nth(1)
        .map_or(Ok(5), |runs| runs.parse())
        .context("usage: snapshots [RUNS]")?;
    let instance = Instance::start(
        "snapshots",
        "[templates.base]\npool = 1\nmax_pool = 1\nvcpus = 1\nmemory = '1 GiB'",
    );
    let mut bench = Bench { api: instance.api(), instance, samples: BTreeMap::new() };
    for _ in 0..runs {
        for kind in ["diff", "full"] {
            bench.snapshots(kind);
        }
    }
    let median = |name: &str| {
        let mut samples = bench.samples[name].clone();
        samples.sort_by(f64::total_cmp);
        samples[samples.len() / 2].round()
    };
    for (measure, baseline) in PAIRS {
        let (took, other, emulated) =
            (median(measure), median(baseline), &bench.instance.status()["emulated"]);
        let ratio = (took / other * 1000.0).round() / 1000.0;
        println!(
            "{}",
            json!({ "measure": measure, "p50_ms": took, "baseline": baseline, "baseline_p50_ms": other, "ratio": ratio, "runs": runs, "emulated": emulated })
        );
    }
    let [recorded, unrecorded] = ["faults_recorded", "faults_unrecorded"].map(median);
    println!("{}", json!({ "faults_recorded": recorded, "faults_unrecorded": unrecorded }));
    Ok(())
}

impl Bench {
    fn time<T>(&mut self, name: &str, work: impl FnOnce(&Api) -> T) -> T {
        let (started, value) = (Instant::now(), work(&self.api));
        self.note(name, started.elapsed().as_secs_f64() * 1000.0);
        value
    }

    fn note(&mut self, name: &str, sample: f64) {
        self.samples.entry(name.into()).or_default().push(sample);
    }

    fn remove(&self, sandbox: &str) {
        self.api.send("DELETE", sandbox, "").ok();
        self.instance.await_quiet();
    }

    /// Measures pauses and forks with one kind of snapshot. A diff snapshot is restored through the
    /// page server, and a full one through Firecracker's `File` back end.
    fn snapshots(&mut self, kind: &str) {
        let (how, name) =
            (json!({ "snapshot": kind }), |measure: &str| format!("{measure}_{kind}"));
        let fork = |api: &Api, source: &str, how| {
            format!(
                "sandboxes/{}",
                text(&api.post(&format!("{source}/fork"), how).ok()["sandboxes"][0]["sandbox"])
            )
        };
        let dirtied = |bench: &Self| {
            let sandbox = bench.api.sandbox();
            run(&bench.api, &sandbox, DIRTY);
            bench.instance.await_quiet();
            sandbox
        };

        let source = dirtied(self);
        let copy = self.time(&name("fork"), |api| {
            let copy = fork(api, &source, how.clone());
            run(api, &copy, "true");
            copy
        });
        [copy, source].iter().for_each(|sandbox| self.remove(sandbox));

        let source = dirtied(self);
        self.time(&name("pause"), |api| api.post(&format!("{source}/pause"), how.clone()).ok());
        self.instance.await_quiet();
        let copy = fork(&self.api, &source, json!({}));
        self.time(&name("first_command_unrecorded"), |api| run(api, &copy, "true"));
        if kind == "diff" {
            self.note("faults_unrecorded", self.served_runs());
        }
        // The sleep gives the page server time to record the working set.
        std::thread::sleep(std::time::Duration::from_secs(4));
        let recorded = self.served_runs();
        self.remove(&copy);
        if kind == "full" {
            let copy = fork(&self.api, &source, json!({}));
            self.time(&name("first_command"), |api| run(api, &copy, "true"));
            self.remove(&copy);
            self.reread_memory();
        }
        let started = Instant::now();
        let copy = fork(&self.api, &source, json!({}));
        let measure = if kind == "full" { "first_command_reread" } else { "first_command" };
        self.time(&name(measure), |api| run(api, &copy, "true"));
        self.note(&name("restore_and_command"), started.elapsed().as_secs_f64() * 1000.0);
        if kind == "diff" {
            self.note("faults_recorded", self.served_runs() - recorded);
        }
        [copy, source].iter().for_each(|sandbox| self.remove(sandbox));
    }

    /// Counts the runs of pages that the page server has served. Only one VM has a page server.
    fn served_runs(&self) -> f64 {
        let files = self.instance.files("jails").into_iter();
        let records = files.filter(|path| path.ends_with("working-set"));
        records.flat_map(|path| path.metadata()).map(|record| record.len() as f64 / 4.0).sum()
    }

    /// Drops each checkpoint's memory file from the page cache and reads it back into new pages. An
    /// emulator caches translated code by physical page, and only this invalidates that cache.
    fn reread_memory(&self) {
        for path in self.instance.files("data").iter().filter(|path| path.ends_with("memory")) {
            let mut file = File::open(path).expect("the memory opens");
            fadvise(&file, 0, None, Advice::DontNeed).expect("the advice is taken");
            io::copy(&mut file, &mut io::sink()).expect("the memory is read");
        }
    }
}

fn run(api: &Api, sandbox: &str, script: &str) {
    let request = api
        .request("POST", &format!("{sandbox}/commands?attach=true"))
        .json(&json!({ "argv": ["sh", "-c", script] }));
    assert_eq!(Events::of(request).finish().1["exit_code"], 0);
}
