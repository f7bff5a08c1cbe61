//! Gathers findings, merges repeats, and gives each its id.

use std::collections::BTreeMap;

use hotcell_api::Finding;
use hotcell_evidence::Event;

use crate::paths::{file_name, is_temporary};
use crate::processes::{Index, Processes};
use crate::rules::{self, CREDENTIAL_LOOKUP, INCOMPLETE, Rule};

/// Far more than an honest run has. Past it, the rule's findings are unknown, and that is a finding.
const MAX_OF_A_RULE: usize = 2000;
const MAX_LINES: usize = 10;
const MAX_TEXT_BYTES: usize = 500;
/// 80 bits, so that nobody can craft a finding that has the id of an accepted one.
const ID_DIGITS: usize = 20;

pub struct Collector<'a> {
    processes: &'a Processes,
    /// By the rule's position, and then by subject and actor.
    found: Vec<BTreeMap<(String, String), Entry>>,
}

#[derive(Default)]
struct Entry {
    subject: String,
    detail: Option<String>,
    process: Option<Index>,
    lines: Vec<u64>,
}

/// One sighting of a finding.
#[derive(Default)]
pub struct Sighting<'a> {
    pub subject: &'a str,
    pub detail: Option<&'a str>,
    pub process: Option<Index>,
    /// The process is only a guess, so it must not change the finding's id.
    pub is_guess: bool,
    pub line: Option<u64>,
}

impl<'a> Collector<'a> {
    pub fn new(processes: &'a Processes) -> Self {
        Self { processes, found: rules::ALL.iter().map(|_| BTreeMap::new()).collect() }
    }

    /// Adds what an event shows, with the process that caused it.
    pub fn add_event(&mut self, rule: &Rule, subject: &str, detail: Option<&str>, event: &Event) {
        let is_guess = event.pid.is_none() && (event.host.is_some() || event.address.is_some());
        let process =
            if is_guess { self.processes.behind(event) } else { self.processes.of(event) };
        self.add(rule, Sighting { subject, detail, process, is_guess, line: Some(event.seq) });
    }

    /// Adds what the start of a program shows.
    pub fn add_start(&mut self, rule: &Rule, subject: &str, detail: Option<&str>, index: Index) {
        let line = Some(self.processes.all[index].line);
        self.add(rule, Sighting { subject, detail, process: Some(index), is_guess: false, line });
    }

    pub fn add(&mut self, rule: &Rule, sighting: Sighting<'_>) {
        let Sighting { subject, detail, process, is_guess, line } = sighting;
        let actor = process.filter(|_| !is_guess).map(|it| self.actor(it)).unwrap_or_default();
        // The directories in a temporary path have other names in every run.
        let key = (cut(if is_temporary(subject) { file_name(subject) } else { subject }), actor);
        let Some(found) = rules::position(rule.id).map(|it| &mut self.found[it]) else { return };
        if found.len() == MAX_OF_A_RULE && !found.contains_key(&key) {
            let subject = &format!("more than {MAX_OF_A_RULE} findings of {}", rule.id);
            return if rule != INCOMPLETE {
                self.add(INCOMPLETE, Sighting { subject, line, ..Sighting::default() });
            };
        }
        let entry =
            found.entry(key).or_insert_with(|| Entry { subject: cut(subject), ..Entry::default() });
        entry.detail = entry.detail.take().or(detail.map(cut));
        entry.process = entry.process.or(process);
        entry
            .lines
            .extend(line.filter(|it| entry.lines.len() < MAX_LINES && !entry.lines.contains(it)));
    }

    /// Names a process so that the same one has the same name in another run. Git gets its command and
    /// first operand too, or one harmless `git config` in the base would excuse every other.
    fn actor(&self, index: Index) -> String {
        let process = &self.processes.all[index];
        let operands = process.operands().take(if process.is_git() { 2 } else { 0 });
        cut(&Vec::from_iter([process.tool()].into_iter().chain(operands)).join(" "))
    }

    pub fn finish(self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (rule, found) in rules::ALL.iter().zip(&self.found) {
            for (key @ (subject, actor), entry) in found {
                // The diff and the last look at the drives repeat a write, without its process.
                let mut same = found.range((subject.clone(), String::new())..).skip(1).take(1);
                let is_repeat = actor.is_empty() && same.any(|(it, _)| it.0 == *subject);
                // To read or write a file, a program looks it up first.
                let is_implied = *rule == CREDENTIAL_LOOKUP
                    && self.found.iter().filter(|it| it.contains_key(key)).count() > 1;
                if !is_repeat && !is_implied {
                    findings.push(self.finding(rule, [subject, actor], entry));
                }
            }
        }
        findings
    }

    fn finding(&self, rule: &Rule, key: [&String; 2], entry: &Entry) -> Finding {
        let hash = blake3::hash([rule.id, key[0], key[1]].join("\0").as_bytes());
        Finding {
            id: hash.to_hex()[..ID_DIGITS].into(),
            rule: rule.id.into(),
            severity: rule.severity,
            title: rule.title.into(),
            subject: entry.subject.clone(),
            detail: entry.detail.clone(),
            processes: entry.process.map(|it| self.processes.describe(it)).unwrap_or_default(),
            lines: entry.lines.clone(),
            accepted_because: None,
        }
    }
}

/// A text that is cut keeps a digest of the whole, so that two long ones stay apart.
fn cut(text: &str) -> String {
    match text.len() {
        ..=MAX_TEXT_BYTES => text.into(),
        _ => {
            let (start, hash) =
                (text.floor_char_boundary(MAX_TEXT_BYTES), blake3::hash(text.as_bytes()));
            format!("{}… ({})", &text[..start], &hash.to_hex()[..ID_DIGITS])
        }
    }
}
