//! Findings as lines for a terminal or a CI job's log.

use hotcell_api::{Finding, FindingList, FindingProcess};
use hotcell_protocol::escape;
use hotcell_report::{command_line, sanitise};

use crate::terminal::{count, defuse, word};

const MAX_COMMAND_CHARACTERS: usize = 160;

/// Makes a guest's text one line, without credentials, on which neither a terminal nor a CI runner acts.
/// It must not start a line, where a runner would take `::` for a command.
pub fn inert(text: &str) -> String {
    defuse(&escape(sanitise(text).as_bytes()))
}

pub fn command_of(process: &FindingProcess) -> String {
    let line = sanitise(&command_line(&process.argv));
    let end = line.char_indices().nth(MAX_COMMAND_CHARACTERS);
    end.map_or(line.clone(), |(end, _)| format!("{}…", &line[..end]))
}

pub fn place_of(finding: &Finding) -> String {
    let lines = Vec::from_iter(finding.lines.iter().map(u64::to_string)).join(", ");
    format!("id {}{}{lines}", finding.id, if lines.is_empty() { "" } else { ", in the ledger at " })
}

pub fn as_lines(list: &FindingList) -> Vec<String> {
    let mut lines = Vec::new();
    for finding in &list.findings {
        let Finding { rule, severity, title, subject, .. } = finding;
        lines.push(format!("{}: {title}: {} [{rule}]", word(severity), inert(subject)));
        lines.extend(finding.detail.iter().map(|detail| format!("    ({})", inert(detail))));
        for (depth, process) in finding.processes.iter().enumerate() {
            let relation = if depth == 0 { "by" } else { "under" };
            lines.push(format!("    {relation} {}", inert(&command_of(process))));
        }
        lines.push(format!("    {}", place_of(finding)));
    }
    lines.extend(
        (list.unlisted > 0)
            .then(|| format!("and {} of these rules", count(list.unlisted, "more finding"))),
    );
    lines.extend(list.blind_spots.iter().cloned());
    lines
}
