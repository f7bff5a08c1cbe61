//! Where a tenant's use of its quota is counted: on this host, or across many.

use async_trait::async_trait;
use hotcell_api::{Result, Usage};

use super::Tenant;
use crate::load::Load;

/// Holds a lock until it is dropped.
pub type Guard = Box<dyn Send + Sync>;

#[async_trait]
pub trait Quotas: Send + Sync {
    /// Returns this host's share of the tenant's `quota` of requests per second.
    fn request_rate(&self, tenant: &str, quota: u64) -> u64;

    fn count_request(&self, tenant: &str);

    /// Returns the bytes that count against the storage quota, given the tenant's bytes on this
    /// host's disk.
    fn stored_bytes(&self, tenant: &str, on_disk: u64) -> u64;

    /// Adds what the tenant uses on other hosts.
    fn usage(&self, tenant: &str, here: Usage) -> Usage;

    /// Reserves quota for a new guest. The caller must take its admission ticket before it drops
    /// the guard.
    async fn reserve(&self, tenant: &Tenant, load: Load) -> Result<Guard>;

    /// Tells other hosts about quota that was freed on this host.
    async fn report(&self, tenant: &Tenant) -> Result<()>;
}

/// The quotas of a standalone host, where only local usage counts.
pub struct LocalQuotas;

#[async_trait]
impl Quotas for LocalQuotas {
    fn request_rate(&self, _: &str, quota: u64) -> u64 {
        quota
    }

    fn count_request(&self, _: &str) {}

    fn stored_bytes(&self, _: &str, on_disk: u64) -> u64 {
        on_disk
    }

    fn usage(&self, _: &str, here: Usage) -> Usage {
        here
    }

    async fn reserve(&self, _: &Tenant, _: Load) -> Result<Guard> {
        Ok(Box::new(()))
    }

    async fn report(&self, _: &Tenant) -> Result<()> {
        Ok(())
    }
}
