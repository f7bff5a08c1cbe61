//! The report of a task or a sandbox: one self-contained HTML page without scripts. The ledger is read
//! as a stream, and only the parts that the page shows are kept in memory.

mod diff;
mod facts;
mod network;
mod output;
mod page;
mod processes;
mod rows;
mod signer;
mod text;
mod timeline;
mod verdict;
mod words;
mod writes;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use hotcell_api::{FindingList, Result};
use hotcell_evidence::receipt::{Envelope, PublicKey};
use hotcell_evidence::{Denials, Event};
use hotcell_findings::Analysis;
use hotcell_store::Store;

pub use crate::facts::Facts;
pub use crate::output::{CommandOutput, END_BYTES, START_BYTES};
pub use crate::page::{STYLE, style_source};
pub use crate::signer::check_ledger;
pub use crate::text::sanitise;
pub use crate::words::{command_line, count, describe_event, describe_outcome, describe_verdict};

pub struct Sources<'a> {
    pub facts: Facts,
    /// A sandbox has none until it has ended.
    pub receipt: Option<Envelope>,
    /// The keys that may have signed the receipt.
    pub keys: Vec<PublicKey>,
    pub ledger: &'a Path,
    /// It has the base and the result.
    pub store: &'a Store,
    /// The task's command, or the last ones of the sandbox.
    pub output: Vec<CommandOutput>,
}

#[derive(Default)]
struct Events {
    denials: Denials,
    network: network::Network,
    processes: processes::Tree,
    timeline: timeline::Timeline,
    writes: writes::Writes,
}

impl Events {
    fn read(
        events: impl Iterator<Item = io::Result<Event>>,
        findings: &FindingList,
        workspace: &str,
    ) -> io::Result<Self> {
        let mut kept = Self { timeline: timeline::Timeline::citing(findings), ..Self::default() };
        for event in events {
            let event = event?;
            event.denial.iter().for_each(|denial| kept.denials.add(denial));
            kept.network.record(&event);
            kept.processes.record(&event);
            kept.writes.record(&event, workspace);
            kept.timeline.record(event);
        }
        Ok(kept)
    }
}

/// Writes the page one section at a time, because escaping can multiply a section's size.
pub fn write(sources: Sources<'_>, target: &mut impl Write) -> Result<()> {
    let Sources { facts, receipt, keys, ledger, store, output } = sources;
    let signer = receipt.map(|receipt| {
        let statement = receipt.verify(&keys).map_err(|error| error.0)?;
        let file =
            File::open(ledger).or_else(|_| File::open("/dev/null")).map_err(|it| it.to_string())?;
        check_ledger(&statement, file).map_err(|error| error.0)?;
        Ok(String::from_iter(receipt.signatures.into_iter().map(|signature| signature.keyid)))
    });
    let analysis = Analysis::of(&facts.work, ledger)?;
    let findings = facts.vet.as_ref().map_or_else(|| analysis.list(), |vet| vet.new.clone());
    let events = Events::read(hotcell_findings::events(ledger)?, &findings, &analysis.workspace)?;

    let mut page = page::Page::begin(target, &facts)?;
    page.put(verdict::section(&facts, &findings, signer.as_ref()))?;
    page.section("network", "Network", events.network.table())?;
    if !analysis.packages.is_empty() {
        page.section(
            "packages",
            "Packages",
            network::packages(&analysis.packages, facts.vet.as_ref()),
        )?;
    }
    if !events.denials.0.is_empty() {
        page.section("refused", "Refused", verdict::refused(&events.denials))?;
    }
    page.section("writes", "Writes that the diff does not show", events.writes.table())?;
    page.section("processes", "Processes", events.processes.table(&facts))?;
    page.section("diff", "Diff", diff::files(store, facts.base, facts.result)?)?;
    page.section("timeline", "Timeline", events.timeline.table(&facts))?;
    page.section("output", "Output", output::streams(&output))?;
    page.section("facts", "What ran", facts.list(signer.as_ref()))?;
    Ok(page.end()?)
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
        let write = |path: String| Event { path: Some(path), ..event(Kind::Write, "open", 1) };
        let flood = (1..=3000)
            .flat_map(|pid| [event(Kind::Exec, "start", pid), write(format!("/tmp/{pid}"))]);
        let last = [
            Event { status: Some(7), ..event(Kind::Exit, "exit", 1) },
            Event { class: Some(PathClass::Credential), ..write("/var/a/.ssh".into()) },
        ];
        let Events { network, processes, timeline, writes, .. } =
            Events::read(flood.chain(last).map(Ok), &FindingList::default(), "/workspace").unwrap();

        assert_eq!((processes.ordered().len(), processes.total), (MAX_ROWS, 3000));
        assert_eq!(processes.ordered()[0].end.as_ref().unwrap().status, Some(7));
        assert_eq!((network.0.kept.len(), network.0.is_truncated), (MAX_ROWS, true));
        assert_eq!((timeline.rows().len(), timeline.total, timeline.routine), (MAX_ROWS, 6001, 1));
        assert!(timeline.rows().into_iter().any(|event| timeline.is_serious(event)));
        assert!(writes.table().0.contains("/var/a/.ssh"));
    }
}
