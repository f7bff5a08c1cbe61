//! HTTP to an instance, on connections that are kept for the next request.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, Version, header};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use hotcell_api::{Code, Error};
use hotcell_engine::Admitted;
use hotcell_sync::lock;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::mpsc;

use crate::exposed::{HOP_BY_HOP, join_upgrades};
use crate::visitor::confine_cookies;

/// A connection is used again only this soon after its last response began. Servers close one after two
/// idle seconds or more, and a request that met that moment would be lost.
const REUSE_WITHIN: Duration = Duration::from_millis(900);
const BUFFER_BYTES: usize = 128 << 10;

/// The idle connections, by the id of their instance.
#[derive(Clone, Default)]
pub struct Upstreams(Arc<Mutex<HashMap<String, Vec<Kept>>>>);

struct Kept {
    sender: Sender,
    since: Instant,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

pub struct Unanswered {
    pub error: Error,
    /// The request, if it is safe to send it again.
    pub unsent: Option<Box<Request>>,
}

fn no_http(error: &hyper::Error) -> Error {
    Code::PortClosed.because(format!("the service gave no HTTP answer: {error}"))
}

impl Upstreams {
    pub fn start() -> Self {
        let upstreams = Self::default();
        let kept = upstreams.0.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(REUSE_WITHIN).await;
                lock(&kept).retain(|_, kept| {
                    kept.retain(|it| it.since.elapsed() < REUSE_WITHIN);
                    !kept.is_empty()
                });
            }
        });
        upstreams
    }

    /// Holds on to the instance until the response's body, or an upgraded connection, has ended.
    pub async fn send(
        &self,
        admitted: Admitted,
        mut request: Request,
        patience: Duration,
    ) -> Result<Response, Unanswered> {
        let (mut sender, is_reused) = match self.take(admitted.sandbox()) {
            Some(sender) => (sender, true),
            None => match Sender::connect(&admitted).await {
                Ok(sender) => (sender, false),
                Err(error) => return Err(Unanswered { error, unsent: Some(request.into()) }),
            },
        };
        prepare(&mut request, admitted.speaks_http2());
        let client = request.extensions().get::<hyper::upgrade::OnUpgrade>().cloned();
        // The server may have closed a kept connection just now. A request that only reads can then be
        // repeated.
        let is_safe = [Method::GET, Method::HEAD].contains(request.method())
            && request.body().is_end_stream();
        let (parts, body) = request.into_parts();
        let copy =
            (is_reused && is_safe).then(|| Request::from_parts(parts.clone(), Body::empty()));
        if let Sender::Http2(shared) = &sender {
            self.keep(admitted.sandbox(), Sender::Http2(shared.clone()));
        }
        let mut response =
            sender.send(Request::from_parts(parts, body)).await.map_err(|mut failure| {
                Unanswered {
                    unsent: failure.take_message().or(copy).map(Box::new),
                    error: no_http(failure.error()),
                }
            })?;
        confine_cookies(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        if let Some(client) =
            client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            let joined = join_upgrades(client, hyper::upgrade::on(&mut response));
            tokio::spawn(async move { (joined.await, admitted).0 });
            return Ok(response.map(Body::new));
        } else if matches!(sender, Sender::Http1(_)) {
            self.keep(admitted.sandbox(), sender);
        }
        remove_hop_by_hop(response.headers_mut());
        Ok(response.map(|body| pass_on(body, admitted, patience)))
    }

    fn take(&self, instance: &str) -> Option<Sender> {
        let mut all = lock(&self.0);
        let kept = all.get_mut(instance)?;
        kept.retain(|it| it.since.elapsed() < REUSE_WITHIN && !it.sender.is_closed());
        let ready = kept.iter().rposition(|it| it.sender.is_ready())?;
        Some(kept.remove(ready).sender)
    }

    fn keep(&self, instance: &str, sender: Sender) {
        lock(&self.0)
            .entry(instance.into())
            .or_default()
            .push(Kept { sender, since: Instant::now() });
    }
}

impl Sender {
    async fn connect(admitted: &Admitted) -> Result<Self, Error> {
        let stream = TokioIo::new(admitted.connect().await?);
        if admitted.speaks_http2() {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .initial_stream_window_size(2 * BUFFER_BYTES as u32)
                .max_header_list_size(BUFFER_BYTES as u32);
            let (sender, connection) =
                builder.handshake(stream).await.map_err(|it| no_http(&it))?;
            tokio::spawn(connection);
            return Ok(Self::Http2(sender));
        }
        let handshake = http1::Builder::new().max_buf_size(BUFFER_BYTES).handshake(stream).await;
        let (sender, connection) = handshake.map_err(|it| no_http(&it))?;
        tokio::spawn(connection.with_upgrades());
        Ok(Self::Http1(sender))
    }

    fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2(sender) => sender.is_ready(),
        }
    }

    fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }

    async fn send(
        &mut self,
        request: Request,
    ) -> Result<Response<Incoming>, TrySendError<Request>> {
        match self {
            Self::Http1(sender) => sender.try_send_request(request).await,
            Self::Http2(sender) => sender.try_send_request(request).await,
        }
    }
}

/// A client that takes nothing for `patience` loses the rest, so that it cannot hold an instance.
fn pass_on(mut body: Incoming, admitted: Admitted, patience: Duration) -> Body {
    if body.is_end_stream() {
        return Body::new(body);
    }
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let _held = admitted;
        loop {
            let frame =
                tokio::select! { frame = body.frame() => frame, () = sender.closed() => return };
            let is_last = !matches!(frame, Some(Ok(_)));
            if sender.send_timeout(frame, patience).await.is_err() || is_last {
                return;
            }
        }
    });
    let frames = stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|received| match received {
            Some(frame) => frame.map(|frame| frame.map_err(io::Error::other)),
            None => Some(Err(io::ErrorKind::TimedOut.into())),
        })
    });
    Body::new(StreamBody::new(frames.fuse()))
}

/// Gives a request the form of the protocol that the instance speaks. Doing so twice changes nothing.
fn prepare(request: &mut Request, is_http2: bool) {
    let target = request.uri().path_and_query().map_or("/", |it| it.as_str()).to_owned();
    let headers = request.headers_mut();
    // `curl --http2` offers h2c, which is between it and the front door.
    let upgrade = headers.get(header::UPGRADE).filter(|it| !is_http2 && *it != "h2c").cloned();
    let wants_trailers = headers.get(header::TE).is_some_and(|it| it == "trailers");
    remove_hop_by_hop(headers);
    headers.remove("http2-settings");
    if let Some(upgrade) = upgrade {
        headers.extend([
            (header::UPGRADE, upgrade),
            (header::CONNECTION, HeaderValue::from_static("upgrade")),
        ]);
    } else if wants_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    let host = headers.get(header::HOST).and_then(|it| it.to_str().ok()).filter(|_| is_http2);
    let uri = Uri::try_from(host.map_or(target.clone(), |host| format!("http://{host}{target}")));
    *request.uri_mut() = uri.unwrap_or_default();
    *request.version_mut() = if is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    HOP_BY_HOP
        .into_iter()
        .chain(["connection", "upgrade"])
        .for_each(|name| _ = headers.remove(name));
}
