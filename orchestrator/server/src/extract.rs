//! Axum's extractors, with our limits and our shape of error.

use std::fmt::Display;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use hotcell_api::Code;
use hotcell_protocol::escape_start;
use hotcell_tenant::{BodyKind, OpenRequest, WorkClass};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::body::Incoming;
use crate::{ApiError, App};

pub const MAX_JSON_BYTES: usize = 4 << 20;

/// A JSON request body. An empty body counts as an empty object.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned + Serialize + Send + 'static> FromRequest<App> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self, ApiError> {
        let body = Incoming::from_request(request, app).await?;
        let bytes = body.read(BodyKind::Parsed, MAX_JSON_BYTES).await?;
        // Parsing a large body here would hold up the other requests on this thread.
        let parsed = match OpenRequest::current() {
            Some(request) if !OpenRequest::is_small_body(bytes.len()) => {
                request.tenant().compute(WorkClass::Long, move |_| Ok(parse(&bytes))).await?
            }
            _ => parse(&bytes),
        };
        parsed.map(Self)
    }
}

fn parse<T: DeserializeOwned + Serialize>(bytes: &[u8]) -> Result<T, ApiError> {
    let text = if bytes.is_empty() { b"{}".as_slice() } else { bytes };
    let axum::Json(parsed) =
        axum::Json::from_bytes(text).map_err(|error| invalid(&error.body_text()))?;
    let shapes = serde_json::from_slice(text).ok().zip(serde_json::to_value(&parsed).ok());
    match shapes.and_then(|(sent, understood)| misplaced_array(&sent, &understood)) {
        Some(field) => Err(invalid(&format!("body{field} must be an object"))),
        None => Ok(parsed),
    }
}

/// Finds an array that was sent in place of an object. Serde accepts that, which would make the
/// order of fields part of the API.
fn misplaced_array(sent: &Value, understood: &Value) -> Option<String> {
    let below = |name: &dyn Display, sent, understood| {
        Some(format!(".{name}{}", misplaced_array(sent, understood)?))
    };
    match sent {
        Value::Array(_) if understood.is_object() => Some(String::new()),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| below(&index, item, &understood[index])),
        Value::Object(fields) => {
            fields.iter().find_map(|(name, field)| below(name, field, &understood[name]))
        }
        _ => None,
    }
}

pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        // The parser would replace invalid UTF-8, and so a path could name another file.
        if percent_decode_str(parts.uri.query().unwrap_or_default()).decode_utf8().is_err() {
            return Err(invalid("the query is not UTF-8; give such bytes in a _base64 parameter"));
        }
        let parsed = axum::extract::Query::try_from_uri(&parts.uri);
        Ok(Self(parsed.map_err(|error| invalid(&error.body_text()))?.0))
    }
}

pub struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let parsed = axum::extract::Path::from_request_parts(parts, state).await;
        Ok(Self(parsed.map_err(|error| invalid(&error.body_text()))?.0))
    }
}

/// Builds a 400 error. The text is escaped and truncated, since parsers quote their input.
pub fn invalid(complaint: &str) -> ApiError {
    Code::InvalidRequest.because(escape_start(complaint.as_bytes(), 600)).into()
}
