use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use hotcell_protocol::OuterIgnoreRules;
use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::changes::{Change, DiffNotes};
use crate::containment::Policy;
use crate::encoding::timestamp;
use crate::error::{Code, Error, Result};
use crate::origin::{Origin, Revision};
use crate::routing::{Profile, Routing};
use crate::run::{Run, Runs};
use crate::service::{Instance, ServiceHealth};
use crate::task::{Artifact, SandboxSpec, Start};
use crate::usage::WorkUsage;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxRequest {
    pub sandbox: SandboxSpec,
    /// How long the sandbox lives, counted from now. By default `sandboxes.lifetime`.
    #[schema(minimum = 1)]
    pub lifetime_ms: Option<u64>,
    pub labels: BTreeMap<String, String>,
    /// Environment variables for every command.
    pub env: BTreeMap<String, String>,
    /// Pause the sandbox once it has had no request and no attached client for this long.
    #[schema(minimum = 1000)]
    pub pause_after_idle_ms: Option<u64>,
    /// Resume the paused sandbox when a request needs its guest. By default this is on if
    /// `pause_after_idle_ms` is set.
    pub resume_on_use: Option<bool>,
    /// Allow the sandbox's memory to be stored and forked even if it holds secrets. Otherwise,
    /// pausing such a sandbox keeps only its files.
    pub allow_secrets: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxUpdate {
    /// The new lifetime, counted from now. It may be shorter than the time that was left.
    #[schema(minimum = 1)]
    pub lifetime_ms: Option<u64>,
    /// Labels to set or, with null, to remove. The others stay.
    pub labels: BTreeMap<String, Option<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SandboxState {
    Running,
    Paused,
    Ended,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Expired,
    Stopped,
    /// The daemon was stopped, and could not pause the sandbox.
    Shutdown,
    /// The sandbox failed, and its `error` says why.
    Failed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub sandbox: String,
    pub state: SandboxState,
    pub end_reason: Option<EndReason>,
    /// Why the sandbox's guest or its final diff failed.
    pub error: Option<Error>,
    /// Notes on the last pause or start, such as that the sandbox resumed without its processes.
    #[serde(default)]
    pub notices: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub profile: Profile,
    #[serde(default)]
    pub routing: Routing,
    pub emulated: bool,
    /// In a fleet: the host that holds the sandbox, or held it last.
    #[serde(default)]
    pub host: Option<String>,
    pub template: String,
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub template_digest: Option<Digest>,
    pub vcpus: u8,
    pub memory_mib: u32,
    pub start: Start,
    pub created_at: String,
    /// When the sandbox's lifetime ends. A requested pause postpones this by the pause's length.
    pub expires_at: String,
    #[serde(default)]
    pub paused_at: Option<String>,
    pub ended_at: Option<String>,
    #[serde(default)]
    pub pause_after_idle_ms: Option<u64>,
    #[serde(default)]
    pub resume_on_use: bool,
    #[serde(default)]
    pub forked_from: Option<String>,
    /// The sandbox's checkpoints, oldest first.
    #[serde(default)]
    pub checkpoints: Vec<CheckpointEntry>,
    #[serde(default)]
    pub ports: Vec<ExposedPort>,
    /// The bytes stored for the sandbox's checkpoints and its paused state.
    #[serde(default)]
    pub stored_bytes: u64,
    /// What it has used so far. In a list, this may be up to an hour old.
    #[serde(default)]
    pub usage: WorkUsage,
    /// The tree that diffs count from: the one that it started with, or that of its last sync.
    #[schema(value_type = String)]
    pub base: Digest,
    /// The `.git` that came with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    #[serde(default, skip_serializing_if = "OuterIgnoreRules::is_empty")]
    #[schema(value_type = Object)]
    pub ignore_rules: OuterIgnoreRules,
    /// The git repository that the base was read from. Pass its fields when you ask for a patch.
    #[serde(default, skip_serializing_if = "Origin::is_default")]
    pub origin: Origin,
    /// The number of the newest diff. A final diff is taken when the sandbox ends.
    pub last_diff: Option<u32>,
    /// The workspace's tree as of the newest diff.
    #[schema(value_type = Option<String>)]
    pub result: Option<Digest>,
    #[serde(default)]
    pub policy: Policy,
    /// The head of the sandbox's ledger, once the sandbox has ended.
    #[serde(default)]
    pub ledger: Option<hotcell_evidence::ledger::Head>,
    /// The repository and commit that it started from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    /// What was in `/artifacts` when it was paused, when it ended, or when that was asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Artifact>,
    /// How its template's service is doing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<ServiceHealth>,
    /// Set if it is an instance of a deployed service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Instance>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SandboxPage {
    /// Newest first.
    pub sandboxes: Vec<Sandbox>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Command {
    pub command: String,
    pub sandbox: String,
    /// The id of the command's first process, inside the guest.
    #[serde(default)]
    pub pid: Option<u32>,
    /// Whether it is a run of the template's service.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub service: bool,
    #[serde(flatten)]
    pub run: Run,
}

impl Runs for Command {
    fn id(&self) -> &str {
        &self.command
    }

    fn run(&self) -> &Run {
        &self.run
    }

    fn run_mut(&mut self) -> &mut Run {
        &mut self.run
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CommandPage {
    /// Newest first.
    pub commands: Vec<Command>,
    pub next_cursor: Option<String>,
}

/// A sandbox's workspace at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    /// The diff's number, which counts from 1 in each sandbox.
    pub diff: u32,
    pub sandbox: String,
    pub created_at: String,
    /// The tree that `changes` start from: the sandbox's base, or the result of the diff `since`.
    #[schema(value_type = String)]
    pub base: Digest,
    #[schema(value_type = String)]
    pub result: Digest,
    /// The sandbox's `git_dir`, and the objects and references that it had. A bundle is made from them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub git_result: Option<Digest>,
    /// The changes from `base` to `result`. Lists of diffs leave them out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    #[serde(flatten)]
    pub notes: DiffNotes,
    /// Whether the guest failed, so that the diff holds only what had reached its drive.
    pub salvaged: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DiffPage {
    /// Newest first.
    pub diffs: Vec<Diff>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CheckpointEntry {
    pub name: String,
    pub created_at: String,
    pub bytes: u64,
}

/// How memory is saved. `full` is slower, and exists as a baseline for benchmarks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotKind {
    #[default]
    Diff,
    Full,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SaveRequest {
    pub snapshot: SnapshotKind,
    /// Save the memory even if it holds secrets. They are then on the host's disk, unencrypted.
    pub allow_secrets: bool,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResumeRequest {
    /// Start a new guest on the sandbox's files, without the processes of the old guest.
    pub cold: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ForkRequest {
    /// How many copies to make. By default 1.
    #[schema(minimum = 1, maximum = 64)]
    pub count: Option<u32>,
    /// Copy this checkpoint instead of the sandbox's current state.
    pub checkpoint: Option<String>,
    #[schema(minimum = 1)]
    pub lifetime_ms: Option<u64>,
    /// Labels for the copies, in addition to those of the original sandbox.
    pub labels: BTreeMap<String, String>,
    pub snapshot: SnapshotKind,
    /// Fork even if the sandbox's memory holds secrets. Each copy then has them too.
    pub allow_secrets: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Forks {
    pub sandboxes: Vec<Sandbox>,
}

pub fn check_port(port: u16) -> Result<()> {
    if port == 0 { Err(Code::InvalidRequest.because("a port is from 1 to 65535")) } else { Ok(()) }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ExposedPort {
    pub port: u16,
    pub public: bool,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExposeRequest {
    /// Require no token, so that anybody who knows the host name may use the port.
    pub public: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Exposure {
    pub port: u16,
    /// An HTTP request to the daemon with this `Host` goes to the port.
    pub host: String,
    /// The port's token, unless the port is public. Only its hash is kept, so it is never shown
    /// again.
    pub token: Option<String>,
}

impl Sandbox {
    /// The time that the lifetime is measured against: now or, while paused, the time of the pause.
    pub fn own_now(&self) -> SystemTime {
        self.paused_at
            .as_deref()
            .and_then(|at| humantime::parse_rfc3339(at).ok())
            .unwrap_or_else(SystemTime::now)
    }

    /// Moves `expires_at` so that the lifetime that was left at the pause counts from now.
    pub fn restart_clock(&mut self, if_none_is_left: Duration) {
        let end = humantime::parse_rfc3339(&self.expires_at).ok();
        let left = end.and_then(|end| end.duration_since(self.own_now()).ok());
        self.expires_at = timestamp(SystemTime::now() + left.unwrap_or(if_none_is_left));
    }
}

impl Diff {
    pub fn key_of(sandbox: &str, number: u32) -> String {
        format!("{sandbox}-{number}")
    }

    pub fn trees_besides_result(&self) -> impl Iterator<Item = Digest> + use<> {
        [self.base].into_iter().chain(self.git_dir).chain(self.git_result)
    }
}

impl Sandbox {
    /// Creates the next diff, and records it as the sandbox's newest.
    pub fn next_diff(
        &mut self,
        (tree, git_result): (Digest, Option<Digest>),
        notes: DiffNotes,
        salvaged: bool,
    ) -> Diff {
        let number = self.last_diff.unwrap_or(0) + 1;
        (self.last_diff, self.result) = (Some(number), Some(tree));
        Diff {
            diff: number,
            sandbox: self.sandbox.clone(),
            created_at: timestamp(SystemTime::now()),
            base: self.base,
            result: tree,
            git_dir: self.git_dir,
            git_result,
            changes: None,
            notes,
            salvaged,
        }
    }
}
