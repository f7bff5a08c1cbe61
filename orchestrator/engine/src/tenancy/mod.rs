//! Tenants, their keys, and the log of what administrators do to them.

mod audit;
mod keys;
mod objects;
mod places;
mod registry;
mod share;
mod tally;
mod tenant;
mod throttle;

pub use self::keys::{Caller, KEY_PREFIX, Keys, new_key};
pub use self::places::TenantPaths;
pub use self::registry::{Tenants, check_name};
pub(crate) use self::share::require_client;
pub use self::share::{BodyKind, OpenRequest, Unsent, WorkClass};
pub use self::tally::{ByteCounter, Charge};
pub use self::tenant::{GcPin, Tenant, bytes_below};

/// The tenant of whoever may open the daemon's socket. Its administrators operate the host.
pub const DEFAULT_TENANT: &str = "default";
