//! Recognises addresses that do not belong to the public internet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::LazyLock;

use ipnet::IpNet;

pub const RESERVED: &str = "reserved";

/// The blocks from IANA's registries of special addresses. The first block that matches counts.
static BLOCKS: LazyLock<Vec<(IpNet, &str)>> = LazyLock::new(|| {
    let kinds = [
        ("loopback", "127.0.0.0/8 ::1/128"),
        ("link-local", "169.254.0.0/16 fe80::/10"),
        ("private", "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7"),
        // Azure's host services are at a public address.
        (
            "special",
            "168.63.129.16/32 192.0.0.0/24 192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32",
        ),
        (
            RESERVED,
            "0.0.0.0/8 192.88.99.0/24 198.18.0.0/15 224.0.0.0/3 2001::/23 2002::/16 ::/3 4000::/2 8000::/1",
        ),
    ];
    let blocks = |(kind, list): (_, &'static str)| {
        list.split(' ').flat_map(str::parse).map(move |block| (block, kind))
    };
    kinds.into_iter().flat_map(blocks).collect()
});

/// Returns the special block that holds an address, with the block's kind.
pub fn special_block(address: IpAddr) -> Option<(IpNet, &'static str)> {
    BLOCKS.iter().find(|(block, _)| block.contains(&address)).copied()
}

/// Returns the IPv4 address inside an IPv4-mapped or NAT64 address, so that rules apply to that.
pub fn canonical(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        plain => plain,
    }
}

/// Whether an address is one of the host's own. Addresses come and go, so nothing is cached. If the
/// interfaces cannot be listed, the safe answer is yes.
pub fn is_host_address(address: IpAddr) -> bool {
    let address = canonical(address);
    let Ok(interfaces) = nix::ifaddrs::getifaddrs() else { return true };
    let mut assigned = interfaces.filter_map(|interface| {
        let found = interface.address?;
        found
            .as_sockaddr_in()
            .map(|v4| IpAddr::V4(v4.ip()))
            .or(found.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    // A local route can give the host addresses that no interface has. Connecting a UDP socket
    // reveals those, and sends no packet.
    let source = || {
        let any: IpAddr = if address.is_ipv4() { [0; 4].into() } else { [0_u8; 16].into() };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        socket.connect((address, 9)).and_then(|()| socket.local_addr())
    };
    address.is_loopback()
        || assigned.any(|own| own == address)
        || source().is_ok_and(|source| source.ip() == address)
}
