//! HTTP on one connection.

use std::pin::Pin;
use std::time::Duration;

use axum::Router;
use hotcell_engine::Code;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::problem::{PROBLEM_JSON, Problem};

/// It bounds the head of a request, and what waits in memory for a slow reader.
const BUFFER_BYTES: usize = 128 << 10;
/// To close a socket with unread bytes resets it, which can cost the client our answer.
const LINGER: Duration = Duration::from_secs(2);

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    patience: Duration,
    stop: CancellationToken,
) {
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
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
            stream.write_all(timeout_response(patience).as_bytes()).await?;
        }
        stream.shutdown().await?;
        copy(&mut stream, &mut sink()).await
    };
    let _ = timeout(LINGER, farewell).await;
}

/// Hyper would only hang up.
fn timeout_response(patience: Duration) -> String {
    let limit = humantime::format_duration(patience);
    let error = Code::RequestTimeout
        .because(format!("the headers took more than {limit} (server.request_timeout)"));
    let body = serde_json::to_string(&Problem::from(error)).unwrap_or_default();
    format!(
        "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: {PROBLEM_JSON}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}
