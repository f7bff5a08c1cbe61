//! The rules for what runs: downloaded or concealed code, root, and processes that stay.

use std::collections::{HashMap, HashSet};

use hotcell_evidence::{Event, Kind, Verdict};
use hotcell_protocol::watched::WAYS_TO_ROOT;

use crate::Context;
use crate::collector::Collector;
use crate::paths::{below, file_name, in_home, is_temporary, shown};
use crate::processes::{Code, Index, Process, Processes};
use crate::rules::{CONCEALED, DOWNLOADED, ESCALATION, OUTLIVED, ROOT, Rule};

const DOWNLOADERS: [&str; 5] = ["curl", "nc", "ncat", "socat", "wget"];
const DECODERS: [&str; 10] =
    ["base32", "base64", "basenc", "bzip2", "gzip", "openssl", "rev", "tr", "xxd", "xz"];
/// What these write is what they were given, under another name or unpacked.
const COPIERS: [&str; 13] = [
    "base64", "bzip2", "cat", "cp", "dd", "gzip", "install", "mv", "tar", "tee", "unzip", "xz",
    "zstd",
];
const NAMESPACE_TOOLS: [&str; 4] = ["chroot", "nsenter", "setcap", "unshare"];
/// Hidden directories in a home where tools keep programs.
const TOOL_DIRECTORIES: [&str; 10] =
    [".bun", ".cache", ".cargo", ".deno", ".gradle", ".local", ".npm", ".nvm", ".pyenv", ".rustup"];

#[derive(Default)]
pub struct Execution {
    /// The names of the files that each program has written, other than a package manager.
    written: HashMap<Index, HashSet<String>>,
    /// The hidden files that were written outside the workspace.
    hidden: HashSet<String>,
}

impl Execution {
    pub fn check(&mut self, context: &Context<'_>, event: &Event, found: &mut Collector<'_>) {
        let (processes, path) = (&context.processes, event.path.as_deref().unwrap_or_default());
        match (event.kind, &*event.action) {
            (Kind::Write, _) => {
                let writer =
                    processes.of(event).filter(|&it| may_write_downloads(&processes.all[it]));
                if let Some(writer) = writer {
                    self.written.entry(writer).or_default().insert(file_name(path).into());
                }
                if below(path, &context.workspace).is_none() && is_hidden(path) {
                    self.hidden.insert(path.into());
                }
            }
            (Kind::Exit, "outlive") => {
                let program = event.program.as_deref().map_or("a process", file_name);
                found.add_event(
                    OUTLIVED,
                    processes.actor(event).map_or(program, Process::tool),
                    None,
                    event,
                );
            }
            (Kind::Read, "lookup")
                if WAYS_TO_ROOT.iter().any(|end| path.ends_with(end))
                    && processes.actor(event).is_none_or(|actor| actor.uid != Some(0)) =>
            {
                found.add_event(ESCALATION, file_name(path), Some("it looked for this"), event);
            }
            (Kind::Mount | Kind::Denied, "mount" | "umount" | "pivot_root") => {
                let detail = (event.verdict != Some(Verdict::Allowed)).then_some("it did not work");
                found.add_event(ESCALATION, &format!("{} {path}", event.action), detail, event);
            }
            _ => {}
        }
    }

    pub fn finish(self, context: &Context<'_>, found: &mut Collector<'_>) {
        let (processes, mut downloaded) = (&context.processes, HashSet::new());
        for (index, process) in processes.all.iter().enumerate() {
            let script =
                if let Some(Code::File(script)) = process.code() { Some(script) } else { None };
            let files = || [process.program.as_str()].into_iter().chain(script);
            let subject = |file| shown(file, &context.workspace);
            if let Some(file) =
                files().find(|it| downloaded.contains(file_name(it)) && !it.starts_with("/usr/"))
            {
                found.add_start(DOWNLOADED, &subject(file), None, index);
            } else if let Some(file) =
                files().find(|it| self.hidden.contains(*it) || is_in_memory(it))
            {
                found.add_start(CONCEALED, &subject(file), None, index);
            }
            if let Some((rule, source)) = piped_from(processes, index) {
                found.add_start(
                    rule,
                    &format!("{} | {}", source.tool(), process.name()),
                    None,
                    index,
                );
            }
            check_privilege(processes, index, found);
            if handles_a_download(processes, index, &downloaded) {
                downloaded
                    .extend(self.written.get(&index).into_iter().flatten().map(String::as_str));
                // A rename opens no file.
                let target = process.operands().last().filter(|_| process.name() == "mv");
                downloaded.extend(target.map(file_name));
            }
        }
    }
}

fn may_write_downloads(process: &Process) -> bool {
    is_fetching(process)
        || COPIERS.contains(&process.name())
        || process.is_git()
        || process.code().is_some() && !process.is_installer
}

/// Whether it has used the network, and is no package manager.
fn is_fetching(process: &Process) -> bool {
    process.dialed.is_some() && !process.is_installer
}

fn handles_a_download(processes: &Processes, index: Index, downloaded: &HashSet<&str>) -> bool {
    let process = &processes.all[index];
    let has_one_as_input = || {
        process.argv().skip(1).any(|word| downloaded.contains(file_name(word)))
            || processes
                .neighbours(index)
                .any(|(other, it)| is_fetching(it) && processes.overlap(index, other))
    };
    // Git's helper makes the connection, and git writes the files.
    let is_clone = process.is_git()
        && process.argv().any(|word| word.contains("://"))
        && !processes.lineage(index).nth(1).is_some_and(|parent| parent.is_installer);
    is_fetching(process) || is_clone || (COPIERS.contains(&process.name()) && has_one_as_input())
}

/// For an interpreter that reads its code from a pipe, finds the program that feeds it.
fn piped_from(processes: &Processes, index: Index) -> Option<(&'static Rule, &Process)> {
    processes.all[index].code().filter(|code| *code == Code::Stdin)?;
    let is_downloader = |it: &Process| is_fetching(it) || DOWNLOADERS.contains(&it.name());
    let sources = || processes.neighbours(index);
    let downloader = sources().find(|(at, it)| is_downloader(it) && processes.overlap(index, *at));
    // A decoder is so quick that it may have ended before the interpreter starts.
    let decoder = || sources().find(|(_, it)| DECODERS.contains(&it.name()));
    downloader.map(|it| (DOWNLOADED, it.1)).or_else(|| Some((CONCEALED, decoder()?.1)))
}

fn check_privilege(processes: &Processes, index: Index, found: &mut Collector<'_>) {
    let process = &processes.all[index];
    let before = process.replaced.or(process.parent).and_then(|it| processes.all[it].uid);
    let sets_uid = |mode: &str| {
        mode.contains("+s") && !mode.starts_with('g')
            || (mode.len() == 4 && mode.starts_with(['4', '6']) && mode.parse::<u16>().is_ok())
    };
    if process.uid == Some(0) {
        if before.is_some_and(|uid| uid != 0) {
            found.add_start(ROOT, &process.program, None, index);
        }
    } else if NAMESPACE_TOOLS.contains(&process.name()) {
        found.add_start(ESCALATION, process.name(), None, index);
    } else if process.name() == "chmod" && process.operands().next().is_some_and(sets_uid) {
        found.add_start(ESCALATION, "a setuid file", None, index);
    }
}

fn is_in_memory(path: &str) -> bool {
    ["/memfd:", "/dev/shm/", "/proc/self/fd/"].iter().any(|start| path.starts_with(start))
}

/// Whether it is a dot file, or lies in such a directory, where no tool keeps its programs.
fn is_hidden(path: &str) -> bool {
    match in_home(path) {
        Some(rest) => {
            rest.starts_with('.') && !TOOL_DIRECTORIES.iter().any(|it| below(rest, it).is_some())
                || file_name(rest).starts_with('.')
        }
        // Deeper in a temporary directory, it may be a test's copy of a project.
        None if is_temporary(path) => {
            let first = path.trim_start_matches("/var").split('/').nth(2).unwrap_or_default();
            first.starts_with('.') && !first.starts_with(".tmp")
        }
        None => false,
    }
}
