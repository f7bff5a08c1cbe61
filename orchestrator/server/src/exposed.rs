//! Passes HTTP and WebSocket on to an exposed port. Each port has a host name of its own, so a page
//! from a guest shares no origin with the API, nor with another port.

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error};
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{DuplexStream, copy_bidirectional};
use tokio_util::task::AbortOnDropHandle;

use crate::{ApiError, App, e2b};

const TOKEN_HEADER: HeaderName = HeaderName::from_static("hotcell-token");
/// The prefix of the token in a query parameter or a cookie.
const TOKEN_PREFIX: &str = "hotcell_token=";
const HOP_BY_HOP: [&str; 4] = ["keep-alive", "proxy-authorization", "proxy-connection", "te"];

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

/// Parses the sandbox and port from a host name of the form `PORT-SANDBOX.DOMAIN`.
pub fn target(app: &App, headers: &HeaderMap) -> Option<(String, u16)> {
    let host = headers.get(header::HOST)?.to_str().ok()?.split(':').next()?.to_ascii_lowercase();
    let name =
        host.strip_suffix(&app.engine.host.config.server.sandbox_domain)?.strip_suffix('.')?;
    let (port, sandbox) = name.split_once('-')?;
    Some((sandbox.to_owned(), port.parse().ok()?))
}

async fn forward(
    app: &App,
    sandbox: &str,
    port: u16,
    mut request: Request,
) -> Result<Response, ApiError> {
    let (in_query, in_headers) =
        (take_from_query(&mut request)?, take_from_headers(request.headers_mut()));
    let guest = app
        .engine
        .sandboxes
        .connect_exposed(sandbox, port, in_query.as_deref().or(in_headers.as_deref()))
        .await?;
    // The cookie lets one link with the token open a whole site in a browser.
    let cookie =
        in_query.map(|token| format!("{TOKEN_PREFIX}{token}; Path=/; HttpOnly; SameSite=Lax"));
    if let Some(cookie) = cookie
        .clone()
        .filter(|_| request.headers().get("sec-fetch-mode").is_some_and(|mode| mode == "navigate"))
    {
        // The redirect keeps the page from reading the token in its own URL.
        let headers = [(header::SET_COOKIE, cookie), (header::LOCATION, request.uri().to_string())];
        return Ok((StatusCode::SEE_OTHER, headers).into_response());
    }
    let mut response = relay(guest, port, request).await?;
    if let Some(Ok(cookie)) = cookie.map(HeaderValue::try_from) {
        response.headers_mut().append(header::SET_COOKIE, cookie);
    }
    Ok(response)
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

/// Removes the token from the query, so that the guest never sees it.
fn take_from_query(request: &mut Request) -> Result<Option<String>, Error> {
    let (token, rest) = split_token(request.uri().query().unwrap_or_default().split('&'));
    let target = format!(
        "{}{}{}",
        request.uri().path(),
        if rest.is_empty() { "" } else { "?" },
        rest.join("&")
    );
    *request.uri_mut() = Uri::try_from(target)
        .map_err(|_| Code::InvalidRequest.because("the request's target must be a path"))?;
    Ok(token.filter(|token| token.bytes().all(|byte| byte.is_ascii_alphanumeric())))
}

fn take_from_headers(headers: &mut HeaderMap) -> Option<String> {
    let cookies = headers
        .get_all(header::COOKIE)
        .iter()
        .map(|line| String::from_utf8_lossy(line.as_bytes()))
        .collect::<Vec<_>>()
        .join(";");
    let (in_cookie, rest) = split_token(cookies.split(';').map(str::trim));
    if in_cookie.is_some() {
        headers.remove(header::COOKIE);
        headers.extend(
            HeaderValue::try_from(rest.join("; "))
                .ok()
                .filter(|rest| !rest.is_empty())
                .map(|rest| (header::COOKIE, rest)),
        );
    }
    if headers
        .get(header::REFERER)
        .and_then(|it| it.to_str().ok())
        .is_some_and(|it| it.contains(TOKEN_PREFIX))
    {
        headers.remove(header::REFERER);
    }
    // Browsers treat all sandboxes as one site, so the cookie is ignored on a cross-origin request.
    let authority = |name| {
        headers
            .get(name)
            .map(|value: &HeaderValue| value.as_bytes().rsplit(|&byte| byte == b'/').next())
    };
    let in_cookie = in_cookie.filter(|_| {
        authority(header::ORIGIN).is_none_or(|origin| Some(origin) == authority(header::HOST))
    });
    headers.remove(TOKEN_HEADER).and_then(|token| token.to_str().ok().map(Into::into)).or(in_cookie)
}

fn split_token<'a>(pairs: impl Iterator<Item = &'a str>) -> (Option<String>, Vec<&'a str>) {
    let (tokens, rest): (Vec<_>, Vec<_>) =
        pairs.filter(|pair| !pair.is_empty()).partition(|pair| pair.starts_with(TOKEN_PREFIX));
    (tokens.first().map(|pair| pair[TOKEN_PREFIX.len()..].to_owned()), rest)
}

/// Strips `Domain` from cookies, with which a guest could set one for other tenants' sandboxes.
fn confine_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(header::SET_COOKIE).iter().cloned().collect();
    headers.remove(header::SET_COOKIE);
    for cookie in cookies {
        let parts = cookie.as_bytes().split(|&byte| byte == b';').enumerate();
        let is_domain =
            |part: &[u8]| part.trim_ascii_start().to_ascii_lowercase().starts_with(b"domain");
        let kept: Vec<_> = parts
            .filter(|&(index, part)| index == 0 || !is_domain(part))
            .map(|(_, part)| part)
            .collect();
        HeaderValue::from_bytes(&kept.join(&b';'))
            .into_iter()
            .for_each(|cookie| _ = headers.append(header::SET_COOKIE, cookie));
    }
}
