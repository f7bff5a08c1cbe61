//! Handles a guest's UDP, which includes DNS, and reports the TCP connections that the kernel
//! refused.

use std::cell::RefCell;
use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};

use hotcell_evidence::{Event, Kind, Source, Verdict};
use hotcell_protocol::network::RESOLVER;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recv, recvmsg, sendto};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::dns::{NameTable, Query};
use super::{Proxy, denied};
use crate::Refusal;
use crate::address::is_host_address;

/// This is more than a socket's buffer holds, but small enough that a flood cannot starve other
/// work.
const MAX_BATCH: usize = 512;

pub struct Datagrams {
    udp: UdpSocket,
    /// A raw socket that sees SYN packets. tokio only waits on it, so the type does not matter.
    syns: UdpSocket,
    /// The last query's name, and whether it asked for an IPv4 address. Resolvers ask for IPv4 and
    /// IPv6 together, and that pair is reported as one lookup.
    last: RefCell<Option<(String, bool)>>,
}

impl Datagrams {
    pub fn new(udp: OwnedFd, syns: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            udp: UdpSocket::from_std(udp.into())?,
            syns: UdpSocket::from_std(syns.into())?,
            last: RefCell::default(),
        })
    }

    pub async fn readable(&self) {
        tokio::select! { _ = self.udp.readable() => {} _ = self.syns.readable() => {} }
    }

    /// Handles all pending packets. It asks the kernel directly, since tokio's readiness may lag.
    pub fn drain(&self, proxy: &Proxy) {
        let take_all = |socket: &UdpSocket, take: &dyn Fn() -> nix::Result<()>| {
            let taken = (0..MAX_BATCH).take_while(|_| take() != Err(nix::Error::EAGAIN)).count();
            proxy.attempts.spend(taken);
            if taken < MAX_BATCH {
                let _ = socket
                    .try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
            }
        };
        take_all(&self.udp, &|| self.take_datagram(proxy));
        take_all(&self.syns, &|| self.take_syn(proxy));
    }

    fn take_datagram(&self, proxy: &Proxy) -> nix::Result<()> {
        let (mut bytes, mut space) = ([0; 1500], nix::cmsg_space!(nix::libc::sockaddr_in));
        let mut pieces = [IoSliceMut::new(&mut bytes)];
        let message = recvmsg::<SockaddrIn>(
            self.udp.as_raw_fd(),
            &mut pieces,
            Some(&mut space),
            MsgFlags::MSG_DONTWAIT,
        )?;
        let target = message.cmsgs()?.find_map(|extra| match extra {
            ControlMessageOwned::Ipv4OrigDstAddr(target) => {
                Some(SocketAddrV4::from(SockaddrIn::from(target)))
            }
            _ => None,
        });
        let (length, Some((sender, target))) = (message.bytes, message.address.zip(target)) else {
            return Ok(());
        };
        let refuse = |subject, rule| {
            let event = denied("datagram", subject, Refusal::permanent(rule));
            proxy.report(Event {
                address: Some(target.ip().to_string()),
                port: Some(target.port()),
                ..event
            });
        };
        if target != SocketAddrV4::new(RESOLVER, 53) {
            let host = proxy
                .names
                .borrow()
                .name_of(*target.ip())
                .unwrap_or_else(|| target.ip().to_string());
            refuse(format!("UDP to {host}:{}", target.port()), "only TCP leaves a guest");
        } else if let Some(query) = Query::parse(&bytes[..length]) {
            let _ = self
                .answer(proxy, query)
                .map(|reply| sendto(self.udp.as_raw_fd(), &reply, &sender, MsgFlags::MSG_DONTWAIT));
        } else {
            refuse("a DNS query".into(), "it is malformed");
        }
        Ok(())
    }

    fn answer(&self, proxy: &Proxy, query: Query<'_>) -> Option<Vec<u8>> {
        let (name, policy) = (&query.name, proxy.policy.borrow());
        let decision = policy.lookup(name);
        let address = decision.is_ok().then(|| proxy.names.borrow_mut().address_of(name));
        if self.last.take().is_none_or(|(last, wanted_address)| {
            last != *name || wanted_address == query.wants_address
        }) {
            let event = match decision {
                Ok(rule) => Event {
                    verdict: Some(Verdict::Allowed),
                    rule: Some(rule.to_string()),
                    ..Event::new(Kind::Network, Source::Host, "lookup")
                },
                Err(refusal) => denied("lookup", name.clone(), refusal),
            };
            proxy.report(Event { host: Some(name.clone()), ..event });
            self.last.replace(Some((name.clone(), query.wants_address)));
        }
        query.answer(address)
    }

    /// Reports a refused connection to an IP address. If no rule allows any address, the kernel
    /// refuses these itself, so that the guest's `connect` fails. Only the SYN shows the attempt.
    fn take_syn(&self, proxy: &Proxy) -> nix::Result<()> {
        let mut packet = [0; 128];
        let length = recv(self.syns.as_raw_fd(), &mut packet, MsgFlags::MSG_DONTWAIT)?;
        let policy = proxy.policy.borrow();
        if let Some(target) = target_of(&packet[..length])
            .filter(|target| !NameTable::is_synthetic(*target.ip()) && !policy.takes_addresses())
            && let target = SocketAddr::from(target)
            && let Err(refusal) = policy.address(target, is_host_address(target.ip()))
        {
            let event = denied("connect", target.to_string(), refusal);
            proxy.report(Event {
                address: Some(target.ip().to_string()),
                port: Some(target.port()),
                ..event
            });
        }
        Ok(())
    }
}

fn target_of(packet: &[u8]) -> Option<SocketAddrV4> {
    let address = Ipv4Addr::from(*packet.get(16..)?.first_chunk::<4>()?);
    let port = packet.get(usize::from(packet[0] & 15) * 4 + 2..)?.first_chunk()?;
    Some(SocketAddrV4::new(address, u16::from_be_bytes(*port)))
}
