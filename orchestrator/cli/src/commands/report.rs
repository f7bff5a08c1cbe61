//! `hotcell report`.

use std::fs::File;
use std::io::{Cursor, Write};
use std::path::Path;

use anyhow::{Context, Result};
use hotcell_report::Sources;

use super::evidence::daemon_keys;
use super::patch_file;
use crate::client::Client;
use crate::screen::{Access, TerminalFilter};
use crate::terminal::{note, print_json};

pub fn write(id: &str, target: &Path, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let (receipt, task) = (client.get(&["tasks", id, "receipt"], &[])?, client.task(id)?);
    let log = |stream| client.open(&["tasks", id, "logs", stream], &[]).map(Some);
    let sources = Sources {
        receipt,
        keys: daemon_keys(&client)?,
        ledger: Cursor::new(client.open(&["tasks", id, "ledger"], &[])?.bytes()?),
        patch: task
            .result
            .map(|result| patch_file::fetch(&client, task.base, result, &Default::default()))
            .transpose()?,
        output: [log("stdout")?, log("stderr")?],
        task,
    };
    let mut html = Vec::new();
    let findings = hotcell_report::write(sources, &mut html)?;
    let file = File::create(target).map(|file| TerminalFilter::new(file, Access::Lines));
    file.and_then(|mut file| file.write_all(&html))
        .with_context(|| format!("cannot write {}", target.display()))?;
    match json {
        true => print_json(
            &serde_json::json!({ "task": id, "file": target.to_string_lossy(), "findings": findings }),
        )?,
        false => note(format_args!("wrote {}", target.display())),
    }
    Ok(0)
}
