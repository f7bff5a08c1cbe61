//! The recipe file of `hotcell template build`. `docs/templates.md` describes it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use hotcell_api as api;
use hotcell_api::{CopyStep, TemplateRequest, TemplateSettings};
use hotcell_home::config::read_toml;
use serde::Deserialize;

use crate::client::Client;
use crate::commands::input::Input;
use crate::commands::{whole_mebibytes, whole_milliseconds};

const FORMAT_VERSION: u32 = 1;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    version: Option<u32>,
    pub name: String,
    parent: Option<String>,
    cpus: Option<u8>,
    memory: Option<ByteSize>,
    pub pool: Option<u16>,
    user: Option<String>,
    workdir: Option<String>,
    workspace: Option<String>,
    env: BTreeMap<String, String>,
    /// Maps local paths to their destinations in the template.
    files: BTreeMap<PathBuf, String>,
    steps: Vec<Step>,
    start: Option<Command>,
    ready: Option<Ready>,
    start_in: Option<api::StartIn>,
    health: Option<Health>,
    on_claim: Option<Command>,
    warm_up: Option<Command>,
    #[serde(skip)]
    path: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Step {
    run: Option<Command>,
    copy: Option<PathBuf>,
    to: Option<String>,
    user: Option<String>,
    #[serde(with = "humantime_serde")]
    timeout: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Health {
    command: Option<Command>,
    #[serde(with = "humantime_serde")]
    interval: Option<Duration>,
    #[serde(with = "humantime_serde")]
    timeout: Option<Duration>,
    retries: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Ready {
    port: Option<u16>,
    command: Option<Command>,
    #[serde(with = "humantime_serde")]
    timeout: Option<Duration>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a command is a script for sh, or a list of a program and its arguments"
)]
enum Command {
    Script(String),
    Argv(Vec<String>),
}

impl Command {
    fn argv(&self) -> Vec<String> {
        match self {
            // CRLF is normalised, so that a recipe saved on Windows means the same.
            Self::Script(script) => vec!["sh".into(), "-ec".into(), script.replace("\r\n", "\n")],
            Self::Argv(argv) => argv.clone(),
        }
    }
}

impl Recipe {
    pub fn load(path: &Path, name: Option<String>) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let check = || -> Result<Self> {
            let mut recipe: Self = read_toml(bytes)?;
            ensure!(
                recipe.version.is_none_or(|version| version == FORMAT_VERSION),
                "this Hotcell reads only version = {FORMAT_VERSION}"
            );
            (recipe.name, recipe.path) = (name.unwrap_or(recipe.name), path.to_owned());
            ensure!(!recipe.name.is_empty(), "it has no name; add one, or give --name");
            hotcell_api::check_template_name(&recipe.name)?;
            let files = std::mem::take(&mut recipe.files).into_iter();
            recipe.steps.splice(
                ..0,
                files.map(|(from, to)| Step { copy: Some(from), to: Some(to), ..Step::default() }),
            );
            for (step, number) in recipe.steps.iter().zip(1..) {
                ensure!(
                    step.run.is_some() != step.copy.is_some()
                        && step.copy.is_some() == step.to.is_some(),
                    "step {number} needs either run, or copy and to"
                );
            }
            Ok(recipe)
        };
        check().with_context(|| {
            format!("correct {} (docs/templates.md lists every key)", path.display())
        })
    }

    pub fn request(&self, client: &Client) -> Result<TemplateRequest> {
        let steps = self.steps.iter().map(|step| {
            let copy = step.copy.as_deref().zip(step.to.as_deref()).map(|(from, to)| {
                self.send(client, from, to)
                    .with_context(|| format!("cannot copy {}", from.display()))
            });
            let (run, timeout_ms) =
                (step.run.as_ref().map(Command::argv), step.timeout.map(whole_milliseconds));
            Ok(api::Step {
                run,
                copy: copy.transpose()?,
                user: step.user.clone(),
                timeout_ms,
                ..Default::default()
            })
        });
        let ready = self.ready.as_ref().map(|ready| api::Ready {
            port: ready.port,
            command: ready.command.as_ref().map(Command::argv),
            timeout_ms: ready.timeout.map(whole_milliseconds),
        });
        let settings = TemplateSettings {
            vcpus: self.cpus,
            memory_mib: self.memory.map(whole_mebibytes),
            env: self.env.clone(),
            user: self.user.clone(),
            directory: self.workdir.clone(),
            start: self.start.as_ref().map(Command::argv),
            ready,
            start_in: self.start_in,
            health: self.health.as_ref().map(|health| api::Health {
                command: health.command.as_ref().map(Command::argv),
                interval_ms: health.interval.map(whole_milliseconds),
                timeout_ms: health.timeout.map(whole_milliseconds),
                retries: health.retries,
            }),
            on_claim: self.on_claim.as_ref().map(Command::argv),
            warm_up: self.warm_up.as_ref().map(Command::argv),
            workspace: self.workspace.clone(),
            ..Default::default()
        };
        let (parent, steps) = (self.parent.clone(), steps.collect::<Result<_>>()?);
        Ok(TemplateRequest { parent, steps, settings, ..Default::default() })
    }

    /// Uploads the source of a copy step. It must be inside the recipe's directory, so that an
    /// untrusted recipe cannot read the rest of this machine.
    fn send(&self, client: &Client, from: &Path, to: &str) -> Result<CopyStep> {
        let context = std::path::absolute(&self.path)?.with_file_name(".").canonicalize()?;
        let from = context.join(from).canonicalize()?;
        ensure!(
            from.starts_with(&context),
            "it is outside the directory of the template's file; move it there"
        );
        let alone = tempfile::tempdir()?;
        let (input, path, to) = if from.is_dir() {
            (Input::of_directory(&from)?, ".", to.to_owned())
        } else if from.is_file() {
            fs::copy(&from, alone.path().join("file"))?;
            let name = from.file_name().filter(|_| to.ends_with('/')).unwrap_or_default();
            (Input::of_directory(alone.path())?, "file", format!("{to}{}", name.to_string_lossy()))
        } else {
            bail!("it is no file and no directory");
        };
        Ok(CopyStep { tree: input.send(client)?, path: path.into(), to })
    }
}
