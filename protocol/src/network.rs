//! Every guest is alone in its namespace, so all have the same addresses. They are of the range for
//! benchmarks, which no real destination has.

use std::net::Ipv4Addr;

pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
pub const PREFIX: u8 = 30;
/// Behind the gateway, so that a lookup fails at once in a guest that has no route yet.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 53);
/// Each name that a guest may look up gets an address that starts with these.
pub const NAME_OCTETS: [u8; 2] = [198, 19];
