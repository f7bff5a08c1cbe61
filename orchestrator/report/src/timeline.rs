//! Selects the events that the timeline shows.

use hotcell_evidence::{Event, Kind, PathClass};

use crate::rows::MAX_ROWS;

#[derive(Default)]
pub struct Timeline {
    /// Serious events are kept separately, so that a flood of harmless ones cannot push them off
    /// the page.
    serious: Vec<Event>,
    harmless: Vec<Event>,
    /// The number of serious and harmless events, including those that were not kept.
    pub total: usize,
    pub routine: usize,
}

impl Timeline {
    pub fn record(&mut self, event: Event) {
        if is_routine(&event) {
            self.routine += 1;
            return;
        }
        self.total += 1;
        let kept = if is_serious(&event) { &mut self.serious } else { &mut self.harmless };
        if kept.len() < MAX_ROWS {
            kept.push(event);
        }
    }

    /// Returns the events to show, in time order.
    pub fn rows(&self) -> Vec<&Event> {
        let mut rows: Vec<_> = self.serious.iter().chain(&self.harmless).take(MAX_ROWS).collect();
        rows.sort_by_key(|event| (&event.at, event.seq));
        rows
    }
}

fn is_routine(event: &Event) -> bool {
    event.dropped.is_none()
        && (event.kind == Kind::Read
            || event.class == Some(PathClass::Cache)
            || ["table", "exit"].contains(&event.action.as_str()))
}

pub fn is_serious(event: &Event) -> bool {
    matches!(event.kind, Kind::Denied | Kind::Secret) || event.class == Some(PathClass::Credential)
}
