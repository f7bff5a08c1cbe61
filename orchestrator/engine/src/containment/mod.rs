//! What a guest may reach and is given, and the record of what it does with that.

mod egress;
mod filters;
mod reports;
mod secrets;
mod witness;

use hotcell_api::{Code, IpNet, NetworkSpec, Policy, Result, Rule, SandboxSpec, Trust};
use hotcell_sync::blocking;
use serde::{Deserialize, Serialize};

pub use self::egress::serve_egress;
pub use self::filters::Filters;
use self::secrets::Secrets;
pub(crate) use self::witness::{LedgerRecorder, ProblemLog};
use crate::caches;
use crate::engine::Engine;
use crate::tenancy::{Caller, Tenant};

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
}

impl Containment {
    pub fn new(engine: &Engine, tenant: &Tenant, spec: &SandboxSpec) -> Result<Self> {
        let NetworkSpec { mut allow, brokers } = spec.network.clone();
        if brokers.len() > MAX_BROKERS {
            return Err(
                Code::LimitExceeded.because(format!("there can be at most {MAX_BROKERS} brokers"))
            );
        }
        check_rule_count(&allow)?;
        for broker in &brokers {
            let rule = broker.rule().map_err(|problem| Code::InvalidRequest.because(problem))?;
            allow.extend((!allow.contains(&rule)).then_some(rule));
        }
        engine.require_within_ceiling(tenant, &allow)?;
        let policy = Policy {
            trust: spec.trust,
            project: caches::project(spec.project.as_deref())?,
            network: NetworkSpec { allow, brokers },
            secrets: spec.secrets.keys().cloned().collect(),
            caches: caches::paths(&spec.caches)?,
        };
        let secrets = Secrets::new(&spec.secrets, &policy.network.brokers)?;
        let sealed = secrets.map(|secrets| engine.seal(tenant, &secrets)).transpose()?;
        Ok(Self { policy, sealed, denied: Vec::new() })
    }

    fn secrets(&self, engine: &Engine, tenant: &Tenant) -> Result<Secrets> {
        self.sealed.as_ref().map_or(Ok(Secrets::default()), |sealed| engine.unseal(tenant, sealed))
    }
}

pub fn check_rule_count(rules: &[Rule]) -> Result<()> {
    match rules.len() {
        ..=MAX_RULES => Ok(()),
        _ => Err(Code::LimitExceeded
            .because(format!("there can be at most {MAX_RULES} rules; use wildcards or ranges"))),
    }
}

impl Engine {
    /// Whether there is such a task or sandbox is for the route to say.
    pub async fn require_trust_of(&self, caller: &Caller, id: &str) -> Result<()> {
        if caller.may_claim(Trust::Internal).is_ok() {
            return Ok(());
        }
        let policy = match id.starts_with('s') {
            true => self.sandbox(&caller.tenant, id).await.map(|sandbox| sandbox.policy),
            false => self.task(&caller.tenant, id).await.map(|task| task.record().policy),
        };
        match policy {
            Err(error) if error.code == Code::NotFound => Ok(()),
            policy => caller.may_claim(policy?.trust),
        }
    }

    pub(crate) fn require_within_ceiling(&self, tenant: &Tenant, rules: &[Rule]) -> Result<()> {
        check_rule_count(rules)?;
        if !rules.is_empty() && !self.config.egress.enabled {
            return Err(
                Code::Forbidden.because("this host gives guests no network (egress.enabled)")
            );
        }
        let ceiling = tenant.ceiling.borrow();
        rules.iter().find(|rule| !rule.is_within(&ceiling)).map_or(Ok(()), |rule| {
            Err(Code::Forbidden.because(format!(
                "the rule {rule} is beyond the tenant's ceiling; an operator can run `hotcell tenant set {} --allow '{rule}'`",
                tenant.name
            )))
        })
    }

    pub(crate) fn seal(&self, tenant: &Tenant, value: &impl Serialize) -> Result<String> {
        Ok(self.host_keys.seal(&tenant.id, serde_json::to_vec(value)?)?)
    }

    pub(crate) fn unseal<T: serde::de::DeserializeOwned>(
        &self,
        tenant: &Tenant,
        sealed: &str,
    ) -> Result<T> {
        let lost = |error| {
            Code::Internal.because(format!(
                "a record cannot be decrypted: {error}; restore data/host-keys.json"
            ))
        };
        Ok(serde_json::from_slice(&self.host_keys.unseal(&tenant.id, sealed).map_err(lost)?)?)
    }

    /// The write-ahead log would keep the encrypted secrets of finished work for a while.
    pub(crate) async fn erase_secrets(&self, policy: &Policy) {
        let records = self.records.clone();
        if !policy.secrets.is_empty()
            && let Err(error) =
                blocking(move || records.read_now(|tables| tables.forget_deleted())).await
        {
            tracing::error!(%error, "cannot empty the database's log");
        }
    }
}
