//! Who makes a request, what they may do, and the audit entries of what they did.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{AuditEntry, Code, DEFAULT_TENANT, Result, Scope, Trust, timestamp, word};
use hotcell_records::{Durability, Tables, new_id};
use tokio_util::sync::CancellationToken;

use crate::tenant::Tenant;

/// Who makes a request.
#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub scope: Scope,
    pub trust: Trust,
    /// The id of its key. The daemon's owner has none.
    pub key: Option<String>,
    /// What it has open must end with this.
    pub revoked: CancellationToken,
}

impl Caller {
    pub fn actor(&self) -> &str {
        self.key.as_deref().unwrap_or("owner")
    }

    /// Tells another host of the fleet what it may do, once this one has checked and counted its key.
    pub fn voucher(&self) -> String {
        serde_json::json!([self.tenant.id, self.scope, self.trust]).to_string()
    }

    /// Whether it may see how the whole host is doing.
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

    /// The id of the one tenant that it administers, or `None` for all.
    pub fn reach(&self) -> Option<&str> {
        (!self.is_operator()).then_some(&self.tenant.id)
    }

    /// `tenant` is the id and the name of the tenant that the action is done to.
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

    /// For an action that changes no record, and that a full disk must not prevent.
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
