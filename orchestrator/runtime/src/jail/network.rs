//! The network namespace at the host's end of a guest's link. It has no uplink. Every address
//! counts as local in it, and whatever the guest sends arrives at one of three sockets, which the
//! egress proxy reads. Without a proxy, nothing leaves.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use hotcell_locks::Lock;
use hotcell_protocol::network::{GATEWAY, GUEST, NAME_OCTETS, PREFIX, RESOLVER};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{setsockopt, sockopt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::{TAP_NAME, sys};
use crate::netlink::{self, Netlink};

/// The MAC address is the same in every namespace, because a snapshot has it in its ARP cache.
const TAP_ADDRESS: [u8; 6] = [0x06, 0, 0xc6, 0x12, 0, 1];
/// With a known address, the guest needs no ARP. The kernel limits the entries that ARP makes to
/// 1,024 in all namespaces together, and does not count permanent ones.
pub const GUEST_MAC: [u8; 6] = [0x06, 0, 0xc6, 0x12, 0, 2];
/// The keys of the BPF socket map: the protocol numbers of TCP and UDP, and one for TCP to an
/// address that no DNS lookup gave.
const TO_ADDRESS: u32 = 0;
const TCP: u32 = 6;
const UDP: u32 = 17;

pub struct Network {
    /// The namespace is anonymous, so it disappears with the last descriptor, socket and process in
    /// it.
    pub(crate) namespace: File,
    listener: Socket,
    datagrams: Socket,
    syns: Socket,
    sockets: OwnedFd,
    _steering: OwnedFd,
}

impl Network {
    pub(super) fn with_tap(owner: u32, has_fixed_mac: bool) -> Result<Self> {
        Self::create(has_fixed_mac, async |_| {
            let _held = Lock::Network.meter();
            // The kernel makes no TAP device through rtnetlink.
            Ok(sys::create_tap(TAP_NAME, owner)?)
        })
    }

    /// Also makes the container's own namespace, at the other end of the veth pair, and returns it
    /// with a netlink socket in it. That namespace has an address, but no default route yet.
    pub(crate) fn with_veth() -> Result<(Self, File, Netlink)> {
        // The socket is used again at the claim, so it belongs to the daemon's runtime.
        let daemon = tokio::runtime::Handle::try_current()?;
        let (inside, mut netlink) = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            // Commands have no capabilities, so even root could not bind a port below 1024.
            fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
            let _context = daemon.enter();
            Ok((File::open("/proc/thread-self/ns/net")?, Netlink::open()?))
        })?;
        let network = Self::create(true, async |outside| {
            outside.add_veth(TAP_NAME, "eth0", inside.as_fd()).await
        })?;
        daemon.block_on(async {
            netlink.bring_up("lo", None).await?;
            netlink.bring_up("eth0", Some(GUEST_MAC)).await?;
            netlink.add_address("eth0", GUEST, PREFIX).await?;
            netlink.add_neighbour("eth0", GATEWAY, TAP_ADDRESS).await
        })?;
        Ok((network, inside, netlink))
    }

    fn create(
        has_fixed_mac: bool,
        make_link: impl AsyncFnOnce(&mut Netlink) -> Result<()> + Send,
    ) -> Result<Self> {
        on_own_thread(move || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            // These settings affect only the new namespace. The first is missing on a host without
            // IPv6.
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            fs::write("/proc/sys/net/ipv4/icmp_echo_ignore_all", "1")?;
            netlink::configure(async |netlink| {
                let made = make_link(netlink).await;
                made.context("cannot make its link, which needs the tun or veth module")?;
                netlink.bring_up("lo", None).await?;
                netlink.bring_up(TAP_NAME, Some(TAP_ADDRESS)).await?;
                netlink.add_address(TAP_NAME, GATEWAY, PREFIX).await?;
                netlink.add_address(TAP_NAME, RESOLVER, 32).await?;
                if has_fixed_mac {
                    netlink.add_neighbour(TAP_NAME, GUEST, GUEST_MAC).await?;
                }
                netlink.deliver_all_locally().await
            })?;
            Self::listen(File::open("/proc/thread-self/ns/net")?)
        })
    }

    /// Opens new sockets in an existing namespace, since those of the earlier daemon closed with
    /// it.
    pub(crate) fn adopt(namespace: File) -> Result<Self> {
        on_own_thread(move || {
            setns(&namespace, CloneFlags::CLONE_NEWNET)?;
            Self::listen(namespace)
        })
    }

    /// The TCP listener, the UDP socket, and a raw socket that sees the SYN of each connection
    /// attempt.
    pub fn sockets(&self) -> [BorrowedFd<'_>; 3] {
        [&self.listener, &self.datagrams, &self.syns].map(AsFd::as_fd)
    }

    /// Whether the guest has sent something that nobody has read.
    pub fn has_traffic(&self) -> bool {
        let mut sockets =
            self.sockets().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN));
        poll(&mut sockets, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    pub async fn await_traffic(&self) -> Result<()> {
        let [first, second, third] =
            self.sockets().map(|socket| socket.try_clone_to_owned().and_then(sys::watch));
        let (first, second, third) = (first?, second?, third?);
        tokio::select! { _ = first.readable() => {} _ = second.readable() => {} _ = third.readable() => {} }
        Ok(())
    }

    /// Sets whether TCP to an address that no DNS lookup gave reaches the proxy. If not, the kernel
    /// refuses it.
    pub fn accept_bare_addresses(&self, accepts: bool) -> Result<()> {
        Ok(sys::set_socket(&self.sockets, TO_ADDRESS, accepts.then(|| self.listener.as_fd()))?)
    }

    fn listen(namespace: File) -> Result<Self> {
        let open = |kind: Type, protocol| Socket::new(Domain::IPV4, kind.nonblocking(), protocol);
        let (listener, datagrams, syns) = (
            open(Type::STREAM, None)?,
            open(Type::DGRAM, None)?,
            open(Type::RAW, Some(Protocol::TCP))?,
        );
        listener.set_ip_transparent_v4(true)?;
        listener.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        listener.listen(256)?;
        // The proxy of an earlier daemon may not have ended yet.
        datagrams.set_reuse_address(true)?;
        datagrams.bind(&SocketAddr::from((RESOLVER, 53)).into())?;
        setsockopt(&datagrams, sockopt::Ipv4OrigDstAddr, &true)?;
        syns.attach_filter(&ONLY_SYNS)?;
        let steer = || {
            let sockets = sys::create_socket_map(UDP + 1)?;
            sys::set_socket(&sockets, TCP, Some(listener.as_fd()))?;
            sys::set_socket(&sockets, UDP, Some(datagrams.as_fd()))?;
            sys::steer_lookups(&namespace, &steering_program(&sockets))
                .map(|steering| (sockets, steering))
        };
        let (sockets, _steering) =
            steer().context("cannot load an sk_lookup program, which needs Linux 5.9 with BPF")?;
        Ok(Self { namespace, listener, datagrams, syns, sockets, _steering })
    }
}

/// Classic BPF: keep the headers of a TCP packet that has SYN and not ACK.
const ONLY_SYNS: [SockFilter; 6] = [
    SockFilter::new(0xb1, 0, 0, 0),    // x = the length of the IP header
    SockFilter::new(0x50, 0, 0, 13),   // a = the TCP flags
    SockFilter::new(0x54, 0, 0, 0x12), // a &= SYN | ACK
    SockFilter::new(0x15, 0, 1, 0x02), // if a == SYN
    SockFilter::new(0x06, 0, 0, 128),  //   keep 128 bytes
    SockFilter::new(0x06, 0, 0, 0),    // else drop it
];

/// An eBPF program that steers every port of every address to a socket in the map. A redirect in
/// nftables could do the same, but needs modules and connection tracking in each namespace.
fn steering_program(sockets: &OwnedFd) -> [u64; 23] {
    let op = |code: u8, target: u8, source: u8, offset: i16, value: i32| {
        u64::from(code)
            | u64::from(target | source << 4) << 8
            | u64::from(offset.cast_unsigned()) << 16
            | u64::from(value.cast_unsigned()) << 32
    };
    let (map, names) =
        (std::os::fd::AsRawFd::as_raw_fd(sockets), u16::from_le_bytes(NAME_OCTETS).into());
    [
        op(0xbf, 6, 1, 0, 0),                 // r6 = the lookup
        op(0x61, 2, 6, 12, 0),                // r2 = its protocol
        op(0x55, 2, 0, 4, TCP as i32),        // if it is TCP,
        op(0x61, 3, 6, 40, 0),                //   r3 = its destination
        op(0x57, 3, 0, 0, 0xffff),            //   r3 = the first two octets of that
        op(0x15, 3, 0, 1, names),             //   unless it stands for a name,
        op(0xb7, 2, 0, 0, TO_ADDRESS as i32), //     r2 = TO_ADDRESS
        op(0x63, 10, 2, -4, 0),               // key = r2
        op(0x18, 1, 1, 0, map),               // r1 = the map
        0,
        op(0xbf, 2, 10, 0, 0), // r2 = &key
        op(0x07, 2, 0, 0, -4),
        op(0x85, 0, 0, 0, 1), // r0 = map_lookup_elem(r1, r2)
        op(0x15, 0, 0, 7, 0), // if there is a socket,
        op(0xbf, 7, 0, 0, 0),
        op(0xbf, 1, 6, 0, 0),
        op(0xbf, 2, 7, 0, 0),
        op(0xb7, 3, 0, 0, 0),
        op(0x85, 0, 0, 0, 124), //   sk_assign(the lookup, the socket, 0)
        op(0xbf, 1, 7, 0, 0),
        op(0x85, 0, 0, 0, 86), //   sk_release(the socket)
        op(0xb7, 0, 0, 0, 1),  // return SK_PASS
        op(0x95, 0, 0, 0, 0),
    ]
}

/// Runs `work` on a new thread, so that it can switch namespaces without affecting any other.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow!("its thread panicked"))?
    })
}
