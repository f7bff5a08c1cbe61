//! Shows that a run's cost depends on the size of its change, not on the size of its repository.
//!
//! Usage: `scale HOTCELL [FILES...]`, with that binary's daemon running. Each repository holds 200
//! MB.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blake3::OutputReader;
use hotcell_runtime::host::run_tool;
use serde_json::{Value, json};

const TOTAL_BYTES: usize = 200_000_000;
const SMALL_FILES: usize = 100;
const FAN_OUT: usize = 30;
const RERUNS: usize = 9;
const EDITED_BY_TASK: &str = "d0/d0/d0/f0";
const EDITED_BETWEEN_RUNS: &str = "d0/d0/d0/f1";

struct Bench {
    hotcell: String,
    /// Random bytes that differ in each run, so that no daemon has the content already.
    noise: OutputReader,
}

struct Sample {
    wall_ms: f64,
    diff_ms: f64,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let hotcell = arguments.next().context("usage: scale HOTCELL [FILES...]")?;
    let mut sizes = arguments.map(|count| count.parse()).collect::<Result<Vec<usize>, _>>()?;
    if sizes.is_empty() {
        sizes = vec![20_000, 200_000];
    }
    let noise = blake3::Hasher::new_keyed(&hotcell_runtime::random_bytes()?).finalize_xof();
    let mut bench = Bench { hotcell, noise };
    sizes.into_iter().try_for_each(|files| bench.measure(files).map(|report| println!("{report}")))
}

impl Bench {
    fn measure(&mut self, files: usize) -> Result<Value> {
        let (large, small) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let (large, small, file_bytes) = (large.path(), small.path(), TOTAL_BYTES / files);
        self.write_repository(large, files, file_bytes)?;
        self.write_repository(small, SMALL_FILES, file_bytes)?;
        // The stat cache does not trust a file that was written a moment ago.
        sleep(Duration::from_secs(3));
        let first = self.run(large)?;
        self.run(small)?;
        let (mut again, mut baseline) = (Vec::new(), Vec::new());
        // The samples alternate, so that a change in the host's load affects both alike.
        for _ in 0..RERUNS {
            for (root, samples) in [(large, &mut again), (small, &mut baseline)] {
                self.write_noise(&root.join(EDITED_BETWEEN_RUNS), file_bytes)?;
                samples.push(self.run(root)?);
            }
        }
        let again_ms = median(&again, |sample| sample.wall_ms);
        let [diff_ms, small_diff_ms] =
            [again, baseline].map(|samples| median(&samples, |it| it.diff_ms));
        Ok(json!({
            "emulated": self.ask(&["status"])?["emulated"],
            "files": files,
            "first_run_ms": first.wall_ms.round(),
            "after_one_edit_ms": again_ms.round(),
            "after_one_edit_to_first_run": again_ms / first.wall_ms,
            "diff_ms": diff_ms,
            "diff_of_100_files_ms": small_diff_ms,
            "diff_to_100_files": diff_ms / small_diff_ms,
        }))
    }

    fn write_repository(&mut self, root: &Path, files: usize, file_bytes: usize) -> Result<()> {
        for index in 0..files {
            let levels =
                [3, 2, 1].map(|level| format!("d{}", index / FAN_OUT.pow(level) % FAN_OUT));
            let directory = root.join(levels.join("/"));
            fs::create_dir_all(&directory)?;
            self.write_noise(&directory.join(format!("f{index}")), file_bytes)?;
        }
        Ok(())
    }

    fn write_noise(&mut self, path: &Path, length: usize) -> Result<()> {
        let mut bytes = vec![0; length];
        self.noise.fill(&mut bytes);
        Ok(fs::write(path, bytes)?)
    }

    fn run(&self, root: &Path) -> Result<Sample> {
        loop {
            let status = self.ask(&["status"])?;
            if status["pool"]["ready"] == status["pool"]["target"] && status["background_work"] == 0
            {
                break;
            }
            sleep(Duration::from_millis(300));
        }
        let script =
            format!("read id < /proc/sys/kernel/random/uuid; echo $id >> {EDITED_BY_TASK}");
        let started = Instant::now();
        let result = self.ask(&["run", "--repo", &root.to_string_lossy(), "sh", "-c", &script])?;
        let wall_ms = started.elapsed().as_secs_f64() * 1000.0;
        ensure!(result["changes"][0]["path"] == EDITED_BY_TASK, "the task made no edit: {result}");
        Ok(Sample { wall_ms, diff_ms: result["timings_ms"]["diff"].as_f64().context("no timing")? })
    }

    fn ask(&self, arguments: &[&str]) -> Result<Value> {
        let printed = run_tool(Command::new(&self.hotcell).arg("--json").args(arguments))?;
        Ok(serde_json::from_slice(&printed)?)
    }
}

fn median(samples: &[Sample], figure: impl Fn(&Sample) -> f64) -> f64 {
    let mut figures: Vec<_> = samples.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
