//! Streams of the Connect protocol, in JSON.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use hotcell_api::{Code, Error};
use hotcell_tenant::{BodyKind, OpenRequest};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::framing::{self, BadFrame, MESSAGE, head};
use crate::body::{Incoming, typed};
use crate::e2b::errors::{of_call, unsupported};
use crate::extract::{MAX_JSON_BYTES, invalid};
use crate::{ApiError, App};

const CONTENT_TYPE: &str = "application/connect+json";
const LAST: u8 = 2;
const KEEPALIVE: Duration = Duration::from_secs(25);

pub fn is_stream(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE);
    content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/connect+"))
}

/// How long the client gives the whole call.
pub fn deadline(headers: &HeaderMap) -> Option<Duration> {
    let milliseconds = headers.get("connect-timeout-ms")?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_millis(milliseconds)).filter(|limit| !limit.is_zero())
}

/// The frames of a request.
pub struct Frames {
    pub body: Incoming,
    buffer: Vec<u8>,
}

impl FromRequest<App> for Frames {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self, ApiError> {
        if request.headers().get(header::CONTENT_TYPE).is_none_or(|it| it != CONTENT_TYPE) {
            return Err(unsupported(&format!("streams in another form than {CONTENT_TYPE}")).into());
        }
        Ok(Self { body: Incoming::from_request(request, app).await?, buffer: Vec::new() })
    }
}

impl Frames {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ApiError> {
        let mut has_room = false;
        loop {
            if let Some(message) = take_frame(&mut self.buffer)? {
                self.buffer.shrink_to_fit();
                return serde_json::from_slice(&message)
                    .map(Some)
                    .map_err(|it| invalid(&it.to_string()));
            }
            if !has_room && let Some((_, end)) = head(&self.buffer) {
                OpenRequest::reserve_body(BodyKind::Parsed, end).await;
                has_room = true;
            }
            match self.body.next().await? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(invalid("the last frame is cut short")),
            }
        }
    }

    /// Reads a call's only message. It reads to the end, so that the connection can be reused.
    pub async fn only<T: DeserializeOwned>(mut self) -> Result<T, ApiError> {
        match (self.next().await?, self.next::<Value>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(invalid("this call takes one message")),
        }
    }
}

fn take_frame(buffer: &mut Vec<u8>) -> Result<Option<Vec<u8>>, Error> {
    framing::take_frame(buffer, MAX_JSON_BYTES).map_err(|fault| match fault {
        BadFrame::Compressed => unsupported("compressed frames"),
        BadFrame::TooLong => {
            Code::LimitExceeded.because(format!("a frame can have {MAX_JSON_BYTES} bytes"))
        }
    })
}

fn frame(flag: u8, message: &Value) -> Vec<u8> {
    framing::frame(flag, message.to_string().as_bytes())
}

fn last_frame(error: Option<&Error>) -> Vec<u8> {
    frame(LAST, &error.map_or(json!({}), |error| json!({ "error": of_call(error) })))
}

pub fn failed(error: &Error) -> Response {
    (typed(CONTENT_TYPE), last_frame(Some(error))).into_response()
}

/// Streams messages as frames. The first must be ready at once, since the SDKs accept no
/// `keepalive` before it.
pub fn respond(
    messages: impl Stream<Item = Result<Value, Error>> + Send + 'static,
    keepalive: Value,
) -> Response {
    let frames = stream::unfold(Some((Box::pin(messages), keepalive)), |rest| async move {
        let (mut messages, keepalive) = rest?;
        let frame = match timeout(KEEPALIVE, messages.next()).await {
            Err(_) => frame(MESSAGE, &keepalive),
            Ok(Some(Ok(message))) => frame(MESSAGE, &message),
            Ok(last) => return Some((last_frame(last.and_then(Result::err).as_ref()), None)),
        };
        Some((frame, Some((messages, keepalive))))
    });
    (typed(CONTENT_TYPE), Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_out_whole_wherever_the_bytes_are_cut_and_a_huge_one_is_refused_at_once() {
        let bytes = [frame(MESSAGE, &json!("one")), frame(MESSAGE, &json!({}))].concat();
        for size in 1..=bytes.len() {
            let (mut buffer, mut messages) = (Vec::new(), Vec::new());
            for chunk in bytes.chunks(size) {
                buffer.extend(chunk);
                messages.extend(std::iter::from_fn(|| take_frame(&mut buffer).unwrap()));
            }
            assert_eq!(messages, [&b"\"one\""[..], b"{}"]);
        }
        assert_eq!(take_frame(&mut vec![0, 255, 0, 0, 0]).unwrap_err().code, Code::LimitExceeded);
    }
}
