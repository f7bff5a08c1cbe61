//! The summary of a finished task, which is printed on stderr.

use bytesize::ByteSize;
use hotcell_api::{DenialKind, DiffNotes, ProfileChoice, Run, Task};
pub use hotcell_report::describe_outcome;

use crate::terminal::{count, note, word};

/// How many items of a list are printed.
const SHOWN: usize = 5;

/// Returns the start of a command line, for a table.
pub fn describe_command(run: &Run) -> String {
    run.argv.join(" ").chars().take(60).collect()
}

pub fn note_problems(run: &Run) {
    problems(run).iter().for_each(note);
}

pub fn problems(run: &Run) -> Vec<String> {
    let mut lines: Vec<_> = run.error.iter().map(ToString::to_string).collect();
    lines.extend(run.notices.iter().cloned());
    let messages = || run.notices.iter().chain(run.error.iter().map(|error| &error.message));
    let unmentioned =
        run.denials.iter().filter(|denial| !messages().any(|it| it.contains(&denial.rule)));
    for kind in [
        DenialKind::Limit,
        DenialKind::Connection,
        DenialKind::Mount,
        DenialKind::Path,
        DenialKind::Syscall,
    ] {
        let denials: Vec<_> = unmentioned.clone().filter(|denial| denial.kind == kind).collect();
        lines.extend(denials.iter().take(SHOWN).map(|denial| format!("denied {denial}")));
        if denials.len() > SHOWN {
            lines.push(format!(
                "and {} more; `hotcell ledger ID --kind denied` lists them",
                denials.len() - SHOWN
            ));
        }
    }
    lines
}

pub fn summarise(task: &Task) {
    note_problems(&task.run);
    note_left_out(&task.notes);
    if task.salvaged {
        note("the changes are those that had reached the drive when the guest failed");
    } else if task.diff_verified == Some(false) && task.result.is_some() {
        note(
            "warning: the guest misreported its changes; the diff is the one that a clean VM found",
        );
    }
    let mut facts = vec![describe_outcome(&task.run)];
    facts.extend(task.changes.as_ref().map(|changes| count(changes.len(), "change")));
    facts.extend((task.diff_verified == Some(true)).then(|| "verified".into()));
    facts.extend((!task.artifacts.is_empty()).then(|| count(task.artifacts.len(), "artifact")));
    facts.extend((!task.run.denials.is_empty()).then(|| count(task.run.denials.len(), "denial")));
    let cached = task.caches.iter().flat_map(|cache| {
        let read =
            if cache.fallback.is_some() { "fell back to the newest version of" } else { "read" };
        [Some(cache.read.map_or("missed", |_| read)), cache.published.then_some("published")]
            .map(|done| Some((done?, &cache.path)))
    });
    facts.extend(cached.flatten().map(|(done, path)| format!("{done} the cache {path}")));
    facts.extend(
        (task.routing.requested != ProfileChoice::Microvm).then(|| task.profile.to_string()),
    );
    facts.extend(task.host.iter().map(|host| format!("on {host}")));
    facts.push(format!("{:.0} ms", task.timings_ms.total));
    facts.extend(task.emulated.then(|| "emulated".into()));
    note(format_args!("task {}: {}", task.task, facts.join(", ")));
}

pub fn note_left_out(notes: &DiffNotes) {
    left_out(notes).iter().for_each(note);
}

pub fn left_out(notes: &DiffNotes) -> Vec<String> {
    let lists = [
        titled_list("withheld, as they hold a secret", &notes.withheld, |file| {
            format!("{}{}", if file.artifact { "/artifacts/" } else { "" }, file.path)
        }),
        titled_list(
            "left out, as git would ignore them (see --include-ignored)",
            &notes.ignored,
            |top| format!("{} ({}, {})", top.path, count(top.files, "file"), ByteSize(top.bytes)),
        ),
        titled_list(
            "warning: hidden only by ignore rules that the task wrote",
            &hotcell_findings::hidden_paths(notes),
            ToString::to_string,
        ),
        titled_list("left out, as a tree cannot hold them", &notes.special, |file| {
            format!("{} ({})", file.path, word(file.kind))
        }),
        titled_list(
            "warning: symlinks that leave the tree",
            &hotcell_findings::escaping_symlinks(notes),
            ToString::to_string,
        ),
    ];
    lists.into_iter().flatten().collect()
}

pub fn titled_list<T>(title: &str, items: &[T], describe: impl Fn(&T) -> String) -> Option<String> {
    let mut named: Vec<_> = items.iter().take(SHOWN).map(describe).collect();
    if items.len() > SHOWN {
        named.push(format!("and {} more", items.len() - SHOWN));
    }
    (!named.is_empty()).then(|| format!("{title}: {}", named.join(", ")))
}
