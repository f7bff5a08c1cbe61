//! The task that every measure runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{
    CommandSpec, PooledGuest, PooledGuests, Profile, Start, Status, Task, TaskRequest,
    TemplateStatus,
};
use hotcell_runtime::host::{find_tool, run_tool};
use tempfile::TempDir;

use super::samples::{Sample, timed};
use crate::client::Client;
use crate::commands::input::Input;

const FILES: u32 = 800;
const LINES: usize = 100;
const EDITED_FILE: &str = "src/0/0.txt";
/// The script writes a random text, so that no task's result is already in the store.
const SCRIPT: &str = "read id < /proc/sys/kernel/random/uuid; echo $id >> src/0/0.txt";

#[derive(Clone)]
pub struct Workload {
    pub client: Client,
    pub request: TaskRequest,
    pub repository: PathBuf,
}

/// Writes a repository. Two with different `variant`s have no file in common.
pub fn write_repository(variant: usize) -> Result<TempDir> {
    let root = tempfile::tempdir()?;
    write_files(root.path(), FILES, LINES + variant).map(|()| root)
}

/// Runs git without the user's settings.
pub fn git(repository: &Path, arguments: &str) -> Result<()> {
    let mut git = Command::new(find_tool("git")?);
    git.env_clear().current_dir(repository).env("GIT_CONFIG_NOSYSTEM", "1");
    git.args(["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]);
    // These settings put all objects in one pack, and prevent background maintenance.
    git.args(["-c", "core.bigFileThreshold=1", "-c", "gc.auto=0"]);
    run_tool(git.args(arguments.split(' '))).map(drop)
}

pub fn commit_all(repository: &Path) -> Result<()> {
    let steps = ["init --quiet", "add .", "commit --quiet --message files"];
    steps.into_iter().try_for_each(|step| git(repository, step))
}

pub fn command(argv: &[&str]) -> CommandSpec {
    CommandSpec { argv: argv.iter().map(|&word| word.into()).collect(), ..Default::default() }
}

pub fn write_files(root: &Path, files: u32, lines: usize) -> Result<()> {
    for index in 0..files {
        let directory = root.join(format!("src/{}", index / 40));
        if index % 40 == 0 {
            fs::create_dir_all(&directory)?;
        }
        let text = format!("line of file {index}\n").repeat(lines);
        fs::write(directory.join(format!("{index}.txt")), text)?;
    }
    Ok(())
}

impl Workload {
    /// Uploads the repository and runs the task once, which builds the repository's drive.
    pub fn upload(client: Client, repository: &Path, template: &Option<String>) -> Result<Self> {
        let mut input = Input::of_directory(repository)?;
        input.spec.template.clone_from(template);
        let command = command(&["sh", "-c", SCRIPT]);
        let request = TaskRequest { command, sandbox: input.spec.clone(), ..Default::default() };
        let mut first = request.clone();
        // A restore bypasses the pool, so this run does not count towards pre-mounting.
        first.sandbox.start = Start::Restore;
        input.with_upload(&client, || client.run_task(&first, |_| Ok(())))?;
        Ok(Self { client, request, repository: repository.into() })
    }

    /// Runs the task twice, after which the pool pre-mounts its repository.
    pub fn trigger_premount(&self) -> Result<()> {
        (0..2).try_for_each(|_| self.run_when_quiet(Start::Pool).map(drop))
    }

    pub fn template(&self) -> &str {
        self.request.sandbox.template.as_deref().unwrap_or("base")
    }

    /// Runs the task, and also returns how its VM was actually started.
    pub fn attempt(&self, start: Start) -> Result<(Sample, Option<Start>)> {
        let mut request = self.request.clone();
        request.sandbox.start = start;
        let (task, sample) = run_task(&self.client, &request)?;
        let edited =
            matches!(task.changes.as_deref(), Some([change]) if change.path.path == EDITED_FILE);
        ensure!(edited, "the task {} did not make its edit", task.task);
        Ok((sample, task.start))
    }

    pub fn run(&self, start: Start) -> Result<Sample> {
        let (sample, got) = self.attempt(start)?;
        ensure!(got == Some(start), "another client took the pool's VMs; measure on a quiet host");
        Ok(sample)
    }

    pub fn run_when_quiet(&self, start: Start) -> Result<Sample> {
        self.await_quiet().and_then(|_| self.run(start))
    }

    pub fn await_quiet(&self) -> Result<Status> {
        await_quiet(&self.client)
    }

    pub fn pooled(&self) -> Result<Vec<PooledGuest>> {
        self.await_quiet()?;
        self.pooled_as_seen_by(&self.client)
    }

    /// Lists the pooled microVMs of this task's template, which needs the operator's key.
    pub fn pooled_as_seen_by(&self, operator: &Client) -> Result<Vec<PooledGuest>> {
        let template: TemplateStatus = self.client.get(&["templates", self.template()], &[])?;
        let PooledGuests { mut guests, .. } = operator.get(&["bench", "pools"], &[])?;
        guests.retain(|it| it.template == template.digest && it.profile == Profile::Microvm);
        Ok(guests)
    }
}

/// Runs a task that must succeed, and times it until its result and its receipt are here.
pub fn run_task(client: &Client, request: &TaskRequest) -> Result<(Task, Sample)> {
    let (task, round_trip_ms) = timed(|| client.run_task(request, |_| Ok(())))?;
    task.run.error.clone().map_or(Ok(()), Err).context("a task of the benchmark failed")?;
    ensure!(task.run.exit_code == Some(0), "the task {} failed; see `hotcell logs`", task.task);
    let receipt = || client.get::<serde_json::Value>(&["tasks", &task.task, "receipt"], &[]);
    let whole_ms = round_trip_ms + timed(receipt)?.1;
    let timings = task.timings_ms;
    Ok((task, Sample { timings, round_trip_ms, whole_ms }))
}

/// Waits until the pools are full and nothing is being prepared or torn down.
pub fn await_quiet(client: &Client) -> Result<Status> {
    const QUIET_TIMEOUT: Duration = Duration::from_mins(5);
    let (mut deadline, mut most_ready) = (Instant::now() + QUIET_TIMEOUT, 0);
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
        if status.pool.ready > most_ready {
            (deadline, most_ready) = (Instant::now() + QUIET_TIMEOUT, status.pool.ready);
        }
    }
    bail!("the daemon stays busy; measure on a quiet host")
}
