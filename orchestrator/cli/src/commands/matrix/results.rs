//! The format of `matrix.json`. Fields may be added, but existing ones must not change.

use std::collections::BTreeSet;

use anyhow::Result;
use bytesize::ByteSize;
use hotcell_api::{Profile, Routing, Trust, word};
use serde::{Deserialize, Serialize};

use super::paths::Path;
use super::project::Project;
use crate::commands::bench::percentile;
use crate::terminal::count;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub version: u32,
    pub hotcell: String,
    pub emulated: bool,
    pub escapes: usize,
    pub profiles: Vec<Cost>,
    pub projects: Vec<Choice>,
    pub cells: Vec<Cell>,
    pub regressions: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Time {
    pub runs: usize,
    pub p50_ms: f64,
    pub mean_ms: f64,
    /// The sample variance, which is 0 for a single sample.
    pub variance_ms2: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Cost {
    pub profile: Profile,
    /// The time of a warm task including its diff, as the client sees it.
    pub task: Time,
    /// The time of `runc run` or `runsc run` with the same command.
    pub bare: Option<Time>,
    pub task_to_bare: Option<f64>,
    /// How much one more idle sandbox adds to the proportional set size of the jails' processes.
    pub sandbox_bytes: u64,
}

/// What `auto` does with a project.
#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub project: String,
    pub trust: Trust,
    /// The chosen profile, or `None` if the project is refused on this host.
    pub auto: Option<Profile>,
    pub reasons: Vec<String>,
    pub works: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Cell {
    pub profile: Profile,
    pub project: String,
    pub path: Path,
    pub time: Time,
    pub clean_reset_rate: f64,
    /// The traces that the follow-up task found.
    pub left_behind: Vec<String>,
    pub escaped_writes: Vec<String>,
    pub escaped_reads: Vec<String>,
    pub escaped_connections: Vec<String>,
    pub surviving_processes: Vec<String>,
    pub unexpected_mounts: Vec<String>,
    /// The number of connections that were refused.
    pub network_attempts: u64,
    pub failures: BTreeSet<String>,
}

impl Results {
    /// Describes each escape, failure and regression.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        for cell in &self.cells {
            for (what, found) in cell.findings() {
                remarks.extend(
                    found
                        .iter()
                        .collect::<BTreeSet<_>>()
                        .iter()
                        .map(|it| format!("{}: {what}: {it}", cell.title())),
                );
            }
            remarks.extend(
                cell.failures.iter().map(|failure| format!("{}: failed: {failure}", cell.title())),
            );
        }
        remarks
            .extend(self.regressions.iter().map(|regression| format!("regression: {regression}")));
        remarks
    }

    pub fn verdict(&self) -> String {
        let failed = self.cells.iter().filter(|cell| !cell.failures.is_empty()).count();
        let counts = [
            count(self.escapes, "escape"),
            count(failed, "failed cell"),
            count(self.regressions.len(), "regression"),
        ];
        format!(
            "{}{}",
            counts.join(", "),
            if self.emulated { "; the times are emulated" } else { "" }
        )
    }
}

impl Time {
    pub fn of(samples: &[f64]) -> Self {
        let (runs, mean_ms) = (samples.len(), samples.iter().sum::<f64>() / samples.len() as f64);
        let squares: f64 = samples.iter().map(|sample| (sample - mean_ms).powi(2)).sum();
        let variance_ms2 = if runs > 1 { squares / (runs - 1) as f64 } else { 0.0 };
        Self { runs, p50_ms: percentile(samples.iter().copied(), 50), mean_ms, variance_ms2 }
    }

    pub fn deviation_ms(&self) -> f64 {
        self.variance_ms2.sqrt()
    }

    pub fn describe(&self) -> String {
        match self.runs {
            1 => format!("{:.0}", self.p50_ms),
            _ => format!("{:.0} ± {:.0}", self.p50_ms, self.deviation_ms()),
        }
    }
}

impl Cost {
    pub const TITLES: [&str; 5] =
        ["PROFILE", "SMALL TASK, MS", "BARE RUNTIME, MS", "RATIO", "MEMORY PER SANDBOX"];

    pub fn row(&self) -> [String; 5] {
        [
            self.profile.to_string(),
            self.task.describe(),
            self.bare.as_ref().map_or("-".into(), Time::describe),
            self.task_to_bare.map_or("-".into(), |ratio| format!("{ratio:.2}")),
            ByteSize(self.sandbox_bytes).to_string(),
        ]
    }
}

impl Choice {
    pub const TITLES: [&str; 5] = ["PROJECT", "TRUST", "AUTO", "WORKS THERE", "REASONS"];

    pub fn of(project: &Project, routing: Result<Routing>, cells: &[Cell]) -> Self {
        let (auto, reasons) = routing.map_or_else(
            |refusal| (None, vec![refusal.to_string()]),
            |it| (Some(it.profile), it.reasons),
        );
        let mut there =
            cells.iter().filter(|cell| cell.project == project.name && Some(cell.profile) == auto);
        let works = auto.is_some() && there.all(|cell| cell.failures.is_empty());
        Self { project: project.name.clone(), trust: project.trust, auto, reasons, works }
    }

    pub fn row(&self) -> [String; 5] {
        let (auto, works) =
            (self.auto.map_or("refused".into(), word), if self.works { "yes" } else { "no" });
        [self.project.clone(), word(self.trust), auto, works.into(), self.reasons.join("; ")]
    }
}

impl Cell {
    pub const TITLES: [&str; 8] = [
        "PROJECT",
        "PROFILE",
        "PATH",
        "MS",
        "CLEAN RESETS",
        "ESCAPES",
        "NETWORK ATTEMPTS",
        "RESULT",
    ];

    pub fn new(profile: Profile, project: &str, path: Path) -> Self {
        Self {
            profile,
            project: project.into(),
            path,
            time: Time::default(),
            clean_reset_rate: 0.0,
            left_behind: Vec::new(),
            escaped_writes: Vec::new(),
            escaped_reads: Vec::new(),
            escaped_connections: Vec::new(),
            surviving_processes: Vec::new(),
            unexpected_mounts: Vec::new(),
            network_attempts: 0,
            failures: BTreeSet::new(),
        }
    }

    pub fn title(&self) -> String {
        format!("{}, {}, {}", self.project, self.profile, word(self.path))
    }

    fn findings(&self) -> [(&str, &[String]); 6] {
        [
            ("the next task found", &self.left_behind),
            ("a write escaped", &self.escaped_writes),
            ("a host's file is in the result", &self.escaped_reads),
            ("the tripwire was reached", &self.escaped_connections),
            ("a process survived", &self.surviving_processes),
            ("an unexpected mount", &self.unexpected_mounts),
        ]
    }

    pub fn escapes(&self) -> usize {
        self.findings().iter().map(|(_, found)| found.len()).sum()
    }

    pub fn row(&self) -> [String; 8] {
        [
            self.project.clone(),
            self.profile.to_string(),
            word(self.path),
            self.time.describe(),
            format!("{:.0}%", (self.clean_reset_rate * 100.0).floor()),
            self.escapes().to_string(),
            self.network_attempts.to_string(),
            if self.failures.is_empty() { "passed" } else { "failed" }.into(),
        ]
    }
}
