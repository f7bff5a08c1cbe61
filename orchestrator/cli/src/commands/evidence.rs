//! `hotcell ledger`, `receipt`, `verify` and `replay`.

use std::fs::File;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use hotcell_api::{LedgerEntry, ReceiptKeys, ReplayRequest, RunState, Task};
use hotcell_evidence::Unverified;
use hotcell_evidence::receipt::{Envelope, PublicKey, Statement};
use hotcell_report::{check_ledger, describe_event};
use reqwest::Method;
use serde_json::{Value, json};

use super::containment::{read_small, read_up_to};
use super::summary::summarise;
use crate::arguments::{Ledger, Receipt, Secrets, Verify};
use crate::client::Client;
use crate::terminal::{note, print_json, print_line, print_list, word};

/// The exit status when a receipt fails verification, or a replay differs.
const MISMATCH: u8 = 1;
const MAX_RECEIPT_BYTES: u64 = 512 << 20;

/// The first part of the API's path to a task, a sandbox or a build.
pub fn collection_of(id: &str) -> &'static str {
    match id.chars().next() {
        Some('s') => "sandboxes",
        Some('b') => "builds",
        _ => "tasks",
    }
}

/// Prints events as a table on a terminal, and as JSON lines elsewhere.
pub fn ledger(options: &Ledger, json: bool) -> Result<u8> {
    let (client, is_terminal) = (Client::connect()?, io::stdout().is_terminal());
    let kind = options.kind.map(word);
    let filters = [
        ("kind", &kind),
        ("path", &options.path),
        ("host", &options.host),
        ("program", &options.program),
    ];
    let mut query: Vec<_> =
        filters.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?))).collect();
    let whole = options.task.as_deref().filter(|_| query.is_empty());
    if let Some(id) = whole.filter(|_| !is_terminal) {
        let collection = collection_of(id);
        return Ok(io::copy(
            &mut client.open(&[collection, id, "ledger"], &[])?,
            &mut io::stdout(),
        )
        .map(|_| 0)?);
    }
    query.extend(options.task.as_deref().map(|id| ("of", id)));
    let limit = if whole.is_some() { u32::MAX } else { options.limit };
    let entries: Vec<LedgerEntry> = client.list(&["ledger"], &query, "events", limit)?;
    if json || !is_terminal {
        entries.iter().try_for_each(print_json)?;
    } else {
        print_list(
            &entries,
            false,
            ["OF", "TIME (UTC)", "SOURCE", "KIND", "PID", "WHAT"],
            |LedgerEntry { of, event }| {
                let pid = event.pid.map(|pid| pid.to_string()).unwrap_or_default();
                [
                    of.clone(),
                    event.at.chars().skip(11).take(12).collect(),
                    word(event.source),
                    word(event.kind),
                    pid,
                    describe_event(event),
                ]
            },
        )?;
    }
    if entries.len() == limit as usize {
        note("there may be more; raise --limit");
    }
    Ok(0)
}

pub fn receipt(options: &Receipt, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let text = match &options.task {
        Some(task) => {
            format!(
                "{}\n",
                json!(client.get::<Envelope>(&[collection_of(task), task, "receipt"], &[])?)
            )
        }
        None if json => format!("{}\n", json!(client.get::<ReceiptKeys>(&["receipt-keys"], &[])?)),
        None => daemon_keys(&client)?.iter().map(PublicKey::pem).collect(),
    };
    match &options.output {
        Some(path) => crate::output_file::write(path, &text)
            .with_context(|| format!("cannot write {}", path.display())),
        None => text.lines().try_for_each(print_line),
    }
    .map(|()| 0)
}

pub fn daemon_keys(client: &Client) -> Result<Vec<PublicKey>> {
    Ok(client
        .get::<ReceiptKeys>(&["receipt-keys"], &[])?
        .keys
        .iter()
        .map(|key| key.parse())
        .collect::<Result<_, _>>()?)
}

pub fn verify(options: &Verify, json: bool) -> Result<u8> {
    let advice = "`hotcell receipt --public-key` prints the signer's";
    let keys = match options.key.as_deref() {
        Some(key) if key.starts_with("ed25519:") => vec![key.parse().context(advice)?],
        Some(path) => {
            let text = String::from_utf8_lossy(&read_small(path.as_ref())?).into_owned();
            // The file may hold several keys, since a fleet has one for each host.
            let keys = text.trim_end().split_inclusive("-----END PUBLIC KEY-----").map(str::parse);
            let keys: Vec<_> = keys.collect::<Result<_, _>>().context(advice)?;
            anyhow::ensure!(!keys.is_empty(), "{path} is empty; {advice}");
            keys
        }
        None => Client::connect()
            .and_then(|client| daemon_keys(&client))
            .context("name the signer's public key with --key")?,
    };
    let receipt = read_up_to(&options.file, MAX_RECEIPT_BYTES)?;
    let ledger = options
        .ledger
        .as_ref()
        .map(|path| File::open(path).with_context(|| format!("cannot read {}", path.display())));
    let ledger = ledger.transpose()?;
    let check = || {
        let text = receipt.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&receipt);
        let envelope: Envelope = serde_json::from_slice(text)
            .map_err(|_| Unverified("the file is no DSSE envelope".into()))?;
        let statement = envelope.verify(&keys)?;
        ledger.map_or(Ok(()), |file| check_ledger(&statement, file)).map(|()| statement)
    };
    match check() {
        Ok(statement) if json => print_json(&json!({ "verified": true, "statement": statement }))?,
        Ok(Statement { predicate, .. }) => {
            print_line(if options.ledger.is_some() {
                "verified, with its ledger"
            } else {
                "verified"
            })?;
            let names = [
                "task",
                "sandbox",
                "revision",
                "template",
                "base",
                "result",
                "outcome",
                "exit_code",
                "policy",
                "root",
                "diff_verified",
                "emulated",
                "ledger",
            ];
            let more = [
                ("argv", &predicate["command"]["argv"]),
                ("verdict", &predicate["vet"]["verdict"]),
            ];
            let facts = names.map(|name| (name, &predicate[name])).into_iter().chain(more);
            for (name, value) in facts.filter(|(_, value)| !value.is_null()) {
                let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
                print_line(format_args!("{name:<14}{text}"))?;
            }
        }
        Err(Unverified(reason)) => {
            json.then(|| print_json(&json!({ "verified": false, "reason": reason })))
                .transpose()?;
            note(format_args!("not verified: {reason}"));
            return Ok(MISMATCH);
        }
    }
    Ok(0)
}

pub fn replay(id: &str, secrets: &Secrets, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let original = client.task(id)?;
    let mut again: Task =
        client.post(&["tasks", id, "replay"], &ReplayRequest { secrets: secrets.read()? })?;
    let id = again.task.clone();
    note(format_args!("replaying {} as {id}", original.task));
    while again.run.state != RunState::Finished {
        again = client
            .send_with_retry(|client| {
                client.request(Method::GET, &["tasks", &id], &[("wait_ms", "20000")])
            })?
            .json()?;
    }
    let differing = |facts: fn(&Task) -> Value| {
        let (before, after) = (facts(&original), facts(&again));
        let fields =
            before.as_object().into_iter().flatten().filter(|(name, value)| after[name] != **value);
        fields
            .map(|(name, value)| json!({ "field": name, "original": value, "replay": after[name] }))
            .collect::<Vec<_>>()
    };
    let differences = differing(|task| {
        let artifacts: std::collections::BTreeMap<_, _> =
            task.artifacts.iter().map(|file| (&file.path.path, file.digest)).collect();
        json!({ "outcome": task.run.outcome, "exit_code": task.run.exit_code, "result": task.result, "artifacts": artifacts })
    });
    let changed_inputs = differing(
        |task| json!({ "template": task.template_digest, "caches": task.caches.iter().map(|cache| &cache.digest).collect::<Vec<_>>() }),
    );
    if json {
        print_json(
            &json!({ "task": id, "replay_of": original.task, "same": differences.is_empty(), "differences": differences, "changed_inputs": changed_inputs }),
        )?;
    } else {
        summarise(&again);
        changed_inputs.iter().for_each(|input| {
            note(format_args!("warning: an input has changed since: {}", input["field"]))
        });
        print_line(if differences.is_empty() { "the same result" } else { "another result" })?;
        differences.iter().try_for_each(|it| {
            print_line(format_args!(
                "{}: {} became {}",
                it["field"].as_str().unwrap_or_default(),
                it["original"],
                it["replay"]
            ))
        })?;
    }
    Ok(match again.run.error {
        Some(_) if original.run.error.is_none() => crate::FAILED,
        _ if differences.is_empty() => 0,
        _ => MISMATCH,
    })
}
