//! How this host's changes to records reach other hosts, if there are any.

use std::sync::Arc;

use async_trait::async_trait;
use hotcell_api::{GcReport, Result};
use hotcell_tenant::{Guard, Tenant};

#[async_trait]
pub trait Replication: Send + Sync {
    /// The name that other hosts know this one by.
    fn host_name(&self) -> Option<String>;

    /// Fails with the reason why new work could not be replicated.
    fn readiness(&self) -> Result<()>;

    /// Returns once other hosts can know of the changes in a batch.
    async fn publish(&self, batch: &str) -> Result<()>;

    /// The same for a change that a client has asked for, with an error that says what became of it.
    async fn publish_batch(&self, batch: &str) -> Result<()> {
        self.publish(batch).await.map_err(|error| {
            error.code.because(format!(
                "the change is made on this host, and waits there for the others: {error}"
            ))
        })
    }

    /// Keeps other hosts from taking the lock of this name.
    async fn lock(&self, name: &str) -> Result<Guard>;

    /// The keys that other hosts sign receipts with.
    fn receipt_keys(&self) -> Vec<String>;

    /// Removes what a deleted tenant has outside this host.
    async fn erase_tenant(&self, tenant: &str) -> Result<()>;

    /// Whether this host is the one to run the periodic garbage collection that is due.
    async fn begin_periodic_gc(&self) -> bool;

    /// Collects the tenant's garbage outside this host. Returns `here`, the report of this host's own
    /// collection, with the counts that stand for the whole.
    async fn collect(&self, tenant: &Arc<Tenant>, here: GcReport) -> Result<GcReport>;

    /// This host may drop its copy of the objects of work that finished before this timestamp. It
    /// blocks.
    fn evictable_before(&self) -> Result<Option<String>>;

    /// Tells other hosts that this one has begun to drain.
    fn announce_drain(&self);

    /// Hands this host's paused sandboxes to the others, as its last act.
    async fn leave(&self);
}

/// There is no other host.
pub struct NoReplication;

#[async_trait]
impl Replication for NoReplication {
    fn host_name(&self) -> Option<String> {
        None
    }

    fn readiness(&self) -> Result<()> {
        Ok(())
    }

    async fn publish(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn lock(&self, _: &str) -> Result<Guard> {
        Ok(Box::new(()))
    }

    fn receipt_keys(&self) -> Vec<String> {
        Vec::new()
    }

    async fn erase_tenant(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn begin_periodic_gc(&self) -> bool {
        true
    }

    async fn collect(&self, _: &Arc<Tenant>, here: GcReport) -> Result<GcReport> {
        Ok(here)
    }

    fn evictable_before(&self) -> Result<Option<String>> {
        Ok(None)
    }

    fn announce_drain(&self) {}

    async fn leave(&self) {}
}
