//! Configures the guest's network interface, which leads only to the egress proxy.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use hotcell_protocol::network::{GATEWAY, GUEST, PREFIX};

use crate::netlink::Routes;

const LINK: &str = "eth0";

pub fn prepare() -> io::Result<()> {
    // With IPv6 on, every pooled VM would keep waking to solicit routers.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{LINK}/disable_ipv6"), "1");
    // As in Docker, any user may listen on any port, and ping.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?;
    let routes = Routes::open()?;
    routes.bring_up("lo")?;
    routes.bring_up(LINK)?;
    routes.add_address(LINK, GUEST, PREFIX)
}

/// Adds the default route. No proxy answers before a claim, so until then the missing route makes a
/// service's connections fail at once instead of hanging.
pub fn add_default_route() -> io::Result<()> {
    static IS_OPEN: AtomicBool = AtomicBool::new(false);
    if IS_OPEN.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    Routes::open()?.set_default_gateway(GATEWAY)
}
