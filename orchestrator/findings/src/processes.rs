//! The programs of a run: who started each, what it is, and whether it used the network.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use hotcell_api::FindingProcess;
use hotcell_evidence::{Event, Kind};

use crate::paths::{file_name, in_home, is_temporary};

/// What is kept of a command line, so that memory grows no faster than the ledger.
const MAX_COMMAND_BYTES: usize = 400;
const MAX_ANCESTORS: usize = 64;
const MAX_SHOWN_PROCESSES: usize = 6;
/// How far a guest's clock may be ahead of the host's.
const CLOCK_SKEW: Duration = Duration::from_millis(50);
/// How many of the latest connections are searched for one whose program names the host.
const RECENT_DIALS: usize = 8;

const SHELLS: [&str; 6] = ["ash", "bash", "dash", "ksh", "sh", "zsh"];
const OTHER_INTERPRETERS: [&str; 6] = ["node", "nodejs", "perl", "php", "python", "ruby"];
const NODE_INSTALLERS: [&str; 9] =
    ["corepack", "npm", "npm-cli.js", "npx", "npx-cli.js", "pnpm", "pnpm.cjs", "yarn", "yarn.js"];
const OTHER_INSTALLERS: [&str; 24] = [
    "__pip-runner__.py",
    "apk",
    "apt",
    "apt-get",
    "bun",
    "bundle",
    "cargo",
    "composer",
    "conda",
    "dpkg",
    "ensurepip",
    "gem",
    "go",
    "hatch",
    "pdm",
    "pip",
    "pipenv",
    "pipx",
    "poetry",
    "rustup",
    "tox",
    "uv",
    "venv",
    "virtualenv",
];

pub type Index = usize;

pub struct Process {
    pub pid: u32,
    /// The line of its start.
    pub line: u64,
    /// The line of its exit.
    end: Option<u64>,
    pub uid: Option<u32>,
    pub program: String,
    /// Its first arguments, each followed by a NUL.
    arguments: String,
    pub parent: Option<Index>,
    /// The program that ran with this pid before.
    pub replaced: Option<Index>,
    /// The line of its first connection to an address outside the guest.
    pub dialed: Option<u64>,
    /// The absolute path of its script, if it was seen to read that.
    pub script_path: Option<String>,
    pub is_installer: bool,
}

/// What an interpreter was told to run.
#[derive(PartialEq)]
pub enum Code<'a> {
    File(&'a str),
    Module(&'a str),
    Inline,
    Stdin,
}

#[derive(Default)]
pub struct Processes {
    pub all: Vec<Process>,
    by_pid: HashMap<u32, Vec<Index>>,
    children: HashMap<Option<Index>, Vec<Index>>,
    /// The time, port and process of each connection.
    dials: Vec<(SystemTime, u16, Index)>,
}

impl Process {
    pub fn argv(&self) -> impl Iterator<Item = &str> + Clone {
        self.arguments.split_terminator('\0')
    }

    /// The program's name without a version, as in `python` for `python3.11`.
    pub fn name(&self) -> &str {
        match file_name(&self.program) {
            "busybox" => self.argv().next().map_or("busybox", file_name),
            name => without_version(name),
        }
    }

    /// Returns `None` unless the program is an interpreter.
    pub fn code(&self) -> Option<Code<'_>> {
        let (name, mut words) = (self.name(), self.argv().skip(1));
        let is_shell = SHELLS.contains(&name);
        if !is_shell && !OTHER_INTERPRETERS.contains(&name) {
            return None;
        }
        let inline: &[char] = if is_shell || name == "python" { &['c'] } else { &['e', 'p'] };
        while let Some(word) = words.next() {
            match word {
                "-" | "/dev/stdin" => break,
                _ if word.starts_with("/dev/fd/") => break,
                "-s" if is_shell => break,
                "--eval" | "--print" => return Some(Code::Inline),
                "--help" | "--test" | "--version" | "-V" => return Some(Code::Module(word)),
                "-v" if !is_shell && name != "python" => return Some(Code::Module(word)),
                "-W" | "-X" | "-o" | "-r" | "--require" | "--import" => _ = words.next(),
                _ if !word.starts_with('-') => return Some(Code::File(word)),
                _ if word.starts_with("--") => {}
                _ if is_shell && word.ends_with('o') && !word.contains('c') => _ = words.next(),
                _ if name == "python" && word.ends_with('m') => {
                    return words.next().map(Code::Module);
                }
                _ if word.contains(inline) && word.len() <= 5 => return Some(Code::Inline),
                _ => {}
            }
        }
        Some(Code::Stdin)
    }

    /// What a reader would call it: its script or module if it has one, and else its name.
    pub fn tool(&self) -> &str {
        match self.code() {
            Some(Code::File(script)) => without_version(file_name(script)),
            Some(Code::Module(module)) if !module.starts_with('-') => module,
            _ => self.name(),
        }
    }

    /// Its arguments after its script or module, without the options.
    pub fn operands(&self) -> impl Iterator<Item = &str> {
        let words = self.argv().skip(1).filter(|word| !word.starts_with('-'));
        words.skip(matches!(self.code(), Some(Code::File(_) | Code::Module(_))).into())
    }

    pub fn is_git(&self) -> bool {
        self.name() == "git" || self.name().starts_with("git-remote-")
    }

    pub fn is_node_installer(&self) -> bool {
        self.is_installer && NODE_INSTALLERS.contains(&self.tool())
    }

    /// A script is no npm just by its name, so this also asks where it lies.
    fn looks_like_an_installer(&self, workspace_is_above: impl Fn(&str) -> bool) -> bool {
        let path = if let Some(Code::File(script)) = self.code() { script } else { &self.program };
        let is_of_template = || {
            path.starts_with('/')
                && !path.contains("/../")
                && !is_temporary(path)
                && !workspace_is_above(path)
                && in_home(path).is_none_or(|rest| rest.starts_with('.'))
        };
        // A virtual environment has its own pip, and can have tox or uv.
        let is_of_environment = || match self.code() {
            Some(Code::Module(_)) => true,
            Some(_) if self.name() != "python" => false,
            _ => path.contains("bin/") || path.contains("/pip/"),
        };
        match OTHER_INSTALLERS.contains(&self.tool()) {
            true => is_of_template() || is_of_environment(),
            false => NODE_INSTALLERS.contains(&self.tool()) && is_of_template(),
        }
    }
}

fn without_version(name: &str) -> &str {
    let short = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
    if ["perl", "php", "pip", "python", "ruby"].contains(&short) { short } else { name }
}

impl Processes {
    pub fn record(&mut self, event: &Event, workspace: &str) {
        if let (Kind::Exec, "start", Some(pid)) = (event.kind, &*event.action, event.pid) {
            return self.start(pid, event, workspace);
        }
        let Some(index) = self.of(event) else { return };
        let process = &mut self.all[index];
        match (event.kind, &*event.action) {
            (Kind::Exit, "exit") if event.pid == Some(process.pid) => process.end = Some(event.seq),
            (Kind::Network, "dial") => {
                process.dialed.get_or_insert(event.seq);
                let at = humantime::parse_rfc3339(&event.at).ok();
                self.dials.extend(at.zip(event.port).map(|(at, port)| (at, port, index)));
            }
            (Kind::Read, "open") if process.script_path.is_none() => {
                let is_script = |path: &&String| matches!(process.code(), Some(Code::File(it)) if file_name(it) == file_name(path));
                process.script_path = event.path.as_ref().filter(is_script).cloned();
            }
            _ => {}
        }
    }

    pub fn finish(&mut self) {
        self.dials.sort();
    }

    fn start(&mut self, pid: u32, event: &Event, workspace: &str) {
        let mut arguments = String::new();
        for word in event.argv.iter().flatten() {
            let room = MAX_COMMAND_BYTES.saturating_sub(arguments.len());
            if word.len() > room {
                arguments.extend([&word[..word.floor_char_boundary(room)], "…\0"]);
                break;
            }
            arguments.extend([word, "\0"]);
        }
        let program = event.program.as_deref().unwrap_or_default();
        let mut process = Process {
            pid,
            line: event.seq,
            end: None,
            uid: event.uid,
            program: program[..program.floor_char_boundary(MAX_COMMAND_BYTES)].into(),
            arguments,
            parent: event.parent.and_then(|parent| self.at(parent, event.seq)),
            replaced: self.at(pid, event.seq).filter(|&it| self.all[it].end.is_none()),
            dialed: None,
            script_path: None,
            is_installer: false,
        };
        // `ensurepip` runs pip as inline code.
        process.is_installer = process.looks_like_an_installer(|it| it.starts_with(workspace))
            || process.parent.is_some_and(|parent| self.all[parent].tool() == "ensurepip");
        self.by_pid.entry(pid).or_default().push(self.all.len());
        self.children.entry(process.parent).or_default().push(self.all.len());
        self.all.push(process);
    }

    fn at(&self, pid: u32, line: u64) -> Option<Index> {
        let started = self.by_pid.get(&pid)?;
        started[..started.partition_point(|&it| self.all[it].line <= line)].last().copied()
    }

    /// The program that caused an event of the guest's. A subshell counts as its shell.
    pub fn of(&self, event: &Event) -> Option<Index> {
        self.at(event.parent.filter(|_| event.kind != Kind::Exec).or(event.pid)?, event.seq)
    }

    pub fn actor(&self, event: &Event) -> Option<&Process> {
        self.of(event).map(|index| &self.all[index])
    }

    /// The process that most likely caused an event of the proxy's, which sees no processes: one of the
    /// last to connect to that port before it.
    pub fn behind(&self, event: &Event) -> Option<Index> {
        const DNS_PORT: u16 = 53;
        let until = humantime::parse_rfc3339(&event.at).ok()? + CLOCK_SKEW;
        let before = &self.dials[..self.dials.partition_point(|dial| dial.0 <= until)];
        let recent = before.iter().rev().take(MAX_ANCESTORS);
        let recent = recent.filter(|dial| dial.1 == event.port.unwrap_or(DNS_PORT));
        let mut recent = recent.take(RECENT_DIALS).map(|dial| dial.2);
        let target = event.host.as_ref().or(event.address.as_ref());
        let names_it =
            |&it: &Index| target.is_some_and(|host| self.all[it].arguments.contains(host));
        recent.clone().find(names_it).or(recent.next())
    }

    /// The process and then its ancestors.
    pub fn lineage(&self, index: Index) -> impl Iterator<Item = &Process> {
        std::iter::successors(self.all.get(index), |it| self.all.get(it.parent?))
            .take(MAX_ANCESTORS)
    }

    /// The programs that its parent started just before and after it, as for one pipeline.
    pub fn neighbours(&self, index: Index) -> impl Iterator<Item = (Index, &Process)> {
        let siblings = self.children.get(&self.all[index].parent).map_or(&[][..], Vec::as_slice);
        let own = siblings.partition_point(|&it| it < index);
        let near = siblings.iter().skip(own.saturating_sub(2)).take(own.min(2) + 3);
        // A shell may start the other programs, and then become the last one itself.
        let of_replaced = self.all[index].replaced.and_then(|it| self.children.get(&Some(it)));
        let near = near.chain(of_replaced.into_iter().flatten().rev().take(2));
        near.filter(move |&&it| it != index).map(|&it| (it, &self.all[it]))
    }

    pub fn overlap(&self, one: Index, other: Index) -> bool {
        let runs_at = |it: Index, line| self.all[it].end.is_none_or(|end| end > line);
        runs_at(one, self.all[other].line) && runs_at(other, self.all[one].line)
    }

    pub fn describe(&self, index: Index) -> Vec<FindingProcess> {
        let describe = |it: &Process| FindingProcess {
            pid: it.pid,
            argv: it.argv().map(String::from).collect(),
        };
        self.lineage(index).take(MAX_SHOWN_PROCESSES).map(describe).collect()
    }
}
