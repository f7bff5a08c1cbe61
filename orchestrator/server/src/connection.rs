//! HTTP on one connection.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::http::{Request, StatusCode};
use bytes::Bytes;
use hotcell_api::Code;
use hyper::body::{Frame, Incoming, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, sink};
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

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    slot: Arc<Slot>,
    router: Router,
    request_timeout: Duration,
    stop: CancellationToken,
) {
    let (routes, is_exempt) = (TowerToHyperService::new(router), Arc::<AtomicBool>::default());
    let stream = StallGuard::new(stream, request_timeout, is_exempt.clone());
    let service = service_fn(move |mut request: Request<Incoming>| {
        let (busy, is_exempt) = (Busy::new(slot.clone()), is_exempt.clone());
        request.extensions_mut().insert(slot.clone());
        let response = routes.call(request);
        async move {
            response.await.map(|response| {
                // Command output and guest files may be read by a person, so they have no stall
                // timeout.
                let is_live = response.body().size_hint().exact().is_none()
                    && response.extensions().get::<Download>().is_none();
                let is_tunnel = response.status() == StatusCode::SWITCHING_PROTOCOLS;
                is_exempt.store(is_live || is_tunnel, Ordering::Relaxed);
                response.map(|body| Answer { body, _busy: busy })
            })
        }
    });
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

/// Marks the connection as busy until it is dropped.
struct Busy(Arc<Slot>);

impl Busy {
    fn new(slot: Arc<Slot>) -> Self {
        slot.set(Activity::Anonymous);
        Self(slot)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.set(Activity::Idle);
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
