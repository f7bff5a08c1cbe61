//! The sockets that the daemon listens on.

use std::fs::{self, Permissions};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{PermissionsExt, chown};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::{Extension, Router};
use hotcell_fleet::PeerIdentity;
use hotcell_home::Home;
use hotcell_home::config::Tls;
use hotcell_home::endpoint::{short_socket_path, socket_file};
use hotcell_locks::Lock;
use nix::unistd::Group;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, TlsAcceptor};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::auth::Transport;
use crate::certificate;
use crate::connection::{self, Client};
use crate::cutoff::Cutoff;
use crate::front_door::is_of_a_service;
use crate::slots::Slots;

const GROUP: &str = "hotcell";
const MAX_CONNECTIONS: u64 = 4096;
/// Limits what the kernel buffers for a client that is not reading, which is otherwise megabytes.
const MAX_UNSENT_BYTES: u32 = 128 << 10;

pub struct Listeners {
    unix: UnixListener,
    tcp: Option<TcpListener>,
    tls: Option<watch::Receiver<TlsAcceptor>>,
    /// The listener for the other hosts of a fleet.
    pub peers: Option<(TcpListener, watch::Receiver<PeerIdentity>)>,
}

/// Bound while the daemon is root, since a port may be below 1024.
pub struct Sockets {
    unix: std::os::unix::net::UnixListener,
    tcp: Option<std::net::TcpListener>,
}

impl Sockets {
    pub fn bind(home: &Home, address: Option<SocketAddr>) -> Result<Self> {
        let tcp = address.map(|address| {
            bind_tcp(address).with_context(|| {
                format!("cannot listen on {address}; change server.listen in config.toml")
            })
        });
        let tcp = tcp.transpose()?;
        Ok(Self { tcp, unix: bind_unix(home).context("cannot make the API's socket")? })
    }
}

impl Listeners {
    pub fn of(Sockets { unix, tcp }: Sockets, home: &Home, tls: Option<&Tls>) -> Result<Self> {
        let tls = tls.map(|files| certificate::follow(home, files)).transpose();
        Ok(Self {
            tls: tls.context("correct server.tls in config.toml")?,
            unix: UnixListener::from_std(unix)?,
            tcp: tcp.map(TcpListener::from_std).transpose()?,
            peers: None,
        })
    }

    /// Serves until `stop`. The tracker then waits for the open connections. Each listener may use
    /// a quarter of the process's `descriptors`, so that clients cannot starve the VMs of them.
    pub fn serve(
        self,
        router: &Router,
        descriptors: u64,
        request_timeout: Duration,
        stop: &CancellationToken,
    ) -> TaskTracker {
        let connections = TaskTracker::new();
        let acceptor = |transport, tls| Acceptor {
            router: router.clone().layer(Extension(transport)),
            tls,
            request_timeout,
            stop: stop.clone(),
            connections: connections.clone(),
            slots: Slots::new((descriptors / 4).min(MAX_CONNECTIONS) as usize),
        };
        let (unix, local) = (self.unix, acceptor(Transport::Socket, None));
        connections.spawn(Lock::Accepting.meter_polls(async move {
            while let Some(accepted) = local.stop.run_until_cancelled(unix.accept()).await {
                local.handle(accepted.map(|(stream, _)| (stream, None))).await;
            }
        }));
        let clients = self
            .tcp
            .map(|tcp| (tcp, acceptor(Transport::Tcp, self.tls.map(Identity::Certificate))));
        let peers = self
            .peers
            .map(|(tcp, tls)| (tcp, acceptor(Transport::Peer, Some(Identity::OfFleet(tls)))));
        for (tcp, remote) in clients.into_iter().chain(peers) {
            connections.spawn(Lock::Accepting.meter_polls(async move {
                while let Some(accepted) = remote.stop.run_until_cancelled(tcp.accept()).await {
                    let tuned = accepted.and_then(|(stream, from)| {
                        Ok((tune(stream)?, Some(from.ip().to_canonical())))
                    });
                    remote.handle(tuned).await;
                }
            }));
        }
        connections.close();
        connections
    }
}

/// Binds with a long backlog, since a client that does not fit in it waits a second to retry.
fn bind_tcp(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(MAX_CONNECTIONS as i32).map(|()| socket.into())
}

fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
    Ok(stream)
}

/// Binds the socket that only root and the group may open. It is created in a private directory,
/// and moved into place once its mode is set.
fn bind_unix(home: &Home) -> Result<std::os::unix::net::UnixListener> {
    let private = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(home.run())?;
    let staged = private.path().join("socket");
    let (_directory, short_path) = short_socket_path(&staged)?;
    let listener = std::os::unix::net::UnixListener::bind(short_path)?;
    listener.set_nonblocking(true)?;
    let group = Group::from_name(GROUP).ok().flatten().map(|group| group.gid.as_raw());
    chown(&staged, None, group)?;
    fs::set_permissions(
        &staged,
        Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }),
    )?;
    fs::rename(staged, socket_file(home))?;
    Ok(listener)
}

/// What the daemon shows in TLS. Both kinds change while it runs.
#[derive(Clone)]
enum Identity {
    Certificate(watch::Receiver<TlsAcceptor>),
    OfFleet(watch::Receiver<PeerIdentity>),
}

impl Identity {
    fn acceptor(&self) -> TlsAcceptor {
        match self {
            Self::Certificate(acceptor) => acceptor.borrow().clone(),
            Self::OfFleet(identity) => identity.borrow().acceptor.clone(),
        }
    }

    /// Cancels `stop` when the key of the host that has shown `certificate` is retired, so that its
    /// requests may finish. Returns when not even that is allowed, since an expelled host has the key.
    async fn watch(self, certificate: Option<CertificateDer<'_>>, stop: CancellationToken) {
        if let (Self::OfFleet(mut identity), Some(certificate)) = (self, certificate) {
            let revoked = identity.borrow().revoked;
            let is_valid = |it: &PeerIdentity| it.trusts(&certificate);
            if !is_valid(&identity.borrow()) {
                return;
            }
            let _ = identity.wait_for(|it| !is_valid(it)).await;
            stop.cancel();
            if identity.wait_for(|it| it.revoked > revoked).await.is_ok() {
                return;
            }
        }
        std::future::pending().await
    }
}

struct Acceptor {
    router: Router,
    tls: Option<Identity>,
    request_timeout: Duration,
    stop: CancellationToken,
    connections: TaskTracker,
    slots: Slots,
}

impl Acceptor {
    async fn handle(
        &self,
        accepted: io::Result<(
            impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
            Option<IpAddr>,
        )>,
    ) {
        let (stream, address) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                return sleep(Duration::from_millis(100)).await;
            }
        };
        let slot = Arc::new(self.slots.take().await);
        let (router, tls, request_timeout, stop) =
            (self.router.clone(), self.tls.clone(), self.request_timeout, self.stop.child_token());
        self.connections.spawn(slot.evicted.clone().run_until_cancelled_owned(async move {
            let client = (Client { address, has_tls: tls.is_some() }, slot);
            let Some(tls) = tls else {
                return connection::serve(stream, client, router, request_timeout, stop).await;
            };
            if let Ok(Ok(stream)) =
                timeout(request_timeout, accept_tls(&tls.acceptor(), stream)).await
            {
                let shown =
                    stream.get_ref().1.peer_certificates().and_then(|it| it.first().cloned());
                let stream = Cutoff::new(stream, tls.watch(shown, stop.clone()));
                connection::serve(stream, client, router, request_timeout, stop).await;
            }
        }));
    }
}

/// Offers HTTP/2 only to a client that asks for a service. The API's tunnels need HTTP/1.
async fn accept_tls<S: AsyncRead + AsyncWrite + Unpin>(
    tls: &TlsAcceptor,
    stream: S,
) -> io::Result<TlsStream<S>> {
    let (start, mut config) =
        (LazyConfigAcceptor::new(Default::default(), stream).await?, tls.config().clone());
    if start.client_hello().server_name().is_some_and(is_of_a_service) {
        Arc::make_mut(&mut config).alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    }
    start.into_stream(config).await
}
