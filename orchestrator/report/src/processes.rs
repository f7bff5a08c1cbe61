//! The tree of the programs that a task started.

use std::collections::HashMap;

use hotcell_evidence::{Event, Kind};
use maud::{Markup, html};

use crate::page::more;
use crate::rows::MAX_ROWS;
use crate::{Facts, command_line, sanitise};

const MAX_INDENT: usize = 24;

pub struct Process {
    pub start: Event,
    /// The process's exit, the exec that replaced this program, or the end of the command that it
    /// outlived.
    pub end: Option<Event>,
    pub outlived: bool,
    pub depth: usize,
}

#[derive(Default)]
pub struct Tree {
    /// The first `MAX_ROWS` programs.
    kept: Vec<Process>,
    children: HashMap<Option<usize>, Vec<usize>>,
    /// For each pid, the index of its latest program and whether that is still running.
    newest: HashMap<Option<u32>, (usize, bool)>,
    pub total: usize,
}

impl Tree {
    pub fn record(&mut self, event: &Event) {
        if !matches!(event.kind, Kind::Exec | Kind::Exit) || event.pid.is_none() {
            return;
        }
        let running =
            self.newest.get(&event.pid).filter(|(_, runs)| *runs).map(|(index, _)| *index);
        if let Some(process) = running.map(|index| &mut self.kept[index]) {
            process.outlived |= event.action == "outlive";
            process.end = Some(event.clone());
        }
        if event.kind == Kind::Exec {
            self.start(event, running);
        } else if event.action == "exit" {
            self.newest.entry(event.pid).and_modify(|(_, runs)| *runs = false);
        }
    }

    fn start(&mut self, event: &Event, replaced: Option<usize>) {
        self.total += 1;
        if self.kept.len() == MAX_ROWS {
            self.newest.remove(&event.pid);
            return;
        }
        let parent = replaced.or_else(|| Some(self.newest.get(&event.parent)?.0));
        let depth = parent.map_or(0, |index| self.kept[index].depth + 1);
        self.children.entry(parent).or_default().push(self.kept.len());
        self.newest.insert(event.pid, (self.kept.len(), true));
        self.kept.push(Process { start: event.clone(), end: None, outlived: false, depth });
    }

    /// Returns the programs depth first, each before its children.
    pub fn ordered(&self) -> Vec<&Process> {
        let (mut ordered, mut pending) = (Vec::new(), vec![None]);
        while let Some(next) = pending.pop() {
            ordered.extend(next.map(|index: usize| &self.kept[index]));
            pending.extend(self.children.get(&next).into_iter().flatten().rev().copied().map(Some));
        }
        ordered
    }

    /// A program whose end is unknown gets only a mark at its start.
    pub fn table(&self, facts: &Facts) -> Markup {
        let whole = facts.seconds.max(0.001);
        let percent = |event: &Event| (100.0 * facts.seconds_until(event) / whole).min(99.5);
        html! {
            @if self.kept.is_empty() { p.dim { "None was recorded." } } @else {
                table {
                    thead { tr { th { "Command" } th.number { "Pid" } th.number { "Uid" } th { "End" } th.span { "Over " (format!("{whole:.1}")) " s" } } }
                    @for Process { start, end, outlived, depth } in self.ordered() {
                        @let (from, to) = (percent(start), percent(end.as_ref().unwrap_or(start)));
                        @let command = html! { code { (sanitise(&command_line(start.argv.as_deref().unwrap_or_default()))) } };
                        tr.bad[*outlived] {
                            td.text title=[start.program.as_deref().map(sanitise)] {
                                ((0..*depth.min(&MAX_INDENT)).fold(command, |inner, _| html! { div.child { (inner) } }))
                            }
                            td.number data-name="pid" { (start.pid.unwrap_or(0)) }
                            td.number data-name="uid" { (start.uid.unwrap_or(0)) }
                            td {
                                @if *outlived { "outlived" }
                                @else if let Some(end) = end { (end.status.map_or("replaced".into(), |status| format!("exit {status}"))) }
                            }
                            td.span { svg.lifetime { rect x=(format!("{from:.1}%")) width=(format!("{:.1}%", (to - from).max(0.5))) height="100%" rx="2" {} } }
                        }
                    }
                }
                (more(self.total, MAX_ROWS))
            }
        }
    }
}
