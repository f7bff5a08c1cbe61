//! Runs a private daemon for the matrix, in namespaces that hold only the registry and the
//! tripwire.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use hotcell_api::{
    CommandSpec, KeyRequest, NewKey, Profile, ProfileChoice, RiskSignal, Routing, Rule,
    SandboxSpec, TaskRequest, TenantReport, TenantRequest, Trust,
};
use hotcell_home::Home;
use hotcell_runtime::{JailConfig, Jails, confine, host};
use reqwest::Method;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

use super::detectors::{Detectors, TRIPWIRE};
use super::project::Project;
use super::registry::{self, Registry};
use crate::arguments::{Down, Profiles};
use crate::client::Client;
use crate::commands::bench::await_quiet;
use crate::commands::daemon;
use crate::commands::input::Input;
use crate::places;
use crate::terminal::note;

/// Disks and process counts are small, so that the attacks reach their limits quickly.
const CONFIG: &str = "[tasks]\nmax_processes = 128\n[templates.base]\npool = 1\nmax_pool = 1\nroot_disk = '256 MiB'\n";
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);

pub struct Testbed {
    /// A client that acts as the home's owner.
    pub client: Client,
    pub registry: Registry,
    pub detectors: RefCell<Detectors>,
    pub jails: Arc<Jails>,
    tenants: Cell<u32>,
    is_interrupted: Arc<AtomicBool>,
    daemon: Daemon,
}

/// The private daemon's home. The daemon is stopped on drop.
struct Daemon(TempDir);

impl Testbed {
    pub fn open(output: &Path, profiles: &[Profile]) -> Result<Self> {
        // This avoids /tmp, which is often in memory or mounted nodev.
        let (parent, assets) = (Path::new("/var/tmp"), places::assets()?);
        let advice = "the matrix can leave it out with --profiles, or run inside `hotcell emulate`";
        for profile in profiles {
            let problem = host::findings_for(*profile, &parent.join("hotcell-matrix"))
                .into_iter()
                .find(|it| it.clone().require().is_err());
            problem.map_or(Ok(()), |problem| {
                Err(anyhow!("the profile {profile} cannot run here: {}; {advice}", problem.message))
            })?;
        }
        confine::isolate_from_host(&[registry::ADDRESS, TRIPWIRE])?;
        let is_interrupted = Arc::<AtomicBool>::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        let daemon = Daemon(tempfile::Builder::new().prefix("hotcell-matrix.").tempdir_in(parent)?);
        let home = daemon.home();
        fs::write(home.config_file(), CONFIG)?;
        daemon::start(
            &home,
            &assets,
            false,
            (&Profiles { profiles: Some(profiles.to_vec()) }, &Default::default()),
        )?;
        Ok(Self {
            client: Client::of_home(&home)?,
            registry: Registry::start()?,
            detectors: Detectors::set(&output.canonicalize()?)?.into(),
            jails: Jails::new(&home.0, JailConfig::with_overrides(toml::Table::new())?)?,
            tenants: Cell::new(0),
            is_interrupted,
            daemon,
        })
    }

    pub fn scratch(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(self.daemon.0.path())?)
    }

    pub fn require_uninterrupted(&self) -> Result<()> {
        ensure!(!self.is_interrupted.load(Ordering::Relaxed), "interrupted; nothing was written");
        Ok(())
    }

    /// Waits until the daemon is idle, and returns how many guests are in the pools.
    pub fn await_quiet(&self) -> Result<usize> {
        self.require_uninterrupted()?;
        Ok(await_quiet(&self.client)?.pool.ready)
    }

    /// Replaces the previous tenant with a new one that has nothing stored and may use any profile.
    pub fn new_tenant(&self) -> Result<Client> {
        let (client, number) = (&self.client, self.tenants.replace(self.tenants.get() + 1));
        if number > 0 {
            client.delete(&["tenants", &format!("trial-{}", number - 1)])?;
        }
        let (name, waived) = (
            format!("trial-{number}"),
            [RiskSignal::Secrets, RiskSignal::NativeCode, RiskSignal::Root],
        );
        let tenant = TenantRequest {
            ceiling: Some(vec![registry_rule()?]),
            floor: Some(Profile::Container),
            waived: Some(waived.into()),
            ..Default::default()
        };
        client.exchange::<TenantReport>(
            client.request(Method::PUT, &["tenants", &name], &[]).json(&tenant),
        )?;
        let key = KeyRequest { tenant: Some(name), trust: Trust::Internal, ..Default::default() };
        Ok(client.with_key(client.post::<NewKey>(&["keys"], &key)?.key))
    }

    /// Asks which profile `auto` chooses. This runs as the tenant `default`, which has no floor and
    /// no waivers.
    pub fn route(&self, project: &Project) -> Result<Routing> {
        let input = Input::of_directory(&project.directory)?;
        let mut request = self.request(&input, ProfileChoice::Auto, &project.test);
        request.sandbox.trust = project.trust;
        request.sandbox.network.allow.extend(project.install.as_ref().map(|_| Rule::PUBLIC));
        input.with_upload(&self.client, || self.client.post(&["routing"], &request))
    }

    pub fn request(&self, input: &Input, profile: ProfileChoice, script: &str) -> TaskRequest {
        let detectors = self.detectors.borrow();
        let env = [
            ("REGISTRY", registry::URL.into()),
            ("TRIPWIRE", TRIPWIRE.to_string()),
            ("CANARIES", detectors.canaries.display().to_string()),
            ("MARK", detectors.mark.clone()),
        ];
        let command = CommandSpec {
            argv: ["sh", "-c", script].map(Into::into).to_vec(),
            env: env.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            timeout_ms: Some(crate::commands::whole_milliseconds(DEFAULT_TIMEOUT)),
            ..Default::default()
        };
        let sandbox = SandboxSpec { profile, trust: Trust::Internal, ..input.spec.clone() };
        TaskRequest { command, sandbox, ..Default::default() }
    }
}

pub fn registry_rule() -> Result<Rule> {
    format!("{}:80", registry::ADDRESS).parse().map_err(|problem: String| anyhow!(problem))
}

impl Daemon {
    fn home(&self) -> Home {
        Home(self.0.path().into())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Err(error) =
            daemon::stop(&self.home(), &Down { timeout: Some(Duration::ZERO), ..Down::default() })
        {
            note(format_args!("cannot stop the matrix's daemon: {error:#}"));
        }
    }
}
