//! The markup. All that comes from a task goes through [`shown`].

use std::collections::BTreeMap;

use bytesize::ByteSize;
use hotcell_evidence::{Event, Kind, PathClass, Verdict};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::text::shown;
use super::{Excerpt, Facts, findings, processes};
use crate::commands::evidence::{command_line, describe};
use crate::commands::summary::describe_outcome;
use crate::terminal::{count, word};

const MAX_ROWS: usize = 1000;
const MAX_DETAILS: usize = 20;
const MAX_INDENT: usize = 24;

pub fn render(facts: &Facts) -> Markup {
    let (task, findings) = (&facts.task, findings::of(facts));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Hotcell task " (task.task) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { "Task " code { (task.task) } }
                pre { (shown(&command_line(&task.run.argv))) }
                section #verdict.attention[!findings.is_empty()] {
                    h2 {
                        @if findings.is_empty() { "Nothing stands out" } @else { "Review this: " (count(findings.len(), "finding")) }
                        small { (describe_outcome(&task.run)) ", " (count(task.changes.as_ref().map_or(0, Vec::len), "change")) }
                    }
                    dl {
                        @for finding in &findings {
                            dt { (finding.title) }
                            dd {
                                @for detail in finding.details.iter().take(MAX_DETAILS) { div { (shown(detail)) } }
                                (more(finding.details.len(), MAX_DETAILS))
                            }
                        }
                    }
                }
                section #network { h2 { "Network" } (network(&facts.events)) }
                section #processes { h2 { "Processes" } (process_tree(facts)) }
                section #diff { h2 { "Diff" } (excerpt(&facts.patch, true)) }
                section #timeline { h2 { "Timeline" } (timeline(facts)) }
                section #output {
                    @for (name, stream) in ["Stdout", "Stderr"].iter().zip(&facts.output) { h2 { (name) } (excerpt(stream, false)) }
                }
                section #facts { h2 { "What ran" } (summary(facts)) }
            }
        }
    }
}

fn more(total: usize, limit: usize) -> Markup {
    html! { @if total > limit { p.dim { "and " (total - limit) " more in the ledger" } } }
}

fn summary(Facts { task, signer, .. }: &Facts) -> Markup {
    let list = |items: Vec<String>| if items.is_empty() { "none".into() } else { items.join(", ") };
    let rows = [
        ("Time", format!("{}, for {:.0} ms", task.run.created_at, task.timings_ms.total)),
        (
            "Boundary",
            format!(
                "{}{}",
                task.profile,
                if task.emulated {
                    ", in an emulated host, which is no security boundary"
                } else {
                    ""
                }
            ),
        ),
        ("Routing", task.routing.reasons.join("; ")),
        (
            "Template",
            format!(
                "{} {}",
                task.template,
                task.template_digest.map(|digest| digest.to_string()).unwrap_or_default()
            ),
        ),
        ("Base", task.base.to_string()),
        (
            "Result",
            list(
                task.result
                    .iter()
                    .map(|tree| {
                        format!(
                            "{tree}{}",
                            if task.diff_verified == Some(true) {
                                ", confirmed by a clean VM"
                            } else {
                                ""
                            }
                        )
                    })
                    .collect(),
            ),
        ),
        ("Trust", word(task.policy.trust)),
        (
            "Network rules",
            list(task.policy.network.allow.iter().map(ToString::to_string).collect()),
        ),
        ("Secrets", list(task.policy.secrets.clone())),
        ("Caches", list(task.policy.caches.clone())),
        (
            "Artifacts",
            list(
                task.artifacts
                    .iter()
                    .take(MAX_DETAILS)
                    .map(|file| file.path.path.clone())
                    .collect(),
            ),
        ),
        (
            "Ledger",
            list(
                task.ledger
                    .iter()
                    .map(|head| format!("{}, {}", head.head, count(head.events, "event")))
                    .collect(),
            ),
        ),
        (
            "Receipt",
            signer.as_ref().map_or("does not verify".into(), |key| {
                format!("holds for this ledger, signed by {key}")
            }),
        ),
    ];
    html! { dl { @for (name, value) in rows { dt { (name) } dd { (shown(&value)) } } } }
}

#[derive(Default)]
struct Traffic {
    lookups: u64,
    connections: u64,
    sent: u64,
    received: u64,
    reason: String,
}

fn network(events: &[Event]) -> Markup {
    // What was denied sorts first.
    let mut rows = BTreeMap::<_, Traffic>::new();
    for event in events.iter().filter(|event| event.kind != Kind::Secret) {
        let Some(host) = event.host.as_ref().or(event.address.as_ref()) else { continue };
        let verdict = word(event.verdict.unwrap_or(Verdict::Allowed));
        let row = rows.entry((event.denial.is_none(), host, verdict, event.port)).or_default();
        row.lookups += u64::from(event.action == "lookup");
        row.connections += u64::from(event.action != "lookup" && event.action != "close");
        row.sent = row.sent.saturating_add(event.sent.unwrap_or(0));
        row.received = row.received.saturating_add(event.received.unwrap_or(0));
        let reason = event
            .denial
            .as_ref()
            .map(|denial| &denial.rule)
            .or(event.rule.as_ref())
            .or(event.detail.as_ref());
        reason.inspect(|reason| row.reason.clone_from(reason));
    }
    html! {
        @if rows.is_empty() { p.dim { "No lookup and no connection." } } @else {
            table {
                tr { th { "Host" } th { "Port" } th { "Verdict" } th { "Rule" } th.number { "Times" } th.number { "Sent" } th.number { "Received" } }
                @for ((is_allowed, host, verdict, port), row) in rows.iter().take(MAX_ROWS) {
                    tr.bad[!is_allowed] {
                        td.text { (shown(host)) }
                        td { (port.map_or("lookup".into(), |port| port.to_string())) }
                        td { (verdict) }
                        td.text { (shown(&row.reason)) }
                        td.number { (row.lookups + row.connections) }
                        @for bytes in [row.sent, row.received] { td.number { @if bytes > 0 { (ByteSize(bytes).to_string()) } } }
                    }
                }
            }
            (more(rows.len(), MAX_ROWS))
        }
    }
}

/// Since the task was accepted. A guest's clock may say anything.
fn seconds(facts: &Facts, event: &Event) -> f64 {
    let [start, at] =
        [&facts.task.run.created_at, &event.at].map(|time| humantime::parse_rfc3339(time).ok());
    at.zip(start)
        .and_then(|(at, start)| at.duration_since(start).ok())
        .unwrap_or_default()
        .as_secs_f64()
}

fn process_tree(facts: &Facts) -> Markup {
    let (tree, whole) =
        (processes::tree(&facts.events), facts.task.timings_ms.total.max(1.0) / 1000.0);
    let percent = |event: &Event| (100.0 * seconds(facts, event) / whole).min(99.5);
    html! {
        table {
            tr { th { "Command" } th.number { "Pid" } th.number { "Uid" } th { "End" } th.span { "Over " (format!("{whole:.1}")) " s" } }
            @for process in tree.iter().take(MAX_ROWS) {
                @let (from, to) = (percent(process.start), process.end.map_or(100.0, percent));
                tr.bad[process.outlived] {
                    td.text style=(format!("padding-left: {}em", process.depth.min(MAX_INDENT))) title=[process.start.program.as_deref().map(shown)] {
                        code { (shown(&command_line(process.start.argv.as_deref().unwrap_or_default()))) }
                    }
                    td.number { (process.start.pid.unwrap_or(0)) }
                    td.number { (process.start.uid.unwrap_or(0)) }
                    td {
                        @if process.outlived { "outlived" }
                        @else if let Some(end) = process.end { (end.status.map_or("replaced".into(), |status| format!("exit {status}"))) }
                    }
                    td { div.bar style=(format!("margin-left: {from:.1}%; width: {:.1}%", (to - from).max(0.5))) {} }
                }
            }
        }
        (more(tree.len(), MAX_ROWS))
    }
}

fn timeline(facts: &Facts) -> Markup {
    let is_routine = |event: &&Event| {
        event.dropped.is_none()
            && (event.kind == Kind::Read
                || event.class == Some(PathClass::Cache)
                || ["table", "exit"].contains(&event.action.as_str()))
    };
    let is_grave = |event: &Event| {
        matches!(event.kind, Kind::Denied | Kind::Secret)
            || event.class == Some(PathClass::Credential)
    };
    let (routine, mut rows): (Vec<_>, Vec<_>) = facts.events.iter().partition(is_routine);
    let total = rows.len();
    // A flood of harmless events must not push the grave ones off the page.
    rows.sort_by_key(|event| !is_grave(event));
    rows.truncate(MAX_ROWS);
    rows.sort_by_key(|event| (&event.at, event.seq));
    html! {
        table {
            tr { th.number { "Seconds" } th { "Seen by" } th { "Kind" } th { "What" } }
            @for event in rows {
                tr.bad[is_grave(event)] {
                    td.number { (format!("{:.2}", seconds(facts, event))) }
                    td { (word(event.source)) }
                    td { (word(event.kind)) }
                    td.text { (shown(&describe(event))) }
                }
            }
        }
        (more(total, MAX_ROWS))
        p.dim { "Left out: " (count(routine.len(), "event")) " for reads, exits, cache writes and the mount table." }
    }
}

fn excerpt(Excerpt { text, is_cut }: &Excerpt, is_patch: bool) -> Markup {
    let class = |line: &str| match line.bytes().next().filter(|_| is_patch) {
        Some(b'd') if line.starts_with("diff ") => "file",
        Some(b'+') => "added",
        Some(b'-') => "removed",
        Some(b'@') => "dim",
        _ => "",
    };
    html! {
        @if text.is_empty() && !is_cut { p.dim { "Nothing." } } @else {
            pre { @for line in shown(text).split_inclusive('\n') { span class=(class(line)) { (line) } } }
        }
        @if *is_cut { p.bad { "This is only the start. " code { @if is_patch { "hotcell diff" } @else { "hotcell logs" } } " has the rest." } }
    }
}
