//! Selects the events that the timeline shows.

use std::collections::HashSet;

use hotcell_api::{FindingList, word};
use hotcell_evidence::{Event, Kind, PathClass};
use maud::{Markup, html};

use crate::page::more;
use crate::rows::MAX_ROWS;
use crate::{Facts, count, describe_event, sanitise};

#[derive(Default)]
pub struct Timeline {
    /// The lines that findings refer to.
    cited: HashSet<u64>,
    /// The cited, the other serious and the harmless events. They are kept apart, so that a flood of
    /// later ones cannot push the earlier off the page.
    kept: [Vec<Event>; 3],
    /// The number of those events, including the ones that were not kept.
    pub total: usize,
    pub routine: usize,
}

impl Timeline {
    pub fn citing(list: &FindingList) -> Self {
        let cited = list.findings.iter().flat_map(|finding| finding.lines.clone()).collect();
        Self { cited, ..Self::default() }
    }

    pub fn record(&mut self, event: Event) {
        let rank = match self.cited.contains(&event.seq) {
            true => 0,
            false if is_routine(&event) => return self.routine += 1,
            false => 2 - usize::from(self.is_serious(&event)),
        };
        self.total += 1;
        let kept = &mut self.kept[rank];
        if kept.len() < MAX_ROWS {
            kept.push(event);
        }
    }

    /// Returns the events to show, in time order.
    pub fn rows(&self) -> Vec<&Event> {
        let mut rows: Vec<_> = self.kept.iter().flatten().take(MAX_ROWS).collect();
        rows.sort_by_key(|event| (&event.at, event.seq));
        rows
    }

    pub fn is_serious(&self, event: &Event) -> bool {
        self.cited.contains(&event.seq)
            || event.kind == Kind::Denied
            || event.class == Some(PathClass::Credential)
    }

    pub fn table(&self, facts: &Facts) -> Markup {
        html! {
            table {
                thead { tr { th.number { "Line" } th.number { "Seconds" } th { "Seen by" } th { "Kind" } th { "What" } } }
                @for event in self.rows() {
                    tr.bad[self.is_serious(event)] {
                        td.number data-name="line" { (event.seq) }
                        td.number data-name="at" { (format!("{:.2}", facts.seconds_until(event))) }
                        td { (word(event.source)) }
                        td { (word(event.kind)) }
                        td.text { (sanitise(&describe_event(event))) }
                    }
                }
            }
            (more(self.total, MAX_ROWS))
            p.dim { "Left out: " (count(self.routine, "event")) " for reads, exits, downloads, cache writes and the mount table." }
        }
    }
}

fn is_routine(event: &Event) -> bool {
    event.dropped.is_none()
        && (event.kind == Kind::Read
            || event.class == Some(PathClass::Cache)
            || ["table", "exit", "dial", "download"].contains(&event.action.as_str()))
}
