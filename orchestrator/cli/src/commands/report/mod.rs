//! `hotcell report`: one page that needs no other file, and runs no script.

mod findings;
mod page;
mod processes;
pub mod text;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use hotcell_engine::model::Task;
use hotcell_evidence::Event;
use hotcell_evidence::receipt::Envelope;

use super::download;
use super::evidence::{check_ledger, daemon_keys};
use crate::client::Client;
use crate::terminal::{note, print_json};

const MAX_PATCH_BYTES: usize = 1 << 20;
const MAX_OUTPUT_BYTES: usize = 64 << 10;

struct Facts {
    task: Task,
    events: Vec<Event>,
    /// The key that signed it, or why the receipt or the ledger does not hold.
    signer: Result<String, String>,
    has_guest_events: bool,
    patch: Excerpt,
    output: [Excerpt; 2],
}

#[derive(Default)]
struct Excerpt {
    text: String,
    is_cut: bool,
}

impl Excerpt {
    /// It ends with a whole line where it can, so that no credential is cut out of its shape.
    fn of(source: impl Read, limit: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
        let is_cut = bytes.len() > limit;
        if is_cut {
            bytes.truncate(bytes.iter().rposition(u8::is_ascii_whitespace).unwrap_or(0));
        }
        Ok(Self { text: String::from_utf8_lossy(&bytes).into_owned(), is_cut })
    }
}

pub fn write(id: &str, target: &Path, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let envelope: Envelope = client.get(&["tasks", id, "receipt"], &[])?;
    let (task, ledger, keys) = (
        client.task(id)?,
        client.open(&["tasks", id, "ledger"], &[])?.bytes()?,
        daemon_keys(&client)?,
    );
    let statement = envelope
        .verify(&keys)
        .and_then(|statement| check_ledger(&statement, &*ledger).map(|()| statement));
    let log =
        |stream| Excerpt::of(client.open(&["tasks", id, "logs", stream], &[])?, MAX_OUTPUT_BYTES);
    let patch = task
        .result
        .map(|result| Excerpt::of(download::patch(&client, task.base, result)?, MAX_PATCH_BYTES));
    let facts = Facts {
        events: ledger
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok())
            .collect(),
        has_guest_events: !statement
            .as_ref()
            .is_ok_and(|statement| statement.predicate["guest_events"] == false),
        signer: statement
            .map(|_| envelope.signatures.into_iter().map(|signature| signature.keyid).collect())
            .map_err(|error| error.0),
        patch: patch.transpose()?.unwrap_or_default(),
        output: [log("stdout")?, log("stderr")?],
        task,
    };
    std::fs::write(target, page::render(&facts).into_string())
        .with_context(|| format!("cannot write {}", target.display()))?;
    let findings: Vec<_> = findings::of(&facts).into_iter().map(|finding| finding.title).collect();
    match json {
        true => print_json(
            &serde_json::json!({ "task": id, "file": target.to_string_lossy(), "findings": findings }),
        )?,
        false => note(format_args!("wrote {}", target.display())),
    }
    Ok(0)
}
