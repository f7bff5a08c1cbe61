//! `hotcell run`: the main job.

use anyhow::{Context, Result};
use hotcell_engine::model::{Task, TaskRequest};
use serde::Serialize;

use super::attached::{Console, OnInterrupt, Output};
use super::download::{self, Written};
use super::input::Input;
use super::summary::summarise;
use crate::FAILED;
use crate::arguments::Run;
use crate::client::Client;
use crate::terminal::{note, print_json};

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
    options.patch.as_deref().map(download::check_writable).transpose()?;
    let client = Client::connect()?;
    let mut task = start_and_follow(&client, options, json)?;
    if !json {
        summarise(&task);
    }
    let mut applied = None;
    // Whatever fails here, the user has been told the task's id, or is about to be.
    let status = deliver(&client, options, &task, &mut applied).unwrap_or_else(|error| {
        note(format_args!("{error:#}; the task's result is still stored"));
        FAILED
    });
    if json {
        task.changes.get_or_insert_default();
        print_json(&Report {
            output: Output::fetch(&client, &["tasks", &task.task])?,
            task: &task,
            applied,
        })?;
    }
    Ok(status)
}

fn start_and_follow(client: &Client, options: &Run, json: bool) -> Result<Task> {
    let input = Input::read(client, &options.workspace)?;
    let (command, sandbox) = (options.process.spec(), input.spec.clone());
    let request = TaskRequest { command, sandbox, verify_diff: options.verify_diff };
    let mut console = Console::new(
        client,
        OnInterrupt::Cancel,
        options.process.interactive,
        options.process.tty,
        json,
    );
    input.with_upload(client, || client.run_task(&request, |progress| console.show(progress)))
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
        download::save_patch(client, task.base, result, path)?;
    }
    if options.apply
        && let Some(result) = task.result
    {
        let directory = options.workspace.directory();
        if status == 0 {
            let written = download::apply(client, task.base, result, &directory)?;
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
