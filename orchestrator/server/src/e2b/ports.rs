//! Every port of a sandbox that E2B's API has made is served, without being exposed first.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use hotcell_api::{Code, Error, Problem, to_base64};
use hotcell_engine::{ActiveSandbox, is_same};
use hotcell_tenant::Tenant;

use super::errors::{gone, plain};
use super::notes::Notes;
use crate::{ApiError, App, exposed};

/// Where E2B's own agent would listen.
const ENVD_PORT: u16 = 49983;
/// Where the code interpreter listens. Whoever reaches it can run code, so it is never public.
const INTERPRETER_PORT: u16 = 49999;
/// Gives the interpreter the sandbox's variables, which did not exist when it started.
const VARIABLES_HEADER: &str = "hotcell-variables";
const TOKEN_HEADER: &str = "e2b-traffic-access-token";

/// Returns the sandbox and port that a request addresses: by host name or, without wildcard DNS, by
/// headers.
pub fn address(app: &App, headers: &HeaderMap) -> Option<(String, u16)> {
    let text = |name| headers.get(name)?.to_str().ok();
    let by_headers =
        || Some((text("e2b-sandbox-id")?.into(), text("e2b-sandbox-port")?.parse().ok()?));
    exposed::target(app, headers).or_else(by_headers)
}

pub(super) fn addressed_sandbox(app: &App, headers: &HeaderMap) -> Option<String> {
    address(app, headers).map(|(sandbox, _)| sandbox)
}

/// Returns the domain for the SDKs' `get_host`, with the port on which the client reached us.
pub(super) fn domain(app: &App, headers: &HeaderMap) -> String {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let port = host.and_then(|host| host.rsplit_once(':')?.1.parse::<u16>().ok());
    let domain = &app.engine.host.config.server.sandbox_domain;
    port.map_or_else(|| domain.clone(), |port| format!("{domain}:{port}"))
}

pub fn is_envd(port: u16) -> bool {
    port == ENVD_PORT
}

pub(super) fn has_interpreter(active: &ActiveSandbox) -> bool {
    active.service_port == Some(INTERPRETER_PORT)
}

/// Fails if E2B's API made all ports public, since a closed port would then be open to all again.
pub fn require_closable(app: &App, tenant: &Tenant, id: &str) -> Result<(), Error> {
    match app.engine.sandboxes.active(tenant, id).and_then(|it| Notes::of(&it.e2b_options)) {
        Some(notes) if notes.has_public_ports => Err(Code::Conflict.because(
            "E2B's API has made all ports of this sandbox public; create one with allow_public_traffic false",
        )),
        _ => Ok(()),
    }
}

/// Serves a request for a port of an E2B sandbox. Returns the request as `Err` if our own rules for
/// exposed ports apply.
pub async fn forward(
    app: &App,
    (id, port): (&str, u16),
    request: Request,
) -> Result<Response, Box<Request>> {
    let owner = app.engine.sandboxes.owner_of_sandbox(id);
    let active = owner.as_ref().and_then(|tenant| app.engine.sandboxes.active(tenant, id));
    let unexposed = active.filter(|it| it.sandbox.ports.iter().all(|open| open.port != port));
    match owner.zip(unexposed.and_then(|it| Some((Notes::of(&it.e2b_options)?, it)))) {
        Some((tenant, sandbox)) => Ok(serve(app, &tenant, (id, port), sandbox, request).await),
        None if exposed::target(app, request.headers()).is_some() => Err(request.into()),
        // A guest's content is never served to a browser from the API's own origin.
        None => Ok(plain(StatusCode::BAD_GATEWAY, &gone(id).message)),
    }
}

async fn serve(
    app: &App,
    tenant: &Tenant,
    (id, port): (&str, u16),
    (notes, active): (Notes, ActiveSandbox),
    mut request: Request,
) -> Response {
    if is_envd(port) {
        return super::control::refuse(request).await;
    }
    let headers = request.headers_mut();
    let token = headers.remove(TOKEN_HEADER);
    let is_right = |token: HeaderValue| {
        is_same(app.engine.sandboxes.visitors_token(id).as_bytes(), token.as_bytes())
    };
    let is_interpreter = port == INTERPRETER_PORT && has_interpreter(&active);
    if (is_interpreter || !notes.has_public_ports) && !token.is_some_and(is_right) {
        let advice =
            format!("this port needs the sandbox's traffic access token in {TOKEN_HEADER}");
        return plain(StatusCode::FORBIDDEN, &advice);
    }
    if is_interpreter {
        let variables = to_base64(serde_json::json!(active.env).to_string().as_bytes());
        headers.remove("x-access-token");
        HeaderValue::try_from(variables).map(|it| headers.insert(VARIABLES_HEADER, it)).ok();
    }
    let mask = notes.masked_host.map(|host| host.replace("${PORT}", &port.to_string()));
    if let Some(Ok(mask)) = mask.map(HeaderValue::try_from) {
        let host = headers.insert(header::HOST, mask);
        host.map(|host| headers.insert("x-forwarded-host", host));
    }
    let relayed = async {
        let guest = app.engine.sandboxes.connect(tenant, id, port, Default::default()).await?;
        exposed::relay(guest, port, request).await
    };
    relayed.await.unwrap_or_else(|error| match error.code {
        Code::PortClosed => plain(
            StatusCode::BAD_GATEWAY,
            &format!("the sandbox is running, but its port is not open: {error}"),
        ),
        Code::SandboxPaused | Code::Conflict | Code::NotFound => {
            plain(StatusCode::BAD_GATEWAY, &gone(id).message)
        }
        _ => {
            let Problem { status, detail, .. } = ApiError::from(error).problem;
            plain(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), &detail)
        }
    })
}
