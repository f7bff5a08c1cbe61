//! Links, addresses and routes, as rtnetlink(7) describes them.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::{Socket, words};

const NEW_LINK: u16 = 16;
const NEW_ADDRESS: u16 = 20;
const NEW_ROUTE: u16 = 24;
const CREATE_OR_REPLACE: u16 = 0x500;
const INET: u8 = 2;
const UP: u32 = 1;

pub struct Routes(Socket);

impl Routes {
    pub fn open() -> io::Result<Self> {
        Socket::open(None, 0).map(Self)
    }

    pub fn bring_up(&self, link: &str, hardware_address: Option<[u8; 6]>) -> io::Result<()> {
        let mut body = words(&[0, self.index(link)?, UP, UP]);
        body.extend(hardware_address.iter().flat_map(|address| attribute(1, address)));
        self.0.request(NEW_LINK, 0, &body)
    }

    /// Makes a veth pair, whose other end `peer` is in another namespace.
    pub fn add_cable(&self, link: &str, peer: &str, namespace: BorrowedFd<'_>) -> io::Result<()> {
        const CREATE_NEW: u16 = 0x600;
        const NAME: u16 = 3;
        const INFO: u16 = 18;
        const NAMESPACE: u16 = 28;
        let named =
            |name: &str| [words(&[0; 4]), attribute(NAME, format!("{name}\0").as_bytes())].concat();
        let peer =
            [named(peer), attribute(NAMESPACE, &namespace.as_raw_fd().to_ne_bytes())].concat();
        let kind_and_data = [attribute(1, b"veth\0"), attribute(2, &attribute(1, &peer))].concat();
        self.0.request(
            NEW_LINK,
            CREATE_NEW,
            &[named(link), attribute(INFO, &kind_and_data)].concat(),
        )
    }

    pub fn add_address(&self, link: &str, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        const LOCAL: u16 = 2;
        let body = [
            vec![INET, prefix, 0, 0],
            words(&[self.index(link)?]),
            attribute(LOCAL, &address.octets()),
        ];
        self.0.request(NEW_ADDRESS, CREATE_OR_REPLACE, &body.concat())
    }

    pub fn set_default_gateway(&self, gateway: Ipv4Addr) -> io::Result<()> {
        const UNIVERSE: u8 = 0;
        const UNICAST: u8 = 1;
        const GATEWAY: u16 = 5;
        self.set_default(UNIVERSE, UNICAST, attribute(GATEWAY, &gateway.octets()))
    }

    /// Makes every address that has no other route one of this namespace's own.
    pub fn deliver_all_locally(&self) -> io::Result<()> {
        const HOST: u8 = 254;
        const LOCAL: u8 = 2;
        const DEVICE: u16 = 4;
        self.set_default(HOST, LOCAL, attribute(DEVICE, &words(&[self.index("lo")?])))
    }

    fn set_default(&self, scope: u8, kind: u8, next_hop: Vec<u8>) -> io::Result<()> {
        const MAIN_TABLE: u8 = 254;
        const STATIC: u8 = 4;
        let body = [vec![INET, 0, 0, 0, MAIN_TABLE, STATIC, scope, kind, 0, 0, 0, 0], next_hop];
        self.0.request(NEW_ROUTE, CREATE_OR_REPLACE, &body.concat())
    }

    fn index(&self, link: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, link)?)
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
