//! What a template's settings mean for the commands that run in it.

use std::time::Duration;

use hotcell_api::{Code, CommandSpec, Result, StartIn, TemplateSettings, check_port};
use hotcell_home::config::Tasks;
use hotcell_protocol::Command;
use hotcell_runtime::{Readiness, Service, WorkingSet};

use super::size::check_guest_size;
use super::workspace::check_workspace_path;
use crate::command::{check_env, plan_command, wire_command};

const MAX_SETTINGS_BYTES: usize = 32 << 10;
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_READY_TIMEOUT: Duration = Duration::from_mins(30);

const PORT_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// These three are Docker's defaults.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
const CHECK_RETRIES: u32 = 3;
const LEAST_CHECK_INTERVAL: Duration = Duration::from_secs(1);

const WARM_UP_TIMEOUT: Duration = Duration::from_mins(5);
/// Short runs of the programs that tasks use most, for a template's working set.
const PROBES: [&[&str]; 6] = [
    &["bash", "-c", "ls | grep . | sed p"],
    &[
        "sh",
        "-c",
        "git init -q r && cd r && echo >a && git add a && git status && git diff --cached",
    ],
    &["python3", "-c", "import json, os, re; print(0)"],
    &["node", "-e", "console.log(require('fs').statSync('.').size)"],
    &["sh", "-c", r"printf '#include <stdio.h>\nint main() { puts(__FILE__); }' >a.c && gcc a.c"],
    &["make", "--version"],
];

/// How a running service is checked.
pub struct HealthCheck {
    pub check: Readiness,
    pub interval: Duration,
    pub retries: u32,
}

pub trait SettingsExt {
    fn check(&self, limits: &Tasks) -> Result<()>;

    fn service(&self, limits: &Tasks) -> Result<Service>;

    /// The service that a guest has before its claim.
    fn pooled_service(&self, limits: &Tasks) -> Result<Service>;

    fn health_check(&self, limits: &Tasks) -> Result<Option<HealthCheck>>;

    fn claim_command(&self, limits: &Tasks) -> Result<Option<Command>>;

    fn working_set(&self, max_bytes: u64, limits: &Tasks) -> Result<WorkingSet>;

    /// Builds one of the template's own commands, which run without a workspace.
    fn own_command(
        &self,
        argv: &[String],
        timeout: Option<Duration>,
        limits: &Tasks,
    ) -> Result<Command>;
}

impl SettingsExt for TemplateSettings {
    fn check(&self, limits: &Tasks) -> Result<()> {
        let refuse = |words: &str| Err(Code::InvalidRequest.because(words));
        check_guest_size(self.vcpus, self.memory_mib)?;
        check_env(&self.env)?;
        if serde_json::to_vec(self)?.len() > MAX_SETTINGS_BYTES {
            return Err(Code::LimitExceeded.because(format!(
                "a template's settings pass the limit of {MAX_SETTINGS_BYTES} bytes"
            )));
        }
        self.workspace.as_deref().map(check_workspace_path).transpose()?;
        if [&self.directory, &self.image_directory]
            .into_iter()
            .flatten()
            .any(|it| !it.starts_with('/'))
        {
            return refuse("a template's working directory must be absolute");
        }
        let has_check = self
            .ready
            .as_ref()
            .is_some_and(|ready| ready.port.is_some() || ready.command.is_some());
        if self.start.is_some() != has_check || self.ready.is_some() != has_check {
            return refuse("start and ready go together, and ready needs a port or a command");
        }
        self.ready.as_ref().and_then(|ready| ready.port).map(check_port).transpose()?;
        if self.start.is_none() && (self.start_in.is_some() || self.health.is_some()) {
            return refuse("start_in and health need start");
        }
        self.health_check(limits)?;
        if self.service(limits)?.timeout > MAX_READY_TIMEOUT {
            return refuse("ready.timeout must be at most 30m");
        }
        // A dummy command validates the user and the directory, even if the template has no
        // command.
        self.own_command(&["true".into()], None, limits)?;
        self.working_set(0, limits)?;
        self.claim_command(limits).map(drop)
    }

    fn service(&self, limits: &Tasks) -> Result<Service> {
        let ready = self.ready.clone().unwrap_or_default();
        let check = ready.command.map(|argv| self.own_command(&argv, None, limits)).transpose()?;
        Ok(Service {
            directory: self.own_directory(),
            start: self
                .start
                .as_ref()
                .map(|argv| self.own_command(argv, None, limits))
                .transpose()?,
            ready: ready
                .port
                .map(Readiness::Port)
                .into_iter()
                .chain(check.map(Readiness::Command))
                .collect(),
            timeout: ready.timeout_ms.map_or(DEFAULT_TIMEOUT, Duration::from_millis),
            starts_in_each_clone: self.service_start() == Some(StartIn::Clone),
        })
    }

    fn pooled_service(&self, limits: &Tasks) -> Result<Service> {
        match self.service_start() {
            Some(StartIn::Claim) => {
                Self { start: None, ready: None, ..self.clone() }.service(limits)
            }
            _ => self.service(limits),
        }
    }

    fn health_check(&self, limits: &Tasks) -> Result<Option<HealthCheck>> {
        let (health, ready) =
            (self.health.clone().unwrap_or_default(), self.ready.clone().unwrap_or_default());
        let timeout =
            health.timeout_ms.map_or(CHECK_TIMEOUT, Duration::from_millis).min(limits.max_timeout);
        let (check, interval) = match (health.command, ready.port, ready.command) {
            (Some(argv), ..) | (None, None, Some(argv)) => (
                Readiness::Command(self.own_command(&argv, Some(timeout), limits)?),
                CHECK_INTERVAL,
            ),
            (None, Some(port), _) => (Readiness::Port(port), PORT_CHECK_INTERVAL),
            (None, None, None) => return Ok(None),
        };
        let interval =
            health.interval_ms.map_or(interval, Duration::from_millis).max(LEAST_CHECK_INTERVAL);
        let retries = health.retries.unwrap_or(CHECK_RETRIES);
        Ok((retries > 0).then_some(HealthCheck { check, interval, retries }))
    }

    fn claim_command(&self, limits: &Tasks) -> Result<Option<Command>> {
        let timeout = Some(DEFAULT_TIMEOUT.min(limits.max_timeout));
        self.on_claim.as_ref().map(|argv| self.own_command(argv, timeout, limits)).transpose()
    }

    fn working_set(&self, max_bytes: u64, limits: &Tasks) -> Result<WorkingSet> {
        let command = |argv: &[String], timeout: Duration| {
            let command = self.own_command(argv, Some(timeout.min(limits.max_timeout)), limits);
            command.map(|command| Command { leave_descendants: false, ..command })
        };
        // A command of root's would let all clones load kernel modules, so no probe is one.
        let probe = |argv: &[&str]| {
            let probe =
                command(&Vec::from_iter(argv.iter().map(|&word| word.into())), DEFAULT_TIMEOUT);
            probe.map(|probe| Command { user: "user".into(), directory: "/tmp".into(), ..probe })
        };
        Ok(WorkingSet {
            declared: self.warm_up.as_ref().map(|it| command(it, WARM_UP_TIMEOUT)).transpose()?,
            probes: PROBES.map(probe).into_iter().collect::<Result<_>>()?,
            max_bytes,
        })
    }

    fn own_command(
        &self,
        argv: &[String],
        timeout: Option<Duration>,
        limits: &Tasks,
    ) -> Result<Command> {
        let mut spec = self.complete(CommandSpec { argv: argv.to_vec(), ..CommandSpec::default() });
        spec.directory = self.own_directory().or_else(|| Some("/".into()));
        wire_command(&plan_command(spec, limits, timeout)?, limits, true)
    }
}
