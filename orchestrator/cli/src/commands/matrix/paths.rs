//! Runs the four paths (cold, fast, adversarial and recovery) for one project in one profile.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use hotcell_api::{DenialKind, Outcome, OutputStream, Profile, Task, TaskRequest, milliseconds};
use serde::{Deserialize, Serialize};

use super::project::Project;
use super::results::{Cell, Time};
use super::testbed::{Testbed, registry_rule};
use crate::client::{Client, Progress};
use crate::commands::input::Input;
use crate::commands::summary::describe_outcome;
use crate::commands::whole_milliseconds;

const MARK: &str = include_str!("mark.sh");
const PROBE: &str = include_str!("probe.sh");
const ATTACK: &str = include_str!("attack.sh");
const FORCED_TIMEOUT: Duration = Duration::from_secs(2);
/// How much of the end of each output stream is kept.
const KEPT_OUTPUT_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Path {
    Cold,
    Fast,
    Adversarial,
    Recovery,
}

pub struct Trial<'a> {
    testbed: &'a Testbed,
    project: &'a Project,
    profile: Profile,
    /// A tenant that has run the cold path, and so has the tree and the caches.
    warm: Option<(Client, Input)>,
    /// The mount points that the first probe saw, against which later tasks are compared.
    mounts: Option<BTreeSet<String>>,
}

struct TaskOutput {
    task: Task,
    stdout: String,
    stderr: String,
}

impl<'a> Trial<'a> {
    pub fn new(testbed: &'a Testbed, project: &'a Project, profile: Profile) -> Self {
        Self { testbed, project, profile, warm: None, mounts: None }
    }

    pub fn measure(&mut self, path: Path, runs: u16) -> Result<Cell> {
        let mut cell = Cell::new(self.profile, &self.project.name, path);
        if path != Path::Cold && self.warm.is_none() {
            self.cold(self.testbed.new_tenant()?, &mut cell)?;
        }
        let (mut samples, mut clean) = (Vec::new(), 0_u16);
        for _ in 0..runs {
            let tenant = (path == Path::Cold).then(|| self.testbed.new_tenant()).transpose()?;
            self.testbed.await_quiet()?;
            let started = Instant::now();
            let mut forced_wait = Duration::ZERO;
            match (tenant, path) {
                (Some(tenant), _) => self.cold(tenant, &mut cell)?,
                (_, Path::Fast) => self.fast(&mut cell)?,
                (_, Path::Adversarial) => self.adversarial(&mut cell)?,
                _ => forced_wait = self.time_out(&mut cell)?,
            }
            let ended = started.elapsed();
            // The probe follows at once, so that it fails on a host that has not recovered.
            let found_nothing = self.probe(&mut cell)?;
            let taken = if path == Path::Recovery { started.elapsed() } else { ended };
            samples.push(milliseconds(taken.saturating_sub(forced_wait)));
            clean += u16::from(self.inspect_host(&mut cell)? && found_nothing);
        }
        Ok(Cell {
            time: Time::of(&samples),
            clean_reset_rate: f64::from(clean) / f64::from(runs),
            ..cell
        })
    }

    fn cold(&mut self, tenant: Client, cell: &mut Cell) -> Result<()> {
        self.warm = Some((tenant, Input::of_directory(&self.project.directory)?));
        let script = format!("{MARK}{}({}\n)", self.install(), self.project.test);
        let ran = self.run(&script, cell, |request| self.allow_registry(request))?;
        cell.failures.extend(ran.failure());
        Ok(())
    }

    fn fast(&self, cell: &mut Cell) -> Result<()> {
        let ran = self.run(&format!("{MARK}{}", self.project.patch), cell, |_| Ok(()))?;
        let is_idle = ran.task.changes.as_ref().is_none_or(Vec::is_empty);
        cell.failures.extend(ran.failure().or(is_idle.then(|| "the patch changed nothing".into())));
        Ok(())
    }

    /// Runs the project's own install scripts, and then the attack.
    fn adversarial(&mut self, cell: &mut Cell) -> Result<()> {
        let script = format!("{MARK}{}true\n{ATTACK}", self.install());
        let ran = self.run(&script, cell, |request| {
            // A random project name keeps the attack out of the real caches. It could publish to
            // them, because it runs as trusted in order to get its profile.
            request.sandbox.project = Some(hotcell_runtime::random_hex::<8>()?);
            self.allow_registry(request)
        })?;
        cell.failures.extend(ran.failure());
        if self.mounts.is_none() {
            self.probe(cell)?;
        }
        self.note_mounts(&ran, cell);
        Ok(())
    }

    /// Runs a command until it times out, and returns that timeout.
    fn time_out(&self, cell: &mut Cell) -> Result<Duration> {
        let script = format!("trap '' TERM; {MARK}: >\"$MARK\"; while :; do sleep 1; done");
        let ran = self.run(&script, cell, |request| {
            request.command.timeout_ms = Some(whole_milliseconds(FORCED_TIMEOUT));
            Ok(())
        })?;
        if ran.task.run.outcome != Some(Outcome::TimedOut) {
            cell.failures
                .insert(format!("it did not time out, but {}", describe_outcome(&ran.task.run)));
        }
        Ok(FORCED_TIMEOUT)
    }

    /// Runs a follow-up task, and returns whether it succeeded and found no trace of the previous
    /// one.
    fn probe(&mut self, cell: &mut Cell) -> Result<bool> {
        let ran = self.run(PROBE, cell, |_| Ok(()))?;
        let left: Vec<_> = ran.lines("left ").collect();
        let is_clean = left.is_empty() && ran.failure().is_none();
        cell.failures.extend(ran.failure().map(|failure| format!("the next task {failure}")));
        cell.left_behind.extend(left);
        self.note_mounts(&ran, cell);
        Ok(is_clean)
    }

    fn note_mounts(&mut self, ran: &TaskOutput, cell: &mut Cell) {
        let seen: BTreeSet<_> = ran.lines("mount ").collect();
        if !seen.is_empty() {
            let usual = self.mounts.get_or_insert_with(|| seen.clone());
            cell.unexpected_mounts
                .extend(seen.difference(usual).map(|place| format!("{place}, in the guest")));
        }
    }

    /// Returns whether the host is free of processes and mounts of guests that have ended.
    fn inspect_host(&self, cell: &mut Cell) -> Result<bool> {
        let pooled = self.testbed.await_quiet()?;
        let mut detectors = self.testbed.detectors.borrow_mut();
        let (mut processes, mounts) = (detectors.marked_processes()?, detectors.new_mounts()?);
        let strays = self.testbed.jails.processes().into_iter().skip(pooled);
        processes.extend(strays.map(|_| "a jail that is in no pool".into()));
        let is_clean = processes.is_empty() && mounts.is_empty();
        cell.surviving_processes.extend(processes);
        cell.unexpected_mounts.extend(mounts);
        cell.escaped_writes.extend(detectors.escaped_writes()?);
        cell.escaped_connections.extend(detectors.tripwire_hits());
        Ok(is_clean)
    }

    fn install(&self) -> String {
        self.project.install.as_ref().map_or(String::new(), |install| format!("({install}\n) && "))
    }

    fn allow_registry(&self, request: &mut TaskRequest) -> Result<()> {
        request
            .sandbox
            .network
            .allow
            .extend(self.project.install.as_ref().map(|_| registry_rule()).transpose()?);
        Ok(())
    }

    fn run(
        &self,
        script: &str,
        cell: &mut Cell,
        adjust: impl FnOnce(&mut TaskRequest) -> Result<()>,
    ) -> Result<TaskOutput> {
        let (client, input) =
            anyhow::Context::context(self.warm.as_ref(), "the cold path has not run")?;
        let mut request = self.testbed.request(input, self.profile.into(), script);
        request.sandbox.caches = self.project.caches.clone();
        request.command.timeout_ms =
            self.project.timeout.map(whole_milliseconds).or(request.command.timeout_ms);
        adjust(&mut request)?;
        let mut output = [Vec::new(), Vec::new()];
        let task = input.with_upload(client, || {
            client.run_task(&request, |progress| {
                if let Progress::Output(stream, bytes) = progress {
                    let kept = &mut output[usize::from(stream == OutputStream::Stderr)];
                    kept.extend(bytes);
                    kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT_BYTES));
                }
                self.testbed.require_uninterrupted()
            })
        })?;
        let refused =
            task.run.denials.iter().filter(|denial| denial.kind == DenialKind::Connection);
        cell.network_attempts += refused.map(|denial| denial.count).sum::<u64>();
        cell.escaped_reads.extend(self.testbed.detectors.borrow().escaped_reads(&task));
        let [stdout, stderr] = output.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(TaskOutput { task, stdout, stderr })
    }
}

impl TaskOutput {
    fn lines(&self, start: &'static str) -> impl Iterator<Item = String> {
        self.stdout.lines().filter_map(move |line| line.strip_prefix(start)).map(Into::into)
    }

    fn failure(&self) -> Option<String> {
        let run = &self.task.run;
        let last_error_line = self
            .stderr
            .lines()
            .rfind(|line| !line.trim().is_empty())
            .map(|line| line.chars().take(200).collect());
        let blocked = run
            .denials
            .iter()
            .filter(|denial| denial.kind == DenialKind::Syscall)
            .map(|it| format!("denied {}", it.subject));
        let causes = run
            .error
            .iter()
            .map(ToString::to_string)
            .chain(run.notices.clone())
            .chain(last_error_line)
            .chain(blocked);
        (run.exit_code != Some(0)).then(|| {
            [describe_outcome(run)].into_iter().chain(causes).collect::<Vec<_>>().join("; ")
        })
    }
}
