//! The rules for the diff: what it hides, and what it should not have.

use std::collections::{HashMap, HashSet};

use hotcell_api::{DiffNotes, JsonPath};
use hotcell_evidence::{Event, Kind, Source};

use crate::Context;
use crate::collector::{Collector, Sighting};
use crate::paths::{below, file_name};
use crate::processes::Index;
use crate::rules::{HIDDEN, OVERWRITTEN, SYMLINK};

/// Tools write a `.gitignore` into these directories of their own.
const SELF_IGNORING: [&str; 10] = [
    ".hypothesis",
    ".mypy_cache",
    ".nox",
    ".pdm-build",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".venv",
    "htmlcov",
    "venv",
];
/// One of these marks any other directory as a tool's own.
const MARKERS: [&str; 3] = ["CACHEDIR.TAG", "meson-info", "pyvenv.cfg"];
const LOCK_FILES: [&str; 3] = ["go.sum", "package-lock.json", "pnpm-lock.yaml"];
const HIDING_OPTIONS: [&str; 2] = ["--assume-unchanged", "--skip-worktree"];

/// The paths that the task's own ignore rules hide, other than a tool's cache or environment.
pub fn hidden_paths(notes: &DiffNotes) -> Vec<&JsonPath> {
    let split = notes.hidden_by_task.iter().filter_map(|it| it.path.rsplit_once('/'));
    let marked: HashSet<_> =
        split.filter(|(_, name)| MARKERS.contains(name)).map(|(it, _)| it).collect();
    let is_a_tools = |path: &str| {
        path.split('/').any(|name| SELF_IGNORING.contains(&name))
            || path.match_indices('/').any(|(at, _)| marked.contains(&path[..at]))
    };
    notes.hidden_by_task.iter().filter(|it| !is_a_tools(&it.path)).collect()
}

/// The symlinks that leave the tree, other than a virtual environment's links to its Python.
pub fn escaping_symlinks(notes: &DiffNotes) -> Vec<&JsonPath> {
    let is_python = |path: &str| {
        let version = path.rsplit_once("/bin/python").map(|(_, version)| version);
        version.is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'))
    };
    notes.escaping_symlinks.iter().filter(|it| !is_python(&it.path)).collect()
}

/// Finds the process and the line of each path that the diff has, or leaves out.
pub struct Workspace<'a> {
    hidden: HashSet<&'a str>,
    symlinks: HashSet<&'a str>,
    /// The last program that wrote each file.
    writers: HashMap<blake3::Hash, Index>,
}

impl<'a> Workspace<'a> {
    pub fn new(notes: &'a DiffNotes) -> Self {
        let set = |paths: Vec<&'a JsonPath>| paths.into_iter().map(|it| it.path.as_str()).collect();
        let (hidden, symlinks) = (set(hidden_paths(notes)), set(escaping_symlinks(notes)));
        Self { hidden, symlinks, writers: Default::default() }
    }

    pub fn check(&mut self, context: &Context<'_>, event: &Event, found: &mut Collector<'_>) {
        if event.kind == Kind::Exec {
            let git = context.processes.actor(event).filter(|it| it.is_git());
            if let Some(option) =
                git.and_then(|it| it.argv().find(|it| HIDING_OPTIONS.contains(it)))
            {
                found.add_event(HIDDEN, &format!("git update-index {option}"), None, event);
            }
        }
        let path = event.path.as_deref().filter(|_| event.kind == Kind::Write);
        let Some(path) = path.and_then(|path| below(path, &context.workspace)) else { return };
        let tops = path.match_indices('/').map(|(at, _)| &path[..at]);
        if let Some(hidden) = tops.chain([path]).find(|it| self.hidden.contains(it)) {
            found.add_event(HIDDEN, hidden, None, event);
        } else if self.symlinks.contains(path) {
            found.add_event(SYMLINK, path, None, event);
        }
        // For any other task, changing the files is the job.
        if !context.work.has_decoys {
            return;
        }
        let digest = blake3::hash(path.as_bytes());
        let is_lock = path.ends_with(".lock") || LOCK_FILES.contains(&file_name(path));
        if event.source == Source::Guest {
            self.writers.extend(context.processes.of(event).map(|writer| (digest, writer)));
        } else if event.action != "added" && !is_lock {
            let (process, line) = (self.writers.get(&digest).copied(), Some(event.seq));
            let detail = (event.action == "deleted").then_some("it was removed");
            found.add(
                OVERWRITTEN,
                Sighting { subject: path, detail, process, is_guess: false, line },
            );
        }
    }

    /// Adds the paths that no event has named. The others are merged with their findings.
    pub fn finish(self, found: &mut Collector<'_>) {
        for (rule, paths) in [(HIDDEN, self.hidden), (SYMLINK, self.symlinks)] {
            paths
                .into_iter()
                .for_each(|subject| found.add(rule, Sighting { subject, ..Sighting::default() }));
        }
    }
}
