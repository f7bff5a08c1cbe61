//! Follows a Dockerfile's instructions, and collects the stages that its target needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{Health, ImageService, Stage, StageBase, Step, TemplateSettings, tcp_port};
use hotcell_copy::{Patterns, Source};

use crate::expand::{Expander, Variables, split_words};
use crate::instruction::{Command, Dockerfile, Flag, Instruction, Line};
use crate::{Build, Options, Resources, absolute, parse, read_text, shown};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
/// The build arguments that need no `ARG`.
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];
const MAX_STAGES: usize = 256;

pub(crate) struct Evaluator<'a> {
    pub file: &'a Dockerfile,
    pub context: Source,
    pub options: &'a Options,
    pub resources: &'a mut dyn Resources,
    /// Each stage's lines, from its `FROM` on.
    declared: Vec<&'a [Line]>,
    /// The build arguments from before the first `FROM`.
    globals: Variables,
    stages: Vec<Stage>,
    /// The index in `stages` and the final state of each declared stage or image that has one.
    finished: HashMap<String, (u16, State)>,
}

/// What the instructions of a stage have set so far.
#[derive(Clone, Default)]
pub(crate) struct State {
    env: Variables,
    arguments: Variables,
    pub user: Option<String>,
    pub directory: Option<String>,
    shell: Vec<String>,
    labels: BTreeMap<String, String>,
    has_triggers: bool,
    service: ImageService,
    /// Whether this stage has a `CMD` of its own, which an `ENTRYPOINT` leaves in place.
    has_own_cmd: bool,
    pub steps: Vec<Step>,
    /// How many stages are declared before this one. It can use only those.
    pub position: usize,
}

pub fn read_dockerfile(
    path: &Path,
    options: &Options,
    resources: &mut dyn Resources,
) -> Result<Build> {
    let beside = std::path::absolute(path)?.with_file_name("");
    let context = options.context.as_deref().unwrap_or(&beside);
    ensure!(context.is_dir(), "the context {} is no directory", context.display());
    let names = [
        path.with_added_extension("dockerignore"),
        context.join(".containerignore"),
        context.join(".dockerignore"),
    ];
    let ignored =
        names.iter().find(|name| name.exists()).map(|name| read_text(name)).transpose()?;
    let ignored = Patterns::new(ignored.iter().flat_map(|text| text.lines()));
    let (text, context) =
        (read_text(path)?, Source { root: context.into(), ignored, keeps_attributes: false });
    evaluate(&text, context, options, resources).with_context(|| path.display().to_string())
}

pub(crate) fn evaluate(
    text: &str,
    context: Source,
    options: &Options,
    resources: &mut dyn Resources,
) -> Result<Build> {
    let file = &parse::parse(text)?;
    let is_from = |line: &Line| matches!(line.instruction, Instruction::From { .. });
    let first = file.lines.iter().position(is_from).context("it has no FROM")?;
    let declared = Vec::from_iter(file.lines[first..].chunk_by(|_, next| !is_from(next)));
    ensure!(declared.len() <= MAX_STAGES, "it has more than {MAX_STAGES} stages");
    let platforms = ["BUILD", "TARGET"]
        .map(|side| PLATFORM.map(|(name, it)| (format!("{side}{name}"), it.into())));
    let (globals, (stages, finished)) =
        (platforms.into_iter().flatten().collect(), Default::default());
    let mut evaluator =
        Evaluator { file, context, options, resources, declared, globals, stages, finished };
    for line in &file.lines[..first] {
        let Instruction::Arg(text) = &line.instruction else {
            bail!("line {}: FROM must come first", line.number)
        };
        let mut state = State { arguments: evaluator.globals.clone(), ..State::default() };
        at(line, evaluator.declare(&mut state, text))?;
        evaluator.globals = state.arguments;
    }
    let target = match &options.target {
        None => evaluator.declared.len() - 1,
        Some(name) => evaluator.find_stage(name, usize::MAX).with_context(|| {
            let names = Vec::from_iter(
                evaluator.declared.iter().flat_map(|lines| name_of(lines)).map(shown),
            );
            format!(
                "it has no stage \"{}\"; its named stages are: {}",
                shown(name),
                names.join(", ")
            )
        })?,
    };
    let (_, State { env, user, directory, labels, service, .. }) = evaluator.stage(target)?;
    let settings = TemplateSettings {
        env,
        user: Some(user.unwrap_or("root".into())),
        image_directory: directory.filter(|directory| directory != "/"),
        image_service: service.unless_empty(),
        ..TemplateSettings::default()
    };
    Ok(Build { notices: evaluator.unused_arguments(), stages: evaluator.stages, settings, labels })
}

/// Names the line of an error, unless it comes from another stage's line.
fn at<T>(line: &Line, result: Result<T>) -> Result<T> {
    #[derive(Debug)]
    struct Place(usize);
    impl std::fmt::Display for Place {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "line {}", self.0)
        }
    }
    result.map_err(
        |error| if error.is::<Place>() { error } else { error.context(Place(line.number)) },
    )
}

fn name_of(lines: &[Line]) -> Option<&str> {
    let Instruction::From { name, .. } = &lines.first()?.instruction else { return None };
    name.as_deref()
}

impl State {
    /// `ENV` wins over `ARG`.
    pub fn variables(&self) -> Variables {
        self.arguments.clone().into_iter().chain(self.env.clone()).collect()
    }

    /// The argv of a command in either form.
    fn argv(&self, command: &Command) -> Vec<String> {
        let shell =
            hotcell_image::Config { shell: self.shell.clone(), ..Default::default() }.shell();
        match command {
            Command::Exec(argv) => argv.clone(),
            Command::Shell(script) | Command::Script(script) => {
                [shell, vec![script.clone()]].concat()
            }
        }
    }

    fn set_healthcheck(&mut self, flags: &[Flag], command: Option<&Command>) -> Result<()> {
        let mut health = Health { command: command.map(|it| self.argv(it)), ..Health::default() };
        self.service.start_period_ms = 0;
        for (name, value) in flags {
            let value = value.as_deref().unwrap_or_default();
            let wrong =
                || format!("HEALTHCHECK --{}={} is not understood", shown(name), shown(value));
            // As in Docker, 0 stands for the default.
            let time = || {
                let time = humantime::parse_duration(value).with_context(wrong)?;
                anyhow::Ok(u64::try_from(time.as_millis()).ok().filter(|time| *time > 0))
            };
            match name.as_str() {
                "interval" => health.interval_ms = time()?,
                "timeout" => health.timeout_ms = time()?,
                "start-period" => self.service.start_period_ms = time()?.unwrap_or(0),
                "start-interval" => {}
                "retries" => {
                    health.retries = Some(value.parse().with_context(wrong)?).filter(|it| *it > 0)
                }
                _ => bail!(wrong()),
            }
        }
        self.service.health = command.map(|_| health);
        Ok(())
    }

    pub fn absolute(&self, path: &str) -> String {
        absolute(self.directory.as_deref().unwrap_or("/"), path)
    }
}

impl Evaluator<'_> {
    pub fn expand(&self, variables: &Variables, word: &str) -> Result<String> {
        Expander { variables, escape: self.file.escape }.word(word)
    }

    /// Returns the index of the stage or the image that `--from` names.
    pub fn source_stage(&mut self, name: &str, position: usize) -> Result<u16> {
        let declared = name.parse().ok().or_else(|| self.find_stage(name, usize::MAX));
        match declared {
            Some(index) if index < position => Ok(self.stage(index)?.0),
            Some(_) => bail!("the stage \"{}\" must come before this one", shown(name)),
            None if let Some((index, _)) = self.finished.get(&format!("image {name}")) => {
                Ok(*index)
            }
            None => {
                let (from, state) = self.open(name)?;
                Ok(self.finish(format!("image {name}"), from, state).0)
            }
        }
    }

    fn find_stage(&self, name: &str, before: usize) -> Option<usize> {
        let name = name.to_lowercase();
        self.declared.iter().take(before).position(|lines| name_of(lines) == Some(&name))
    }

    /// Evaluates a declared stage once, after those that it uses.
    fn stage(&mut self, position: usize) -> Result<(u16, State)> {
        if let Some(finished) = self.finished.get(&position.to_string()) {
            return Ok(finished.clone());
        }
        let lines = self.declared[position];
        let (from, state) = at(&lines[0], self.start(&lines[0], position))?;
        let mut state = State { position, has_own_cmd: false, ..state };
        for line in &lines[1..] {
            let known = state.steps.len();
            at(line, self.follow(&mut state, &line.instruction))?;
            let title =
                format!("line {}: {}", line.number, String::from_iter(line.text.chars().take(100)));
            state.steps[known..].iter_mut().for_each(|step| step.title = Some(title.clone()));
        }
        Ok(self.finish(position.to_string(), from, state))
    }

    fn finish(&mut self, key: String, from: StageBase, mut state: State) -> (u16, State) {
        let index = u16::try_from(self.stages.len()).unwrap_or(u16::MAX);
        self.stages.push(Stage { from, steps: std::mem::take(&mut state.steps) });
        self.finished.entry(key).or_insert((index, state)).clone()
    }

    fn start(&mut self, line: &Line, position: usize) -> Result<(StageBase, State)> {
        let Instruction::From { flags, image, .. } = &line.instruction else {
            bail!("FROM must come first")
        };
        for (name, value) in flags {
            ensure!(name == "platform", "FROM has no option --{}", shown(name));
            let platform = self.expand(&self.globals, value.as_deref().unwrap_or_default())?;
            let is_ours =
                matches!(platform.trim_start_matches("linux/"), "amd64" | "x86_64" | "linux");
            ensure!(is_ours, "guests are linux/amd64, not {}", shown(&platform));
        }
        let image = self.expand(&self.globals, image)?;
        ensure!(!image.is_empty(), "the image's name is empty; is a --build-arg missing?");
        let (from, mut state) = match self.find_stage(&image, position) {
            Some(base) => {
                self.stage(base).map(|(index, state)| (StageBase::Stage(index), state))?
            }
            None => self.open(&image)?,
        };
        ensure!(
            !state.has_triggers,
            "{} has ONBUILD instructions, which are not supported; use a base without them",
            shown(&image)
        );
        state.env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        Ok((from, state))
    }

    fn open(&mut self, image: &str) -> Result<(StageBase, State)> {
        if image == "scratch" {
            return Ok((StageBase::Image(Vec::new()), State::default()));
        } else if let Some(name) = image.strip_prefix("localhost/") {
            let name = name.strip_suffix(":latest").unwrap_or(name);
            let settings = self.resources.template(name)?;
            let (directory, TemplateSettings { env, user, image_service, .. }) =
                (settings.own_directory(), settings);
            return Ok((
                StageBase::Template(name.into()),
                State {
                    env,
                    user,
                    directory,
                    service: image_service.unwrap_or_default(),
                    ..State::default()
                },
            ));
        }
        let (from, config) = self.resources.image(image)?;
        let state = State {
            env: config.variables(),
            service: ImageService::from(&config),
            user: config.user,
            directory: config.working_dir.map(|directory| absolute("/", &directory)),
            shell: config.shell,
            labels: config.labels,
            has_triggers: !config.on_build.is_empty(),
            ..State::default()
        };
        Ok((from, state))
    }

    fn follow(&mut self, state: &mut State, instruction: &Instruction) -> Result<()> {
        let variables = state.variables();
        match instruction {
            Instruction::Arg(text) => self.declare(state, text)?,
            Instruction::Env(text) => state.env.extend(self.assignments(&variables, text)?),
            Instruction::Shell(argv) => state.shell = argv.clone(),
            Instruction::User(text) => {
                state.user = Some(self.expand(&variables, text)?).filter(|it| !it.is_empty())
            }
            Instruction::Workdir(text) => {
                state.directory = Some(state.absolute(&self.expand(&variables, text)?));
                state.steps.push(Step {
                    mkdir: state.directory.clone(),
                    user: state.user.clone(),
                    ..Step::default()
                });
            }
            Instruction::Run { flags, command } => self.run(state, flags, command)?,
            Instruction::Copy { is_add, flags, sources, destination } => {
                self.copy(state, *is_add, flags, sources, destination)?;
            }
            Instruction::Entrypoint(command) => {
                state.service.entrypoint = state.argv(command);
                state.service.cmd.retain(|_| state.has_own_cmd);
            }
            Instruction::Cmd(command) => {
                (state.service.cmd, state.has_own_cmd) = (state.argv(command), true)
            }
            Instruction::Expose(words) => {
                for word in words {
                    let ports = self.expand(&variables, word)?;
                    state.service.ports.extend(ports.split_whitespace().filter_map(tcp_port));
                }
            }
            Instruction::Healthcheck { flags, command } => {
                state.set_healthcheck(flags, command.as_ref())?
            }
            Instruction::Onbuild => state.has_triggers = true,
            Instruction::From { .. } | Instruction::Metadata => {}
        }
        Ok(())
    }

    fn declare(&self, state: &mut State, text: &str) -> Result<()> {
        for word in split_words(text, self.file.escape) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
            let default = default.map(|it| self.expand(&state.variables(), it)).transpose()?;
            let value = self
                .options
                .arguments
                .get(name)
                .cloned()
                .or(default)
                .or(self.globals.get(name).cloned());
            state.arguments.extend(value.map(|value| (name.into(), value)));
        }
        Ok(())
    }

    /// Reads `NAME=VALUE…`, or the older form `NAME VALUE`.
    fn assignments(&self, variables: &Variables, text: &str) -> Result<Vec<(String, String)>> {
        let words = split_words(text, self.file.escape);
        let pairs: Option<Vec<_>> = match words.first().is_some_and(|word| word.contains('=')) {
            true => words.iter().map(|word| word.split_once('=')).collect(),
            false => text
                .trim()
                .split_once(char::is_whitespace)
                .map(|(name, it)| vec![(name, it.trim())]),
        };
        let pairs = pairs.context("write ENV NAME=VALUE, and quote a value that has blanks")?;
        let expand =
            |(name, value)| Ok((self.expand(variables, name)?, self.expand(variables, value)?));
        pairs.into_iter().map(expand).collect()
    }

    fn run(&mut self, state: &mut State, flags: &[Flag], command: &Command) -> Result<()> {
        let (mut mounts, mut offline) = (Vec::new(), false);
        for (name, value) in flags {
            let value = self.expand(&state.variables(), value.as_deref().unwrap_or_default())?;
            match (name.as_str(), value.as_str()) {
                ("mount", _) => mounts.extend(self.mount(state, &value)?),
                ("network", "none") => offline = true,
                ("network", "default" | "host") | ("security", "sandbox") => {}
                _ => bail!("RUN --{}={} is not supported", shown(name), shown(&value)),
            }
        }
        let argv = match command {
            Command::Exec(_) | Command::Shell(_) => state.argv(command),
            Command::Script(text) => {
                mounts.push(self.mount_script(text)?);
                mounts.last().map(|mount| mount.target.clone()).into_iter().collect()
            }
        };
        let proxies = self.options.arguments.clone().into_iter().filter(|(name, _)| is_proxy(name));
        state.steps.push(Step {
            run: Some(argv),
            user: state.user.clone(),
            env: Some(proxies.chain(state.variables()).collect()),
            directory: Some(state.absolute("")),
            mounts: Some(mounts),
            offline,
            ..Step::default()
        });
        Ok(())
    }

    fn unused_arguments(&self) -> Vec<String> {
        let declarations = self.file.lines.iter().flat_map(|line| match &line.instruction {
            Instruction::Arg(text) => split_words(text, self.file.escape),
            _ => Vec::new(),
        });
        let declared = BTreeSet::from_iter(declarations.flat_map(|word| word.split('=').next()));
        let unused = self
            .options
            .arguments
            .keys()
            .filter(|it| !declared.contains(it.as_str()) && !is_proxy(it));
        unused.map(|name| format!("no ARG declares the build argument {}", shown(name))).collect()
    }
}

fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}
