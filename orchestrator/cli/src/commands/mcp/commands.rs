//! The tools that run commands and read their output.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hotcell_api::{Command, CommandSpec, OutputStream, RunState};
use reqwest::Method;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::page::{PAGE_BYTES, Page, WINDOW_BYTES, abridge};
use super::tool::{Call, Effect, Tool};
use crate::commands::sandbox::exec;
use crate::commands::summary::{describe_outcome, problems};

const DEFAULT_TIMEOUT_SECONDS: u32 = 600;
/// The length of one long poll, which bounds the delay in noticing a cancellation.
const POLL_MS: &str = "500";
/// How much of each stream `run` shows. Most of it goes to the tail, where the result usually is.
const STREAM_BYTES: usize = PAGE_BYTES / 2;
const HEAD_BYTES: usize = STREAM_BYTES / 4;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    sandbox: String,
    /// A script for `sh -c`. Its stdin is empty.
    script: String,
    /// Absolute, or relative to /workspace.
    directory: Option<String>,
    /// Kill it after this long; by default 600, or no limit in the background.
    timeout_seconds: Option<NonZeroU32>,
    /// Return at once: for servers and long jobs. Follow it with `output`, end it with `kill`.
    #[serde(default)]
    background: bool,
}

impl Tool for Run {
    const NAME: &str = "run";
    const DESCRIPTION: &str = "Run a shell script in a sandbox. Returns its exit code, stdout and \
        stderr. Of a stream past 8 KiB it returns the start and the `tail`; `output` has the rest. \
        Files and processes persist between calls; `cd` and variables do not.";
    const EFFECT: Effect = Effect::RunsCode;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let default = (!self.background).then_some(DEFAULT_TIMEOUT_SECONDS);
        let seconds = self.timeout_seconds.map(NonZeroU32::get).or(default);
        let spec = CommandSpec {
            argv: vec!["sh".into(), "-c".into(), self.script],
            directory: self.directory,
            user: call.session.settings.user.user.clone(),
            timeout_ms: seconds.map(|seconds| u64::from(seconds) * 1000),
            ..Default::default()
        };
        let mut command: Command =
            call.client.post(&["sandboxes", &self.sandbox, "commands"], &spec)?;
        if !self.background {
            command = await_end(call, command, Duration::MAX)?;
        }
        if (call.is_cancelled)() {
            exec::kill(&call.client, &self.sandbox, &command.command, "SIGKILL")?;
        }
        call.check_not_cancelled()?;
        let mut answer = describe(&command);
        for stream in OutputStream::BOTH.into_iter().filter(|_| !self.background) {
            answer[stream.name()] = head_and_tail(call, &command, stream)?;
        }
        Ok(answer)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Output {
    sandbox: String,
    /// The id that `run` returned.
    command: String,
    /// Read stderr in place of stdout.
    #[serde(default)]
    stderr: bool,
    /// In bytes: a `next_offset`, or the last `total_bytes` for what is new.
    #[serde(default)]
    offset: u64,
    /// First wait up to this long for the command to end.
    #[serde(default)]
    wait_seconds: u16,
    /// Return the exact bytes, as base64.
    #[serde(default)]
    base64: bool,
}

impl Tool for Output {
    const NAME: &str = "output";
    const DESCRIPTION: &str = "Get the status of a running or finished command, and a page of its \
        output. If there is more, call again with `next_offset`.";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let command = exec::find(&call.client, &self.sandbox, &self.command)?;
        let command = await_end(call, command, Duration::from_secs(self.wait_seconds.into()))?;
        let stream = if self.stderr { OutputStream::Stderr } else { OutputStream::Stdout };
        let total = length(&command, stream);
        ensure!(
            self.offset <= total,
            "the offset is past the end, which is at {total}; give a smaller one"
        );
        let (start, bytes) = fetch(call, &command, stream, self.offset)?;
        let mut page = Page::of(&bytes, start, self.base64);
        // A fetch stops early at a gap in the stored output, so there may be more after it.
        let end = start.saturating_add(bytes.len() as u64);
        page.next_offset = page.next_offset.or((end < total).then_some(end));
        let (mut answer, mut page) = (describe(&command), json!(page));
        page["total_bytes"] = total.into();
        page["skipped_bytes_not_kept"] = json!((start > self.offset).then(|| start - self.offset));
        answer[stream.name()] = page;
        Ok(answer)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    sandbox: String,
    /// The id that `run` returned.
    command: String,
}

impl Tool for Kill {
    const NAME: &str = "kill";
    const DESCRIPTION: &str = "Kill a background command and all that it has started.";
    const EFFECT: Effect = Effect::Contained;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let command = exec::find(&call.client, &self.sandbox, &self.command)?;
        if command.run.state != RunState::Finished {
            exec::kill(&call.client, &self.sandbox, &self.command, "SIGKILL")?;
        }
        Ok(describe(&await_end(call, command, Duration::from_secs(30))?))
    }
}

fn route(command: &Command) -> [&str; 4] {
    ["sandboxes", &command.sandbox, "commands", &command.command]
}

/// Waits until the command ends, `timeout` passes, or the call is cancelled.
fn await_end(call: &Call<'_>, mut command: Command, timeout: Duration) -> Result<Command> {
    let started = Instant::now();
    while command.run.state != RunState::Finished
        && started.elapsed() < timeout
        && !(call.is_cancelled)()
    {
        let query = [("wait_ms", POLL_MS)];
        let answer =
            call.client.send_with_retry(|it| it.request(Method::GET, &route(&command), &query))?;
        command = answer.json()?;
    }
    Ok(command)
}

fn describe(Command { command, run, .. }: &Command) -> Value {
    json!({
        "command": command,
        "status": describe_outcome(run),
        "exit_code": run.exit_code,
        "notes": abridge(problems(run)),
    })
}

fn length(command: &Command, stream: OutputStream) -> u64 {
    [command.run.stdout_bytes, command.run.stderr_bytes][stream as usize]
}

/// Fetches one page of the stored output from `offset` on, and returns it with its real offset.
fn fetch(
    call: &Call<'_>,
    command: &Command,
    stream: OutputStream,
    offset: u64,
) -> Result<(u64, Vec<u8>)> {
    let lengths = OutputStream::BOTH.map(|stream| length(command, stream));
    call.client.stored_output(&route(command), lengths, stream, offset, WINDOW_BYTES)
}

fn head_and_tail(call: &Call<'_>, command: &Command, stream: OutputStream) -> Result<Value> {
    let total = length(command, stream);
    if total == 0 {
        return Ok(Value::Null);
    }
    let (start, bytes) = fetch(call, command, stream, 0)?;
    let whole = Page::of_text(&bytes, start, STREAM_BYTES);
    if whole.next_offset.is_none() && bytes.len() as u64 == total {
        return Ok(json!(whole));
    }
    let mut head = Page::of_text(&bytes, start, HEAD_BYTES);
    let head_end = *head.next_offset.get_or_insert(start + bytes.len() as u64);
    let from = total.saturating_sub(STREAM_BYTES as u64).max(head_end);
    let (tail, tail_bytes) =
        Page::of_end(&fetch(call, command, stream, from)?.1, STREAM_BYTES - HEAD_BYTES);
    head.warning = head.warning.or(tail.warning);
    let mut ends = json!(head);
    ends["tail"] = tail.text.into();
    ends["tail_offset"] = (total - tail_bytes as u64).into();
    ends["total_bytes"] = total.into();
    Ok(ends)
}
