//! Every port of a sandbox that E2B's API has made is served, without being exposed first.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use hotcell_api::{Code, Error, Problem};
use hotcell_engine::is_same;
use hotcell_tenant::Tenant;

use super::errors::{gone, plain};
use super::notes::Notes;
use crate::{ApiError, App, exposed};

/// Where E2B's own agent would listen.
const ENVD_PORT: u16 = 49983;
const TOKEN_HEADER: &str = "e2b-traffic-access-token";

/// By the host name, or by the headers that take its place where there is no wildcard name.
pub fn address(app: &App, headers: &HeaderMap) -> Option<(String, u16)> {
    let text = |name| headers.get(name)?.to_str().ok();
    let by_headers =
        || Some((text("e2b-sandbox-id")?.into(), text("e2b-sandbox-port")?.parse().ok()?));
    exposed::target(app, headers).or_else(by_headers)
}

pub(super) fn addressed_sandbox(app: &App, headers: &HeaderMap) -> Option<String> {
    address(app, headers).map(|(sandbox, _)| sandbox)
}

/// For `get_host`: the client reaches ports where it has reached us.
pub(super) fn domain(app: &App, headers: &HeaderMap) -> String {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let port = host.and_then(|host| host.rsplit_once(':')?.1.parse::<u16>().ok());
    let domain = &app.engine.host.config.server.sandbox_domain;
    port.map_or_else(|| domain.clone(), |port| format!("{domain}:{port}"))
}

pub fn is_envd(port: u16) -> bool {
    port == ENVD_PORT
}

/// A port that is not exposed would be open to all again.
pub fn require_closable(app: &App, tenant: &Tenant, id: &str) -> Result<(), Error> {
    match app.engine.sandboxes.active(tenant, id).and_then(|it| Notes::of(&it.e2b_options)) {
        Some(notes) if notes.has_public_ports => Err(Code::Conflict.because(
            "E2B's API has made all ports of this sandbox public; create one with allow_public_traffic false",
        )),
        _ => Ok(()),
    }
}

/// Gives the request back if it is for a port that our own API must have exposed.
pub async fn forward(
    app: &App,
    (id, port): (&str, u16),
    request: Request,
) -> Result<Response, Box<Request>> {
    let owner = app.engine.sandboxes.owner_of_sandbox(id);
    let active = owner.as_ref().and_then(|tenant| app.engine.sandboxes.active(tenant, id));
    let unexposed = active.filter(|it| it.sandbox.ports.iter().all(|open| open.port != port));
    match owner.zip(unexposed.and_then(|it| Notes::of(&it.e2b_options))) {
        Some((tenant, notes)) => Ok(serve(app, &tenant, (id, port), notes, request).await),
        None if exposed::target(app, request.headers()).is_some() => Err(request.into()),
        // The API's own origin serves nothing of a guest's to a browser.
        None => Ok(plain(StatusCode::BAD_GATEWAY, &gone(id).message)),
    }
}

async fn serve(
    app: &App,
    tenant: &Tenant,
    (id, port): (&str, u16),
    notes: Notes,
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
    if !notes.has_public_ports && !token.is_some_and(is_right) {
        let advice =
            format!("this sandbox's ports need its traffic access token in {TOKEN_HEADER}");
        return plain(StatusCode::FORBIDDEN, &advice);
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
            let ApiError(Problem { status, detail, .. }) = error.into();
            plain(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), &detail)
        }
    })
}
