//! A task's report: one self-contained HTML page without scripts. The ledger is read as a stream,
//! and only the parts that the page shows are kept in memory.

mod excerpt;
mod findings;
mod network;
mod page;
mod processes;
mod rows;
mod signer;
mod text;
mod timeline;
mod words;

use std::io::{self, BufRead, BufReader, Read, Seek, Write};

use hotcell_api::Task;
use hotcell_evidence::Event;
use hotcell_evidence::receipt::{Envelope, PublicKey};

use crate::excerpt::Excerpt;
pub use crate::excerpt::{MAX_OUTPUT_BYTES, MAX_PATCH_BYTES};
pub use crate::page::{STYLE, style_source};
pub use crate::signer::check_ledger;
pub use crate::text::sanitise;
pub use crate::words::{command_line, count, describe_event, describe_outcome};

/// The inputs of a report, all from one finished task.
pub struct Sources<Ledger, Patch, Output> {
    /// The task, which must include its changes.
    pub task: Task,
    pub receipt: Envelope,
    /// The keys that may have signed the receipt.
    pub keys: Vec<PublicKey>,
    pub ledger: Ledger,
    /// The patch. This and the output are read only up to one byte past their limits.
    pub patch: Option<Patch>,
    /// Stdout and stderr.
    pub output: [Option<Output>; 2],
}

struct Facts {
    task: Task,
    events: Events,
    /// The key that signed the receipt, or why the receipt or the ledger failed verification.
    signer: Result<String, String>,
    has_guest_events: bool,
    patch: Excerpt,
    output: [Excerpt; 2],
}

#[derive(Default)]
struct Events {
    event_findings: findings::EventFindings,
    network: network::Network,
    processes: processes::Tree,
    timeline: timeline::Timeline,
}

impl Events {
    fn read(ledger: impl Read) -> io::Result<Self> {
        let mut events = Self::default();
        for line in BufReader::new(ledger).split(b'\n') {
            let Ok(event) = serde_json::from_slice::<Event>(&line?) else { continue };
            events.event_findings.record(&event);
            events.network.record(&event);
            events.processes.record(&event);
            events.timeline.record(event);
        }
        Ok(events)
    }
}

/// Writes the report, and returns the titles of its findings.
pub fn write(
    sources: Sources<impl Read + Seek, impl Read, impl Read>,
    page: &mut impl Write,
) -> io::Result<Vec<&'static str>> {
    let Sources { task, receipt, keys, mut ledger, patch, output: [stdout, stderr] } = sources;
    let statement = receipt
        .verify(&keys)
        .and_then(|statement| check_ledger(&statement, &mut ledger).map(|()| statement));
    ledger.rewind()?;
    let facts = Facts {
        task,
        events: Events::read(ledger)?,
        has_guest_events: !statement
            .as_ref()
            .is_ok_and(|statement| statement.predicate["guest_events"] == false),
        signer: statement
            .map(|_| receipt.signatures.into_iter().map(|signature| signature.keyid).collect())
            .map_err(|error| error.0),
        patch: Excerpt::of(patch, MAX_PATCH_BYTES)?,
        output: [Excerpt::of(stdout, MAX_OUTPUT_BYTES)?, Excerpt::of(stderr, MAX_OUTPUT_BYTES)?],
    };
    let findings = findings::of(&facts);
    page::write(&facts, &findings, page)?;
    Ok(findings.iter().map(|finding| finding.title).collect())
}

#[cfg(test)]
mod tests {
    use hotcell_evidence::{Kind, PathClass, Source};

    use super::*;
    use crate::rows::MAX_ROWS;

    #[test]
    fn a_flood_is_counted_and_not_kept_and_what_follows_it_is_seen() {
        let event = |kind, action, pid| Event {
            pid: Some(pid),
            host: Some(format!("h{pid}.test")),
            ..Event::new(kind, Source::Guest, action)
        };
        let flood = (1..=3000).map(|pid| event(Kind::Exec, "start", pid));
        let last = [
            Event { status: Some(7), ..event(Kind::Exit, "exit", 1) },
            Event { class: Some(PathClass::Credential), ..event(Kind::Write, "open", 1) },
        ];
        let lines = flood.chain(last).map(|event| serde_json::to_string(&event).unwrap() + "\n");
        let Events { network, processes, timeline, .. } =
            Events::read(lines.collect::<String>().as_bytes()).unwrap();

        assert_eq!((processes.ordered().len(), processes.total), (MAX_ROWS, 3000));
        assert_eq!(processes.ordered()[0].end.as_ref().unwrap().status, Some(7));
        assert_eq!((network.0.kept.len(), network.0.is_truncated), (MAX_ROWS, true));
        assert_eq!(network.0.kept.values().next().unwrap().connections, 3);
        assert_eq!((timeline.rows().len(), timeline.total, timeline.routine), (MAX_ROWS, 3001, 1));
        assert!(timeline.rows().into_iter().any(timeline::is_serious));
    }
}
