//! Collects the findings that a reviewer should look at first.

use hotcell_evidence::{Event, Kind, PathClass, Verdict};

use crate::Facts;
use crate::rows::Rows;

pub struct Finding {
    pub title: &'static str,
    pub details: Vec<String>,
    /// Whether the ledger has more details than are listed.
    pub is_truncated: bool,
}

/// The findings that come from the ledger's events.
#[derive(Default)]
pub struct EventFindings {
    secrets: Rows<String, ()>,
    credentials: Rows<String, ()>,
    survivors: Rows<String, ()>,
    mounts: Rows<String, ()>,
}

impl EventFindings {
    pub fn record(&mut self, event: &Event) {
        let program = event.program.as_deref().unwrap_or("a process");
        let add = |rows: &mut Rows<_, _>, detail: Option<String>| {
            detail.into_iter().for_each(|detail| rows.update(detail, |()| ()));
        };
        if event.kind == Kind::Secret && event.action == "read" {
            add(&mut self.secrets, event.name.as_ref().map(|name| format!("{name} by {program}")));
        }
        if event.class == Some(PathClass::Credential) {
            add(&mut self.credentials, event.path.clone());
        }
        if event.action == "outlive" {
            add(&mut self.survivors, event.pid.map(|pid| format!("{program} (pid {pid})")));
        }
        if event.kind == Kind::Mount && event.verdict == Some(Verdict::Allowed) {
            add(
                &mut self.mounts,
                event.path.as_ref().map(|path| format!("{} {path}", event.action)),
            );
        }
    }
}

pub fn of(facts: &Facts) -> Vec<Finding> {
    let (task, seen) = (&facts.task, &facts.events.event_findings);
    let finding = |title, details| Finding { title, details, is_truncated: false };
    let from_events = |title, rows: &Rows<String, ()>| Finding {
        title,
        details: rows.kept.keys().cloned().collect(),
        is_truncated: rows.is_truncated,
    };
    let flag = |applies: bool, text: &str| applies.then(|| text.to_owned()).into_iter().collect();
    let names =
        |paths: &[hotcell_api::JsonPath]| paths.iter().map(|file| file.path.clone()).collect();
    let dropped = task.ledger.as_ref().map_or(0, |head| head.dropped);
    let misreported = task.diff_verified == Some(false) && !task.salvaged && task.result.is_some();
    let all = [
        finding("The evidence does not verify", facts.signer.clone().err().into_iter().collect()),
        finding("Hotcell failed", task.run.error.iter().map(ToString::to_string).collect()),
        finding(
            "The guest misreported its changes",
            flag(misreported, "The diff below is the one that a clean VM found."),
        ),
        finding("Refused", task.run.denials.iter().map(ToString::to_string).collect()),
        finding(
            "Withheld, because they hold a secret",
            task.notes.withheld.iter().map(|file| file.path.path.clone()).collect(),
        ),
        from_events("Secrets read", &seen.secrets),
        from_events("Credential paths written", &seen.credentials),
        from_events("Still running after the command", &seen.survivors),
        from_events("Mounts changed", &seen.mounts),
        finding("Hidden by ignore rules that the task wrote", names(&task.notes.hidden_by_task)),
        finding("Symlinks that leave the tree", names(&task.notes.escaping_symlinks)),
        finding(
            "A process had root",
            flag(task.root, "Root can forge or suppress the guest's events, but not the host's."),
        ),
        finding(
            "The ledger is incomplete",
            [
                flag(dropped > 0, &format!("At least {dropped} events were dropped.")),
                flag(!facts.has_guest_events, "This host records no guest events."),
                flag(
                    !task.absent_events.is_empty(),
                    &format!(
                        "The profile {} cannot record {}.",
                        task.profile,
                        task.absent_events.join(", ")
                    ),
                ),
            ]
            .concat(),
        ),
    ];
    all.into_iter().filter(|finding| !finding.details.is_empty()).collect()
}
