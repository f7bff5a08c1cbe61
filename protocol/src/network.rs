//! The guest's network addresses. Each guest has its own namespace, so all use the same ones. They
//! are in the range reserved for benchmarking (RFC 2544), which no real destination uses.

use std::net::Ipv4Addr;

pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
pub const PREFIX: u8 = 30;
/// The resolver is outside the guest's subnet, so lookups fail at once until the guest has a route.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 53);
/// Each name that a guest may look up resolves to an address that starts with these octets.
pub const NAME_OCTETS: [u8; 2] = [198, 19];
