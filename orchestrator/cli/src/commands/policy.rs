//! `hotcell policy`.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use hotcell_api::{Broker, LedgerEntry, Policy, Rule, RuleSets, Status, is_build_id};
use hotcell_evidence::{Event, Verdict};
use serde::Deserialize;
use serde_json::json;

use super::evidence::collection_of;
use crate::arguments::PolicyCommand;
use crate::client::Client;
use crate::terminal::{note, print_json, print_line};

/// What a task and a sandbox have in common.
#[derive(Deserialize)]
struct Work {
    policy: Policy,
}

pub fn run(command: PolicyCommand, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let sets = client.get::<Status>(&["status"], &[])?.rule_sets;
    match command {
        PolicyCommand::Sets if json => print_json(&sets)?,
        PolicyCommand::Sets => sets.0.iter().try_for_each(|(name, rules)| {
            print_line(
                rules.iter().fold(format!("@{name}:"), |line, rule| format!("{line} {rule}")),
            )
        })?,
        PolicyCommand::Suggest { work } => suggest(&client, &work, &sets, json)?,
    }
    Ok(0)
}

fn suggest(client: &Client, ids: &[String], sets: &RuleSets, json: bool) -> Result<()> {
    let (mut events, mut brokers) = (Vec::new(), Vec::<Broker>::new());
    for id in ids {
        for kind in ["network", "denied"] {
            let found: Vec<LedgerEntry> =
                client.list(&["ledger"], &[("of", id), ("kind", kind)], "events", u32::MAX)?;
            events.extend(found.into_iter().map(|entry| entry.event));
        }
        if !is_build_id(id) {
            let mut own = client.get::<Work>(&[collection_of(id), id], &[])?.policy.network.brokers;
            own.retain(|broker| !brokers.contains(broker));
            brokers.extend(own);
        }
    }
    let uses = uses_of(&events, sets);
    if uses.values().any(|was_refused| *was_refused) {
        note("the code chose the refused hosts; remove any that it should not reach");
    }
    if json {
        return print_json(&json!({ "allow": Vec::from_iter(uses.keys()), "brokers": brokers }));
    }
    let mut text = "version = 1\nallow = [\n".to_owned();
    for (rule, &was_refused) in &uses {
        let how = if was_refused { "refused" } else { "used" };
        writeln!(text, "    \"{rule}\", # {how}")?;
    }
    text += "]";
    for broker in &brokers {
        write!(text, "\n\n[[broker]]\n{}", toml::to_string(broker)?.trim_end())?;
    }
    text.lines().try_for_each(print_line)
}

/// Returns the rules that would allow each connection, and whether any was refused. A host that is in
/// a set gives the set, since the hosts that would be refused next are most likely in it too.
fn uses_of(events: &[Event], sets: &RuleSets) -> BTreeMap<String, bool> {
    let mut uses = BTreeMap::<String, bool>::new();
    for event in events {
        let Some(host) = event.host.as_ref().or(event.address.as_ref()) else { continue };
        let is_refused = event.verdict == Some(Verdict::Denied);
        let may_be_allowed = event.denial.as_ref().is_none_or(|denial| denial.allow_with.is_some());
        let port = event.port.or(is_refused.then_some(443));
        // Parsing keeps out whatever else a guest has sent as a name.
        let rule = port.and_then(|port| Rule::text_for(host, port).parse::<Rule>().ok());
        let Some(rule) = rule.filter(|_| may_be_allowed && !host.contains(['*', '@', '/'])) else {
            continue;
        };
        let set = sets.0.iter().find(|(_, rules)| !rule.narrowed_to(rules).is_empty());
        *uses.entry(set.map_or(rule.to_string(), |(name, _)| format!("@{name}"))).or_default() |=
            is_refused;
    }
    uses
}
