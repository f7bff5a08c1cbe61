//! Checks a request for a build, and fills in what its steps leave to the settings.

use std::path::Path;
use std::time::Duration;

use hotcell_api::{
    Code, CommandSpec, CopyStep, DEFAULT_TEMPLATE, Error, Extract, Mount, MountSource, Result,
    Stage, StageBase, Step, StepFiles, TemplateRequest,
};
use hotcell_copy::Chmod;
use hotcell_guests::{plan_command, wire_command};
use hotcell_home::config::Tasks;
use hotcell_image::Limits;
use hotcell_protocol::{Command, WORKSPACE_DIR, escape_start};

const MAX_STAGES: usize = 64;
const MAX_STEPS: usize = 512;
const MAX_MOUNTS: usize = 64;
const MAX_SOURCE_CHARACTERS: usize = 500;
/// What a step copies from a stage must fit one frame to the guest.
const MAX_SELECTION_BYTES: usize = 64 << 10;

/// Takes the stages out of `request`. A request that names none has one.
pub fn take_stages(request: &mut TemplateRequest) -> Result<Vec<Stage>> {
    let (layers, steps) = (std::mem::take(&mut request.layers), std::mem::take(&mut request.steps));
    let stages = match (layers.is_empty(), request.parent.take(), request.stages.is_empty()) {
        (true, parent, true) => {
            vec![Stage {
                from: StageBase::Template(parent.unwrap_or(DEFAULT_TEMPLATE.into())),
                steps,
            }]
        }
        (false, None, true) => vec![Stage { from: StageBase::Image(layers), steps }],
        (true, None, false) if steps.is_empty() => std::mem::take(&mut request.stages),
        (false, Some(_), _) => return Err(invalid("give layers or a parent, and not both")),
        _ => return Err(invalid("with stages, give no layers, parent or steps")),
    };
    let has_too_many_layers = |stage: &Stage| matches!(&stage.from, StageBase::Image(layers) if layers.len() > Limits::default().layers);
    if stages.len() > MAX_STAGES
        || stages.iter().map(|stage| stage.steps.len()).sum::<usize>() > MAX_STEPS
        || stages.iter().any(has_too_many_layers)
    {
        return Err(Code::LimitExceeded.because(format!(
            "a build can have at most {MAX_STAGES} stages and {MAX_STEPS} steps, and an image 256 layers"
        )));
    } else if request.source.chars().count() > MAX_SOURCE_CHARACTERS {
        let limit = format!("at most {MAX_SOURCE_CHARACTERS} characters can describe its source");
        return Err(Code::LimitExceeded.because(limit));
    }
    for (stage, index) in stages.iter().zip(0..) {
        let copied = stage.steps.iter().flat_map(Step::files);
        if matches!(stage.from, StageBase::Stage(base) if base >= index)
            || copied
                .into_iter()
                .any(|it| matches!(it, StepFiles::Stage { stage, .. } if *stage >= index))
        {
            return Err(invalid("a stage can use only the stages before it"));
        }
    }
    Ok(stages)
}

/// What the last stage is built on, through any stages between.
pub fn origin(stages: &[Stage]) -> Option<&StageBase> {
    std::iter::successors(stages.last(), |stage| match stage.from {
        StageBase::Stage(index) => stages.get(usize::from(index)),
        _ => None,
    })
    .last()
    .map(|stage| &stage.from)
}

/// Completes and checks every step. Afterwards none has `copy`, and all have a title.
pub fn complete_steps(
    stages: &mut [Stage],
    request: &TemplateRequest,
    limits: &Tasks,
) -> Result<()> {
    for (step, number) in stages.iter_mut().flat_map(|stage| &mut stage.steps).zip(1..) {
        let (title, label) = match &step.title {
            Some(title) => (escape_start(title.as_bytes(), 200), None),
            None => (format!("step {number} ({})", summary(step)), Some(format!("step {number}"))),
        };
        complete(step, request, limits).map_err(|error| {
            error.code.because(format!("{}: {error}", label.as_ref().unwrap_or(&title)))
        })?;
        step.title = Some(title);
    }
    Ok(())
}

/// The command of a completed `run` step.
pub fn command_of(step: &Step, limits: &Tasks) -> Result<Command> {
    let spec = CommandSpec {
        argv: step.run.clone().unwrap_or_else(|| vec!["true".into()]),
        env: step.env.clone().unwrap_or_default(),
        directory: step.directory.clone(),
        user: step.user.clone(),
        ..CommandSpec::default()
    };
    let timeout = step.timeout_ms.map_or(limits.timeout, Duration::from_millis);
    wire_command(&plan_command(spec, limits, Some(timeout))?, limits, false)
}

fn complete(step: &mut Step, request: &TemplateRequest, limits: &Tasks) -> Result<()> {
    let kinds =
        [step.run.is_some(), step.copy.is_some(), step.extract.is_some(), step.mkdir.is_some()];
    if kinds.into_iter().filter(|is_given| *is_given).count() != 1 {
        return Err(invalid("give it either run or copy, or one of extract and mkdir"));
    }
    let (settings, user) = (&request.settings, step.user.get_or_insert_with(|| "root".into()));
    if let Some(CopyStep { tree, path, to }) = step.copy.take() {
        if settings.workspace.is_none() && Path::new(&to).starts_with(WORKSPACE_DIR) {
            return Err(keeps_nothing_in(WORKSPACE_DIR));
        }
        let files = StepFiles::Tree { tree, path };
        step.extract = Some(Extract {
            files,
            from: String::new(),
            to,
            chown: Some(user.clone()),
            chmod: None,
        });
    }
    if step.run.is_some() {
        step.env.get_or_insert_with(|| settings.env.clone());
        step.directory = step.directory.take().or(settings.own_directory()).or(Some("/".into()));
        step.mounts
            .get_or_insert_with(|| request.secrets.keys().map(Mount::readable_secret).collect());
    }
    if let Some(Extract { from, to, chown, chmod, .. }) = &step.extract {
        check_path(to)?;
        check_text(&format!("/{from}"))?;
        chown.iter().try_for_each(|name| check_text(name))?;
        chmod.iter().try_for_each(|mode| mode.parse::<Chmod>().map(drop).map_err(invalid))?;
        let own = ["/artifacts", "/dev", "/proc", "/sys"];
        own.into_iter()
            .find(|top| Path::new(to).starts_with(top))
            .map_or(Ok(()), |top| Err(keeps_nothing_in(top)))?;
    }
    step.mkdir.iter().chain(&step.directory).try_for_each(|path| check_path(path))?;
    step.mounts.iter().try_for_each(|mounts| check_mounts(mounts, request))?;
    for files in step.files() {
        if serde_json::to_vec(files)?.len() > MAX_SELECTION_BYTES {
            return Err(Code::LimitExceeded.because("the paths that it copies pass 64 KiB"));
        }
    }
    command_of(step, limits).map(drop)
}

fn check_mounts(mounts: &[Mount], request: &TemplateRequest) -> Result<()> {
    if mounts.len() > MAX_MOUNTS {
        return Err(Code::LimitExceeded.because(format!("a step has at most {MAX_MOUNTS} mounts")));
    }
    mounts.iter().try_for_each(|Mount { source, target, chown, .. }| {
        chown.iter().try_for_each(|name| check_text(name))?;
        match source {
            MountSource::Secret(name) | MountSource::SecretVariable(name)
                if !request.secrets.contains_key(name) =>
            {
                let name = escape_start(name.as_bytes(), 128);
                Err(invalid(format!("it needs a secret; add --secret {name}=@FILE")))
            }
            MountSource::SecretVariable(_) if target.contains('=') => {
                Err(invalid("a variable's name cannot hold ="))
            }
            MountSource::SecretVariable(_) => check_text(target),
            _ => check_path(target),
        }
    })
}

fn check_text(text: &str) -> Result<()> {
    match (1..4096).contains(&text.len()) && !text.contains('\0') {
        true => Ok(()),
        false => Err(invalid("a name or a path has 1 to 4,095 bytes, and no NUL")),
    }
}

fn check_path(path: &str) -> Result<()> {
    if path.starts_with('/') { check_text(path) } else { Err(invalid("give an absolute path")) }
}

fn keeps_nothing_in(top: &str) -> Error {
    invalid(format!("a template keeps nothing in {top}; copy to a place such as /opt"))
}

fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidRequest.because(message)
}

fn summary(step: &Step) -> String {
    let to = step.copy.as_ref().map(|copy| &copy.to).or(step.extract.as_ref().map(|it| &it.to));
    let what = match (step.run.as_deref().unwrap_or_default(), to, &step.mkdir) {
        (_, Some(to), _) => format!("copy to {to}"),
        (_, _, Some(path)) => format!("make {path}"),
        ([_, flag, script], ..) if flag.starts_with('-') && flag.ends_with('c') => {
            script.trim().replace('\n', "; ")
        }
        (argv, ..) => argv.join(" "),
    };
    escape_start(what.as_bytes(), 100)
}
