//! Streams request and response bodies of any size in bounded memory.

use std::io::{self, BufRead};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use hotcell_api::{Code, Error};
use hotcell_engine::FileReader;
use hotcell_sync::blocking;
use hotcell_tenant::{BodyKind, OpenRequest};
use serde::Serialize;
use tokio::time::{Instant, timeout};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{ApiError, App};

/// Each open request may hold a few of these.
pub const CHUNK_BYTES: usize = 64 << 10;
pub const OCTETS: &str = "application/octet-stream";
const LEAST_BYTES_PER_SECOND: u32 = 1024;
/// How often a quiet stream sends a keepalive, so that proxies keep it open and a dead client is
/// noticed.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// A request's body, which may neither pause nor trickle for long.
pub struct Incoming {
    stream: BodyDataStream,
    announced: u64,
    request_timeout: Duration,
    /// Waiting spends it, and bytes earn it back.
    credit: Duration,
}

impl FromRequest<App> for Incoming {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self, ApiError> {
        let (body, request_timeout) =
            (request.into_body(), app.engine.host.config.server.request_timeout);
        let announced = body.size_hint().lower();
        Ok(Self {
            stream: body.into_data_stream(),
            announced,
            request_timeout,
            credit: request_timeout,
        })
    }
}

impl Incoming {
    pub fn allow_pauses_of(&mut self, request_timeout: Duration) {
        (self.request_timeout, self.credit) = (request_timeout, request_timeout);
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let started = Instant::now();
        let chunk = timeout(self.credit, self.stream.next()).await.map_err(|_| {
            Code::RequestTimeout.because(format!(
                "the body paused, or came at under {LEAST_BYTES_PER_SECOND} bytes a second, for {} (server.request_timeout)",
                humantime::format_duration(self.request_timeout)
            ))
        })?;
        let chunk = chunk
            .transpose()
            .map_err(|_| Code::InvalidRequest.because("the request's body is cut short"))?;
        let earned = Duration::from_secs(chunk.as_ref().map_or(0, Bytes::len) as u64)
            / LEAST_BYTES_PER_SECOND;
        self.credit =
            (self.credit.saturating_sub(started.elapsed()) + earned).min(self.request_timeout);
        Ok(chunk)
    }

    /// Reads the whole body. A large one first waits until its tenant has memory to spare for it.
    pub async fn read(mut self, kind: BodyKind, limit: usize) -> Result<Vec<u8>, ApiError> {
        let (mut bytes, mut has_room) = (Vec::new(), false);
        while self.announced.max(bytes.len() as u64) <= limit as u64 {
            if !has_room && !OpenRequest::is_small_body(bytes.len().max(self.announced as usize)) {
                let most = if self.announced > 0 { self.announced as usize } else { limit };
                OpenRequest::reserve_body(kind, most).await;
                bytes.reserve_exact((self.announced as usize).saturating_sub(bytes.len()));
                has_room = true;
            }
            match self.next().await? {
                Some(chunk) => bytes.extend_from_slice(&chunk),
                None => return Ok(bytes),
            }
        }
        let error =
            Code::LimitExceeded.because(format!("the body is past the limit of {limit} bytes"));
        Err(ApiError::with_status(StatusCode::PAYLOAD_TOO_LARGE, error))
    }

    /// Returns a reader for use on a blocking thread, which it holds for as long as the client
    /// likes. So read it only within the tenant's upload turn. Its errors wrap an [`Error`].
    pub fn reader(self) -> impl BufRead + Send + 'static {
        let chunks = stream::try_unfold(self, |mut body| async move {
            body.next().await.map(|chunk| Some((chunk?, body))).map_err(io::Error::other)
        });
        io::BufReader::with_capacity(
            CHUNK_BYTES,
            SyncIoBridge::new(StreamReader::new(Box::pin(chunks))),
        )
    }
}

/// Writes a page of records as JSON. A page can have megabytes, and writing those on a thread of
/// the runtime would hold up other tenants' requests.
pub async fn of_page(page: impl Serialize + Send + 'static) -> Result<Response, ApiError> {
    Ok(blocking(move || Ok(axum::Json(page).into_response())).await?)
}

/// Streams a response. An error cuts the connection, so that no client takes a partial body for a
/// complete one.
pub fn of_stream(
    content_type: &'static str,
    chunks: impl Stream<Item = Result<Vec<u8>, Error>> + Send + 'static,
) -> Response {
    (typed(content_type), Body::from_stream(chunks)).into_response()
}

pub fn of_guest_file(file: FileReader) -> Response {
    let chunks = stream::try_unfold(file, |mut reader| async move {
        Ok(reader.next().await?.map(|chunk| (chunk, reader)))
    });
    of_stream(OCTETS, chunks)
}

/// Streams events as one JSON object per line.
pub fn of_events<T: Serialize>(
    events: impl Stream<Item = Result<T, Error>> + Send + 'static,
) -> Response {
    let lines = stream::unfold(Box::pin(events), |mut events| async move {
        let line = match timeout(KEEPALIVE, events.next()).await {
            Ok(event) => event?.and_then(|event| Ok(serde_json::to_string(&event)?)),
            Err(_) => Ok(r#"{"event":"keepalive"}"#.into()),
        };
        Some((line.map(|line| (line + "\n").into()), events))
    });
    of_stream("application/x-ndjson", lines)
}

/// Sets the content type and forbids browsers to guess another, since a guest may have written the
/// content.
pub fn typed(content_type: &'static str) -> [(HeaderName, &'static str); 2] {
    [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")]
}
