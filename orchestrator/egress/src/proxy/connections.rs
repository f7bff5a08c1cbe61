//! The listener that receives all of a guest's TCP connections, and those that are open.

use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::{JoinSet, yield_now};

use super::{Proxy, connection};

/// More than the listener's backlog holds.
const MAX_BATCH: usize = 512;

pub struct Connections {
    listener: TcpListener,
    /// A duplicate of the listener, used only to wait for readiness. The type does not matter for
    /// that.
    readiness: UdpSocket,
    open: JoinSet<()>,
}

impl Connections {
    pub fn new(listener: OwnedFd) -> io::Result<Self> {
        let readiness = UdpSocket::from_std(listener.try_clone()?.into())?;
        Ok(Self { listener: listener.into(), readiness, open: JoinSet::new() })
    }

    pub async fn waiting(&self) {
        let _ = self.readiness.readable().await;
    }

    /// Accepts and checks all pending connections. It asks the kernel directly, since tokio's
    /// readiness may lag.
    pub async fn admit(&mut self, proxy: &Rc<Proxy>) {
        for _ in 0..MAX_BATCH {
            let accepted = self.listener.accept().and_then(|(guest, _)| {
                guest.set_nonblocking(true).and_then(|()| TcpStream::from_std(guest))
            });
            match accepted {
                Ok(guest) => {
                    proxy.attempts.spend(1);
                    while self.open.try_join_next().is_some() {}
                    let has_room = self.open.len() < proxy.setup.connections;
                    self.open.spawn_local(connection::serve(proxy.clone(), guest, has_room));
                    yield_now().await;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let _ = self.readiness.try_io(Interest::READABLE, || Err::<(), _>(error));
                    return;
                }
                Err(_) => return tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    /// Aborts the open connections. Each reports its byte counts as it is dropped.
    pub async fn close(mut self) {
        self.open.shutdown().await;
    }
}
