//! Authenticates E2B's requests. The control plane takes an API key. Routes into a sandbox take an
//! access token, or a URL signed with one.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hotcell_api::{Code, Error, SandboxState, Scope};
use hotcell_engine::{ActiveSandbox, Sandboxes, is_same};
use hotcell_protocol::escape_start;
use hotcell_protocol::limits::MAX_PATH_BYTES;
use hotcell_sync::blocking;
use hotcell_tenant::Caller;
use ring::digest::{Context, SHA256};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::errors::{gone, unsupported};
use super::ports::addressed_sandbox;
use crate::access::Addressed;
use crate::auth::{self, caller_of};
use crate::extract::Query;
use crate::{ApiError, App};

/// Limits concurrent signature checks, since anybody can trigger one and each takes a thread.
static SEARCHES: Semaphore = Semaphore::const_new(2);

/// The sandbox that a request is for, which has not ended.
pub struct Target {
    pub caller: Caller,
    pub id: String,
    pub active: ActiveSandbox,
    pub sandboxes: Arc<Sandboxes>,
}

impl FromRequestParts<App> for Target {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let caller = caller_of(parts)?;
        let id = parts.extensions.get().map(|Addressed(id)| id.clone()).unwrap_or_default();
        let active = app.engine.sandboxes.active(&caller.tenant, &id).ok_or_else(|| absent(&id))?;
        Ok(Self { caller, id, active, sandboxes: app.engine.sandboxes.clone() })
    }
}

impl Target {
    pub fn has_ended(&self) -> bool {
        self.sandboxes.active(&self.caller.tenant, &self.id).is_none()
    }

    pub fn is_paused(&self) -> bool {
        self.active.sandbox.state == SandboxState::Paused
    }
}

/// Whether the sandbox has ended, or is paused and needs a `connect` before use.
pub fn is_out_of_reach(sandboxes: &Sandboxes, caller: &Caller, id: &str) -> bool {
    sandboxes.active(&caller.tenant, id).is_none_or(|ActiveSandbox { sandbox, .. }| {
        sandbox.state == SandboxState::Paused && !sandbox.resume_on_use
    })
}

fn absent(id: &str) -> Error {
    let id = escape_start(id.as_bytes(), 100);
    Code::NotFound.because(format!("the sandbox {id} was not found; it may have ended"))
}

pub async fn by_key(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let is_vouched = request.extensions().get::<crate::fleet::Vouched>().is_some();
    let caller = match request.headers().get("x-api-key").filter(|_| !is_vouched) {
        Some(key) => auth::holder_of_key(&app, key.as_bytes()),
        None => auth::identify(&app, &request),
    };
    let caller = caller.ok_or_else(|| {
        Code::Unauthenticated.because("set E2B_API_KEY to a key from `hotcell key create`")
    })?;
    let (mut parts, body) = request.into_parts();
    let names = RawPathParams::from_request_parts(&mut parts, &()).await.ok();
    let id =
        names.iter().flatten().find(|(name, _)| *name == "sandbox").map(|(_, id)| id.to_owned());
    parts.extensions.insert(Addressed(id.clone().unwrap_or_default()));
    let response = auth::serve(caller.clone(), Request::from_parts(parts, body), next).await;
    Ok(match id {
        Some(id)
            if may_have_ended(&response)
                && app.engine.sandboxes.active(&caller.tenant, &id).is_none() =>
        {
            ApiError::from(absent(&id)).into_response()
        }
        _ => response,
    })
}

/// Accepts the token of the volume that the path names, or else a key.
pub async fn by_volume_token(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let name = request.uri().path().split('/').nth(2).unwrap_or_default();
    let token = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    let subject = super::control::volumes::subject(name);
    match token.and_then(|token| app.engine.sandboxes.holder_of_token(&subject, token)) {
        Some(caller) => Ok(auth::serve(caller, request, next).await),
        None => by_key(State(app), request, next).await,
    }
}

pub async fn by_pass(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut parts, body) = request.into_parts();
    if parts.method == Method::OPTIONS && parts.uri.path() == "/files" {
        // Browsers send a CORS preflight before they upload to a signed URL.
        let allowed = [
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, "content-type, content-encoding"),
        ];
        return Ok((StatusCode::NO_CONTENT, allowed).into_response());
    }
    if parts.headers.get(header::CONTENT_TYPE).is_some_and(|it| it == "application/proto") {
        return Err(unsupported("binary protobuf").into());
    }
    let pass = parts.headers.get("x-access-token");
    let (holder, is_signed) = match addressed_sandbox(&app, &parts.headers).zip(pass) {
        Some((id, pass)) => {
            (app.engine.sandboxes.holder_of_token(&id, pass.as_bytes()).zip(Some(id)), false)
        }
        None => (signer(&app, &mut parts).await?, true),
    };
    let (caller, id) = holder.filter(|(caller, _)| caller.scope >= Scope::Run).ok_or_else(|| {
        Code::Unauthenticated.because(
            "the access token or the signature is not valid, or its key is revoked; connect to the sandbox again",
        )
    })?;
    if is_out_of_reach(&app.engine.sandboxes, &caller, &id) {
        return Err(gone(&id).into());
    }
    parts.extensions.insert(Addressed(id.clone()));
    let mut response = auth::serve(caller.clone(), Request::from_parts(parts, body), next).await;
    if may_have_ended(&response) && is_out_of_reach(&app.engine.sandboxes, &caller, &id) {
        return Err(gone(&id).into());
    }
    // A signed URL is made to be handed to a web page.
    let anybody = is_signed.then_some(HeaderValue::from_static("*"));
    response.headers_mut().extend(anybody.map(|it| (header::ACCESS_CONTROL_ALLOW_ORIGIN, it)));
    Ok(response)
}

/// Whether the response is an error that the sandbox's end during the request would explain.
fn may_have_ended(response: &Response) -> bool {
    response.extensions().get::<ApiError>().is_some_and(|problem| {
        matches!(
            problem.code,
            Code::Conflict | Code::GuestFailed | Code::NotFound | Code::SandboxPaused
        )
    })
}

#[derive(Deserialize)]
struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<u64>,
}

/// Returns the caller and sandbox of a signed URL. The URL names no sandbox, so every access token
/// is tried.
pub async fn signer(app: &App, parts: &mut Parts) -> Result<Option<(Caller, String)>, ApiError> {
    if parts.uri.path() != "/files" {
        return Ok(None);
    }
    let Query(Signed { path, username, signature, signature_expiration }) =
        Query::from_request_parts(parts, app).await?;
    // With a colon in the user, the same text could stand for another path or operation.
    let is_plain = path.len() + username.len() <= 2 * MAX_PATH_BYTES && !username.contains(':');
    let Some(signature) = signature.filter(|_| is_plain) else { return Ok(None) };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    if signature_expiration.is_some_and(|expiry| expiry < now) {
        return Err(Code::Unauthenticated.because("the signature is already expired").into());
    }
    let operation = if parts.method == Method::POST { "write" } else { "read" };
    let expiry = signature_expiration.map(|expiry| format!(":{expiry}")).unwrap_or_default();
    let (engine, signature) = (app.engine.clone(), signature.replace(' ', "+"));
    let mut start = Context::new(&SHA256);
    start.update(format!("{path}:{operation}:{username}:").as_bytes());
    let fits = move |pass: &str| {
        let mut text = start.clone();
        text.update(format!("{pass}{expiry}").as_bytes());
        let right = BASE64_STANDARD_NO_PAD.encode(text.finish());
        is_same(format!("v1_{right}").as_bytes(), signature.as_bytes())
    };
    let turn = SEARCHES.acquire().await;
    Ok(blocking(move || Ok((engine.sandboxes.find_token(fits), turn).0)).await?)
}
