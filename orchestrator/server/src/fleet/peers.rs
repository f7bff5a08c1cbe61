//! HTTP to the fleet's other hosts, over mutual TLS.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, Uri, Version};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use hotcell_api::{Code, Error};
use hotcell_cluster::{Peer, reachable_url};
use hotcell_fleet::PeerIdentity;
use hotcell_sync::lock;
use http_body_util::{BodyStream, StreamBody};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;

use crate::exposed::join_upgrades;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Peers {
    pools: Arc<Mutex<(watch::Receiver<PeerIdentity>, Pools)>>,
    request_timeout: Duration,
    emulated: bool,
}

struct Pools {
    http1: Client<Connector, Body>,
    /// For requests that came in HTTP/2, since gRPC does not survive HTTP/1.
    http2: Client<Connector, Body>,
}

impl Pools {
    /// Other hosts close a connection that has idled for `request_timeout`.
    fn new(identity: &mut watch::Receiver<PeerIdentity>, request_timeout: Duration) -> Self {
        let connector = Connector(identity.borrow_and_update().clone());
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(request_timeout / 2);
        let http1 = builder.build(connector.clone());
        Self { http1, http2: builder.http2_only(true).build(connector) }
    }
}

impl Peers {
    pub fn new(
        mut identity: watch::Receiver<PeerIdentity>,
        request_timeout: Duration,
        emulated: bool,
    ) -> Self {
        let pools = Pools::new(&mut identity, request_timeout);
        Self { pools: Mutex::new((identity, pools)).into(), request_timeout, emulated }
    }

    /// A new identity gets new connections, since other hosts are about to close those of the old.
    fn pool(&self, version: Version) -> Client<Connector, Body> {
        let (identity, pools) = &mut *lock(&self.pools);
        if identity.has_changed().unwrap_or(false) {
            *pools = Pools::new(identity, self.request_timeout);
        }
        if version == Version::HTTP_2 { pools.http2.clone() } else { pools.http1.clone() }
    }

    /// Sends a request to a peer. The exchange is cut off if the peer is lost.
    pub async fn send(&self, peer: &Peer, mut request: Request) -> Result<Response, Error> {
        let unreachable = |cause: &dyn std::fmt::Display| {
            Code::Unavailable
                .because(format!("the host {} does not answer: {cause}; try again", peer.name))
        };
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let uri = Uri::builder()
            .scheme("http")
            .authority(reachable_url(&peer.address, self.emulated))
            .path_and_query(target);
        *request.uri_mut() = uri.build().map_err(|error| unreachable(&error))?;
        let client = hyper::upgrade::on(&mut request);
        let pool = self.pool(request.version());
        let answer = peer.lost.run_until_cancelled(pool.request(request)).await;
        let answer = answer.ok_or_else(|| unreachable(&"it is lost"))?;
        let mut response =
            answer.map_err(|error| unreachable(&anyhow::Error::from(error).root_cause()))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let joined = join_upgrades(client, hyper::upgrade::on(&mut response));
            tokio::spawn(peer.lost.clone().run_until_cancelled_owned(joined));
        }
        Ok(response.map(|body| {
            if body.is_end_stream() {
                return Body::new(body);
            }
            let held = (BodyStream::new(body), peer.lost.clone());
            Body::new(StreamBody::new(stream::try_unfold(held, |(mut chunks, lost)| async move {
                let chunk =
                    lost.run_until_cancelled(chunks.next()).await.ok_or(io::ErrorKind::TimedOut)?;
                io::Result::Ok(
                    chunk.transpose().map_err(io::Error::other)?.map(|it| (it, (chunks, lost))),
                )
            })))
        }))
    }
}

#[derive(Clone)]
struct Connector(PeerIdentity);

struct Stream(TokioIo<TlsStream<TcpStream>>);

impl tower_service::Service<Uri> for Connector {
    type Response = Stream;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Stream>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let identity = self.0.clone();
        Box::pin(async move {
            let address = uri.authority().map_or("", |authority| authority.as_str());
            Ok(Stream(TokioIo::new(timeout(CONNECT_TIMEOUT, identity.connect(address)).await??)))
        })
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
