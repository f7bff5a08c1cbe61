//! Prometheus counters for each tenant.

use prometheus::{Counter, IntCounterVec, Opts};

/// A tenant's counters, which disappear when the tenant is deleted.
pub struct TenantMetrics {
    pub guest_seconds: Counter,
    pub runs: IntCounterVec,
}

impl TenantMetrics {
    pub fn new(tenant: &str) -> anyhow::Result<Self> {
        let of_tenant = |name, help| metric_options(name, help).const_label("tenant", tenant);
        Ok(Self {
            guest_seconds: Counter::with_opts(of_tenant(
                "tenant_guest_seconds_total",
                "How long the tenant's guests ran, counted as each ends.",
            ))?,
            runs: IntCounterVec::new(
                of_tenant("tenant_runs_total", "Finished tasks and commands of sandboxes."),
                &["kind", "outcome"],
            )?,
        })
    }
}

pub fn metric_options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("hotcell")
}
