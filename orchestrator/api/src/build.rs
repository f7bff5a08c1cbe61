//! The build of a template: its stages, their steps, and its events.

use std::collections::BTreeMap;

use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::containment::{NetworkSpec, SecretValue, Trust};
use crate::error::Error;
use crate::routing::ProfileChoice;
use crate::template::{TemplateSettings, TemplateStatus};

/// A template to build. Give one of `layers`, `parent` and `stages`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TemplateRequest {
    /// The layers of an OCI image, lowest first.
    pub layers: Vec<ImageLayer>,
    /// The name or digest of the template to build on. By default `base`.
    pub parent: Option<String>,
    /// The steps on `layers` or on `parent`.
    pub steps: Vec<Step>,
    /// The stages of a build that has several. The last one becomes the template.
    pub stages: Vec<Stage>,
    pub settings: TemplateSettings,
    #[schema(max_length = 500)]
    pub source: String,
    /// Run every step, even one that is cached.
    pub no_cache: bool,
    /// What the steps may reach on the network. By default they can reach nothing.
    pub network: NetworkSpec,
    /// Secrets by name, for the steps that mount them. No layer may hold one.
    pub secrets: BTreeMap<String, SecretValue>,
    /// How far the steps are trusted. Only builds of one trust and project share cached steps.
    pub trust: Trust,
    pub project: Option<String>,
    /// The isolation profile of the steps. It may not be weaker than the policy requires.
    pub profile: ProfileChoice,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageLayer {
    /// The digest of the stored blob that holds the layer.
    #[schema(value_type = String)]
    pub blob: Digest,
    /// `none`, `gzip` or `zstd`.
    #[schema(value_type = String)]
    pub compression: hotcell_image::Compression,
    /// The digest of the decompressed layer.
    #[schema(value_type = String)]
    pub diff_id: hotcell_image::Digest,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub from: StageBase,
    #[serde(default)]
    pub steps: Vec<Step>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StageBase {
    /// The layers of an OCI image, lowest first. Without any, the stage starts empty.
    Image(Vec<ImageLayer>),
    /// A template's name or digest.
    Template(String),
    /// The index of an earlier stage.
    Stage(u16),
}

/// One step of a build. Give one of `run`, `copy`, `extract` and `mkdir`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    /// The program to run, and its arguments.
    pub run: Option<Vec<String>>,
    pub copy: Option<CopyStep>,
    pub extract: Option<Extract>,
    /// The absolute path of a directory to make.
    pub mkdir: Option<String>,
    /// The user that the step runs as. By default `root`.
    pub user: Option<String>,
    /// The variables of `run`. By default those of the settings.
    pub env: Option<BTreeMap<String, String>>,
    /// Where `run` starts. By default the directory of the settings, or `/`.
    pub directory: Option<String>,
    /// What only `run` sees. By default each secret is mounted in `/run/secrets`.
    pub mounts: Option<Vec<Mount>>,
    /// Give `run` no network, whatever the build may reach.
    pub offline: bool,
    /// Run the step even if it is cached.
    pub no_cache: bool,
    pub timeout_ms: Option<u64>,
    /// What events and errors call the step.
    pub title: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyStep {
    /// The digest of the stored tree to copy from.
    #[schema(value_type = String)]
    pub tree: Digest,
    /// The file or directory in `tree` to copy.
    pub path: String,
    /// The absolute path to copy to.
    pub to: String,
}

/// Copies files as a Dockerfile's `COPY` does.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Extract {
    pub files: StepFiles,
    /// The file or directory of `files` to copy. By default all of them.
    #[serde(default)]
    pub from: String,
    /// An absolute path. With a final slash it is a directory, even for a single file.
    pub to: String,
    /// `USER[:GROUP]`, as names or numbers.
    #[serde(default)]
    pub chown: Option<String>,
    /// A mode as `chmod` takes it.
    #[serde(default)]
    pub chmod: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum StepFiles {
    /// A stored blob that is a plain tar archive. A first entry `.` makes the destination a
    /// directory.
    #[schema(value_type = String)]
    Archive(Digest),
    /// A file or a directory of a stored tree.
    Tree {
        #[schema(value_type = String)]
        tree: Digest,
        path: String,
    },
    /// Files of an earlier stage. `exclude` and `parents` are the options of `COPY`.
    Stage {
        stage: u16,
        paths: Vec<String>,
        #[serde(default)]
        exclude: Vec<String>,
        #[serde(default)]
        parents: bool,
    },
}

/// What a step sees at `target` while it runs. None of it becomes part of the template.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub source: MountSource,
    /// An absolute path or, for `secret_variable`, the variable's name.
    pub target: String,
    /// The owner, as `USER[:GROUP]`. By default root, or for `files` their own.
    #[serde(default)]
    pub chown: Option<String>,
    /// The permissions of a secret or a directory. By default 0o400 and 0o755.
    #[serde(default)]
    #[schema(maximum = 4095)]
    pub mode: Option<u16>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    /// The secret of this name, as a file.
    Secret(String),
    /// The secret of this name, as a variable.
    SecretVariable(String),
    /// A directory that later steps and builds with this id find as the step left it.
    Cache(String),
    Files(StepFiles),
    Empty,
}

/// One event in the stream of a build. Kinds may be added: skip those that you do not know.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum BuildEvent {
    /// The first event of a build that runs commands. `build` is the id of its ledger.
    Started {
        build: String,
    },
    Stage {
        title: String,
        cached: bool,
    },
    Output {
        data_base64: String,
    },
    /// The build succeeded. The last event is either this or `failed`.
    Finished {
        result: Box<TemplateStatus>,
    },
    Failed {
        error: Error,
    },
    #[serde(other)]
    Keepalive,
}

/// A build that runs or has ended.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BuildStatus {
    pub build: String,
    pub source: String,
    pub created_at: String,
    pub finished_at: Option<String>,
    /// The title of the step that runs, or that ran last.
    pub step: Option<String>,
    pub steps: u32,
    pub cached_steps: u32,
    /// The digest of the template, if the build has succeeded.
    #[schema(value_type = Option<String>)]
    pub template: Option<Digest>,
    pub error: Option<Error>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BuildPage {
    /// The builds that run on this host, and then those that have ended, newest first.
    pub builds: Vec<BuildStatus>,
    pub next_cursor: Option<String>,
}

impl Mount {
    /// A secret as a task sees it: in `/run/secrets`, for every user.
    pub fn readable_secret(name: &String) -> Self {
        let target = format!("{}/{name}", hotcell_protocol::SECRETS_DIR);
        Self { source: MountSource::Secret(name.clone()), target, chown: None, mode: Some(0o444) }
    }
}

impl Step {
    /// The files that the step copies or mounts.
    pub fn files(&self) -> impl Iterator<Item = &StepFiles> {
        let mounted = self.mounts.iter().flatten().filter_map(|mount| match &mount.source {
            MountSource::Files(files) => Some(files),
            _ => None,
        });
        self.extract.iter().map(|extract| &extract.files).chain(mounted)
    }
}

/// Whether `id` has the form of a build's id, and so is safe in a path.
pub fn is_build_id(id: &str) -> bool {
    id.strip_prefix('b')
        .is_some_and(|hex| hex.len() == 16 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
