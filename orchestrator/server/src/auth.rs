//! Who is calling, and what they may do. The gate is around the whole route table, so nothing is open
//! by accident.

use std::io;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, MatchedPath, RawPathParams, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hotcell_engine::model::Scope;
use hotcell_engine::{Caller, Code, DEFAULT_TENANT, Error};

use crate::fleet::Vouched;
use crate::{App, Problem};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// The file's mode has already decided who may connect.
    Socket,
    Tcp,
    /// Its certificate shows that it is another host of the fleet.
    Peer,
}

/// Who may use a route.
#[derive(Clone, Copy)]
pub struct Access {
    pub scope: Scope,
    /// It concerns the whole host, so only the tenant `default` may.
    pub is_of_host: bool,
}

impl Access {
    pub const READ: Self = Self { scope: Scope::Read, is_of_host: false };
    pub const RUN: Self = Self { scope: Scope::Run, is_of_host: false };
    pub const ADMIN: Self = Self { scope: Scope::Admin, is_of_host: false };
    pub const MONITOR: Self = Self { scope: Scope::Read, is_of_host: true };
    pub const OPERATE: Self = Self { scope: Scope::Admin, is_of_host: true };

    pub fn require_of(self, caller: &Caller) -> Result<(), Error> {
        if caller.scope >= self.scope && (caller.belongs_to_host() || !self.is_of_host) {
            return Ok(());
        }
        let of_host = if self.is_of_host {
            format!(" in the tenant \"{DEFAULT_TENANT}\"")
        } else {
            String::new()
        };
        let scope = self.scope.name();
        Err(Code::Forbidden.because(format!("this needs a key with the scope {scope}{of_host}")))
    }
}

pub async fn authorize(
    State(access): State<Access>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    access.require_of(&caller)?;
    Ok(next.run(request).await)
}

/// Whoever can steer a task or a sandbox has its trust, and so must be able to claim that.
pub async fn require_trust(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let (mut parts, body) = request.into_parts();
    let route = parts.extensions.get::<MatchedPath>().map_or("", MatchedPath::as_str);
    if (parts.method != Method::GET || route.contains("/files"))
        && let Ok(names) = RawPathParams::from_request_parts(&mut parts, &()).await
        && let Some((_, id)) = names.iter().find(|(name, _)| ["task", "sandbox"].contains(name))
    {
        app.engine.require_trust_of(&caller, id).await?;
    }
    Ok(next.run(Request::from_parts(parts, body)).await)
}

pub async fn authenticate(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let caller = identify(&app, &request).ok_or_else(no_key)?;
    Ok(serve(caller, request, next).await)
}

/// Puts the [`Caller`] in the request for its route, and in the response for the log.
pub async fn serve(caller: Caller, mut request: Request, next: Next) -> Response {
    request.extensions_mut().insert(caller.clone());
    let mut response = answer(&caller, request, next).await.into_response();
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
        return app.engine.caller_of_voucher(voucher);
    }
    let Some(header) = headers.get(AUTHORIZATION) else {
        return (extensions.get() == Some(&Transport::Socket)).then(|| app.engine.owner());
    };
    let (scheme, key) = header.as_bytes().split_at_checked("Bearer ".len())?;
    let key = scheme.eq_ignore_ascii_case(b"Bearer ").then(|| key.trim_ascii())?;
    holder_of_key(app, key)
}

pub fn holder_of_key(app: &App, key: &[u8]) -> Option<Caller> {
    // Hashes compare in constant time.
    if app.owner_key == Some(blake3::hash(key)) {
        return Some(app.engine.owner());
    }
    app.engine.authenticate(key)
}

fn no_key() -> Error {
    Code::Unauthenticated
        .because("this needs a valid key: set HOTCELL_KEY, or send `Authorization: Bearer KEY`")
}

/// A request counts against its tenant until its last byte, and ends if its key is revoked.
async fn answer(caller: &Caller, request: Request, next: Next) -> Result<Response, Problem> {
    if caller.key.is_none() {
        return Ok(next.run(request).await);
    }
    let (open, revoked) = (caller.tenant.admit_request()?, caller.revoked.clone());
    let response = revoked.run_until_cancelled(next.run(request)).await;
    let response =
        response.ok_or_else(|| Code::Unauthenticated.because("the key has just been revoked"))?;
    if response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    Ok(response.map(|body| {
        let held = (body.into_data_stream(), open, revoked);
        Body::from_stream(stream::try_unfold(held, |(mut chunks, open, revoked)| async move {
            let chunk = revoked
                .run_until_cancelled(chunks.next())
                .await
                .ok_or(io::ErrorKind::PermissionDenied)?;
            io::Result::Ok(
                chunk
                    .transpose()
                    .map_err(io::Error::other)?
                    .map(|chunk| (chunk, (chunks, open, revoked))),
            )
        }))
    }))
}
