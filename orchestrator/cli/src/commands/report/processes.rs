//! The tree of the programs that a task started.

use std::collections::HashMap;

use hotcell_evidence::{Event, Kind};

pub struct Process<'a> {
    pub start: &'a Event,
    /// Its exit, or the start of the program that took its place.
    pub end: Option<&'a Event>,
    pub outlived: bool,
    pub depth: usize,
}

/// Each comes before its children.
pub fn tree(events: &[Event]) -> Vec<Process<'_>> {
    let (mut all, mut children) = (Vec::<Option<Process<'_>>>::new(), HashMap::<_, Vec<_>>::new());
    // The newest program of each pid, and whether it still runs.
    let mut newest = HashMap::<Option<u32>, (usize, bool)>::new();
    for event in events
        .iter()
        .filter(|event| matches!(event.kind, Kind::Exec | Kind::Exit) && event.pid.is_some())
    {
        let running = newest.get(&event.pid).filter(|(_, runs)| *runs).map(|(index, _)| *index);
        if let Some(process) = running.and_then(|index| all[index].as_mut()) {
            process.outlived |= event.action == "outlive";
            process.end = Some(event).filter(|event| event.action != "outlive");
        }
        if event.kind == Kind::Exec {
            let parent = running.or_else(|| Some(newest.get(&event.parent)?.0));
            let depth =
                parent.and_then(|index| all[index].as_ref()).map_or(0, |parent| parent.depth + 1);
            children.entry(parent).or_default().push(all.len());
            newest.insert(event.pid, (all.len(), true));
            all.push(Some(Process { start: event, end: None, outlived: false, depth }));
        } else if event.action == "exit" {
            newest.entry(event.pid).and_modify(|(_, runs)| *runs = false);
        }
    }
    let (mut ordered, mut pending) = (Vec::new(), vec![None]);
    while let Some(next) = pending.pop() {
        ordered.extend(next.and_then(|index: usize| all[index].take()));
        pending.extend(children.remove(&next).into_iter().flatten().rev().map(Some));
    }
    ordered
}
