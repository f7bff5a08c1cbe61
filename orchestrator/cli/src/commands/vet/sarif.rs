//! The verdict as a SARIF 2.1.0 log. A finding is about behaviour, so its place is a line of the ledger.

use hotcell_api::{Finding, Severity, Task, VetResult, VetVerdict};
use hotcell_findings::rules;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::markdown::code;
use crate::commands::findings::command_of;

pub fn log(task: &Task, vet: &VetResult, ledger_name: Option<&str>) -> Value {
    let unsafe_in_uri = &const { NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_') };
    let ledger =
        utf8_percent_encode(ledger_name.unwrap_or("ledger.jsonl"), unsafe_in_uri).to_string();
    let rules = rules::ALL.iter().map(|rule| {
        let score = if rule.severity == Severity::High { "8.0" } else { "5.0" };
        json!({
            "id": rule.id,
            "shortDescription": { "text": rule.title },
            "fullDescription": { "text": rule.description },
            "help": { "text": rule.description },
            "defaultConfiguration": { "level": level(rule.severity) },
            "properties": { "tags": ["security"], "security-severity": score },
        })
    });
    let findings = vet.new.findings.iter().chain(&vet.accepted);
    let errors = vet
        .error
        .iter()
        .map(|error| json!({ "level": "error", "message": { "text": text(error) } }));
    json!({
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": { "name": "Hotcell", "version": env!("CARGO_PKG_VERSION"), "rules": Vec::from_iter(rules) } },
            "invocations": [{
                "executionSuccessful": vet.verdict != VetVerdict::Error,
                "toolExecutionNotifications": Vec::from_iter(errors),
            }],
            "results": Vec::from_iter(findings.map(|finding| result(finding, &ledger))),
            "properties": { "task": task.task, "verdict": vet.verdict, "unlisted": vet.new.unlisted },
        }],
    })
}

fn result(finding: &Finding, ledger: &str) -> Value {
    let detail = finding.detail.iter().map(|detail| format!(": {}", text(detail)));
    let processes = finding.processes.iter().enumerate().map(|(depth, process)| {
        format!(", {} {}", if depth == 0 { "by" } else { "under" }, text(&command_of(process)))
    });
    let message = format!(
        "{}: {}{}",
        finding.title,
        text(&finding.subject),
        String::from_iter(detail.chain(processes))
    );
    let location = |line: &u64| json!({ "physicalLocation": { "artifactLocation": { "uri": ledger }, "region": { "startLine": line } } });
    let mut result = json!({
        "ruleId": finding.rule,
        "level": level(finding.severity),
        "message": { "text": message },
        "locations": [location(finding.lines.first().unwrap_or(&1))],
        "relatedLocations": Vec::from_iter(finding.lines.iter().skip(1).map(location)),
        "partialFingerprints": { "hotcellFinding/v1": finding.id },
    });
    if let Some(reason) = &finding.accepted_because {
        result["suppressions"] = json!([{ "kind": "external", "justification": reason }]);
    }
    result
}

fn level(severity: Severity) -> &'static str {
    match severity {
        Severity::High => "error",
        Severity::Medium => "warning",
    }
}

/// In a message, brackets make links and braces make placeholders. Some viewers render Markdown too.
fn text(of_stranger: &str) -> String {
    let escaped = code(of_stranger).replace('\\', r"\\").replace('[', r"\[").replace(']', r"\]");
    escaped.replace('{', "{{").replace('}', "}}")
}
