//! Passes HTTP and WebSocket on to an exposed port. Each port has a host name of its own, so a page
//! from a guest shares no origin with the API, nor with another port.

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error};
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{DuplexStream, copy_bidirectional};
use tokio_util::task::AbortOnDropHandle;

use crate::visitor::{Visit, confine_cookies};
use crate::{ApiError, App, e2b};

pub const HOP_BY_HOP: [&str; 4] = ["keep-alive", "proxy-authorization", "proxy-connection", "te"];

/// Forwards requests for a sandbox's port, and passes all others on to the API.
pub async fn divert(State(app): State<App>, request: Request, next: Next) -> Response {
    let address = e2b::ports::address(&app, request.headers());
    let is_for_e2b = e2b::has_sandbox_route(request.uri().path());
    match address {
        Some((sandbox, port)) if !(is_for_e2b && e2b::ports::is_envd(port)) => {
            match e2b::ports::forward(&app, (&sandbox, port), request).await {
                Ok(response) => response,
                Err(request) => forward(&app, &sandbox, port, *request).await.into_response(),
            }
        }
        _ => next.run(request).await,
    }
}

/// Returns what comes before `server.sandbox_domain` in the request's host name.
pub fn subdomain(app: &App, headers: &HeaderMap) -> Option<String> {
    let host = headers.get(header::HOST)?.to_str().ok()?.split(':').next()?.to_ascii_lowercase();
    let domain = &app.engine.host.config.server.sandbox_domain;
    Some(host.strip_suffix(domain)?.strip_suffix('.')?.to_owned())
}

/// Parses the sandbox and port from a host name of the form `PORT-SANDBOX.DOMAIN`.
pub fn target(app: &App, headers: &HeaderMap) -> Option<(String, u16)> {
    let name = subdomain(app, headers)?;
    let (port, sandbox) = name.split_once('-')?;
    Some((sandbox.to_owned(), port.parse().ok()?))
}

async fn forward(
    app: &App,
    sandbox: &str,
    port: u16,
    mut request: Request,
) -> Result<Response, ApiError> {
    let visit = Visit::take_from(&mut request)?;
    let guest = app.engine.sandboxes.connect_exposed(sandbox, port, visit.token()).await?;
    if let Some(redirect) = visit.redirect(&request) {
        return Ok(redirect);
    }
    Ok(visit.remember(relay(guest, port, request).await?))
}

pub async fn relay(
    guest: DuplexStream,
    port: u16,
    mut request: Request,
) -> Result<Response, Error> {
    let no_http = |error: hyper::Error| {
        Code::PortClosed.because(format!("port {port} of the sandbox gave no HTTP answer: {error}"))
    };
    let (mut sender, connection) = http1::Builder::new()
        .max_buf_size(128 << 10)
        .handshake(TokioIo::new(guest))
        .await
        .map_err(no_http)?;
    // Until the response starts, the connection ends if the client leaves. After that, it ends with
    // the response's body.
    let connection = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
    let client = hyper::upgrade::on(&mut request);
    HOP_BY_HOP.into_iter().for_each(|name| _ = request.headers_mut().remove(name));
    let mut response = sender.send_request(request).await.map_err(no_http)?;
    connection.detach();
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(join_upgrades(client, hyper::upgrade::on(&mut response)));
    }
    confine_cookies(response.headers_mut());
    Ok(response.map(Body::new))
}

pub async fn join_upgrades(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let _ = copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
    }
}
