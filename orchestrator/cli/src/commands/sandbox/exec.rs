//! The commands that run in a sandbox.

use anyhow::{Context, Result, bail};
use hotcell_api::Command;
use reqwest::Method;
use serde::Serialize;
use serde_json::json;

use crate::arguments::{Attach, Process};
use crate::client::{Client, Subscription};
use crate::commands::attached::{Console, OnInterrupt, Output, print_logs};
use crate::commands::summary::{describe_command, describe_outcome, note_problems};
use crate::terminal::{print_json, print_line, print_list, short_time};

pub fn run(
    client: &Client,
    sandbox: &str,
    process: &Process,
    background: bool,
    json: bool,
) -> Result<u8> {
    let collection = &["sandboxes", sandbox, "commands"];
    if background {
        let command: Command = client.post(collection, &process.spec())?;
        return if json { print_json(&command) } else { print_line(&command.command) }.map(|()| 0);
    }
    let mut console =
        Console::new(client, OnInterrupt::Forward, process.interactive, process.tty, json);
    let ran = client.run_command(sandbox, &process.spec(), move |progress| console.show(progress));
    report_result(client, &ran?, json)
}

pub fn shell(client: &Client, sandbox: &str, user: Option<String>) -> Result<u8> {
    let command =
        ["sh", "-c", "command -v bash > /dev/null && exec bash; exec sh"].map(Into::into).to_vec();
    run(client, sandbox, &Process { command, user, tty: true, ..Process::default() }, false, false)
}

pub fn attach(client: &Client, options: &Attach, json: bool) -> Result<u8> {
    let Command { command, sandbox, run, .. } = find(client, &options.sandbox, &options.command)?;
    if options.interactive && !run.stdin {
        bail!("the command was started without -i, so it takes no input; attach without -i");
    }
    let collection = &["sandboxes", &sandbox, "commands"];
    let subscription = || Subscription {
        attempt: None,
        collection,
        offsets: [options.stdout_offset, options.stderr_offset],
        cancel_on_disconnect: false,
    };
    let open = || subscription().reopen(client, &command);
    let mut console = Console::new(
        client,
        OnInterrupt::Detach,
        options.interactive,
        options.interactive && run.terminal,
        json,
    );
    report_result(
        client,
        &subscription().follow(client, open()?, open, move |progress| console.show(progress))?,
        json,
    )
}

fn report_result(client: &Client, command: &Command, json: bool) -> Result<u8> {
    #[derive(Serialize)]
    struct Report<'a> {
        #[serde(flatten)]
        command: &'a Command,
        #[serde(flatten)]
        output: Output,
    }
    if json {
        let output = Output::fetch(
            client,
            &["sandboxes", &command.sandbox, "commands", &command.command],
            &command.run,
        )?;
        print_json(&Report { command, output })?;
    } else {
        note_problems(&command.run);
    }
    command.run.exit_code.context("the command has no exit status")
}

pub fn list(client: &Client, sandbox: &str, all: bool, limit: u32, json: bool) -> Result<u8> {
    let query: &[_] = if all { &[] } else { &[("state", "running")] };
    let commands = client.list(&["sandboxes", sandbox, "commands"], query, "commands", limit)?;
    print_list(
        &commands,
        json,
        ["ID", "CREATED (UTC)", "STATE", "COMMAND"],
        |Command { command, run, .. }| {
            [
                command.clone(),
                short_time(&run.created_at),
                describe_outcome(run),
                describe_command(run),
            ]
        },
    )
}

pub fn logs(client: &Client, sandbox: &str, id: &str, json: bool) -> Result<u8> {
    print_logs(
        client,
        &["sandboxes", sandbox, "commands", id],
        &find(client, sandbox, id)?.run,
        json,
    )
}

pub fn kill(client: &Client, sandbox: &str, id: &str, signal: &str) -> Result<u8> {
    let signal = format!("SIG{}", signal.to_uppercase().trim_start_matches("SIG"));
    let request =
        client.request(Method::POST, &["sandboxes", sandbox, "commands", id, "signal"], &[]);
    client.send(request.json(&json!({ "signal": signal }))).map(|_| 0)
}

pub fn find(client: &Client, sandbox: &str, id: &str) -> Result<Command> {
    client.get(&["sandboxes", sandbox, "commands", id], &[])
}
