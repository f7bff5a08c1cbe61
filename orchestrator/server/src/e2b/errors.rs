//! Our errors, in the shapes and with the codes that make E2B's SDKs raise the right exception.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error};
use hotcell_protocol::escape_start;
use serde_json::{Value, json};

use super::envd::frames;
use crate::ApiError;

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Control,
    Files,
    Call,
    Stream,
}

/// The error for an ended or paused sandbox. The SDKs match on its wording.
pub fn gone(sandbox: &str) -> Error {
    let id = escape_start(sandbox.as_bytes(), 100);
    Code::SandboxPaused
        .because(format!("the sandbox {id} was not found: it has ended, or is paused"))
}

pub fn unsupported(feature: &str) -> Error {
    let feature = escape_start(feature.as_bytes(), 200);
    Code::InvalidRequest.because(format!("Hotcell does not support {feature}; see docs/e2b.md"))
}

pub fn plain(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "code": status.as_u16(), "message": message }))).into_response()
}

/// Builds a Connect error whose code has no equivalent among ours.
pub fn refused_call(status: StatusCode, code: &str, message: &str) -> Response {
    (status, Json(json!({ "code": code, "message": message }))).into_response()
}

pub fn of_call(Error { code, message, .. }: &Error) -> Value {
    json!({ "code": connect_code(*code).0, "message": message })
}

/// Puts an error in the shape that the sender of this request expects.
pub fn translator(request: &Request) -> impl Fn(&ApiError) -> Response + use<> {
    let dialect = match request.uri().path() {
        _ if frames::is_stream(request.headers()) => Dialect::Stream,
        path if super::is_call(path) => Dialect::Call,
        path if super::has_sandbox_route(path) => Dialect::Files,
        _ => Dialect::Control,
    };
    move |problem| translate(dialect, problem)
}

pub async fn reshape(request: Request, next: Next) -> Response {
    let translate = translator(&request);
    let (mut old, body) = next.run(request).await.into_parts();
    let Some(problem) = old.extensions.remove::<ApiError>() else {
        return Response::from_parts(old, body);
    };
    let mut response = translate(&problem);
    for name in [header::RETRY_AFTER, header::CONNECTION] {
        response.headers_mut().extend(old.headers.remove(&name).map(|value| (name, value)));
    }
    // A retry within seconds will not help, and the SDKs would hide the reason while they retry.
    if matches!(problem.code, Code::QuotaExceeded | Code::TemplateBroken) {
        response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
    }
    *response.extensions_mut() = old.extensions;
    response
}

fn translate(dialect: Dialect, problem: &ApiError) -> Response {
    let error = problem.code.because(&problem.detail);
    let status = match (dialect, problem.code) {
        (Dialect::Control, Code::SandboxPaused) => StatusCode::CONFLICT,
        // E2B's proxy answers 502 for a sandbox that is not there.
        (_, Code::SandboxPaused) => StatusCode::BAD_GATEWAY,
        (Dialect::Call, code) => {
            return (connect_code(code).1, Json(of_call(&error))).into_response();
        }
        (Dialect::Stream, _) => return frames::failed(&error),
        (Dialect::Files, _) if problem.is_guest_disk_full => StatusCode::INSUFFICIENT_STORAGE,
        (Dialect::Files, Code::Conflict) | (_, Code::LimitExceeded | Code::ProfileUnavailable) => {
            StatusCode::BAD_REQUEST
        }
        // The SDKs would take a 502 for an ended sandbox, or retry it.
        (_, Code::GuestFailed | Code::SnapshotUnfit) => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::from_u16(problem.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
    };
    plain(status, &problem.detail)
}

fn connect_code(code: Code) -> (&'static str, StatusCode) {
    match code {
        Code::InvalidRequest | Code::LimitExceeded | Code::Conflict => {
            ("invalid_argument", StatusCode::BAD_REQUEST)
        }
        Code::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
        Code::Forbidden | Code::FileDenied => ("permission_denied", StatusCode::FORBIDDEN),
        Code::NotFound | Code::FileNotFound => ("not_found", StatusCode::NOT_FOUND),
        Code::Busy | Code::RateLimited | Code::QuotaExceeded | Code::HostDiskFull => {
            ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS)
        }
        Code::RequestTimeout => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
        Code::SandboxPaused | Code::Interrupted | Code::Unavailable => {
            ("unavailable", StatusCode::SERVICE_UNAVAILABLE)
        }
        _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    }
}
