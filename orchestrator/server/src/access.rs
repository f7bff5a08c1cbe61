//! What a route demands of its caller. Every route of ours and of E2B's declares one [`Access`].

use axum::Extension;
use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use hotcell_api::{Code, DEFAULT_TENANT, Error, Scope};
use hotcell_tenant::Caller;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{ApiError, App};

/// The trust that a key needs, so that it can affect no work above its own.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NeedsTrust {
    /// The route affects no work, so any trust will do.
    Any,
    /// The key needs the trust of the task or sandbox that the request addresses.
    Work,
    /// The key needs the trust that the request asks for, or that of the key or snapshot that it
    /// names. The handler checks this.
    Requested,
    /// The key needs the tenant's highest trust, since the route can reach all of its work.
    Tenant,
}

#[derive(Clone, Copy)]
pub struct Access {
    scope: Scope,
    trust: NeedsTrust,
    /// Whether the route concerns the whole host, so that only the tenant `default` may use it.
    is_of_host: bool,
}

/// The sandbox that one of E2B's requests is addressed to, which need not be in its path.
#[derive(Clone)]
pub struct Addressed(pub String);

impl Access {
    pub const fn new(scope: Scope, trust: NeedsTrust) -> Self {
        Self { scope, trust, is_of_host: false }
    }

    pub const fn of_host(self) -> Self {
        Self { is_of_host: true, ..self }
    }

    /// Adds these requirements to an operation of the OpenAPI document.
    pub fn describe(self, operation: &mut Value) {
        operation["x-scope"] = self.scope.name().into();
        operation["x-trust"] = json!(self.trust);
        operation["x-default-tenant-only"] = self.is_of_host.into();
    }

    pub fn require_scope(self, caller: &Caller) -> Result<(), Error> {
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

/// Enforces a route's [`Access`]. The [`App`] comes as an extension, since routes are declared
/// before it exists.
pub async fn authorize(
    State(access): State<Access>,
    Extension(app): Extension<App>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    access.require_scope(&caller)?;
    let (mut parts, body) = request.into_parts();
    let names = RawPathParams::from_request_parts(&mut parts, &()).await.ok();
    let named = |wanted| names.iter().flatten().find(|(name, _)| *name == wanted).map(|it| it.1);
    match access.trust {
        NeedsTrust::Any | NeedsTrust::Requested => {}
        NeedsTrust::Tenant => {
            app.engine.authorizer.require_trust_of_tenant(&caller, named("tenant")).await?
        }
        NeedsTrust::Work => {
            let addressed = parts.extensions.get().map(|Addressed(id)| id.as_str());
            let id = named("task").or(named("sandbox")).or(addressed);
            let unnamed = || Code::InvalidRequest.because("the path names no task or sandbox");
            app.engine.authorizer.require_trust_of(&caller, id.ok_or_else(unnamed)?).await?;
        }
    }
    Ok(next.run(Request::from_parts(parts, body)).await)
}

/// Checks that the caller may cancel or slow down the work, for routes that otherwise only read.
pub async fn require_control(app: &App, caller: &Caller, work: &str) -> Result<(), Error> {
    Access::new(Scope::Run, NeedsTrust::Work).require_scope(caller)?;
    app.engine.authorizer.require_trust_of(caller, work).await
}

/// Whether the work may be made to wait for this caller to read its output.
pub async fn may_set_pace(app: &App, caller: &Caller, work: &str) -> Result<bool, Error> {
    match require_control(app, caller, work).await {
        Err(error) if error.code == Code::Forbidden => Ok(false),
        allowed => allowed.map(|()| true),
    }
}
