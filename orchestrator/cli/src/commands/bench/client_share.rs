//! Measures the time that `hotcell run` adds to a task on a large repository, against `git status`.

use std::env;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use hotcell_api::Task;
use hotcell_runtime::host::run_tool;

use super::samples::{Measure, Pair, timed};
use super::workload::{Workload, commit_all, git, write_files};
use crate::arguments::Bench;

/// Neither git nor Hotcell trusts the mtime of a file that is younger than this.
const MTIME_SETTLE_TIME: Duration = Duration::from_secs(3);

pub fn measure(workload: &Workload, options: &Bench) -> Result<Pair> {
    let (repository, cache) = (tempfile::tempdir_in("/var/tmp")?, tempfile::tempdir()?);
    write_files(repository.path(), options.files, 1)?;
    sleep(MTIME_SETTLE_TIME);
    commit_all(repository.path())?;
    let run = || {
        let mut hotcell = Command::new(env::current_exe()?);
        hotcell.current_dir(&repository).env("XDG_CACHE_HOME", cache.path());
        hotcell.args(["run", "--json", "--template", workload.template(), "--", "true"]);
        let (output, wall_ms) = timed(|| run_tool(&mut hotcell))?;
        let task: Task = serde_json::from_slice(&output).context("cannot read a task's JSON")?;
        anyhow::Ok(wall_ms - task.timings_ms.total)
    };
    let (mut shares, mut statuses) = (Vec::new(), Vec::new());
    // The first sample of each only fills the caches, and is not counted.
    for _ in 0..=options.runs.div_ceil(3) {
        shares.push(workload.await_quiet().and_then(|_| run())?);
        workload.await_quiet()?;
        statuses.push(timed(|| git(repository.path(), "status"))?.1);
    }
    Ok(Pair { measured: Measure::of(&shares[1..]), baseline: Measure::of(&statuses[1..]) })
}
