//! Translates E2B's description of a build into our steps and settings.

use hotcell_api::{
    Code, E2B_TEMPLATE, Error, Extract, Ready, Stage, StageBase, Step, StepFiles, TemplateSettings,
};
use hotcell_dockerfile::{DEFAULT_PATH, Expander, Variables, absolute};
use hotcell_protocol::escape_start;
use hotcell_store::Digest;
use serde::{Deserialize, Serialize};

use super::own_name;
use crate::e2b::control::Others;
use crate::e2b::errors::unsupported;

/// The image that the SDKs start from by default. The template `e2b` stands in for it.
const DEFAULT_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
const DEFAULT_USER: &str = "user";
const PROVISION: &str = include_str!("provision.sh");
const MAX_STEPS: usize = 250;
const MAX_VARIABLE_BYTES: usize = 24 << 10;
const READY_TIMEOUT_MS: u64 = 600_000;
/// E2B checks readiness once. We check each warm clone too, so the first success leaves this mark.
const READY_MARK: &str = "/dev/shm/.ready";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    steps: Vec<Instruction>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
enum Registry {
    #[serde(rename = "registry")]
    Login {
        username: String,
        password: String,
    },
    Gcp {
        service_account_json: String,
    },
    Aws {},
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instruction {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

pub enum Origin {
    /// A reference, and a user's name and password.
    Image(String, Option<(String, String)>),
    Template(String),
}

impl Recipe {
    pub fn origin(&self) -> Result<Origin, Error> {
        self.others.refuse("")?;
        if self.steps.len() > MAX_STEPS {
            return Err(
                Code::LimitExceeded.because(format!("a build has at most {MAX_STEPS} steps"))
            );
        }
        let login = match self.from_image_registry.clone() {
            None => None,
            Some(Registry::Login { username, password }) => Some((username, password)),
            Some(Registry::Gcp { service_account_json }) => {
                Some(("_json_key".into(), service_account_json))
            }
            Some(Registry::Aws {}) => {
                return Err(unsupported(
                    "AWS keys for a registry (give the user AWS and a login password instead)",
                ));
            }
        };
        match (self.from_image.as_deref(), self.from_template.as_deref()) {
            (Some(image), None) if DEFAULT_IMAGES.contains(&image) => {
                Ok(Origin::Template(E2B_TEMPLATE.into()))
            }
            (Some(image), None) => Ok(Origin::Image(image.into(), login)),
            (None, Some(name)) => Ok(Origin::Template(own_name(name))),
            _ => Err(Code::InvalidRequest.because("give either fromImage or fromTemplate")),
        }
    }
}

/// Returns the SDKs' name for the step that has this title.
pub fn step_of(title: &str) -> Option<String> {
    let step = title.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    step.map(|(step, _)| step.into()).or(title.starts_with("taking").then(|| "finalize".into()))
}

pub struct Translator {
    stage: Stage,
    /// What the template's commands get. As at E2B, the steps' variables are not among them, since
    /// they may hold the build's secrets.
    settings: TemplateSettings,
    variables: Variables,
    user: String,
    is_forced: bool,
}

impl Translator {
    pub fn of_template(from: StageBase, parent: TemplateSettings) -> Self {
        let (user, image_directory) =
            (parent.user.clone().unwrap_or(DEFAULT_USER.into()), parent.own_directory());
        let settings = TemplateSettings { env: parent.env, image_directory, ..Default::default() };
        Self {
            stage: Stage { from, steps: Vec::new() },
            settings,
            variables: Variables::new(),
            user,
            is_forced: false,
        }
    }

    pub fn of_image(from: StageBase, env: &[String], directory: Option<String>) -> Self {
        let env = env
            .iter()
            .filter_map(|it| it.split_once('='))
            .map(|(name, it)| (name.into(), it.into()));
        let image_directory = directory.map(|it| absolute("/", &it)).filter(|it| it != "/");
        let mut translator = Self::of_template(
            from,
            TemplateSettings { env: env.collect(), image_directory, ..Default::default() },
        );
        translator.provision("[base] adding the user and the tools of every sandbox", &["base"]);
        translator
    }

    /// `blob_of` finds the uploaded archive that has a client's hash.
    pub fn translate(
        mut self,
        recipe: &Recipe,
        blob_of: impl Fn(&str) -> Option<Digest>,
    ) -> Result<(Stage, TemplateSettings), Error> {
        for (Instruction { kind, args, files_hash, force }, number) in recipe.steps.iter().zip(1..)
        {
            self.is_forced |= *force == Some(true);
            // The values of variables stay out of the log.
            let shown = args.iter().step_by(if matches!(&**kind, "ENV" | "ARG") { 2 } else { 1 });
            let text =
                Vec::from_iter([kind].into_iter().chain(shown).map(|it| it.replace('\n', "; ")))
                    .join(" ");
            let title = format!("[{number}] {}", String::from_iter(text.trim().chars().take(100)));
            let blob = files_hash.as_deref().and_then(&blob_of);
            self.follow(&title, kind, args, blob).map_err(|cause| {
                Code::InvalidRequest
                    .because(format!("{}: {cause}", escape_start(title.as_bytes(), 200)))
            })?;
        }
        if matches!(self.stage.from, StageBase::Image(_)) {
            self.provision("[finalize] opening /usr/local and /code to every user", &["finalize"]);
        }
        self.settings.env.extend(
            self.variables.get_key_value("PATH").map(|(name, it)| (name.clone(), it.clone())),
        );
        self.settings.user = Some(self.user.clone());
        self.add_service(recipe);
        Ok((self.stage, self.settings))
    }

    fn follow(
        &mut self,
        title: &str,
        kind: &str,
        args: &[String],
        blob: Option<Digest>,
    ) -> Result<(), String> {
        let given = |index: usize| args.get(index).filter(|it| !it.is_empty()).cloned();
        match (kind.to_uppercase().as_str(), args) {
            ("RUN", [script, ..]) => {
                let (user, env) = (given(1).unwrap_or(self.user.clone()), Some(self.env()));
                let (run, directory) = (Some(in_bash(script)), Some(self.directory_of(&user)));
                self.add(title, Step { run, user: Some(user), env, directory, ..Step::default() });
            }
            ("COPY", [source, to, ..]) => {
                let files = StepFiles::Archive(
                    blob.ok_or("its files were not uploaded; start the build again")?,
                );
                // The client has chosen the files. They are copied from the directory before the
                // first wildcard.
                let plain = Vec::from_iter(
                    source.split('/').take_while(|it| !it.contains(['*', '?', '[', '{'])),
                );
                let is_directory = plain.len() < source.split('/').count() || to.ends_with('/');
                let to = absolute(&self.directory_of(&self.user), to)
                    + if is_directory { "/" } else { "" };
                let chown = given(2).or(Some(self.user.clone()));
                let extract =
                    Some(Extract { files, from: plain.join("/"), to, chown, chmod: given(3) });
                self.add(title, Step { extract, ..Step::default() });
            }
            ("WORKDIR", [path, ..]) => {
                let mkdir = Some(absolute(
                    self.settings.image_directory.as_deref().unwrap_or("/"),
                    &self.expand(path)?,
                ));
                self.settings.image_directory = mkdir.clone();
                self.add(title, Step { mkdir, user: Some(self.user.clone()), ..Step::default() });
            }
            ("USER", [name, ..]) => {
                self.user = self.expand(name)?;
                let is_name =
                    self.user.starts_with(char::is_alphabetic) && !self.user.contains(':');
                if is_name && !["root", DEFAULT_USER].contains(&self.user.as_str()) {
                    self.provision(
                        title,
                        &["user", &self.user.clone(), &given(1).unwrap_or_default()],
                    );
                }
            }
            ("ENV" | "ARG", _) if args.len().is_multiple_of(2) => {
                for [name, value] in args.as_chunks().0 {
                    self.variables.insert(name.clone(), self.expand(value)?);
                    if self.variables.iter().map(|(name, it)| name.len() + it.len()).sum::<usize>()
                        > MAX_VARIABLE_BYTES
                    {
                        return Err(format!(
                            "a build's variables pass the limit of {MAX_VARIABLE_BYTES} bytes"
                        ));
                    }
                }
            }
            _ => return Err("this kind of step is unknown, or lacks an argument".into()),
        }
        Ok(())
    }

    /// As at E2B, the service is started once, and is in the snapshot.
    fn add_service(&mut self, Recipe { start_cmd, ready_cmd, .. }: &Recipe) {
        let [start, ready] =
            [start_cmd, ready_cmd].map(|it| it.as_deref().filter(|it| !it.is_empty()));
        if start.or(ready).is_none() {
            return;
        }
        let with_variables = |script: &str| {
            let variables = self.variables.iter().map(|(name, value)| format!("{name}={value}"));
            let at_home = if self.settings.image_directory.is_some() { "" } else { "cd\n" };
            Vec::from_iter(
                ["env".into()]
                    .into_iter()
                    .chain(variables)
                    .chain(in_bash(&format!("{at_home}{script}"))),
            )
        };
        let check = format!(
            "[ -e {READY_MARK} ] || {{ (\n{}\n) && : > {READY_MARK}; }}",
            ready.unwrap_or("sleep 20")
        );
        let (start, command) =
            (with_variables(start.unwrap_or("true")), Some(with_variables(&check)));
        self.settings.ready =
            Some(Ready { port: None, command, timeout_ms: Some(READY_TIMEOUT_MS) });
        (self.settings.start, self.settings.on_claim) = (Some(start), Some(vec!["true".into()]));
    }

    fn provision(&mut self, title: &str, arguments: &[&str]) {
        let argv = ["/bin/sh", "-c", PROVISION, "provision"]
            .iter()
            .chain(arguments)
            .map(|it| it.to_string());
        let (run, directory) = (Some(argv.collect()), Some("/".into()));
        self.add(title, Step { run, env: Some(Variables::new()), directory, ..Step::default() });
    }

    fn add(&mut self, title: &str, step: Step) {
        self.stage.steps.push(Step { title: Some(title.into()), no_cache: self.is_forced, ..step });
    }

    fn env(&self) -> Variables {
        self.settings.env.clone().into_iter().chain(self.variables.clone()).collect()
    }

    /// Replaces `$NAME` and its kin. A backslash is an ordinary character.
    fn expand(&self, text: &str) -> Result<String, String> {
        let usual =
            [("PATH", DEFAULT_PATH), ("HOME", "/root")].map(|(name, it)| (name.into(), it.into()));
        let variables = &usual.into_iter().chain(self.env()).collect();
        Expander { variables, escape: '\\' }
            .document(&text.replace('\\', r"\\"))
            .map_err(|it| it.to_string())
    }

    fn directory_of(&self, user: &str) -> String {
        let home = match user.split(':').next().unwrap_or_default() {
            "root" | "0" => "/root".into(),
            name if name.starts_with(char::is_alphabetic) => format!("/home/{name}"),
            _ => "/".into(),
        };
        self.settings.image_directory.clone().unwrap_or(home)
    }
}

/// A login shell resets `PATH`, and a build's guest has no script in its profile that restores it.
fn in_bash(script: &str) -> Vec<String> {
    ["/bin/bash", "-l", "-c", &format!("PATH=${{HOTCELL_PATH:+$HOTCELL_PATH:}}$PATH; {script}")]
        .map(Into::into)
        .into()
}
