//! How this host's changes to records reach other hosts, if there are any.

use std::sync::Arc;

use async_trait::async_trait;
use hotcell_api::{GcReport, HostKey, Result};
use hotcell_tenant::{Guard, Tenant};

#[async_trait]
pub trait Replication: Send + Sync {
    /// The name that other hosts know this one by.
    fn host_name(&self) -> Option<String>;

    /// Fails with the reason why new work could not be replicated.
    fn readiness(&self) -> Result<()>;

    /// Publishes a batch of changes, and returns once other hosts can see them.
    async fn publish(&self, batch: &str) -> Result<()>;

    /// Publishes a change that a client asked for. The error says that the change is already made
    /// on this host.
    async fn publish_batch(&self, batch: &str) -> Result<()> {
        self.publish(batch).await.map_err(|error| {
            error.code.because(format!(
                "the change is made on this host, and waits there for the others: {error}"
            ))
        })
    }

    /// Takes a named lock that excludes other hosts.
    async fn lock(&self, name: &str) -> Result<Guard>;

    /// The keys that other hosts sign receipts with.
    fn receipt_keys(&self) -> Vec<String>;

    /// Does the part of a rotation that concerns other hosts.
    async fn rotate(&self, key: HostKey) -> Result<()>;

    /// Tells other hosts of this one's state, and waits a short while until they can know.
    async fn announce(&self);

    /// Removes what a deleted tenant has outside this host.
    async fn erase_tenant(&self, tenant: &str) -> Result<()>;

    /// Whether this host does what only one host should do. For a moment, two may think so.
    fn is_leader(&self) -> bool;

    /// Whether this host is the one that the requests for a shared service go to.
    fn is_home_of(&self, service: &str) -> bool;

    /// Whether this host is the one to run the periodic garbage collection that is due.
    async fn begin_periodic_gc(&self) -> bool;

    /// Collects the tenant's garbage outside this host. Returns the overall report, given this
    /// host's own in `here`.
    async fn collect(&self, tenant: &Arc<Tenant>, here: GcReport) -> Result<GcReport>;

    /// Returns a timestamp: this host may evict the objects of work that finished before it. `None`
    /// allows no eviction. It blocks.
    fn evictable_before(&self) -> Result<Option<String>>;

    /// Tells other hosts that this one has begun to drain.
    fn announce_drain(&self);

    /// Hands this host's paused sandboxes to the others, as its last act.
    async fn leave(&self);
}

/// The replication of a standalone host, which does nothing.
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

    async fn rotate(&self, _: HostKey) -> Result<()> {
        Ok(())
    }

    async fn announce(&self) {}

    async fn erase_tenant(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn is_leader(&self) -> bool {
        true
    }

    fn is_home_of(&self, _: &str) -> bool {
        true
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
