use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error, Problem};

pub const PROBLEM_JSON: &str = "application/problem+json";

/// An error as an HTTP response.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{problem}")]
pub struct ApiError {
    pub problem: Problem,
    pub is_guest_disk_full: bool,
}

impl std::ops::Deref for ApiError {
    type Target = Problem;

    fn deref(&self) -> &Problem {
        &self.problem
    }
}

impl ApiError {
    pub(crate) fn with_status(status: StatusCode, error: Error) -> Self {
        let Error { code, message, is_guest_disk_full } = error;
        let title = status.canonical_reason().unwrap_or_default().to_owned();
        let problem = Problem { title, status: status.as_u16(), code, detail: message };
        Self { problem, is_guest_disk_full }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::InvalidRequest => StatusCode::BAD_REQUEST,
            Code::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::Forbidden | Code::FileDenied | Code::Untrusted => StatusCode::FORBIDDEN,
            Code::NotFound | Code::FileNotFound | Code::UnknownTemplate | Code::ObjectsMissing => {
                StatusCode::NOT_FOUND
            }
            Code::Conflict
            | Code::SandboxPaused
            | Code::SnapshotUnfit
            | Code::ProfileUnavailable => StatusCode::CONFLICT,
            Code::LimitExceeded | Code::BuildFailed => StatusCode::UNPROCESSABLE_ENTITY,
            Code::TemplateBroken | Code::Interrupted | Code::Unavailable => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Code::Busy | Code::RateLimited | Code::QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
            Code::GuestFailed | Code::PortClosed | Code::HostLost => StatusCode::BAD_GATEWAY,
            Code::HostDiskFull => StatusCode::INSUFFICIENT_STORAGE,
            Code::ObjectDamaged | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::with_status(status, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(detail = self.detail, "a request failed");
        }
        let seconds_to_wait = match self.code {
            Code::RateLimited => Some(1),
            Code::Busy | Code::Interrupted | Code::Unavailable => Some(5),
            Code::QuotaExceeded => Some(30),
            _ => None,
        };
        let mut response = (status, axum::Json(&self.problem)).into_response();
        // The E2B layer reads this to put the error in its own shape.
        response.extensions_mut().insert(self);
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(PROBLEM_JSON));
        headers.extend(seconds_to_wait.map(|seconds: u16| (header::RETRY_AFTER, seconds.into())));
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            // An unauthenticated client may not keep a connection open.
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}
