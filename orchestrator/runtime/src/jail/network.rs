//! The network namespace at the host's end of a guest's link. It has no uplink. Every address
//! counts as local in it, and whatever the guest sends arrives at one of three sockets, which the
//! egress proxy reads. Without a proxy, nothing leaves.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};
use hotcell_locks::Lock;
use hotcell_protocol::network::{GATEWAY, GUEST, PREFIX, RESOLVER};
use nix::sched::{CloneFlags, unshare};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{TAP_NAME, sys};
use crate::netlink::{self, Netlink};
use crate::warden::{self, Request};

/// The MAC address is the same in every namespace, because a snapshot has it in its ARP cache.
const TAP_ADDRESS: [u8; 6] = [0x06, 0, 0xc6, 0x12, 0, 1];
/// With a known address, the guest needs no ARP. The kernel limits the entries that ARP makes to
/// 1,024 in all namespaces together, and does not count permanent ones.
pub const GUEST_MAC: [u8; 6] = [0x06, 0, 0xc6, 0x12, 0, 2];

pub struct Network {
    /// The namespace is anonymous, so it disappears with the last descriptor, socket and process in
    /// it.
    pub(crate) namespace: File,
    listener: OwnedFd,
    datagrams: OwnedFd,
    syns: OwnedFd,
    sockets: OwnedFd,
    _steering: OwnedFd,
    accepts_bare_addresses: Mutex<bool>,
}

impl Network {
    /// `tun` is the device node.
    pub(super) fn with_tap(tun: &Path, owner: u32, has_fixed_mac: bool) -> Result<Self> {
        Self::create(has_fixed_mac, async |_| {
            let _held = Lock::Network.meter();
            // The kernel makes no TAP device through rtnetlink.
            Ok(sys::create_tap(tun, TAP_NAME, owner)?)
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
            Self::of_thread(rustix::thread::gettid().as_raw_pid())
        })
    }

    /// Opens new sockets in the namespace of a thread or a process. Those of an earlier daemon
    /// closed with it.
    pub(crate) fn of_thread(thread: i32) -> Result<Self> {
        let [namespace, listener, datagrams, syns, sockets, _steering] =
            warden::ask_for(&Request::Listen { thread }, &[])?;
        let (namespace, accepts_bare_addresses) = (namespace.into(), Mutex::default());
        Ok(Self {
            namespace,
            listener,
            datagrams,
            syns,
            sockets,
            _steering,
            accepts_bare_addresses,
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
        let mut present =
            self.accepts_bare_addresses.lock().unwrap_or_else(PoisonError::into_inner);
        if *present != accepts {
            let descriptors = [&self.sockets, &self.listener].map(AsFd::as_fd);
            warden::ask(&Request::AcceptBareAddresses(accepts), &descriptors)?;
            *present = accepts;
        }
        Ok(())
    }
}

/// Runs `work` on a new thread, so that it can switch namespaces without affecting any other.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow!("its thread panicked"))?
    })
}
