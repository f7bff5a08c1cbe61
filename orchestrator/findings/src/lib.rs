//! The rules that find what stands out in a ledger, and the verdict on a change. `vet`, the report and
//! the dashboard all use them. `docs/vet.md` lists the rules for users.

mod collector;
mod credentials;
mod evidence;
mod execution;
mod network;
mod packages;
mod paths;
mod persistence;
mod processes;
pub mod rules;
#[cfg(test)]
mod tests;
mod verdict;
mod work;
mod workspace;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use hotcell_api::{Finding, FindingList, Package};
use hotcell_evidence::{Event, ledger};
use hotcell_protocol::WORKSPACE_DIR;

use crate::collector::Collector;
use crate::processes::Processes;
pub use crate::verdict::{Base, check_acceptance, judge};
pub use crate::work::Work;
pub use crate::workspace::{escaping_symlinks, hidden_paths};

const MAX_LISTED_OF_A_RULE: usize = 20;

/// All that the rules have found in one run.
pub struct Analysis {
    /// The most severe come first.
    findings: Vec<Finding>,
    /// Hosts that only a wildcard has allowed. They stand out only if a base did not reach them.
    wildcard_hosts: Vec<Finding>,
    pub packages: BTreeSet<Package>,
    /// The workspace's path in the guest.
    pub workspace: String,
    blind_spots: Vec<String>,
}

/// What every rule needs to know of a run.
struct Context<'a> {
    work: &'a Work,
    processes: Processes,
    workspace: String,
    own_stores: BTreeSet<&'static str>,
}

impl Analysis {
    pub fn of(work: &Work, ledger: &Path) -> io::Result<Self> {
        Self::of_events(work, || events(ledger))
    }

    /// The ledger is read twice, since the rules need to know what a process did later.
    fn of_events<E: Iterator<Item = io::Result<Event>>>(
        work: &Work,
        read: impl Fn() -> io::Result<E>,
    ) -> io::Result<Self> {
        let (mut processes, mut workspace) = (Processes::default(), None);
        let mut own_stores = BTreeSet::new();
        for event in read()? {
            let event = event?;
            workspace = workspace.or_else(|| paths::workspace_in(&event));
            processes.record(&event, workspace.as_deref().unwrap_or(WORKSPACE_DIR));
            own_stores.extend(credentials::stores_made_by(&event));
        }
        processes.finish();
        let workspace = workspace.unwrap_or(WORKSPACE_DIR.into());
        let context = Context { work, processes, workspace, own_stores };

        let mut found = Collector::new(&context.processes);
        let mut network = network::Network::new(&context.processes);
        let mut persistence = persistence::Persistence::default();
        let mut execution = execution::Execution::default();
        let mut workspace = workspace::Workspace::new(&work.notes);
        let mut evidence = evidence::Evidence::default();
        for event in read()? {
            let event = &event?;
            credentials::check(&context, event, &mut found);
            persistence.check(&context, event, &mut found);
            network.check(&context, event, &mut found);
            execution.check(&context, event, &mut found);
            workspace.check(&context, event, &mut found);
            evidence.check(event, &mut found);
        }
        execution.finish(&context, &mut found);
        workspace.finish(&mut found);
        let blind_spots = evidence.finish(work, &mut found);
        let (findings, wildcard_hosts) = (found.finish(), network.wildcard_hosts.finish());
        let (packages, workspace) = (network.packages, context.workspace);
        Ok(Self { findings, wildcard_hosts, packages, workspace, blind_spots })
    }

    pub fn list(&self) -> FindingList {
        list(self.findings.iter().cloned(), self.blind_spots.clone())
    }
}

/// Reads a ledger's events. A line that is none breaks the hash chain, which is checked elsewhere.
pub fn events(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Event>> + use<>> {
    let parse = |line: io::Result<Vec<u8>>| line.map(|it| serde_json::from_slice(&it).ok());
    Ok(ledger::read(path)?.filter_map(move |line| parse(line).transpose()))
}

/// Cuts findings, which come grouped by rule, down to what a record can hold.
fn list(findings: impl Iterator<Item = Finding>, blind_spots: Vec<String>) -> FindingList {
    let mut list = FindingList { blind_spots, ..FindingList::default() };
    for finding in findings {
        let before = list.findings.iter().rev().nth(MAX_LISTED_OF_A_RULE - 1);
        match before.is_some_and(|it| it.rule == finding.rule) {
            true => list.unlisted += 1,
            false => list.findings.push(finding),
        }
    }
    list
}
