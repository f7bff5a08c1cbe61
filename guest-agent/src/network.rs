//! The guest's side of its link, whose other end is the proxy and nothing else.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use hotcell_netlink::Routes;
use hotcell_protocol::network::{GATEWAY, GUEST, PREFIX};

const LINK: &str = "eth0";

pub fn prepare() -> io::Result<()> {
    // Or every pooled VM would wake to look for routers.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{LINK}/disable_ipv6"), "1");
    let routes = Routes::open()?;
    routes.bring_up("lo", None)?;
    routes.bring_up(LINK, None)?;
    routes.add_address(LINK, GUEST, PREFIX)
}

/// Before a claim nobody would answer, so until then a service's connection fails at once.
pub fn add_default_route() -> io::Result<()> {
    static IS_OPEN: AtomicBool = AtomicBool::new(false);
    if IS_OPEN.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    Routes::open()?.set_default_gateway(GATEWAY)
}
