//! Authenticates callers. This wraps the whole route table, so no route is open by accident.

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error};
use hotcell_tenant::Caller;

use crate::fleet::Vouched;
use crate::{ApiError, App, metering};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// The Unix socket, whose file mode has already decided who may connect.
    Socket,
    Tcp,
    /// Another host of the fleet, as its certificate has proved.
    Peer,
}

pub async fn authenticate(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let caller = identify(&app, &request).ok_or_else(no_key)?;
    Ok(serve(caller, request, next).await)
}

/// Puts the [`Caller`] in the request for its route, and in the response for the log.
pub async fn serve(caller: Caller, mut request: Request, next: Next) -> Response {
    request.extensions_mut().insert(caller.clone());
    let mut response = metering::answer(&caller, request, next).await.into_response();
    response.extensions_mut().insert(caller);
    response
}

pub fn caller_of(parts: &Parts) -> Result<Caller, Error> {
    parts.extensions.get().cloned().ok_or_else(no_key)
}

pub fn identify(app: &App, request: &Request) -> Option<Caller> {
    identify_by(app, request.headers(), request.extensions())
}

pub fn identify_by(app: &App, headers: &HeaderMap, extensions: &Extensions) -> Option<Caller> {
    if let Some(Vouched(voucher)) = extensions.get() {
        return app.engine.keys.caller_of_voucher(voucher);
    }
    let Some(header) = headers.get(AUTHORIZATION) else {
        return (extensions.get() == Some(&Transport::Socket)).then(|| app.engine.keys.owner());
    };
    let (scheme, key) = header.as_bytes().split_at_checked("Bearer ".len())?;
    let key = scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())?;
    holder_of_key(app, key)
}

pub fn holder_of_key(app: &App, key: &[u8]) -> Option<Caller> {
    // Hashes compare in constant time.
    if app.owner_key == Some(blake3::hash(key)) {
        return Some(app.engine.keys.owner());
    }
    app.engine.keys.authenticate(key)
}

fn no_key() -> Error {
    Code::Unauthenticated
        .because("this needs a valid key: set HOTCELL_KEY, or send `Authorization: Bearer KEY`")
}
