//! Renders the page. All text that comes from a task goes through [`sanitise`].

use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytesize::ByteSize;
use hotcell_api::{Task, word};
use hotcell_evidence::Event;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};

use crate::Facts;
use crate::excerpt::Excerpt;
use crate::findings::Finding;
use crate::network::Destination;
use crate::rows::MAX_ROWS;
use crate::text::sanitise;
use crate::timeline::is_serious;
use crate::words::{command_line, count, describe_event, describe_outcome};

pub const STYLE: &str = include_str!("style.css");
const MAX_DETAILS: usize = 20;
const MAX_INDENT: usize = 24;

/// Returns the hash of the page's only style sheet, as a source for a content security policy.
pub fn style_source() -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(digest(&SHA256, STYLE.as_bytes())))
}

/// Writes the page one section at a time, because escaping can multiply a section's size.
pub fn write(facts: &Facts, findings: &[Finding], page: &mut impl Write) -> io::Result<()> {
    let mut put = |markup: Markup| page.write_all(markup.0.as_bytes());
    put(
        html! { (DOCTYPE) (PreEscaped("<html lang=\"en\">")) (head(&facts.task)) (PreEscaped("<body>")) },
    )?;
    put(verdict(&facts.task, findings))?;
    for (id, title, content) in [
        ("network", "Network", network as fn(&Facts) -> Markup),
        ("processes", "Processes", process_tree),
        ("diff", "Diff", |facts| excerpt(&facts.patch, true)),
        ("timeline", "Timeline", timeline),
        ("output", "Stdout", output),
        ("facts", "What ran", summary),
    ] {
        put(PreEscaped(format!("<section id=\"{id}\"><h2>{title}</h2>")))?;
        put(content(facts))?;
        put(PreEscaped("</section>".into()))?;
    }
    put(PreEscaped("</body></html>".into()))
}

fn head(task: &Task) -> Markup {
    html! {
        head {
            meta charset="utf-8";
            meta http-equiv="Content-Security-Policy" content={ "default-src 'none'; style-src " (style_source()) "; base-uri 'none'; form-action 'none'" };
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { "Hotcell task " (task.task) }
            style { (PreEscaped(STYLE)) }
        }
    }
}

fn verdict(task: &Task, findings: &[Finding]) -> Markup {
    html! {
        h1 { "Task " code { (task.task) } }
        pre { (sanitise(&command_line(&task.run.argv))) }
        section #verdict.attention[!findings.is_empty()] {
            h2 {
                @if findings.is_empty() { "Nothing stands out" } @else { "Review this: " (count(findings.len(), "finding")) }
                small { (describe_outcome(&task.run)) ", " (count(task.changes.as_ref().map_or(0, Vec::len), "change")) }
            }
            dl {
                @for finding in findings {
                    dt { (finding.title) }
                    dd {
                        @for detail in finding.details.iter().take(MAX_DETAILS) { div { (sanitise(detail)) } }
                        @if finding.is_truncated { (more_uncounted()) } @else { (more(finding.details.len(), MAX_DETAILS)) }
                    }
                }
            }
        }
    }
}

fn output(Facts { output: [stdout, stderr], .. }: &Facts) -> Markup {
    html! { (excerpt(stdout, false)) h2 { "Stderr" } (excerpt(stderr, false)) }
}

fn more(total: usize, limit: usize) -> Markup {
    html! { @if total > limit { p.dim { "and " (total - limit) " more in the ledger" } } }
}

fn more_uncounted() -> Markup {
    html! { p.dim { "and more in the ledger" } }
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
    html! { dl { @for (name, value) in rows { dt { (name) } dd { (sanitise(&value)) } } } }
}

fn network(facts: &Facts) -> Markup {
    let rows = &facts.events.network.0;
    html! {
        @if rows.kept.is_empty() { p.dim { "No lookup and no connection." } } @else {
            table {
                tr { th { "Host" } th { "Port" } th { "Verdict" } th { "Rule" } th.number { "Times" } th.number { "Sent" } th.number { "Received" } }
                @for (Destination { is_allowed, host, verdict, port }, row) in &rows.kept {
                    tr.bad[!is_allowed] {
                        td.text { (sanitise(host)) }
                        td { (port.map_or("lookup".into(), |port| port.to_string())) }
                        td { (verdict) }
                        td.text { (sanitise(&row.reason)) }
                        td.number { (row.lookups + row.connections) }
                        @for bytes in [row.sent, row.received] { td.number { @if bytes > 0 { (ByteSize(bytes).to_string()) } } }
                    }
                }
            }
            @if rows.is_truncated { (more_uncounted()) }
        }
    }
}

/// Returns the event's time since the task was accepted. A guest's clock is untrusted, so an
/// earlier or invalid time counts as zero.
fn seconds(facts: &Facts, event: &Event) -> f64 {
    let [start, at] =
        [&facts.task.run.created_at, &event.at].map(|time| humantime::parse_rfc3339(time).ok());
    at.zip(start)
        .and_then(|(at, start)| at.duration_since(start).ok())
        .unwrap_or_default()
        .as_secs_f64()
}

fn indented(depth: usize, content: Markup) -> Markup {
    (0..depth.min(MAX_INDENT)).fold(content, |inner, _| html! { div.child { (inner) } })
}

fn process_tree(facts: &Facts) -> Markup {
    let (tree, whole) = (&facts.events.processes, facts.task.timings_ms.total.max(1.0) / 1000.0);
    let percent = |event: &Event| (100.0 * seconds(facts, event) / whole).min(99.5);
    html! {
        table {
            tr { th { "Command" } th.number { "Pid" } th.number { "Uid" } th { "End" } th.span { "Over " (format!("{whole:.1}")) " s" } }
            @for process in tree.ordered() {
                @let (from, to) = (percent(&process.start), process.end.as_ref().map_or(100.0, percent));
                tr.bad[process.outlived] {
                    td.text title=[process.start.program.as_deref().map(sanitise)] {
                        (indented(process.depth, html! { code { (sanitise(&command_line(process.start.argv.as_deref().unwrap_or_default()))) } }))
                    }
                    td.number { (process.start.pid.unwrap_or(0)) }
                    td.number { (process.start.uid.unwrap_or(0)) }
                    td {
                        @if process.outlived { "outlived" }
                        @else if let Some(end) = &process.end { (end.status.map_or("replaced".into(), |status| format!("exit {status}"))) }
                    }
                    td { svg.lifetime { rect x=(format!("{from:.1}%")) width=(format!("{:.1}%", (to - from).max(0.5))) height="100%" rx="2" {} } }
                }
            }
        }
        (more(tree.total, MAX_ROWS))
    }
}

fn timeline(facts: &Facts) -> Markup {
    let timeline = &facts.events.timeline;
    html! {
        table {
            tr { th.number { "Seconds" } th { "Seen by" } th { "Kind" } th { "What" } }
            @for event in timeline.rows() {
                tr.bad[is_serious(event)] {
                    td.number { (format!("{:.2}", seconds(facts, event))) }
                    td { (word(event.source)) }
                    td { (word(event.kind)) }
                    td.text { (sanitise(&describe_event(event))) }
                }
            }
        }
        (more(timeline.total, MAX_ROWS))
        p.dim { "Left out: " (count(timeline.routine, "event")) " for reads, exits, cache writes and the mount table." }
    }
}

fn excerpt(Excerpt { text, is_truncated }: &Excerpt, is_patch: bool) -> Markup {
    let class = |line: &str| match line.bytes().next().filter(|_| is_patch) {
        Some(b'd') if line.starts_with("diff ") => "file",
        Some(b'+') => "added",
        Some(b'-') => "removed",
        Some(b'@') => "dim",
        _ => "",
    };
    let mut runs = Vec::<(_, String)>::new();
    for line in sanitise(text).split_inclusive('\n') {
        match runs.last_mut() {
            Some((last, lines)) if *last == class(line) => lines.push_str(line),
            _ => runs.push((class(line), line.into())),
        }
    }
    html! {
        @if text.is_empty() && !is_truncated { p.dim { "Nothing." } } @else {
            pre { @for (class, lines) in runs { span class=(class) { (lines) } } }
        }
        @if *is_truncated { p.bad { "This is only the start. " code { @if is_patch { "hotcell diff" } @else { "hotcell logs" } } " has the rest." } }
    }
}
