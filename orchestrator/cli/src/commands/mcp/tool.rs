//! What all tools have in common, and which of them a server offers.

use anyhow::{Error, Result, anyhow, ensure};
use hotcell_api::{Code, Sandbox, word};
use rmcp::model::{JsonObject, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::settings::Settings;
use super::{Session, changes, commands, files, sandboxes};
use crate::client::{Client, has_code};

/// A tool, implemented on the type of its arguments. An argument named `sandbox` must be one of
/// this server's own sandboxes.
pub trait Tool: DeserializeOwned + JsonSchema + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const EFFECT: Effect;

    /// Runs the tool. Fields that are null or empty lists are removed from the result.
    fn call(self, call: &Call<'_>) -> Result<Value>;
}

#[derive(PartialEq)]
pub enum Effect {
    Reads,
    /// The tool changes only the inside of sandboxes.
    Contained,
    /// The tool runs code, whose effects are contained unless the sandbox has network access.
    RunsCode,
    /// The tool discards a sandbox's work, or overwrites the user's files.
    Destroys,
}

pub struct Call<'a> {
    pub session: &'a Session,
    pub client: Client,
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl Call<'_> {
    pub fn check_not_cancelled(&self) -> Result<()> {
        ensure!(!(self.is_cancelled)(), "the call was cancelled");
        Ok(())
    }
}

type Invoke = fn(&Session, JsonObject, &dyn Fn() -> bool) -> Result<Value>;

pub struct ToolEntry {
    pub definition: rmcp::model::Tool,
    pub invoke: Invoke,
}

pub fn tool_entries(settings: &Settings) -> Vec<ToolEntry> {
    let always = [
        tool_entry::<sandboxes::Open>,
        tool_entry::<commands::Run>,
        tool_entry::<commands::Output>,
        tool_entry::<commands::Kill>,
        tool_entry::<files::Read>,
        tool_entry::<files::Write>,
        tool_entry::<files::List>,
        tool_entry::<changes::Diff>,
        tool_entry::<sandboxes::Reset>,
        tool_entry::<sandboxes::Fork>,
        tool_entry::<sandboxes::Close>,
    ];
    let apply = settings.target.is_some().then(|| tool_entry::<changes::Apply>(settings));
    always.iter().map(|tool_entry| tool_entry(settings)).chain(apply).collect()
}

fn tool_entry<T: Tool>(settings: &Settings) -> ToolEntry {
    let reaches_out = T::EFFECT == Effect::RunsCode && settings.has_network();
    let annotations = ToolAnnotations::new()
        .read_only(T::EFFECT == Effect::Reads)
        .destructive(T::EFFECT == Effect::Destroys || reaches_out)
        .open_world(reaches_out);
    let definition = rmcp::model::Tool::new(T::NAME, T::DESCRIPTION, JsonObject::new())
        .with_input_schema::<T>()
        .with_annotations(annotations);
    ToolEntry { definition, invoke: invoke::<T> }
}

fn invoke<T: Tool>(
    session: &Session,
    arguments: JsonObject,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<Value> {
    let sandbox = arguments.get("sandbox").and_then(Value::as_str).map(str::to_owned);
    let tool: T = serde_path_to_error::deserialize(Value::Object(arguments))
        .map_err(|error| anyhow!("correct the arguments: {error}"))?;
    sandbox.iter().try_for_each(|id| session.owned.require_own(id))?;
    // Each call connects anew, since a daemon may start or move while the server runs.
    let call = Call { session, client: Client::connect()?, is_cancelled };
    call.check_not_cancelled()?;
    let mut answer = tool.call(&call).map_err(|error| advise(&call.client, sandbox, error))?;
    remove_empty_fields(&mut answer);
    Ok(answer)
}

/// Rewrites errors for a model, because the daemon's advice assumes the command line.
fn advise(client: &Client, sandbox: Option<String>, error: Error) -> Error {
    let is = |codes: &[Code]| codes.iter().any(|&code| has_code(&error, code));
    if is(&[Code::ProfileUnavailable, Code::Forbidden, Code::UnknownTemplate, Code::Untrusted]) {
        return anyhow!("{error:#}. Only the user can change that, where `hotcell mcp` is started");
    }
    let Some(id) = sandbox.filter(|_| is(&[Code::Conflict, Code::NotFound])) else { return error };
    match client.get::<Sandbox>(&["sandboxes", &id], &[]) {
        Ok(Sandbox { end_reason: Some(reason), error: cause, .. }) if is(&[Code::Conflict]) => {
            let why = cause.map_or(word(reason), |cause| cause.message);
            anyhow!(
                "the sandbox has ended ({why}); `diff` still shows its changes, and `open` starts another"
            )
        }
        Err(gone) if has_code(&gone, Code::NotFound) => {
            anyhow!("the sandbox has been deleted; `close` it, and `open` another")
        }
        _ => error,
    }
}

fn remove_empty_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, it| !it.is_null() && !it.as_array().is_some_and(Vec::is_empty));
            fields.values_mut().for_each(remove_empty_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_empty_fields),
        _ => {}
    }
}
