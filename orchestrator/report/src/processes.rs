//! The tree of the programs that a task started.

use std::collections::HashMap;

use hotcell_evidence::{Event, Kind};

use crate::rows::MAX_ROWS;

pub struct Process {
    pub start: Event,
    /// The process's exit, or the exec that replaced this program.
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
            process.end = (event.action != "outlive").then(|| event.clone());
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
}
