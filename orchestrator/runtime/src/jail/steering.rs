//! Steers all that a guest sends to the proxy's three sockets. Only root may load the program that
//! does so, so this runs in the warden.

use std::fs::{self, File};
use std::io::read_to_string;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hotcell_protocol::network::{NAME_OCTETS, RESOLVER};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{setsockopt, sockopt};
use rustix::fs::{Mode, OFlags, openat};
use rustix::process::Pid;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::{Cgroup, on_own_thread, sys};

/// The keys of the BPF socket map: the protocol numbers of TCP and UDP, and one for TCP to an
/// address that no DNS lookup gave.
const TO_ADDRESS: u32 = 0;
const TCP: u32 = 6;
const UDP: u32 = 17;

/// Opens the network namespace of one of the daemon's threads, or of a process of one of its guests.
/// Those can be only in the host's namespace, which is refused, or in one that the daemon has made.
pub fn namespace_of(thread: i32, daemon: Pid, home: &Path) -> Result<File> {
    let own = File::open(format!("/proc/{}/task/{thread}", daemon.as_raw_pid()));
    let is_own = own.is_ok();
    // Unlike the id, the open directory never comes to mean another process.
    let process = own.or_else(|_| File::open(format!("/proc/{thread}")))?;
    let open = |name| openat(&process, name, OFlags::CLOEXEC, Mode::empty()).map(File::from);
    let is_guests = || {
        let cgroup = Cgroup::named_in(&read_to_string(open("cgroup")?)?)?;
        anyhow::Ok(Path::new(&cgroup.name).starts_with(Cgroup::of_home(home).name))
    };
    let namespace = open("ns/net")?;
    let is_hosts = namespace.metadata()?.ino() == fs::metadata("/proc/self/ns/net")?.ino();
    ensure!(!is_hosts && (is_own || is_guests()?), "that is no guest's network");
    Ok(namespace)
}

/// Returns the namespace, the three sockets, the socket map, and the link that keeps the program
/// attached.
pub fn listen(namespace: File) -> Result<Vec<OwnedFd>> {
    on_own_thread(move || {
        setns(&namespace, CloneFlags::CLONE_NEWNET)?;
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
        let (sockets, steering) =
            steer().context("cannot load an sk_lookup program, which needs Linux 5.9 with BPF")?;
        Ok(vec![
            namespace.into(),
            listener.into(),
            datagrams.into(),
            syns.into(),
            sockets,
            steering,
        ])
    })
}

/// Without a listener, the kernel refuses TCP to an address that no DNS lookup gave.
pub fn accept_bare_addresses(map: &OwnedFd, listener: Option<BorrowedFd<'_>>) -> Result<()> {
    Ok(sys::set_socket(map, TO_ADDRESS, listener)?)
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
    let (map, names) = (sockets.as_raw_fd(), u16::from_le_bytes(NAME_OCTETS).into());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_own_network_is_never_steered() {
        let own = rustix::process::getpid();
        let refusal = namespace_of(own.as_raw_pid(), own, Path::new("/absent")).unwrap_err();
        assert_eq!(refusal.to_string(), "that is no guest's network");
        let no_map = File::open("/dev/null").unwrap().into();
        assert_eq!(
            accept_bare_addresses(&no_map, None).unwrap_err().to_string(),
            "that is no socket map"
        );
    }
}
