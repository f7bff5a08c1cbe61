use std::collections::BTreeMap;

use hotcell_evidence::ledger::Head;
use hotcell_protocol::OuterIgnoreRules;
use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::changes::{Change, DiffNotes, JsonPath};
use crate::containment::{CacheUse, NetworkSpec, Policy, SecretValue, Trust};
use crate::findings::{VetRequest, VetResult};
use crate::origin::{Origin, Revision};
use crate::routing::{Profile, ProfileChoice, Routing};
use crate::run::{CommandSpec, Run, Runs};
use crate::usage::WorkUsage;
use crate::volume::VolumeMount;

/// The machine and the workspace that a command runs in.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// The stored tree that the workspace starts as. By default it is empty or, if the request
    /// or the template gives the workspace a path, what the template has there.
    #[schema(value_type = Option<String>)]
    pub base: Option<Digest>,
    /// A stored tree to show as `.git` in the workspace.
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    /// The absolute path of the workspace in the guest. By default the template's, or `/workspace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace: Option<String>,
    /// The template's name or digest. By default `base`.
    pub template: Option<String>,
    /// The number of vCPUs, by default the template's. A VM of another size has no warm pool, and
    /// its snapshot is made on first use.
    #[schema(maximum = 32)]
    pub vcpus: Option<u8>,
    pub memory_mib: Option<u32>,
    /// The size of the drive that takes the workspace's changes.
    pub disk_bytes: Option<u64>,
    pub read_only: bool,
    /// Also export new paths that git would ignore.
    pub include_ignored: bool,
    /// Ignore rules from outside the tree. The object has a `subdirectory` and a list `files`,
    /// whose items each have a `directory` and `patterns`.
    #[schema(value_type = Object)]
    pub ignore_rules: OuterIgnoreRules,
    /// The git repository that `base` was read from. It is only recorded, for clients that later
    /// ask for a patch of the result.
    #[serde(skip_serializing_if = "Origin::is_default")]
    pub origin: Origin,
    /// The repository and commit of `base`, for the receipt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    pub start: Start,
    /// What the guest may reach on the network. By default it can reach nothing.
    pub network: NetworkSpec,
    /// Secrets by name. Each is a file in `/run/secrets`, and the file of a brokered secret holds
    /// only a placeholder.
    pub secrets: BTreeMap<String, SecretValue>,
    /// How far the code is trusted. It cannot be higher than the API key's trust.
    pub trust: Trust,
    /// The project that the caches belong to. Tasks of different projects share no cache.
    pub project: Option<String>,
    /// Directories to cache for later tasks: absolute, or relative to the workspace.
    pub caches: Vec<String>,
    /// Named volumes to mount. There can be six caches and volumes together.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    /// The isolation profile. It may be stricter than the policy requires, but never weaker.
    pub profile: ProfileChoice,
}

/// Where the VM comes from. `restore` and `boot` are slower, and exist as baselines for benchmarks.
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
    /// In a fleet: how often the task may start again when its host is lost. By default 3, or 0 if
    /// it has network access. A task that reads stdin never starts again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 255)]
    pub retries: Option<u8>,
    /// Labels for the task's record, its usage and its events.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// A program and its arguments to run first, with the command's other settings. Only this step
    /// has the network, and the command runs only if it succeeds. The timeout is for both together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub install: Option<Vec<String>>,
    /// Plant worthless credentials in the user's home and variables, and record who reads or sends
    /// them. It needs a microVM.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub decoys: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vet: Option<VetRequest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct InstallStep {
    pub argv: Vec<String>,
    /// Whether it has succeeded, so that the command has started.
    pub succeeded: bool,
}

fn first_attempt() -> u32 {
    1
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Task {
    pub task: String,
    #[serde(flatten)]
    pub run: Run,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub profile: Profile,
    #[serde(default)]
    pub routing: Routing,
    /// The ledger events that the task's profile cannot report, each as `KIND` or `KIND.ACTION`.
    #[serde(default)]
    pub absent_events: Vec<String>,
    pub emulated: bool,
    /// In a fleet: the host that runs the task, or ran it.
    #[serde(default)]
    pub host: Option<String>,
    /// The attempt's number. It is above 1 if the task started again after its host was lost.
    #[serde(default = "first_attempt")]
    pub attempt: u32,
    pub template: String,
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub template_digest: Option<Digest>,
    #[schema(value_type = String)]
    pub base: Digest,
    /// The ignore rules from outside the tree. Pass them to a task that continues from this result.
    #[serde(default, skip_serializing_if = "OuterIgnoreRules::is_empty")]
    #[schema(value_type = Object)]
    pub ignore_rules: OuterIgnoreRules,
    /// The git repository that the base was read from. Pass its fields when you ask for a patch.
    #[serde(default, skip_serializing_if = "Origin::is_default")]
    pub origin: Origin,
    /// The workspace's tree after the task. A task that failed may have none.
    #[schema(value_type = Option<String>)]
    pub result: Option<Digest>,
    /// The changes from `base` to `result`. They are absent in lists, and until there is a result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    #[serde(flatten)]
    pub notes: DiffNotes,
    /// With `verify_diff`: whether the fresh VM found what the task's VM reported.
    pub diff_verified: Option<bool>,
    /// Whether the guest failed, so that the result holds only what had reached its drive.
    pub salvaged: bool,
    pub artifacts: Vec<Artifact>,
    /// Where the VM actually came from, which may differ from what was requested.
    pub start: Option<Start>,
    pub timings_ms: Timings,
    /// The size of its guest, once it has one.
    #[serde(default)]
    pub vcpus: Option<u8>,
    #[serde(default)]
    pub memory_mib: Option<u32>,
    /// What it has used, once it has finished.
    #[serde(default)]
    pub usage: WorkUsage,
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    /// That tree with the objects and references that the task left. A bundle is made from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub git_result: Option<Digest>,
    #[serde(default)]
    pub policy: Policy,
    #[serde(default)]
    pub caches: Vec<CacheUse>,
    /// A process had root in the guest, and so could have forged the guest's events.
    #[serde(default)]
    pub root: bool,
    /// The head of the task's ledger, once the task has finished.
    #[serde(default)]
    pub ledger: Option<Head>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub install: Option<InstallStep>,
    /// The verdict, if one was asked for, once the task has finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vet: Option<VetResult>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Artifact {
    #[serde(flatten)]
    pub path: JsonPath,
    /// The artifact's version, which counts from 1 for each path.
    pub version: u32,
    pub size: u64,
    #[schema(value_type = String)]
    pub digest: Digest,
}

/// How long each phase of a task took, from accepting the request until the diff is durable.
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
    /// Returns the stored objects that the task refers to.
    pub fn roots(&self) -> Vec<Digest> {
        let artifacts = self.artifacts.iter().map(|artifact| artifact.digest);
        self.trees_besides_result().chain(self.result).chain(artifacts).collect()
    }

    pub fn trees_besides_result(&self) -> impl Iterator<Item = Digest> {
        let volumes = self.policy.volumes.iter().map(|volume| volume.tree);
        [self.base].into_iter().chain(self.git_dir).chain(self.git_result).chain(volumes)
    }
}
