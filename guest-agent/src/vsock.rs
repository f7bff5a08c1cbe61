use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use hotcell_protocol::AGENT_PORT;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, VsockAddr};
use rustix::net::{SocketFlags, accept_with};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use crate::sys;

pub struct Listener(AsyncFd<OwnedFd>);

impl Listener {
    pub fn bind() -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let listener = socket::socket(AddressFamily::Vsock, SockType::Stream, flags, None)
            .context("cannot open a vsock socket")?;
        socket::bind(listener.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_ANY, AGENT_PORT))?;
        socket::listen(&listener, Backlog::new(8)?)?;
        Ok(Self(sys::watch(listener, Interest::READABLE)?))
    }

    /// Accepts the next connection from the host. Tokio has no vsock type, but its Unix stream only
    /// reads and writes the descriptor, so it works here too.
    pub async fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let accept = |listener: &OwnedFd| Ok(accept_with(listener, flags)?);
            let connection = match self.0.async_io(Interest::READABLE, accept).await {
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            // Only the host may connect. A guest process that could send requests would become
            // root.
            let peer = socket::getpeername::<VsockAddr>(connection.as_raw_fd());
            if peer.is_ok_and(|peer| peer.cid() == libc::VMADDR_CID_HOST) {
                return UnixStream::from_std(connection.into());
            }
        }
    }
}
