//! Resolves the name of a set of changes: a task, a sandbox, or one diff of a sandbox.

use anyhow::{Context, Result, bail};
use hotcell_api::{Change, Code, Diff, DiffNotes, Origin, RunState, Sandbox, Task};
use hotcell_protocol::OuterIgnoreRules;
use hotcell_store::Digest;
use reqwest::Method;
use serde::Serialize;

use super::summary::describe_outcome;
use crate::client::{Client, has_code};
use crate::terminal::{count, note};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Subject {
    Task(Box<Task>),
    Diff(Box<Diff>),
}

impl Subject {
    /// Resolves `name`. For a running sandbox this takes a new diff, and for an ended one it finds
    /// the last.
    pub fn find(client: &Client, name: &str, since: Option<u32>) -> Result<Self> {
        if !name.starts_with('s') && since.is_none() {
            return Ok(Self::Task(client.task(name)?.into()));
        }
        let since = since.map(|number| number.to_string());
        let query: Vec<_> = since.iter().map(|number| ("since", number.as_str())).collect();
        let stored = |id, number: &str| client.get(&["sandboxes", id, "diffs", number], &query);
        if let Some((id, number)) = name.split_once('@') {
            return stored(id, number).map(Self::Diff);
        }
        match client.exchange(client.request(Method::POST, &["sandboxes", name, "diffs"], &query)) {
            Err(error) if has_code(&error, Code::Conflict) => {
                // The sandbox has ended, but may still be taking its last diff. `stop` waits for
                // that.
                let sandbox: Sandbox =
                    client.post(&["sandboxes", name, "stop"], &serde_json::json!({}))?;
                sandbox.error.iter().for_each(note);
                let last = sandbox
                    .last_diff
                    .with_context(|| format!("the sandbox {name} ended without a diff"))?;
                stored(name, &last.to_string()).map(Self::Diff)
            }
            taken => taken.map(Self::Diff),
        }
    }

    /// A name that always means these changes.
    pub fn name(&self) -> String {
        match self {
            Self::Task(task) => task.task.clone(),
            Self::Diff(diff) => format!("{}@{}", diff.sandbox, diff.diff),
        }
    }

    /// The segments of its path in the API.
    pub fn route(&self) -> Vec<String> {
        match self {
            Self::Task(task) => vec!["tasks".into(), task.task.clone()],
            Self::Diff(it) => {
                vec!["sandboxes".into(), it.sandbox.clone(), "diffs".into(), it.diff.to_string()]
            }
        }
    }

    /// Returns the base tree and the result tree.
    pub fn trees(&self) -> Result<(Digest, Digest)> {
        let task = match self {
            Self::Diff(diff) => return Ok((diff.base, diff.result)),
            Self::Task(task) => task,
        };
        let reason = match (task.result, &task.run.error) {
            (Some(result), _) => return Ok((task.base, result)),
            _ if task.run.state != RunState::Finished => "it is still running; wait for it".into(),
            (_, Some(error)) => error.to_string(),
            _ => format!("it was {} before its command ran", describe_outcome(&task.run)),
        };
        bail!("the task {} has no result: {reason}", task.task)
    }

    pub fn repository_context(&self, client: &Client) -> Result<RepositoryContext> {
        let (ignore_rules, origin) = match self {
            Self::Task(task) => (task.ignore_rules.clone(), task.origin.clone()),
            Self::Diff(diff) => {
                let sandbox: Sandbox = client.get(&["sandboxes", &diff.sandbox], &[])?;
                (sandbox.ignore_rules, sandbox.origin)
            }
        };
        Ok(RepositoryContext { ignore_rules, origin })
    }

    pub fn changes(&self) -> &[Change] {
        match self {
            Self::Task(task) => task.changes.as_deref(),
            Self::Diff(diff) => diff.changes.as_deref(),
        }
        .unwrap_or_default()
    }

    pub fn notes(&self) -> &DiffNotes {
        match self {
            Self::Task(task) => &task.notes,
            Self::Diff(diff) => &diff.notes,
        }
    }

    /// Prints `SANDBOX@N`, with which the user can refer to this diff after the workspace has
    /// changed.
    pub fn note_name(&self) {
        if let Self::Diff(diff) = self {
            let changes = count(diff.changes.as_ref().map_or(0, Vec::len), "change");
            let salvaged = if diff.salvaged { ", salvaged from a failed guest" } else { "" };
            note(format_args!("diff {}@{}: {changes}{salvaged}", diff.sandbox, diff.diff));
        }
    }
}

/// What is known about the repository that a tree came from.
#[derive(Default)]
pub struct RepositoryContext {
    pub ignore_rules: OuterIgnoreRules,
    pub origin: Origin,
}

/// Resolves a tree's digest, or the name of a result, to a stored tree.
pub fn stored_tree(client: &Client, name: &str) -> Result<(Digest, RepositoryContext)> {
    if name.contains(':') {
        return Ok((name.parse()?, RepositoryContext::default()));
    }
    let subject = Subject::find(client, name, None)?;
    Ok((subject.trees()?.1, subject.repository_context(client)?))
}
