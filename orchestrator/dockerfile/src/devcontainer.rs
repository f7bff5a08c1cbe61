//! Reads a `devcontainer.json`: its image or its Dockerfile, its variables, its user and the
//! commands that run when a container is created.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hotcell_api::{Mount, MountSource, Step, StepFiles};
use hotcell_copy::Source;
use jsonc_parser::common::Ranged;
use jsonc_parser::{ParseOptions, parse_to_ast, parse_to_serde_value};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::evaluate::{evaluate, read_dockerfile};
use crate::expand::Variables;
use crate::{Build, Options, Resources, absolute, read_text, shown};

/// The label in which an image gives defaults, in the format of the file.
const METADATA_LABEL: &str = "devcontainer.metadata";
/// The keys without which the template would be another than the file describes.
const REFUSED: [(&str, &str); 2] = [
    ("features", "install those tools in a Dockerfile, or name an image that has them"),
    ("dockerComposeFile", "build the Dockerfile of its service"),
];
/// The keys that concern the container of an editor, and have no effect on a template.
const UNUSED: [&str; 6] = [
    "initializeCommand",
    "postStartCommand",
    "postAttachCommand",
    "mounts",
    "runArgs",
    "workspaceMount",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Devcontainer {
    image: Option<String>,
    build: BuildSettings,
    /// This and `context` are the older places of two keys of `build`.
    docker_file: Option<String>,
    context: Option<String>,
    workspace_folder: Option<String>,
    container_env: BTreeMap<String, String>,
    remote_env: BTreeMap<String, Option<String>>,
    container_user: Option<String>,
    remote_user: Option<String>,
    on_create_command: Option<Command>,
    update_content_command: Option<Command>,
    post_create_command: Option<Command>,
    features: BTreeMap<String, IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BuildSettings {
    dockerfile: Option<String>,
    context: Option<String>,
    args: BTreeMap<String, String>,
    target: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a command is a string, a list of strings, or an object of those")]
enum Command {
    Script(String),
    Argv(Vec<String>),
    Several(BTreeMap<String, Command>),
}

/// Replaces the `${…}` of the format.
struct Substitutions<'a> {
    project: &'a Path,
    workspace: String,
    /// These stand in for the user's own variables, which a stranger's file must not read.
    arguments: &'a Variables,
}

pub fn read_devcontainer(
    path: &Path,
    options: &Options,
    resources: &mut dyn Resources,
) -> Result<Build> {
    let text = read_text(path)?;
    let folder = std::path::absolute(path)?.with_file_name("").canonicalize()?;
    let mut own = folder.ancestors().take(2).filter(|it| it.ends_with(".devcontainer"));
    let project =
        options.context.as_deref().or(own.next().and_then(Path::parent)).unwrap_or(&folder);
    read(&text, &folder, &project.canonicalize()?, options, resources)
        .with_context(|| path.display().to_string())
}

fn read(
    text: &str,
    folder: &Path,
    project: &Path,
    options: &Options,
    resources: &mut dyn Resources,
) -> Result<Build> {
    let syntax = |error: jsonc_parser::errors::ParseError| {
        anyhow!("line {}: {}", error.line_display(), shown(&error.kind().to_string()))
    };
    let mut file: Devcontainer =
        parse_to_serde_value(text, &ParseOptions::default()).map_err(syntax)?;
    let parsed =
        parse_to_ast(text, &Default::default(), &ParseOptions::default()).map_err(syntax)?.value;
    let line_of = |key: &str| {
        let start = parsed.as_ref()?.as_object()?.get(key)?.start();
        Some(text[..start].matches('\n').count() + 1)
    };
    for (key, advice) in
        REFUSED.into_iter().filter(|(key, _)| *key != "features" || !file.features.is_empty())
    {
        line_of(key).map_or(Ok(()), |line| {
            Err(anyhow!("line {line}: \"{key}\" is not supported; {advice}"))
        })?;
    }
    let mut values =
        Substitutions { project, workspace: String::new(), arguments: &options.arguments };
    let workspace =
        file.workspace_folder.as_deref().unwrap_or("/workspaces/${localWorkspaceFolderBasename}");
    values.workspace = absolute("/", &values.apply(workspace, &Variables::new()));

    let mut build = file.build_image(folder, &values, options, resources)?;
    file.apply_settings(&mut build, &values);
    let commands = [
        ("onCreateCommand", file.on_create_command.take()),
        ("updateContentCommand", file.update_content_command.take()),
        ("postCreateCommand", file.post_create_command.take()),
    ];
    let (mut steps, mut tree, settings) = (Vec::new(), None, &build.settings);
    for (key, command) in commands {
        for argv in command.into_iter().flat_map(Command::into_argvs) {
            let tree = *tree.insert(tree.map_or_else(|| resources.store_tree(project), Ok)?);
            let source = MountSource::Files(StepFiles::Tree { tree, path: ".".into() });
            let (target, chown) = (values.workspace.clone(), settings.user.clone());
            let secrets = options.secrets.iter().map(Mount::readable_secret);
            steps.push(Step {
                run: Some(argv.iter().map(|word| values.apply(word, &settings.env)).collect()),
                user: settings.user.clone(),
                directory: Some(values.workspace.clone()),
                mounts: Some(
                    secrets.chain([Mount { source, target, chown, mode: None }]).collect(),
                ),
                title: Some(format!("line {}: {key}", line_of(key).unwrap_or(1))),
                ..Step::default()
            });
        }
    }
    if !steps.is_empty() {
        let workspace = shown(&values.workspace);
        build.notices.push(format!(
            "the template keeps only what the create commands write outside {workspace}"
        ));
    }
    build.stages.last_mut().into_iter().for_each(|stage| stage.steps.append(&mut steps));
    let unused = UNUSED.into_iter().filter_map(|key| {
        Some(format!("line {}: \"{key}\" has no effect on a template", line_of(key)?))
    });
    build.notices.extend(unused);
    Ok(build)
}

impl Devcontainer {
    fn build_image(
        &self,
        folder: &Path,
        values: &Substitutions<'_>,
        options: &Options,
        resources: &mut dyn Resources,
    ) -> Result<Build> {
        let apply = |text: &str| values.apply(text, &Variables::new());
        let inside = |name: &str| -> Result<PathBuf> {
            let path = folder
                .join(apply(name))
                .canonicalize()
                .with_context(|| format!("cannot find \"{}\"", shown(name)))?;
            ensure!(
                path.starts_with(values.project),
                "\"{}\" is outside the project; name its top with --context",
                shown(name)
            );
            Ok(path)
        };
        let given = self.build.args.iter().map(|(name, value)| (name.clone(), apply(value)));
        let options = Options {
            context: Some(inside(
                self.build.context.as_deref().or(self.context.as_deref()).unwrap_or("."),
            )?),
            arguments: given.chain(options.arguments.clone()).collect(),
            target: options.target.clone().or(self.build.target.clone()),
            secrets: options.secrets.clone(),
        };
        match (
            self.build.dockerfile.as_ref().or(self.docker_file.as_ref()),
            self.image.as_deref().map(apply),
        ) {
            (Some(name), _) => read_dockerfile(&inside(name)?, &options, resources),
            (None, Some(image)) if !image.contains(char::is_whitespace) => {
                let context = Source {
                    root: folder.into(),
                    ignored: Default::default(),
                    keeps_attributes: false,
                };
                let build = evaluate(&format!("FROM {image}"), context, &options, resources);
                // The line of an error is that of the text above, which the user has never seen.
                let build = build.map_err(|error| {
                    anyhow!(
                        "\"image\": {}",
                        error
                            .chain()
                            .skip(1)
                            .map(ToString::to_string)
                            .collect::<Vec<_>>()
                            .join(": ")
                    )
                });
                Ok(Build { notices: Vec::new(), ..build? })
            }
            _ => bail!("it needs an \"image\", or a \"build\" with a \"dockerfile\""),
        }
    }

    /// Applies the defaults that the image gives, and then this file's own settings.
    fn apply_settings(&self, build: &mut Build, values: &Substitutions<'_>) {
        let label = build.labels.get(METADATA_LABEL).map_or("[]", String::as_str);
        let of_image: Vec<Self> = serde_json::from_str(label).unwrap_or_default();
        let (layers, settings) = (of_image.iter().chain([self]), &mut build.settings);
        let users = layers
            .clone()
            .flat_map(|it| &it.container_user)
            .chain(layers.clone().flat_map(|it| &it.remote_user));
        settings.user =
            users.last().map(|user| values.apply(user, &settings.env)).or(settings.user.take());
        let of_container =
            layers.clone().flat_map(|it| &it.container_env).map(|(name, it)| (name, Some(it)));
        let remote = layers.flat_map(|it| &it.remote_env).map(|(name, it)| (name, it.as_ref()));
        for (name, value) in of_container.chain(remote) {
            match value.map(|value| values.apply(value, &settings.env)) {
                Some(value) => settings.env.insert(name.clone(), value),
                None => settings.env.remove(name),
            };
        }
        settings.workspace = Some(values.workspace.clone());
    }
}

impl Command {
    fn into_argvs(self) -> Vec<Vec<String>> {
        match self {
            Self::Script(script) if script.is_empty() => Vec::new(),
            Self::Script(script) => vec![vec!["/bin/sh".into(), "-c".into(), script]],
            Self::Argv(argv) => Vec::from_iter(Some(argv).filter(|argv| !argv.is_empty())),
            Self::Several(commands) => commands.into_values().flat_map(Self::into_argvs).collect(),
        }
    }
}

impl Substitutions<'_> {
    /// Leaves any other `${…}` as it is, for a shell.
    fn apply(&self, text: &str, env: &Variables) -> String {
        let base_name =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let value_of = |name: &str| {
            let mut parts = name.splitn(3, ':');
            let (scope, variable, default) =
                (parts.next()?, parts.next().unwrap_or_default(), parts.next());
            let look_up = |all: &Variables| {
                all.get(variable).map(String::as_str).or(default).unwrap_or_default().to_owned()
            };
            Some(match scope {
                "localEnv" | "env" => look_up(self.arguments),
                "containerEnv" => look_up(env),
                "containerWorkspaceFolder" => self.workspace.clone(),
                "containerWorkspaceFolderBasename" => base_name(self.workspace.as_ref()),
                "localWorkspaceFolder" => self.project.to_string_lossy().into(),
                "localWorkspaceFolderBasename" => base_name(self.project),
                _ => return None,
            })
        };
        let mut parts = text.split("${");
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |done, part| {
            match part.split_once('}').and_then(|(name, rest)| Some(value_of(name)? + rest)) {
                Some(replaced) => done + &replaced,
                None => format!("{done}${{{part}"),
            }
        })
    }
}
