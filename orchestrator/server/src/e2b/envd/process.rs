//! Commands and terminals, which E2B knows by their process ids.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::stream;
use hotcell_api::{
    Code, Command, CommandSpec, Error, Event, MAX_INPUT_BYTES, Outcome, Run, TerminalSize,
    from_base64,
};
use hotcell_engine::RunningCommand;
use hotcell_guests::{Execution, Follower};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::filesystem::Answer;
use super::frames::{self, Frames};
use super::place::{View, user_in};
use crate::e2b::errors::{gone, unsupported};
use crate::e2b::gate::Target;
use crate::extract::{JsonBody, invalid};
use crate::{ApiError, App};

const OWN_VARIABLES: [&str; 2] = ["E2B_SANDBOX", "E2B_SANDBOX_ID"];
/// Linux's `MAX_ARG_STRLEN`, less the final NUL.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    stdin: Option<bool>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { columns: size.cols, rows: size.rows }
    }
}

#[derive(Serialize, Deserialize)]
struct Selector {
    pid: u32,
}

/// The body of a call about a process. Each call uses some of the fields.
#[derive(Serialize, Deserialize)]
pub struct ProcessRequest {
    process: Selector,
    input: Option<Input>,
    signal: Option<String>,
    pty: Option<Pty>,
}

#[derive(Serialize, Deserialize)]
struct Input {
    #[serde(alias = "pty", default)]
    stdin: String,
}

pub async fn start(
    State(app): State<App>,
    target: Target,
    view: View,
    headers: HeaderMap,
    frames: Frames,
) -> Result<Response, ApiError> {
    let Start { process, pty, stdin, tag } = frames.only().await?;
    if tag.is_some() {
        return Err(unsupported("tags of processes").into());
    }
    let directory = process.cwd.filter(|cwd| !cwd.is_empty()).or(target.active.directory.clone());
    let own = OWN_VARIABLES.map(String::from).into_iter().zip(["true".into(), target.id.clone()]);
    let spec = CommandSpec {
        argv: std::iter::once(process.cmd).chain(split_long_script(process.args)).collect(),
        env: own.chain(process.envs).collect(),
        directory: Some(view.place(&directory.unwrap_or_default())?.path),
        user: user_in(&headers)?,
        stdin: stdin.unwrap_or(true),
        terminal: pty.map(Into::into),
        timeout_ms: frames::deadline(&headers).map(|limit| limit.as_millis() as u64),
        ..CommandSpec::default()
    };
    let started =
        app.engine.sandboxes.start_command(&target.caller.tenant, &target.id, spec, true).await?;
    let (command, Some(follower)) = started else { return Err(gone(&target.id).into()) };
    Ok(follow(target, &command, follower))
}

/// The SDKs send each command as one argument of `bash -l -c`. A script that is longer than Linux
/// lets an argument be is passed in pieces, which the shell joins.
fn split_long_script(arguments: Vec<String>) -> Vec<String> {
    let mut rest = match arguments.as_slice() {
        [l, c, script] if l == "-l" && c == "-c" && script.len() > MAX_ARGUMENT_BYTES => &**script,
        _ => return arguments,
    };
    let mut split = vec!["-l", "-c", r#"eval "set --;$(printf %s "$@")""#, "/bin/bash"];
    while !rest.is_empty() {
        let piece;
        (piece, rest) = rest.split_at(rest.floor_char_boundary(MAX_ARGUMENT_BYTES));
        split.push(piece);
    }
    split.into_iter().map(String::from).collect()
}

/// Attaches to a running process, and streams only its future output.
pub async fn connect(
    State(app): State<App>,
    target: Target,
    frames: Frames,
) -> Result<Response, ApiError> {
    let execution = find(&app, &target, &frames.only::<ProcessRequest>().await?.process).await?;
    let command = execution.record();
    let follower = execution.follow([command.run.stdout_bytes, command.run.stderr_bytes], true);
    Ok(follow(target, &command, follower))
}

fn follow(target: Target, command: &Command, follower: Follower<Command>) -> Response {
    let (pid, main) =
        (command.pid.unwrap_or(0), if command.run.terminal { "pty" } else { "stdout" });
    let messages = stream::try_unfold(Some((follower, target)), move |following| async move {
        let Some((mut follower, target)) = following else { return Ok(None) };
        let cut = || {
            Code::Unavailable
                .because("the sandbox has gone to another host; connect to the command again")
        };
        let event = match follower.next().await?.ok_or_else(cut)? {
            Event::Accepted { .. } => json!({ "start": { "pid": pid } }),
            Event::Stdout { data_base64, .. } => json!({ "data": { main: data_base64 } }),
            Event::Stderr { data_base64, .. } => json!({ "data": { "stderr": data_base64 } }),
            Event::Keepalive | Event::Restarted { .. } => json!({ "keepalive": {} }),
            Event::Finished { result } => {
                return Ok(Some((
                    json!({ "event": { "end": end_of(&target, result.run)? } }),
                    None,
                )));
            }
        };
        Ok(Some((json!({ "event": event }), Some((follower, target)))))
    });
    frames::respond(messages, json!({ "event": { "keepalive": {} } }))
}

fn end_of(target: &Target, run: Run) -> Result<Value, Error> {
    let code = run.command_exit_code.unwrap_or_default();
    let (exit_code, status) = match run.outcome {
        Some(Outcome::Exited) => (i32::from(code), format!("exit status {code}")),
        _ if target.has_ended() => {
            return Err(gone(&target.id));
        }
        Some(Outcome::TimedOut) => {
            return Err(Code::RequestTimeout.because("the command was killed at its deadline"));
        }
        Some(Outcome::Failed) | None => return Err(run.error.unwrap_or_else(|| gone(&target.id))),
        _ if code == 128 + hotcell_protocol::SIGKILL => (-1, "signal: killed".into()),
        _ => (-1, format!("signal: {}", code & 127)),
    };
    let mut end = json!({ "exitCode": exit_code, "exited": exit_code >= 0, "status": status });
    if exit_code != 0 {
        // Denials may explain the failure, and E2B's API has no other place for them.
        let denials = run.denials.iter().map(|it| format!("denied {}: {}", it.subject, it.rule));
        end["error"] =
            std::iter::once(status).chain(denials.take(5)).collect::<Vec<_>>().join("; ").into();
    }
    Ok(end)
}

async fn running(app: &App, target: &Target) -> Result<Vec<RunningCommand>, Error> {
    app.engine.sandboxes.wake_sandbox(&target.caller.tenant, &target.id).await?;
    app.engine.sandboxes.running_commands(&target.caller.tenant, &target.id).await
}

async fn find(
    app: &App,
    target: &Target,
    &Selector { pid }: &Selector,
) -> Result<Arc<Execution<Command>>, Error> {
    let mut all = running(app, target).await?.into_iter().map(|command| command.execution);
    all.find(|execution| execution.record().pid == Some(pid) && !execution.has_ended())
        .ok_or_else(|| no_process(pid))
}

fn no_process(pid: u32) -> Error {
    Code::NotFound.because(format!("process with pid {pid} not found"))
}

pub async fn list(State(app): State<App>, target: Target) -> Answer {
    let describe = |RunningCommand { execution, job }| {
        let (Command { pid, run, .. }, mut envs) = (execution.record(), job.env.clone());
        envs.retain(|name, _| !OWN_VARIABLES.contains(&name.as_str()));
        let (cmd, args) = run.argv.split_first().filter(|_| !execution.has_ended())?;
        let config = json!({ "cmd": cmd, "args": args, "envs": envs, "cwd": job.directory });
        Some(json!({ "pid": pid?, "config": config }))
    };
    let mut processes: Vec<_> =
        running(&app, &target).await?.into_iter().filter_map(describe).collect();
    processes.sort_by_key(|process| process["pid"].as_u64());
    Ok(Json(json!({ "processes": processes })))
}

async fn feed(execution: &Execution<Command>, input: Option<Input>) -> Result<(), Error> {
    let bytes = from_base64("input", &input.map(|input| input.stdin).unwrap_or_default())?;
    for piece in bytes.chunks(MAX_INPUT_BYTES) {
        execution.send_input(None, piece.into(), false).await?;
    }
    Ok(())
}

pub async fn send_input(
    State(app): State<App>,
    target: Target,
    JsonBody(about): JsonBody<ProcessRequest>,
) -> Answer {
    feed(&*find(&app, &target, &about.process).await?, about.input).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<ProcessRequest>,
    data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    input: Option<Input>,
}

pub async fn stream_input(
    State(app): State<App>,
    target: Target,
    mut frames: Frames,
) -> Result<Response, ApiError> {
    let start = frames.next::<InputEvent>().await?.and_then(|event| event.start);
    let start = start.ok_or_else(|| invalid("the first message must name the process"))?;
    let execution = find(&app, &target, &start.process).await?;
    // The input may come from a person typing, so long pauses are allowed.
    frames.body.allow_pauses_of(app.engine.host.config.sandboxes.max_lifetime);
    while let Some(InputEvent { data, .. }) = frames.next().await? {
        feed(&execution, data.and_then(|data| data.input)).await?;
    }
    Ok(frames::respond(stream::iter([Ok(json!({}))]), Value::Null))
}

pub async fn close_stdin(
    State(app): State<App>,
    target: Target,
    JsonBody(about): JsonBody<ProcessRequest>,
) -> Answer {
    find(&app, &target, &about.process).await?.send_input(None, Vec::new(), true).await?;
    Ok(Json(json!({})))
}

pub async fn send_signal(
    State(app): State<App>,
    target: Target,
    JsonBody(about): JsonBody<ProcessRequest>,
) -> Answer {
    let name = about.signal.as_deref().and_then(|name| name.strip_prefix("SIGNAL_"));
    let execution = find(&app, &target, &about.process).await?;
    execution.signal(name.unwrap_or_default()).await.map_err(|error| match error.code {
        Code::Conflict => no_process(about.process.pid),
        _ => error,
    })?;
    Ok(Json(json!({})))
}

pub async fn update(
    State(app): State<App>,
    target: Target,
    JsonBody(about): JsonBody<ProcessRequest>,
) -> Answer {
    let execution = find(&app, &target, &about.process).await?;
    if let Some(pty) = about.pty {
        execution.resize(pty.into()).await?;
    }
    Ok(Json(json!({})))
}
