//! `hotcell report`.

use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result};
use hotcell_report::Sources;

use super::download;
use super::evidence::daemon_keys;
use crate::client::Client;
use crate::terminal::{note, print_json};

pub fn write(id: &str, target: &Path, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let (receipt, task) = (client.get(&["tasks", id, "receipt"], &[])?, client.task(id)?);
    let log = |stream| client.open(&["tasks", id, "logs", stream], &[]).map(Some);
    let sources = Sources {
        receipt,
        keys: daemon_keys(&client)?,
        ledger: Cursor::new(client.open(&["tasks", id, "ledger"], &[])?.bytes()?),
        patch: task.result.map(|result| download::patch(&client, task.base, result)).transpose()?,
        output: [log("stdout")?, log("stderr")?],
        task,
    };
    let mut html = Vec::new();
    let findings = hotcell_report::write(sources, &mut html)?;
    std::fs::write(target, html).with_context(|| format!("cannot write {}", target.display()))?;
    match json {
        true => print_json(
            &serde_json::json!({ "task": id, "file": target.to_string_lossy(), "findings": findings }),
        )?,
        false => note(format_args!("wrote {}", target.display())),
    }
    Ok(0)
}
