//! Configures links, addresses and routes in one network namespace, through rtnetlink.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use hotcell_locks::Lock;
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::route::{RouteMessage, RouteScope, RouteType};
use rtnetlink::proto::Connection;
use rtnetlink::sys::AsyncSocket;
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

/// A netlink socket. It acts on the namespace in which it was opened, from any thread.
pub struct Netlink {
    connection: Connection<RouteNetlinkMessage>,
    handle: Handle,
}

/// Runs `work` on the calling thread's network namespace, and blocks until it is done.
pub fn configure(work: impl AsyncFnOnce(&mut Netlink) -> Result<()>) -> Result<()> {
    // The namespace belongs to this thread, so the work cannot move to the daemon's runtime.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(async { work(&mut Netlink::open()?).await })
}

impl Netlink {
    /// Opens a socket in this thread's namespace, and registers it with the current tokio runtime.
    pub fn open() -> Result<Self> {
        let (connection, handle, _) =
            rtnetlink::new_connection().context("cannot open a netlink socket")?;
        Ok(Self { connection, handle })
    }

    pub async fn bring_up(&mut self, link: &str, mac_address: Option<[u8; 6]>) -> Result<()> {
        let mut message = LinkUnspec::new_with_name(link).up();
        if let Some(address) = mac_address {
            message = message.address(address.into());
        }
        let request = self.handle.link().set(message.build());
        self.run(request.execute()).await.with_context(|| format!("cannot bring up {link}"))
    }

    /// Makes a veth pair, with `link` in this namespace and `peer` in `peer_namespace`.
    pub async fn add_veth(
        &mut self,
        link: &str,
        peer: &str,
        peer_namespace: BorrowedFd<'_>,
    ) -> Result<()> {
        let peer_end = LinkUnspec::new_with_name(peer).setns_by_fd(peer_namespace.as_raw_fd());
        let peer_end = InfoData::Veth(InfoVeth::Peer(peer_end.build()));
        let pair = LinkVeth::new(link, peer).set_info_data(peer_end);
        self.run(self.handle.link().add(pair.build()).execute()).await
    }

    pub async fn add_address(&mut self, link: &str, address: Ipv4Addr, prefix: u8) -> Result<()> {
        let index = self.index_of(link)?;
        let request = self.handle.address().add(index, address.into(), prefix).replace();
        self.run(request.execute()).await.with_context(|| format!("cannot add {address} to {link}"))
    }

    /// Adds a permanent entry to the ARP table.
    pub async fn add_neighbour(
        &mut self,
        link: &str,
        address: Ipv4Addr,
        mac: [u8; 6],
    ) -> Result<()> {
        let index = self.index_of(link)?;
        let request = self.handle.neighbours().add(index, address.into()).link_layer_address(&mac);
        self.run(request.replace().execute()).await.context("cannot add a neighbour")
    }

    pub async fn set_default_gateway(&mut self, gateway: Ipv4Addr) -> Result<()> {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(gateway);
        self.set_default_route(route.build()).await
    }

    /// Makes this namespace accept packets for every address that has no other route.
    pub async fn deliver_all_locally(&mut self) -> Result<()> {
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .kind(RouteType::Local)
            .scope(RouteScope::Host)
            .output_interface(self.index_of("lo")?);
        self.set_default_route(route.build()).await
    }

    async fn set_default_route(&mut self, route: RouteMessage) -> Result<()> {
        let request = self.handle.route().add(route).replace();
        self.run(request.execute()).await.context("cannot set the default route")
    }

    /// An ioctl gives the index alone, where a netlink query would describe the whole link.
    fn index_of(&mut self, link: &str) -> Result<u32> {
        rustix::net::netdevice::name_to_index(self.connection.socket_mut().socket_ref(), link)
            .with_context(|| format!("cannot find the link {link}"))
    }

    /// Polls the connection while `request` waits for its answer, so no background task is needed.
    async fn run(
        &mut self,
        request: impl Future<Output = Result<(), rtnetlink::Error>>,
    ) -> Result<()> {
        let _held = Lock::Network.meter();
        tokio::select! {
            biased;
            answer = request => Ok(answer?),
            () = &mut self.connection => bail!("the netlink socket has closed"),
        }
    }
}
