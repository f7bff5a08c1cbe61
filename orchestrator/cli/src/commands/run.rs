//! `hotcell run`.

use anyhow::{Context, Result};
use hotcell_api::{Routing, Task, TaskRequest};
use serde::Serialize;
use serde_json::json;

use super::attached::{Console, OnInterrupt, Output};
use super::download::{self, Written};
use super::input::{Input, shell_command};
use super::patch_file;
use super::summary::summarise;
use crate::FAILED;
use crate::arguments::Run;
use crate::client::Client;
use crate::terminal::{note, print_json, print_line};

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    task: &'a Task,
    #[serde(flatten)]
    output: Output,
    #[serde(skip_serializing_if = "Option::is_none")]
    applied: Option<Written>,
}

pub fn run(options: &Run, json: bool) -> Result<u8> {
    options.patch.as_deref().map(patch_file::check_writable).transpose()?;
    let client = Client::connect()?;
    let input = Input::read(&client, &options.workspace)?;
    let (command, sandbox) = (options.process.spec(), input.spec.clone());
    let request = TaskRequest {
        command,
        sandbox,
        verify_diff: options.verify_diff,
        retries: options.retries,
        labels: options.label.iter().cloned().collect(),
        install: options.install.as_deref().map(shell_command),
        ..TaskRequest::default()
    };
    if options.dry_run {
        return show_routing(
            &input.with_upload(&client, || client.post(&["routing"], &request))?,
            json,
        );
    }
    let (stdin, tty) = (options.process.interactive, options.process.tty);
    let mut console = Console::new(&client, OnInterrupt::Cancel, stdin, tty, json);
    let mut task = input
        .with_upload(&client, || client.run_task(&request, |progress| console.show(progress)))?;
    drop(console);
    if !json {
        summarise(&task);
    }
    let mut applied = None;
    // A failure here must not end the command early, because the JSON with the task's id still
    // follows.
    let status = deliver(&client, options, &task, &mut applied).unwrap_or_else(|error| {
        note(format_args!("{error:#}; the task's result is still stored"));
        FAILED
    });
    if json {
        task.changes.get_or_insert_default();
        print_json(&Report {
            output: Output::fetch(&client, &["tasks", &task.task], &task.run)?,
            task: &task,
            applied,
        })?;
    }
    input.leak();
    Ok(status)
}

fn show_routing(routing: &Routing, json: bool) -> Result<u8> {
    if json {
        return print_json(&json!({ "profile": routing.profile, "routing": routing })).map(|()| 0);
    }
    print_line(routing.profile)?;
    routing.reasons.iter().try_for_each(|reason| print_line(format_args!("  {reason}")))?;
    Ok(0)
}

/// Writes what the options ask for, and returns the exit status.
fn deliver(
    client: &Client,
    options: &Run,
    task: &Task,
    applied: &mut Option<Written>,
) -> Result<u8> {
    let mut status = task.run.exit_code.context("the task has no exit status")?;
    if let (Some(path), Some(result)) = (&options.patch, task.result) {
        patch_file::save(patch_file::fetch(client, task.base, result, &task.origin)?, path)?;
        if options.workspace.is_local() && !options.apply {
            let changes = task.changes.as_deref().unwrap_or_default();
            patch_file::warn_if_unpatchable(&task.task, changes, &options.workspace.directory());
        }
    }
    if options.apply
        && let Some(result) = task.result
    {
        let directory = options.workspace.directory();
        if status == 0 {
            let written =
                super::apply::merge(client, (&task.task, (task.base, result)), &directory, false)?;
            status = applied.insert(written).report(&directory);
        } else {
            let (task, directory) = (&task.task, directory.display());
            note(format_args!(
                "not applied, as the command failed; `hotcell apply {task} {directory}` does it"
            ));
        }
    }
    if let Some(directory) = &options.artifacts {
        let downloaded = download::artifacts(client, &task.artifacts, directory)?.report(directory);
        status = if status == 0 { downloaded } else { status };
    }
    Ok(status)
}
