//! The audit log. An entry is written in the transaction of its action, and outlives its tenant.

use std::time::SystemTime;

use hotcell_api::{AuditEntry, AuditPage, Result, timestamp};
use hotcell_records::{Durability, Paging, Tables, new_id};

use super::keys::Caller;
use crate::engine::Engine;

impl Caller {
    /// `tenant` is the id and the name of the tenant that the action is done to.
    pub(crate) fn audit(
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
}

impl Engine {
    /// An operator sees the entries of all tenants.
    pub async fn audit_log(&self, caller: &Caller, paging: Paging) -> Result<AuditPage> {
        let (entries, next_cursor) =
            self.records.page(caller.reach(), "", paging, |_| true).await?;
        Ok(AuditPage { entries, next_cursor })
    }

    /// For an action that changes no record, and that a full disk must not prevent.
    pub(crate) async fn audit_best_effort(
        &self,
        caller: &Caller,
        action: &'static str,
        detail: String,
    ) {
        let caller = caller.clone();
        let written = self.records.write(Durability::PowerLoss, move |tables| {
            caller.audit(tables, action, (&caller.tenant.id, &caller.tenant.name), &detail)
        });
        if let Err(error) = written.await {
            tracing::error!(action, %error, "cannot write to the audit log");
        }
    }
}
