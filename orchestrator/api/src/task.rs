use std::collections::BTreeMap;

use hotcell_evidence::ledger::Head;
use hotcell_protocol::OuterIgnoreRules;
use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::changes::{Change, DiffNotes, JsonPath};
use crate::containment::{CacheUse, NetworkSpec, Policy, SecretValue, Trust};
use crate::origin::Origin;
use crate::routing::{Profile, ProfileChoice, Routing};
use crate::run::{CommandSpec, Run, Runs};

/// The machine and the workspace that a command runs in.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// The stored tree that the workspace starts as. By default it is empty.
    #[schema(value_type = Option<String>)]
    pub base: Option<Digest>,
    /// A stored tree to show as `/workspace/.git`.
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    /// A name or a digest. By default `base`.
    pub template: Option<String>,
    /// By default the template's. Another size has no pool, and gets its snapshot on first use.
    #[schema(maximum = 32)]
    pub vcpus: Option<u8>,
    pub memory_mib: Option<u32>,
    /// The size of the drive that takes the workspace's changes.
    pub disk_bytes: Option<u64>,
    pub read_only: bool,
    /// Also export new paths that git would ignore.
    pub include_ignored: bool,
    /// Ignore rules from outside the tree: `subdirectory`, and `files` of `directory` and `patterns`.
    #[schema(value_type = Object)]
    pub ignore_rules: OuterIgnoreRules,
    /// It is only kept, for whoever asks for a patch of the result.
    #[serde(skip_serializing_if = "Origin::is_default")]
    pub origin: Origin,
    pub start: Start,
    /// By default it can reach nothing.
    pub network: NetworkSpec,
    /// Each is a file in `/run/secrets`. That of a brokered one holds a placeholder.
    pub secrets: BTreeMap<String, SecretValue>,
    /// Up to that of the key.
    pub trust: Trust,
    /// Tasks of different projects share no cache.
    pub project: Option<String>,
    /// Up to two directories, absolute or relative to `/workspace`, that later tasks find again.
    pub caches: Vec<String>,
    /// It may be stricter than the policy asks, and never weaker.
    pub profile: ProfileChoice,
}

/// Where the VM comes from. The slower ways are there to be measured.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// From the warm pool or, if that is empty, from the snapshot.
    #[default]
    Pool,
    Restore,
    Boot,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TaskRequest {
    pub command: CommandSpec,
    #[serde(default)]
    pub sandbox: SandboxSpec,
    /// Have a fresh VM compute the diff again from the finished drive.
    #[serde(default)]
    pub verify_diff: bool,
    /// In a fleet: how often it may start again when its host is lost. By default 3, and 0 if it has
    /// network access. One that reads stdin never does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 255)]
    pub retries: Option<u8>,
}

fn first_attempt() -> u32 {
    1
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Task {
    pub task: String,
    #[serde(flatten)]
    pub run: Run,
    pub profile: Profile,
    #[serde(default)]
    pub routing: Routing,
    /// What its profile cannot put in the ledger, each as `KIND` or `KIND.ACTION`.
    #[serde(default)]
    pub absent_events: Vec<String>,
    pub emulated: bool,
    /// In a fleet: the host that runs it, or ran it.
    #[serde(default)]
    pub host: Option<String>,
    /// More than 1 if it was started again after the loss of a host.
    #[serde(default = "first_attempt")]
    pub attempt: u32,
    pub template: String,
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub template_digest: Option<Digest>,
    #[schema(value_type = String)]
    pub base: Digest,
    /// The rules from outside the tree, for a task that goes on from this one.
    #[serde(default, skip_serializing_if = "OuterIgnoreRules::is_empty")]
    #[schema(value_type = Object)]
    pub ignore_rules: OuterIgnoreRules,
    /// Pass it on when you ask for a patch.
    #[serde(default, skip_serializing_if = "Origin::is_default")]
    pub origin: Origin,
    /// The base with the changes. A task that failed may have none.
    #[schema(value_type = Option<String>)]
    pub result: Option<Digest>,
    /// Absent in lists, and until there is a result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    #[serde(flatten)]
    pub notes: DiffNotes,
    /// With `verify_diff`: whether the fresh VM found what the task's VM reported.
    pub diff_verified: Option<bool>,
    /// The guest failed, and the result is what had reached its drive.
    pub salvaged: bool,
    pub artifacts: Vec<Artifact>,
    /// Where the VM came from in fact.
    pub start: Option<Start>,
    pub timings_ms: Timings,
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    #[serde(default)]
    pub policy: Policy,
    #[serde(default)]
    pub caches: Vec<CacheUse>,
    /// A process had root in the guest, and so could have forged the guest's events.
    #[serde(default)]
    pub root: bool,
    /// Once it has finished.
    #[serde(default)]
    pub ledger: Option<Head>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Artifact {
    #[serde(flatten)]
    pub path: JsonPath,
    /// Counts from 1 for each path.
    pub version: u32,
    pub size: u64,
    #[schema(value_type = String)]
    pub digest: Digest,
}

/// From the acceptance of the request until the diff is durable.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Timings {
    /// Recording the task, and waiting for room on the host.
    pub queue: f64,
    /// Finding or writing the repository's drive.
    pub drive: f64,
    pub claim: f64,
    pub attach: f64,
    pub exec: f64,
    pub diff: f64,
    pub total: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TaskPage {
    /// Newest first.
    pub tasks: Vec<Task>,
    /// The `cursor` of the next page, if there is one.
    pub next_cursor: Option<String>,
}

impl Runs for Task {
    fn id(&self) -> &str {
        &self.task
    }

    fn run(&self) -> &Run {
        &self.run
    }

    fn run_mut(&mut self) -> &mut Run {
        &mut self.run
    }
}

impl Task {
    /// The objects that it names.
    pub fn roots(&self) -> Vec<Digest> {
        let artifacts = self.artifacts.iter().map(|artifact| artifact.digest);
        [self.base].into_iter().chain(self.git_dir).chain(self.result).chain(artifacts).collect()
    }
}
