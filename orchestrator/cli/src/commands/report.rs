//! `hotcell report`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use hotcell_api::FindingList;
use serde_json::json;

use super::evidence::collection_of;
use super::findings;
use crate::client::Client;
use crate::screen::{Access, TerminalFilter};
use crate::terminal::{note, print_json, print_line};

pub fn run(id: &str, target: Option<&Path>, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    target.map(|target| download(&client, (id, "report"), target)).transpose()?;
    if let Some(target) = target.filter(|_| !json) {
        note(format_args!("wrote {}", target.display()));
        return Ok(0);
    }
    let list: FindingList = client.get(&[collection_of(id), id, "findings"], &[])?;
    if json {
        let mut titles = Vec::from_iter(list.findings.iter().map(|finding| &finding.title));
        titles.dedup();
        let file = target.map(Path::to_string_lossy);
        print_json(&json!({ "task": id, "file": file, "findings": titles, "details": list }))?;
    } else {
        let nothing = (list.total() == 0).then(|| "Nothing stands out".into());
        nothing.into_iter().chain(findings::as_lines(&list)).try_for_each(print_line)?;
    }
    Ok(0)
}

/// Saves one part of the evidence of a task or a sandbox. A broken download leaves the file as it was.
pub fn download(client: &Client, (id, part): (&str, &str), target: &Path) -> Result<()> {
    let bytes = client.open(&[collection_of(id), id, part], &[])?.bytes()?;
    let file =
        crate::output_file::create(target).map(|file| TerminalFilter::new(file, Access::Lines));
    file.and_then(|mut file| file.write_all(&bytes))
        .with_context(|| format!("cannot write {}", target.display()))
}
