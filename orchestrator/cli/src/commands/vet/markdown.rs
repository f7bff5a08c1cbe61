//! The verdict as a comment for a pull request. A stranger's text is only ever in a code span, where no
//! link, image, mention or HTML works.

use std::fmt::Write;

use hotcell_api::{Finding, Task, VetResult};
use hotcell_report::describe_verdict;

use crate::commands::findings::{command_of, inert, place_of};
use crate::terminal::{count, word};

/// GitHub refuses a comment of more than 65,536 characters.
const MAX_FINDINGS_BYTES: usize = 40_000;
const MAX_LIST_BYTES: usize = 8_000;

pub fn code(text: &str) -> String {
    format!("` {} `", inert(text).replace('`', r"\x60"))
}

pub fn comment(task: &Task, vet: &VetResult) -> String {
    let mut parts = vec![format!("## Hotcell: {}", describe_verdict(vet))];
    parts.extend(vet.error.as_deref().map(code));
    parts.push(list(vet.new.findings.iter().map(finding), MAX_FINDINGS_BYTES));
    parts.extend(
        (vet.new.unlisted > 0)
            .then(|| format!("And {} of these rules.", count(vet.new.unlisted, "more finding"))),
    );
    let packages = vet
        .new_packages
        .iter()
        .map(|it| format!("- {}\n", code(&format!("{} {}", it.name, it.version))));
    parts.push(folded("New packages", list(packages, MAX_LIST_BYTES)));
    parts.push(folded(
        "Accepted by the policy",
        list(vet.accepted.iter().map(finding), MAX_LIST_BYTES),
    ));
    parts.extend(vet.new.blind_spots.iter().cloned());
    let commit = |revision: Option<&hotcell_api::Revision>| {
        revision.and_then(|it| it.commit.as_deref().map(code))
    };
    let facts = [
        Some(format!("Task {}", code(&task.task))),
        commit(task.revision.as_ref()).map(|commit| format!("commit {commit}")),
        vet.base
            .as_ref()
            .and_then(|base| commit(base.revision.as_ref()))
            .map(|it| format!("base {it}")),
    ];
    parts.push(
        Vec::from_iter(facts.into_iter().flatten().chain(super::remarks(task, vet))).join("; ")
            + ".",
    );
    parts.retain(|part| !part.is_empty());
    Vec::from_iter(parts.iter().map(|part| part.trim_end())).join("\n\n") + "\n"
}

fn finding(finding: &Finding) -> String {
    let Finding { rule, severity, title, subject, .. } = finding;
    let mut text = format!("- **{title}** ({}, `{rule}`): {}\n", word(severity), code(subject));
    // Writing to a String cannot fail.
    for detail in finding.detail.iter().chain(&finding.accepted_because) {
        let _ = writeln!(text, "  - {}", code(detail));
    }
    let commands = Vec::from_iter(finding.processes.iter().map(|it| code(&command_of(it))));
    if !commands.is_empty() {
        let _ = writeln!(text, "  - by {}", commands.join(" under "));
    }
    text + &format!("  - {}\n", place_of(finding))
}

fn list(mut items: impl Iterator<Item = String>, max_bytes: usize) -> String {
    let mut text = String::new();
    while let Some(item) = items.next() {
        if text.len() + item.len() > max_bytes {
            return text + &format!("- and {} more, which the report has\n", 1 + items.count());
        }
        text += &item;
    }
    text
}

fn folded(title: &str, content: String) -> String {
    match content.is_empty() {
        true => content,
        false => format!("<details><summary>{title}</summary>\n\n{content}\n</details>"),
    }
}
