//! The audit log. An entry is written in the transaction of its action, and outlives its tenant.

use hotcell_api::{AuditPage, Result};
use hotcell_records::Paging;
use hotcell_tenant::Caller;

use super::Tenants;

impl Tenants {
    /// An operator sees the entries of all tenants.
    pub async fn audit_log(&self, caller: &Caller, paging: Paging) -> Result<AuditPage> {
        let (entries, next_cursor) =
            self.records.page(caller.reach(), "", paging, |_| true).await?;
        Ok(AuditPage { entries, next_cursor })
    }
}
