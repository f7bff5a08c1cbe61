//! Who makes a request, what they may do, and the audit entries of what they did.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{AuditEntry, Code, DEFAULT_TENANT, Result, Scope, Trust, timestamp, word};
use hotcell_records::{Durability, Tables, new_id};
use tokio_util::sync::CancellationToken;

use crate::tenant::Tenant;

/// The authenticated sender of a request.
#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub scope: Scope,
    pub trust: Trust,
    /// The id of the caller's API key. The daemon's owner has none.
    pub key: Option<String>,
    /// Cancelled when the key is revoked. The caller's open requests must then end.
    pub revoked: CancellationToken,
}

impl Caller {
    pub fn actor(&self) -> &str {
        self.key.as_deref().unwrap_or("owner")
    }

    /// Encodes the caller's rights for a request forwarded to another host. This host must already
    /// have authenticated and rate-limited the request.
    pub fn voucher(&self) -> String {
        serde_json::json!([self.tenant.id, self.scope, self.trust]).to_string()
    }

    /// Returns whether the caller is in the default tenant, which may see host-wide status.
    pub fn belongs_to_host(&self) -> bool {
        self.tenant.name == DEFAULT_TENANT
    }

    pub fn is_operator(&self) -> bool {
        self.belongs_to_host() && self.scope == Scope::Admin
    }

    pub fn may_claim(&self, trust: Trust) -> Result<()> {
        if trust <= self.trust {
            return Ok(());
        }
        let (own, wanted) = (word(self.trust), word(trust));
        Err(Code::Forbidden.because(format!(
            "trust: this key may claim at most {own}; use one from `hotcell key create --trust {wanted}`"
        )))
    }

    /// Returns the id of the only tenant that the caller may administer, or `None` for all.
    pub fn reach(&self) -> Option<&str> {
        (!self.is_operator()).then_some(&self.tenant.id)
    }

    /// Writes an audit entry. `tenant` is the id and name of the tenant that the action affects.
    pub fn audit(
        &self,
        tables: &Tables<'_>,
        action: &str,
        tenant: (&str, &str),
        detail: &str,
    ) -> Result<()> {
        let entry = AuditEntry {
            id: new_id('a')?,
            at: timestamp(SystemTime::now()),
            actor: self.actor().to_owned(),
            action: action.to_owned(),
            tenant: tenant.1.to_owned(),
            detail: detail.to_owned(),
        };
        tables.insert(tenant.0, &entry, &())?;
        tracing::info!(actor = entry.actor, action, tenant = entry.tenant, detail, "audit");
        Ok(())
    }

    /// Audits an action that changes no record. A failed write is only logged, so that a full disk
    /// does not prevent the action.
    pub async fn audit_best_effort(&self, action: &'static str, detail: String) {
        let caller = self.clone();
        let written = self.tenant.records().write(Durability::PowerLoss, move |tables| {
            caller.audit(tables, action, (&caller.tenant.id, &caller.tenant.name), &detail)
        });
        if let Err(error) = written.await {
            tracing::error!(action, %error, "cannot write to the audit log");
        }
    }
}
