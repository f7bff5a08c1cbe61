//! Finds a kept run of the base revision, or starts one.

use anyhow::{Result, bail};
use hotcell_api::{Code, DEFAULT_TEMPLATE, Outcome, RunState, Task, TaskRequest, TemplateStatus};
use reqwest::Method;

use crate::client::{Client, has_code};
use crate::commands::input::Input;
use crate::terminal::note;

const MAX_FAILED_RUNS: u32 = 1000;

/// Returns the id of a task that runs the base, or has run it.
///
/// Its idempotency key is a digest of all that its behaviour depends on, so the daemon answers with the
/// earlier task for as long as it keeps that. A run that has failed may have been unlucky, and so is
/// followed by one with the next key.
pub fn find_or_start(
    client: &Client,
    base: &Input,
    request: &TaskRequest,
    may_fail: bool,
) -> Result<String> {
    let digest = digest_of(client, request)?;
    for run in 0..MAX_FAILED_RUNS {
        let submit = |client: &Client| {
            let key = format!("vet-base-{digest}-{run}");
            client
                .request(Method::POST, &["tasks"], &[])
                .header("idempotency-key", key)
                .json(request)
        };
        let response = match base.with_upload(client, || client.send_with_retry(submit)) {
            // That run had other values for its secrets.
            Err(error) if has_code(&error, Code::Conflict) => continue,
            response => response?,
        };
        let is_kept = response.headers().contains_key("idempotent-replayed");
        let task: Task = response.json()?;
        let has_installed = task.install.as_ref().is_none_or(|install| install.succeeded);
        let is_sound = task.run.exit_code == Some(0)
            || (may_fail && has_installed && task.run.outcome == Some(Outcome::Exited));
        if !is_kept || is_sound || task.run.state != RunState::Finished {
            let verb = if is_kept && is_sound { "is kept from" } else { "runs in" };
            note(format_args!("the base {verb} the task {}", task.task));
            return Ok(task.task);
        }
    }
    bail!("the base has failed {MAX_FAILED_RUNS} times; repair it, or name another")
}

fn digest_of(client: &Client, request: &TaskRequest) -> Result<String> {
    let name = request.sandbox.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
    // A template that is made on first use has no digest yet.
    let template = match client.get::<TemplateStatus>(&["templates", name], &[]) {
        Err(error) if has_code(&error, Code::NotFound) => None,
        template => Some(template?.digest),
    };
    let mut public = request.clone();
    public.sandbox.secrets.values_mut().for_each(|value| *value = Default::default());
    let inputs = serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), template, public))?;
    Ok(blake3::hash(&inputs).to_string())
}
