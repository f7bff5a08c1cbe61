//! Denied address ranges and header rules, which apply on top of a guest's allow rules.

use hotcell_api::{Code, HeaderRules, IpNet, Result, Rule};
use hotcell_home::config::Config;
use hotcell_tenant::Tenant;

use super::{Containment, MAX_RULES};

#[derive(Clone, Default)]
pub struct Filters {
    /// Addresses that stay blocked even if a rule allows them or a name that resolves to them.
    pub denied: Vec<IpNet>,
    pub headers: HeaderRules,
}

/// The settings of a guest's proxy that can change while the guest runs.
#[derive(Clone, Default)]
pub struct NetworkRules {
    pub allow: Vec<Rule>,
    pub filters: Filters,
}

impl Filters {
    fn check(&self, config: &Config) -> Result<()> {
        if self.denied.len() > MAX_RULES {
            Err(Code::LimitExceeded.because(format!("at most {MAX_RULES} ranges can be denied")))
        } else if !self.denied.is_empty() && config.egress.upstream_resolves {
            Err(Code::InvalidRequest.because(
                "with egress.upstream_resolves no address can be denied; deny all, and allow some",
            ))
        } else {
            self.headers.check().map_err(|problem| Code::InvalidRequest.because(problem))
        }
    }
}

impl Containment {
    /// Sets the initial filters. Call this before the first guest starts, because the guest must
    /// trust the proxy's certificate for the hosts that get headers.
    pub fn add_filters(
        &mut self,
        config: &Config,
        tenant: &Tenant,
        filters: Filters,
    ) -> Result<()> {
        filters.check(config)?;
        if !filters.headers.0.is_empty() {
            let mut secrets = self.secrets(tenant)?;
            secrets.header_hosts = filters.headers.0.keys().cloned().collect();
            secrets.certify(&self.policy.network.brokers)?;
            self.sealed = Some(tenant.seal(&secrets)?);
        }
        self.replace_filters(config, tenant, filters)
    }

    pub fn replace_filters(
        &mut self,
        config: &Config,
        tenant: &Tenant,
        filters: Filters,
    ) -> Result<()> {
        filters.check(config)?;
        let mut secrets = self.secrets(tenant)?;
        if let Some(host) = filters.headers.0.keys().find(|it| !secrets.header_hosts.contains(it)) {
            return Err(Code::InvalidRequest.because(format!(
                "headers can be set only for hosts that had a rule when the sandbox was created, and {host} had none"
            )));
        }
        if secrets.headers != filters.headers {
            secrets.headers = filters.headers;
            self.sealed = Some(tenant.seal(&secrets)?);
        }
        self.denied = filters.denied;
        Ok(())
    }

    pub fn network_rules(&self, tenant: &Tenant) -> Result<NetworkRules> {
        let (denied, headers) = (self.denied.clone(), self.secrets(tenant)?.headers);
        Ok(NetworkRules {
            allow: self.policy.network.allow.clone(),
            filters: Filters { denied, headers },
        })
    }
}
