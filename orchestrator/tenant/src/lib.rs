//! What one tenant has on this host: its store, its quota, and its share of the daemon's threads
//! and memory.

mod caller;
mod lifecycle;
mod load;
mod metrics;
mod paths;
mod record;
mod registry;
mod tenant;

pub use self::caller::Caller;
pub use self::lifecycle::Lifecycle;
pub use self::load::Load;
pub use self::metrics::metric_options;
pub use self::paths::{TenantPaths, bytes_below, unshared_bytes_below};
pub use self::record::TenantRecord;
pub use self::registry::TenantRegistry;
pub use self::tenant::{
    BodyKind, GcPin, Guard, LocalObjects, LocalQuotas, Object, Objects, OpenRequest, Quotas,
    Tenant, TenantContext, Unsent, WorkClass,
};
