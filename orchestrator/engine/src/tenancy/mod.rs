//! Tenants, their keys, and the log of what administrators do to them.

mod audit;
mod keys;
mod objects;
mod places;
mod registry;
mod share;

mod tenant;
mod throttle;

pub use self::keys::Caller;
pub(crate) use self::keys::Keys;
pub(crate) use self::places::TenantPaths;
pub(crate) use self::registry::Tenants;
pub use self::share::{BodyKind, OpenRequest, Unsent, WorkClass};
pub use self::tenant::Tenant;
pub(crate) use self::tenant::{GcPin, bytes_below};
