//! The token of a visitor to an exposed port or a service, and the cookies that pass between the two.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error};

const TOKEN_HEADER: HeaderName = HeaderName::from_static("hotcell-token");
/// The prefix of the token in a query parameter or a cookie.
const TOKEN_PREFIX: &str = "hotcell_token=";

pub struct Visit {
    in_query: Option<String>,
    in_headers: Option<String>,
}

impl Visit {
    /// Removes the token from the request, so that the guest never sees it.
    pub fn take_from(request: &mut Request) -> Result<Self, Error> {
        Ok(Self {
            in_query: take_from_query(request)?,
            in_headers: take_from_headers(request.headers_mut()),
        })
    }

    pub fn token(&self) -> Option<&str> {
        self.in_query.as_deref().or(self.in_headers.as_deref())
    }

    /// Sends a browser that has followed a link on to the same URL without the token, so that the page
    /// cannot read it there.
    pub fn redirect(&self, request: &Request) -> Option<Response> {
        self.in_query.as_ref()?;
        request.headers().get("sec-fetch-mode").filter(|mode| *mode == "navigate")?;
        // A target that starts with two slashes would name another host.
        let target = format!("/{}", request.uri().to_string().trim_start_matches(['/', '\\']));
        Some(self.remember((StatusCode::SEE_OTHER, [(header::LOCATION, target)]).into_response()))
    }

    /// Sets a cookie, which lets one link with the token open a whole site in a browser.
    pub fn remember(&self, mut response: Response) -> Response {
        let cookie = self
            .in_query
            .as_ref()
            .map(|token| format!("{TOKEN_PREFIX}{token}; Path=/; HttpOnly; SameSite=Lax"));
        if let Some(Ok(cookie)) = cookie.map(HeaderValue::try_from) {
            response.headers_mut().append(header::SET_COOKIE, cookie);
        }
        response
    }
}

fn take_from_query(request: &mut Request) -> Result<Option<String>, Error> {
    let (token, rest) = split_token(request.uri().query().unwrap_or_default().split('&'));
    // Without a token the query stays as it is, byte for byte, since it may be signed.
    let query = match &token {
        None => request.uri().query().map(str::to_owned),
        Some(_) => Some(rest.join("&")).filter(|rest| !rest.is_empty()),
    };
    let target =
        format!("{}{}", request.uri().path(), query.map(|it| format!("?{it}")).unwrap_or_default());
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
pub fn confine_cookies(headers: &mut HeaderMap) {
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
