//! `hotcell template build`: finds the file, and makes the request that it describes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{SandboxSpec, TemplateRequest, check_template_name};
use hotcell_dockerfile::{Options, read_devcontainer, read_dockerfile};

use super::file::Recipe;
use super::resources::Fetcher;
use crate::arguments::Build;
use crate::client::Client;
use crate::commands::containment::read_small;
use crate::commands::whole_milliseconds;
use crate::terminal::note;

/// What a directory is searched for.
const NAMES: [&str; 6] = [
    "Dockerfile",
    "Containerfile",
    ".devcontainer/devcontainer.json",
    ".devcontainer.json",
    "devcontainer.json",
    "template.toml",
];

pub struct Order {
    pub name: String,
    pub pool: Option<u16>,
    file: PathBuf,
    kind: Kind,
    containment: SandboxSpec,
}

enum Kind {
    Recipe(Box<Recipe>),
    Dockerfile,
    Devcontainer,
}

impl Order {
    /// Checks all that needs no daemon.
    pub fn read(options: &Build) -> Result<Self> {
        let file = find_file(&options.path)?;
        let kind = match file.extension().and_then(|it| it.to_str()) {
            Some("json" | "jsonc") => Kind::Devcontainer,
            extension if extension != Some("toml") && is_dockerfile(&file)? => Kind::Dockerfile,
            _ => Kind::Recipe(Recipe::load(&file, options.name.clone())?.into()),
        };
        let (name, pool) = match &kind {
            Kind::Recipe(recipe) => {
                ensure!(
                    options.build_arg.is_empty()
                        && options.target.is_none()
                        && options.context.is_none(),
                    "--build-arg, --target and --context are for a Dockerfile or a devcontainer.json"
                );
                (recipe.name.clone(), recipe.pool)
            }
            _ => (options.name.clone().map_or_else(|| name_of_project(&file), Ok)?, None),
        };
        check_template_name(&name)?;
        let (pool, containment) = (options.template.pool.or(pool), options.containment.spec()?);
        Ok(Self { name, pool, file, kind, containment })
    }

    pub fn request(&self, client: &Client, options: &Build) -> Result<TemplateRequest> {
        let SandboxSpec { network, secrets, trust, project, profile, .. } =
            self.containment.clone();
        let mut fetcher = Fetcher::new(client, &options.template.mirror)?;
        fetcher.allow = network.allow.clone();
        let reading = Options {
            context: options.context.clone(),
            arguments: options.build_arg.iter().cloned().collect(),
            target: options.target.clone(),
            secrets: secrets.keys().cloned().collect(),
        };
        let of_stages = |build: hotcell_dockerfile::Build| {
            build.notices.iter().for_each(note);
            TemplateRequest { stages: build.stages, settings: build.settings, ..Default::default() }
        };
        let mut request = match &self.kind {
            Kind::Recipe(recipe) => recipe.request(client)?,
            Kind::Dockerfile => of_stages(read_dockerfile(&self.file, &reading, &mut fetcher)?),
            Kind::Devcontainer => of_stages(read_devcontainer(&self.file, &reading, &mut fetcher)?),
        };
        for step in
            request.stages.iter_mut().flat_map(|stage| &mut stage.steps).chain(&mut request.steps)
        {
            step.timeout_ms = step.timeout_ms.or(options.timeout.map(whole_milliseconds));
        }
        Ok(TemplateRequest {
            settings: options.template.settings().over(&request.settings),
            source: self.file.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            no_cache: options.no_cache,
            network,
            secrets,
            trust,
            project,
            profile,
            ..request
        })
    }
}

fn find_file(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.into());
    }
    match Vec::from_iter(NAMES.into_iter().filter(|name| path.join(name).is_file()))[..] {
        [name] => Ok(path.join(name)),
        [] => bail!("{} has no Dockerfile and no devcontainer.json; name the file", path.display()),
        ref found => bail!("{} has {}; name the one to build", path.display(), found.join(" and ")),
    }
}

/// Any name may be a Dockerfile's or a recipe's, but no line of a recipe starts with `FROM` unless
/// it is inside a string.
fn is_dockerfile(file: &Path) -> Result<bool> {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    if name.contains("dockerfile") || name.contains("containerfile") {
        return Ok(true);
    }
    let text = String::from_utf8_lossy(&read_small(file)?).to_lowercase();
    let mut lines = text.lines().map(|line| line.trim_start_matches(['\u{feff}', ' ', '\t']));
    let first = lines.find(|line| !line.is_empty() && !line.starts_with('#'));
    Ok(matches!(first.and_then(|line| line.split_whitespace().next()), Some("from" | "arg")))
}

fn name_of_project(file: &Path) -> Result<String> {
    let file = file.canonicalize().with_context(|| format!("cannot read {}", file.display()))?;
    let mut names = file.ancestors().skip(1).filter_map(Path::file_name);
    let name = names.find(|name| *name != ".devcontainer").unwrap_or_default();
    let name = name.to_string_lossy().to_lowercase();
    check_template_name(&name)
        .ok()
        .context("its directory's name cannot be a template's; give --name")?;
    Ok(name)
}
