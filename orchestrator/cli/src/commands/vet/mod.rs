//! `hotcell vet`.

mod annotations;
mod base;
mod inputs;
mod markdown;
mod policy;
mod sarif;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotcell_api::{
    CommandSpec, NetworkSpec, SandboxSpec, Task, TaskRequest, VetRequest, VetResult, VetVerdict,
};
use hotcell_report::describe_verdict;
use serde::Serialize;

use self::inputs::Inputs;
use super::findings::{self, inert};
use super::input::Input;
use super::summary::note_problems;
use super::{report, whole_mebibytes, whole_milliseconds};
use crate::arguments::{Vet, VetFiles};
use crate::client::{Client, Progress};
use crate::terminal::{count, note, print_json, print_line};
use crate::{FAILED, output_file};

const FINDINGS: u8 = 1;
const COMMAND_FAILED: u8 = 2;
/// How much of the end of a failed run's output is shown.
const TAIL_BYTES: usize = 4 << 10;
const SHOWN_PACKAGES: usize = 20;

#[derive(Serialize)]
struct Json<'a> {
    task: &'a str,
    revision: Option<&'a hotcell_api::Revision>,
    /// The status of the step that ended the run.
    exit_code: Option<u8>,
    emulated: bool,
    #[serde(flatten)]
    vet: &'a VetResult,
}

pub fn run(options: &Vet, json: bool) -> Result<u8> {
    // A file from an earlier run must not pass for the result of one that fails.
    options.files.all().try_for_each(|path| write(path, ""))?;
    let client = Client::connect()?;
    let inputs = Inputs::read(options)?;
    let policy = policy::read(options, inputs.base.as_ref())?;
    let network = policy::network(options, &policy, inputs.install.is_some())?;
    let of_change = request(options, &inputs, &inputs.change, &network)?;
    let base_task = match &inputs.base {
        Some(base) => {
            let request = request(options, &inputs, base, &network)?;
            Some(base::find_or_start(&client, base, &request, options.base_may_fail)?)
        }
        None => None,
    };
    let vet = VetRequest { base_task, base_may_fail: options.base_may_fail, accept: policy.accept };
    let labels = options.files.label.iter().cloned().collect();
    let request = TaskRequest { vet: Some(vet), labels, ..of_change };

    let mut tail = Vec::new();
    let task = inputs.change.with_upload(&client, || {
        client.run_task(&request, |progress| {
            match progress {
                Progress::Accepted(route) => note(format_args!(
                    "the change runs in the task {}",
                    route.last().unwrap_or(&"")
                )),
                Progress::Output(_, bytes) => {
                    tail.extend(bytes);
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                }
            }
            Ok(())
        })
    })?;
    let no_verdict =
        || task.run.error.as_ref().map_or("upgrade the daemon".into(), ToString::to_string);
    let vet =
        task.vet.as_ref().with_context(|| format!("there is no verdict: {}", no_verdict()))?;
    write_files(&client, &options.files, &task, vet)?;
    if json {
        let (revision, exit_code) = (task.revision.as_ref(), task.run.exit_code);
        print_json(&Json { task: &task.task, revision, exit_code, emulated: task.emulated, vet })?;
    } else {
        show(&task, vet, &tail)?;
    }
    vet.error.iter().for_each(|error| note(inert(error)));
    Ok(match vet.verdict {
        VetVerdict::Pass => 0,
        VetVerdict::Findings => FINDINGS,
        VetVerdict::InstallFailed | VetVerdict::TestsFailed => COMMAND_FAILED,
        VetVerdict::Error => FAILED,
    })
}

fn request(
    options: &Vet,
    inputs: &Inputs,
    input: &Input,
    network: &NetworkSpec,
) -> Result<TaskRequest> {
    let steps = &options.steps;
    Ok(TaskRequest {
        command: CommandSpec {
            argv: inputs.command.clone(),
            env: steps.env.iter().cloned().collect(),
            directory: steps.workdir.clone(),
            user: Some(steps.user.clone()),
            timeout_ms: steps.timeout.map(whole_milliseconds),
            ..CommandSpec::default()
        },
        sandbox: SandboxSpec {
            template: steps.template.clone(),
            vcpus: steps.machine.cpus,
            memory_mib: steps.machine.memory.map(whole_mebibytes),
            disk_bytes: steps.disk.map(|size| size.0),
            network: network.clone(),
            secrets: options.network.secrets.read()?,
            ..input.spec.clone()
        },
        install: inputs.install.clone(),
        decoys: true,
        ..TaskRequest::default()
    })
}

fn show(task: &Task, vet: &VetResult, tail: &[u8]) -> Result<()> {
    let mut lines = Vec::new();
    if task.run.exit_code != Some(0) {
        let output = String::from_utf8_lossy(tail);
        lines.extend(
            output
                .lines()
                .skip((tail.len() == TAIL_BYTES).into())
                .map(|line| format!("| {}", inert(line))),
        );
        note_problems(&task.run);
    }
    lines.extend(findings::as_lines(&vet.new));
    let packages = vet.new_packages.iter().map(|it| inert(&format!("{} {}", it.name, it.version)));
    let mut packages = Vec::from_iter(packages.take(SHOWN_PACKAGES));
    packages.extend((vet.new_packages.len() > SHOWN_PACKAGES).then(|| "and more".into()));
    lines.extend((!packages.is_empty()).then(|| format!("New packages: {}", packages.join(", "))));
    lines.push(
        Vec::from_iter([describe_verdict(vet)].into_iter().chain(remarks(task, vet))).join("; "),
    );
    lines.into_iter().try_for_each(print_line)
}

/// What qualifies the verdict. None of it is a stranger's text.
fn remarks(task: &Task, vet: &VetResult) -> Vec<String> {
    let step = if task.install.as_ref().is_some_and(|it| !it.succeeded) {
        "install step"
    } else {
        "command"
    };
    let remarks = [
        (task.run.exit_code != Some(0))
            .then(|| format!("the {step} {}", hotcell_report::describe_outcome(&task.run))),
        (!vet.accepted.is_empty())
            .then(|| format!("the policy accepts {}", count(vet.accepted.len(), "finding"))),
        (vet.in_base > 0).then(|| format!("the base has {} too", count(vet.in_base, "finding"))),
        task.emulated.then(|| "emulated".into()),
    ];
    remarks.into_iter().flatten().collect()
}

fn write_files(client: &Client, files: &VetFiles, task: &Task, vet: &VetResult) -> Result<()> {
    let ledger_name = files.ledger.as_deref().and_then(|path| path.file_name()?.to_str());
    files.markdown.iter().try_for_each(|path| write(path, &markdown::comment(task, vet)))?;
    files
        .sarif
        .iter()
        .try_for_each(|path| write(path, &sarif::log(task, vet, ledger_name).to_string()))?;
    files.annotations.iter().try_for_each(|path| write(path, &annotations::commands(vet)))?;
    // A run that has failed may have no evidence, and its error matters more than that.
    let evidence =
        [("report", &files.html), ("receipt", &files.receipt), ("ledger", &files.ledger)];
    for (part, path) in evidence.into_iter().filter(|_| task.ledger.is_some()) {
        path.iter().try_for_each(|path| report::download(client, (&task.task, part), path))?;
    }
    Ok(())
}

fn write(path: &Path, text: &str) -> Result<()> {
    output_file::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

impl VetFiles {
    fn all(&self) -> impl Iterator<Item = &PathBuf> {
        let Self { markdown, sarif, annotations, html, receipt, ledger, .. } = self;
        [markdown, sarif, annotations, html, receipt, ledger].into_iter().flatten()
    }
}
