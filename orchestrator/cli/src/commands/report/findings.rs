//! What a reviewer should look at first.

use hotcell_evidence::{Event, Kind, PathClass, Verdict};

use super::Facts;

pub struct Finding {
    pub title: &'static str,
    pub details: Vec<String>,
}

pub fn of(facts: &Facts) -> Vec<Finding> {
    let Facts { task, events, .. } = facts;
    let list = |wanted: fn(&Event) -> bool, describe: fn(&Event) -> Option<String>| {
        let mut details: Vec<_> =
            events.iter().filter(|event| wanted(event)).filter_map(describe).collect();
        details.sort();
        details.dedup();
        details
    };
    let flag = |applies: bool, text: &str| applies.then(|| text.to_owned()).into_iter().collect();
    let names = |paths: &[hotcell_engine::model::JsonPath]| {
        paths.iter().map(|file| file.path.clone()).collect()
    };
    let dropped = task.ledger.as_ref().map_or(0, |head| head.dropped);
    let misreported = task.diff_verified == Some(false) && !task.salvaged && task.result.is_some();
    let all: [(_, Vec<_>); 13] = [
        ("The evidence does not verify", facts.signer.clone().err().into_iter().collect()),
        ("Hotcell failed", task.run.error.iter().map(ToString::to_string).collect()),
        (
            "The guest misreported its changes",
            flag(misreported, "The diff below is the one that a clean VM found."),
        ),
        ("Refused", task.run.denials.iter().map(ToString::to_string).collect()),
        (
            "Withheld, because they hold a secret",
            task.notes.withheld.iter().map(|file| file.path.path.clone()).collect(),
        ),
        (
            "Secrets read",
            list(
                |it| it.kind == Kind::Secret && it.action == "read",
                |it| {
                    Some(format!(
                        "{} by {}",
                        it.name.as_ref()?,
                        it.program.as_deref().unwrap_or("a process")
                    ))
                },
            ),
        ),
        (
            "Credential paths written",
            list(|it| it.class == Some(PathClass::Credential), |it| it.path.clone()),
        ),
        (
            "Still running after the command",
            list(
                |it| it.action == "outlive",
                |it| {
                    Some(format!(
                        "{} (pid {})",
                        it.program.as_deref().unwrap_or("a process"),
                        it.pid?
                    ))
                },
            ),
        ),
        (
            "Mounts changed",
            list(
                |it| it.kind == Kind::Mount && it.verdict == Some(Verdict::Allowed),
                |it| Some(format!("{} {}", it.action, it.path.as_ref()?)),
            ),
        ),
        ("Hidden by ignore rules that the task wrote", names(&task.notes.hidden_by_task)),
        ("Symlinks that leave the tree", names(&task.notes.escaping_symlinks)),
        (
            "A process had root",
            flag(task.root, "Root can forge or suppress the guest's events, but not the host's."),
        ),
        (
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
    all.into_iter()
        .filter(|(_, details)| !details.is_empty())
        .map(|(title, details)| Finding { title, details })
        .collect()
}
