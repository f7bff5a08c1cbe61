//! Links, addresses and routes, as rtnetlink(7) describes them.

use std::io;
use std::net::Ipv4Addr;

use super::{Socket, words};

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

    pub fn bring_up(&self, link: &str) -> io::Result<()> {
        self.0.request(NEW_LINK, 0, &words(&[0, self.index(link)?, UP, UP]))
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
        const MAIN_TABLE: u8 = 254;
        const STATIC: u8 = 4;
        const UNIVERSE: u8 = 0;
        const UNICAST: u8 = 1;
        const GATEWAY: u16 = 5;
        let body = [
            vec![INET, 0, 0, 0, MAIN_TABLE, STATIC, UNIVERSE, UNICAST, 0, 0, 0, 0],
            attribute(GATEWAY, &gateway.octets()),
        ];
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
