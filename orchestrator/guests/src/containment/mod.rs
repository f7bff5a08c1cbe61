//! What a guest may reach, and the secrets and caches that it is given.

mod caches;
mod decoys;
mod filters;
mod secrets;

use hotcell_api::{
    Code, IpNet, MountedVolume, NetworkSpec, Policy, Result, Rule, SandboxSpec, VolumeMount,
};
use hotcell_home::config::Config;
use hotcell_store::Node;
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};

use self::caches::{check_mount_paths, check_project};
pub(crate) use self::decoys::DecoyPlan;
pub use self::filters::Filters;
pub(crate) use self::filters::NetworkRules;
pub(crate) use self::secrets::Secrets;

const MAX_RULES: usize = 256;
const MAX_BROKERS: usize = 32;

/// The part of a plan that holds the policy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Containment {
    pub policy: Policy,
    /// The secrets, encrypted.
    sealed: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    denied: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) decoys: Option<DecoyPlan>,
}

impl Containment {
    pub fn new(
        config: &Config,
        tenant: &Tenant,
        spec: &SandboxSpec,
        workspace: &str,
    ) -> Result<Self> {
        let NetworkSpec { allow, brokers } = spec.network.clone();
        let mut allow = expand_sets(config, allow)?;
        if brokers.len() > MAX_BROKERS {
            return Err(
                Code::LimitExceeded.because(format!("there can be at most {MAX_BROKERS} brokers"))
            );
        }
        check_rule_count(&allow)?;
        for broker in &brokers {
            let rule = broker.rule().map_err(|problem| Code::InvalidRequest.because(problem))?;
            // A broker must not open a host for uploads that a rule has made download-only.
            let limited = Vec::from_iter(allow.iter().filter(|it| it.download_only).cloned());
            allow.extend((!allow.contains(&rule) && !rule.is_within(&limited)).then_some(rule));
        }
        require_within_ceiling(config, tenant, &allow)?;
        let paths = spec.caches.iter().chain(spec.volumes.iter().map(|volume| &volume.path));
        let mut caches = check_mount_paths(&Vec::from_iter(paths), workspace)?;
        // The planner fills in their trees.
        let mounted = |(path, VolumeMount { name, read_only, .. }): (String, VolumeMount)| {
            MountedVolume { name, path, read_only, tree: Node::empty_digest() }
        };
        let volumes = caches.split_off(spec.caches.len()).into_iter().zip(spec.volumes.clone());
        let policy = Policy {
            trust: spec.trust,
            project: check_project(spec.project.as_deref())?,
            network: NetworkSpec { allow, brokers },
            secrets: spec.secrets.keys().cloned().collect(),
            caches,
            volumes: volumes.map(mounted).collect(),
            decoys: false,
        };
        let secrets = Secrets::new(&spec.secrets, &policy.network)?;
        let sealed = secrets.map(|secrets| tenant.seal(&secrets)).transpose()?;
        Ok(Self { policy, sealed, denied: Vec::new(), decoys: None })
    }

    pub fn add_decoys(&mut self, user: Option<&str>) -> Result<()> {
        self.decoys = Some(DecoyPlan::new(user.unwrap_or(crate::command::DEFAULT_USER))?);
        self.policy.decoys = true;
        Ok(())
    }

    /// Fails if the proxy could not enforce these rules for a guest that has started already.
    pub fn require_enforceable(&self, tenant: &Tenant, rules: &[Rule]) -> Result<()> {
        if rules.iter().any(|rule| rule.download_only) && !self.secrets(tenant)?.inspects_downloads
        {
            return Err(Code::InvalidRequest.because(
                "this sandbox does not trust the certificates that a download-only rule needs; create it with such a rule",
            ));
        }
        Ok(())
    }

    pub fn secrets(&self, tenant: &Tenant) -> Result<Secrets> {
        self.sealed.as_ref().map_or(Ok(Secrets::default()), |sealed| tenant.unseal(sealed))
    }
}

/// Replaces each `@NAME` with the rules of that set.
pub fn expand_sets(config: &Config, rules: Vec<Rule>) -> Result<Vec<Rule>> {
    check_rule_count(&rules)?;
    config.egress.sets.expand(&rules).map_err(|problem| Code::InvalidRequest.because(problem))
}

pub fn check_rule_count(rules: &[Rule]) -> Result<()> {
    match rules.len() {
        ..=MAX_RULES => Ok(()),
        _ => Err(Code::LimitExceeded
            .because(format!("there can be at most {MAX_RULES} rules; use wildcards or ranges"))),
    }
}

pub fn require_within_ceiling(config: &Config, tenant: &Tenant, rules: &[Rule]) -> Result<()> {
    check_rule_count(rules)?;
    if !rules.is_empty() && !config.egress.enabled {
        return Err(Code::Forbidden.because("this host gives guests no network (egress.enabled)"));
    }
    let ceiling = tenant.ceiling.borrow();
    rules.iter().find(|rule| !rule.is_within(&ceiling)).map_or(Ok(()), |rule| {
            Err(Code::Forbidden.because(format!(
                "the rule {rule} is beyond the tenant's ceiling; an operator can run `hotcell tenant set {} --allow '{rule}'`",
                tenant.name
            )))
        })
}
