//! HTTP on one connection.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::http::{HeaderValue, Request, StatusCode, Version, header};
use bytes::Bytes;
use hotcell_api::Code;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy, sink};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::download::Download;
use crate::problem::{ApiError, PROBLEM_JSON};
use crate::slots::{Activity, Slot};
use crate::stall::StallGuard;

/// Limits a request's headers, and the data buffered for a slow reader.
const BUFFER_BYTES: usize = 128 << 10;
/// How long to drain a socket before closing it. Unread bytes cause a reset, which can make the
/// client lose our response.
const LINGER: Duration = Duration::from_secs(2);

/// How a connection in HTTP/2 starts. No method of HTTP/1 has this name.
const PREFACE: &[u8] = b"PRI ";
const MAX_STREAMS: u32 = 256;

/// The other end of a connection. One on the Unix socket has no address.
#[derive(Clone, Copy, Default)]
pub struct Client {
    pub address: Option<IpAddr>,
    pub has_tls: bool,
}

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    (client, slot): (Client, Arc<Slot>),
    router: Router,
    request_timeout: Duration,
    stop: CancellationToken,
) {
    let (routes, is_exempt) = (TowerToHyperService::new(router), Arc::<AtomicBool>::default());
    // Reads that are larger than this buffer pass it by.
    let mut stream = BufReader::with_capacity(
        PREFACE.len(),
        StallGuard::new(stream, request_timeout, is_exempt.clone()),
    );
    let Some(Ok(Ok(start))) =
        stop.run_until_cancelled(timeout(request_timeout, stream.fill_buf())).await
    else {
        return;
    };
    let is_http2 = start == PREFACE;
    let service = service_fn(move |mut request: Request<Incoming>| {
        let (busy, is_exempt) = (Busy::new(slot.clone()), is_exempt.clone());
        request.extensions_mut().insert(slot.clone());
        request.extensions_mut().insert(client);
        if request.version() == Version::HTTP_2 {
            add_http1_headers(&mut request);
        }
        let response = routes.call(request);
        async move {
            response.await.map(|response| {
                // Command output and guest files may be read by a person, so they have no stall
                // timeout.
                let is_live = response.body().size_hint().exact().is_none()
                    && response.extensions().get::<Download>().is_none();
                let is_tunnel = response.status() == StatusCode::SWITCHING_PROTOCOLS;
                is_exempt.store((is_live || is_tunnel) && !is_http2, Ordering::Relaxed);
                response.map(|body| Answer { body, _busy: busy })
            })
        }
    });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(request_timeout)
            .keep_alive_timeout(request_timeout);
        builder
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(BUFFER_BYTES as u32)
            .max_send_buf_size(BUFFER_BYTES);
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        if stop.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
        return;
    }
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(request_timeout)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let Some(served) = stop.run_until_cancelled(&mut connection).await else {
        Pin::new(&mut connection).graceful_shutdown();
        return drop(connection.await);
    };
    let Some(http1::Parts { io, read_buf, .. }) = connection.into_parts() else { return };
    let was_too_slow = served.is_err_and(|error| error.is_timeout()) && !read_buf.is_empty();
    let mut stream = io.into_inner();
    let farewell = async {
        if was_too_slow {
            stream.write_all(timeout_response(request_timeout).as_bytes()).await?;
        }
        stream.shutdown().await?;
        copy(&mut stream, &mut sink()).await
    };
    let _ = timeout(LINGER, farewell).await;
}

/// HTTP/2 has the host in the URI, and may split the cookies over several headers.
fn add_http1_headers(request: &mut Request<Incoming>) {
    let host = request.uri().authority().and_then(|it| HeaderValue::from_str(it.as_str()).ok());
    let headers = request.headers_mut();
    let cookies = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes))
        .join(&b"; "[..]);
    let cookies = HeaderValue::from_bytes(&cookies).ok().filter(|it| !it.is_empty());
    cookies.map(|cookies| headers.insert(header::COOKIE, cookies));
    // In a relayed request, the URI names this host and the header the service.
    host.map(|host| headers.entry(header::HOST).or_insert(host));
}

/// Marks the connection as busy until it is dropped.
struct Busy(Arc<Slot>);

impl Busy {
    fn new(slot: Arc<Slot>) -> Self {
        slot.requests.fetch_add(1, Ordering::Relaxed);
        slot.set(Activity::Anonymous);
        Self(slot)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if self.0.requests.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.0.set(Activity::Idle);
        }
    }
}

struct Answer {
    body: Body,
    _busy: Busy,
}

impl HttpBody for Answer {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Hyper would only hang up.
fn timeout_response(request_timeout: Duration) -> String {
    let limit = humantime::format_duration(request_timeout);
    let error = Code::RequestTimeout
        .because(format!("the headers took more than {limit} (server.request_timeout)"));
    let body = serde_json::to_string(&ApiError::from(error).problem).unwrap_or_default();
    format!(
        "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: {PROBLEM_JSON}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}
