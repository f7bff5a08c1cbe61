//! Checks what a client asks for, and fills in the defaults.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{
    Code, CommandSpec, DEFAULT_TEMPLATE, Error, Origin, Result, Routing, SandboxSpec, Start,
    TemplateSettings, from_base64,
};
use hotcell_home::config::{self, MIN_DISK, drive_bytes};
use hotcell_protocol::{Access, Command, ExportOptions, escape_start};
use hotcell_runtime::Machine;
use hotcell_store::{Digest, Node};
use hotcell_sync::blocking;
use serde::{Deserialize, Serialize};

use crate::admission::Load;
use crate::containment::Containment;
use crate::engine::Engine;
use crate::template::{self, Template, check_guest_size};
use crate::tenancy::{GcPin, Tenant};

/// A request must fit one frame to the guest.
const MAX_COMMAND_BYTES: usize = 1 << 20;
const MAX_IGNORE_RULE_BYTES: usize = 1 << 20;
/// What each string costs on the wire besides its bytes, at most.
const STRING_OVERHEAD_BYTES: usize = 8;
const DEFAULT_USER: &str = "user";

/// The size of a guest, which stays what it was if its template changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub root_disk_bytes: u64,
}

impl Size {
    pub fn of(machine: &Machine) -> Self {
        Self {
            vcpus: machine.vcpus,
            memory_mib: machine.memory_mib,
            root_disk_bytes: machine.scratch_bytes,
        }
    }

    pub fn load(self) -> Load {
        Load {
            sandboxes: 1,
            vcpus: self.vcpus.into(),
            memory_bytes: u64::from(self.memory_mib) << 20,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// As the client named it.
    pub template: String,
    #[serde(default)]
    pub template_digest: Option<Digest>,
    /// The same for a tenant's own. A built-in one goes by its name, as `setup` may replace it.
    #[serde(default)]
    pub own_template: Option<Digest>,
    #[serde(default)]
    pub settings: TemplateSettings,
    #[serde(default)]
    pub vcpus: Option<u8>,
    #[serde(default)]
    pub memory_mib: Option<u32>,
    pub start: Start,
    pub base: Digest,
    pub git_dir: Option<Digest>,
    pub disk_bytes: u64,
    pub read_only: bool,
    pub export: ExportOptions,
    #[serde(default, skip_serializing_if = "Origin::is_default")]
    pub origin: Origin,
    #[serde(default)]
    pub containment: Containment,
    #[serde(default)]
    pub routing: Routing,
}

impl Plan {
    pub(super) fn access(&self) -> Access {
        if self.read_only { Access::ReadOnly } else { Access::ReadWrite }
    }

    /// `user` is that of its command, if one is named.
    pub async fn new(
        engine: &Engine,
        tenant: &Arc<Tenant>,
        spec: &SandboxSpec,
        user: Option<&str>,
    ) -> Result<Self> {
        let plan = Self::unrouted(engine, tenant, spec)?;
        let TemplateSettings { user: own, start, ready, on_claim, .. } = &plan.settings;
        let has_commands = start.is_some() || ready.is_some() || on_claim.is_some();
        let root =
            may_be_root(user.or(own.as_deref())) || (has_commands && may_be_root(own.as_deref()));
        Ok(Self { routing: engine.route(tenant, &plan, spec.profile, root).await?, ..plan })
    }

    fn unrouted(engine: &Engine, tenant: &Tenant, spec: &SandboxSpec) -> Result<Self> {
        let limits = &engine.config.tasks;
        let disk_bytes = spec.disk_bytes.unwrap_or(limits.disk.0);
        if !(MIN_DISK.0..=limits.max_disk.0).contains(&disk_bytes) {
            return Err(Code::LimitExceeded.because(format!(
                "the disk must be from {MIN_DISK} to {} (tasks.max_disk), not {disk_bytes} bytes",
                limits.max_disk
            )));
        }
        let rules = &spec.ignore_rules;
        let texts = rules.files.iter().flat_map(|file| [&file.directory, &file.patterns]);
        check_size("ignore_rules", texts.chain([&rules.subdirectory]), MAX_IGNORE_RULE_BYTES)?;
        check_guest_size(spec.vcpus, spec.memory_mib)?;
        let name = spec.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
        let template = engine.find_template(tenant, name)?;
        engine.require_trust(&template)?;
        Ok(Self {
            containment: Containment::new(engine, tenant, spec)?,
            routing: Routing::default(),
            template: if template.is_built_in() { template.title() } else { name.into() },
            template_digest: Some(template.digest),
            own_template: (!template.is_built_in()).then_some(template.digest),
            settings: template.manifest.settings.clone(),
            vcpus: spec.vcpus,
            memory_mib: spec.memory_mib,
            start: spec.start,
            base: spec.base.unwrap_or_else(Node::empty_digest),
            git_dir: spec.git_dir,
            disk_bytes: drive_bytes(disk_bytes),
            read_only: spec.read_only,
            origin: Origin::from(&spec.origin.parse()?),
            export: ExportOptions {
                include_ignored: spec.include_ignored,
                outer_rules: rules.compacted(),
            },
        })
    }

    /// What would make the same plan again, but for the secrets.
    pub fn spec(&self) -> SandboxSpec {
        let policy = self.containment.policy.clone();
        SandboxSpec {
            base: Some(self.base),
            git_dir: self.git_dir,
            template: Some(self.template_name()),
            vcpus: self.vcpus,
            memory_mib: self.memory_mib,
            disk_bytes: Some(self.disk_bytes),
            read_only: self.read_only,
            include_ignored: self.export.include_ignored,
            ignore_rules: self.export.outer_rules.clone(),
            origin: self.origin.clone(),
            start: Start::Pool,
            network: policy.network,
            secrets: BTreeMap::new(),
            trust: policy.trust,
            project: Some(policy.project),
            caches: policy.caches,
            profile: self.routing.profile.into(),
        }
    }

    fn template_name(&self) -> String {
        self.own_template.map_or(self.template.clone(), |digest| digest.to_string())
    }

    /// The stored trees that it needs.
    pub fn trees(&self) -> Vec<Digest> {
        [self.base].into_iter().chain(self.git_dir).collect()
    }

    /// Fails unless the tenant has those trees, and keeps them from the garbage collector.
    pub async fn pin_inputs(&self, tenant: &Arc<Tenant>) -> Result<GcPin> {
        let (hold, trees, tenant) =
            (tenant.fetch_and_pin(&self.trees(), &[]).await?, self.trees(), tenant.clone());
        blocking(move || {
            let mut fields = ["base", "git_dir"].into_iter().zip(trees);
            fields
                .try_for_each(|(field, tree)| tenant.require_sound_tree(field, tree))
                .map(|()| hold)
        })
        .await
    }

    pub fn find_template(&self, engine: &Engine, tenant: &Tenant) -> Result<Arc<Template>> {
        engine.find_template(tenant, &self.template_name())
    }

    pub fn load(&self, engine: &Engine, tenant: &Tenant) -> Result<Load> {
        Ok(engine
            .size_of(&*self.find_template(engine, tenant)?, self.vcpus, self.memory_mib)
            .load())
    }
}

/// Checks a command. `default_timeout` is for one that names none.
pub fn plan_command(
    mut spec: CommandSpec,
    limits: &config::Tasks,
    default_timeout: Option<Duration>,
) -> Result<CommandSpec> {
    spec.timeout_ms = spec.timeout_ms.or(default_timeout.map(|timeout| timeout.as_millis() as u64));
    let command = wire_command(&spec, limits, false)?;
    if command.argv.first().is_none_or(Vec::is_empty) {
        return Err(invalid("argv must name a program"));
    }
    check_env(&spec.env)?;
    if command.timeout.is_some_and(|timeout| timeout.is_zero() || timeout > limits.max_timeout) {
        return Err(Code::LimitExceeded.because(format!(
            "the timeout must be from 1ms to {} (tasks.max_timeout)",
            humantime::format_duration(limits.max_timeout)
        )));
    }
    let variables = command.env.iter().flat_map(|(name, value)| [name, value]);
    let texts = command.argv.iter().chain(variables).chain([&command.directory]);
    let texts = texts.map(Vec::as_slice).chain([command.user.as_bytes()]);
    if texts.clone().any(|text| text.contains(&0)) {
        return Err(invalid("argv, directory and user cannot hold a NUL"));
    }
    check_size("argv and env", texts, MAX_COMMAND_BYTES)?;
    if spec.argv_base64.is_some() {
        spec.argv =
            command.argv.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect();
    }
    Ok(spec)
}

pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((name, _)) = env.iter().find(is_bad) {
        let name = escape_start(name.as_bytes(), 100);
        return Err(invalid(format!(
            "env: \"{name}\" is no name for a variable, or its value holds a NUL"
        )));
    }
    check_size("the variables of env", env.iter().flat_map(<[_; 2]>::from), MAX_COMMAND_BYTES)
}

/// A planned command, as the agent takes it.
pub fn wire_command(
    spec: &CommandSpec,
    limits: &config::Tasks,
    leave_descendants: bool,
) -> Result<Command> {
    Ok(Command {
        argv: match &spec.argv_base64 {
            Some(exact) => {
                exact.iter().map(|word| from_base64("argv_base64", word)).collect::<Result<_>>()?
            }
            None => spec.argv.iter().cloned().map(Vec::from).collect(),
        },
        env: spec
            .env
            .iter()
            .map(|(name, value)| (name.clone().into(), value.clone().into()))
            .collect(),
        directory: spec.directory.clone().unwrap_or_default().into(),
        user: spec.user.clone().unwrap_or_else(|| DEFAULT_USER.into()),
        stdin: spec.stdin,
        terminal: spec.terminal.map(Into::into),
        timeout: spec.timeout_ms.map(Duration::from_millis),
        leave_descendants,
        max_processes: limits.max_processes,
    })
}

/// As far as the host can tell, which does not read the template's `/etc/passwd`.
pub fn may_be_root(user: Option<&str>) -> bool {
    let name = user.and_then(|user| user.split(':').next());
    name.is_some_and(|name| name == "root" || name.parse() == Ok(0_u32))
}

fn check_size(
    what: &str,
    texts: impl Iterator<Item = impl AsRef<[u8]>>,
    limit: usize,
) -> Result<()> {
    if texts.map(|text| text.as_ref().len() + STRING_OVERHEAD_BYTES).sum::<usize>() > limit {
        return Err(Code::LimitExceeded.because(format!("{what} pass the limit of {limit} bytes")));
    }
    Ok(())
}

fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidRequest.because(message)
}
