//! The HTTP client for registries, with the rules on retries, redirects, plain HTTP and
//! credentials.

use std::cell::Cell;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, LOCATION, RANGE, RETRY_AFTER,
};
use reqwest::{Certificate, Url, redirect};

use super::error::root_cause;
use super::retry::Backoff;
use super::{FetchError, FetchOptions};
use crate::escaped;

const MAX_REDIRECTS: usize = 10;
/// This applies to each read and not to the whole request, so a long download only has to keep
/// moving.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Http {
    client: Client,
    is_local: bool,
    backoff: Backoff,
    has_answered: Cell<bool>,
}

impl Http {
    pub fn new(registry: &Url, options: &FetchOptions) -> Result<Self, FetchError> {
        // This fails only if the process has chosen a provider already.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let is_local = is_loopback(registry);
        let builder = Client::builder()
            .user_agent(concat!("hotcell/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .timeout(TIMEOUT);
        let builder = match &options.authorities {
            Some(all) => {
                builder.tls_certs_only(all.iter().flat_map(|der| Certificate::from_der(der)))
            }
            None => builder,
        };
        // A local registry is reached directly. A proxy would see plain HTTP, and its loopback is
        // not ours.
        let client =
            if is_local { builder.no_proxy() } else { builder }.build().map_err(|error| {
                FetchError::Registry(format!("cannot set up TLS: {}", root_cause(&error)))
            })?;
        let backoff = Backoff::new(options.first_retry);
        Ok(Self { client, is_local, backoff, has_answered: Cell::new(false) })
    }

    /// Whether `registry` is on loopback and does not speak TLS. A bad certificate never leads to
    /// plain HTTP.
    pub fn is_plain(&self, registry: &Url) -> bool {
        let probe = || self.client.get(registry.clone()).send().err();
        self.is_local && probe().is_some_and(|error| !came_from_a_tls_server(&error))
    }

    /// Asks for a body from `offset` on, and follows redirects. `authorization` is not sent again
    /// after a redirect to another scheme, host or port.
    pub fn get(
        &self,
        mut url: Url,
        accept: &str,
        offset: u64,
        mut authorization: Option<&HeaderValue>,
    ) -> Result<Response, FetchError> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&url, || {
                let mut request = self.client.get(url.clone()).header(ACCEPT, accept);
                if let Some(authorization) = authorization {
                    request = request.header(AUTHORIZATION, authorization);
                }
                if offset > 0 {
                    request = request.header(RANGE, format!("bytes={offset}-"));
                }
                request
            })?;
            let location = response.headers().get(LOCATION).and_then(|to| to.to_str().ok());
            let next = location.and_then(|to| url.join(to).ok());
            let Some(next) = next.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            authorization = authorization.filter(|_| next.origin() == url.origin());
            url = next;
        }
        Err(FetchError::Registry(format!("{} redirects too often", origin(&url))))
    }

    /// Follows no redirect, since the form holds a secret.
    pub fn post_form(&self, url: &Url, form: &[(&str, &str)]) -> Result<Response, FetchError> {
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        self.send(url, || {
            let request = self.client.post(url.clone()).body(body.clone());
            request.header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        })
    }

    /// Sends a request, and again after each failure that may pass.
    fn send(
        &self,
        url: &Url,
        request: impl Fn() -> RequestBuilder,
    ) -> Result<Response, FetchError> {
        check_destination(url, self.is_local)?;
        let mut backoff = self.backoff;
        loop {
            match request().send() {
                Ok(response) => {
                    self.has_answered.set(true);
                    let is_busy = matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504);
                    if !(is_busy && backoff.wait(retry_after(&response))) {
                        return Ok(response);
                    }
                }
                Err(error) if self.may_pass(&error) && backoff.wait(Duration::ZERO) => {}
                Err(error) => {
                    let cause = root_cause(&error.without_url());
                    let message = format!("cannot reach {}: {cause}", origin(url));
                    return Err(FetchError::Registry(message));
                }
            }
        }
    }

    /// A bad certificate stays bad. A registry that was never reached is most likely misspelt or
    /// blocked, which the user should hear at once.
    fn may_pass(&self, error: &reqwest::Error) -> bool {
        let was_cut =
            causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|cause| {
                matches!(cause.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof)
            });
        let was_reached = was_cut || !(error.is_connect() || error.is_timeout());
        !came_from_a_tls_server(error) && (was_reached || self.has_answered.get())
    }
}

/// Registries give the header in seconds, so its other form, a date, counts as absent.
fn retry_after(response: &Response) -> Duration {
    let header = response.headers().get(RETRY_AFTER);
    Duration::from_secs(header.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0))
}

/// The part of a URL that a message may show. The path and the query can hold a signature.
pub fn origin(url: &Url) -> String {
    escaped(url.origin().ascii_serialization())
}

/// A plain HTTP server hangs up, or answers with bytes that are no TLS message. Any other TLS error,
/// such as a bad certificate, shows that the server does speak TLS.
fn came_from_a_tls_server(error: &(dyn Error + 'static)) -> bool {
    let tls_error = causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>());
    tls_error.is_some_and(|error| !matches!(error, rustls::Error::InvalidMessage(_)))
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // `source` skips the error that an `io::Error` wraps.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

fn check_destination(url: &Url, registry_is_local: bool) -> Result<(), FetchError> {
    let why = match (url.scheme(), is_loopback(url)) {
        (_, true) if !registry_is_local => "only a registry on loopback may lead there",
        ("https", _) | ("http", true) => return Ok(()),
        _ => "only loopback may do without HTTPS",
    };
    Err(FetchError::Registry(format!("the registry leads to {}, but {why}", origin(url))))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_only_for_loopback_and_only_from_there() {
        for (url, from_local, from_remote) in [
            ("https://a.test/", true, true),
            ("http://a.test/", false, false),
            ("http://localhost.a.test/", false, false),
            ("http://127.0.0.1@a.test/", false, false),
            ("http://localhost:1/", true, false),
            ("http://127.0.0.2/", true, false),
            ("https://[::1]/", true, false),
            ("ftp://localhost/", false, false),
        ] {
            let allowed = |local| check_destination(&url.parse().unwrap(), local).is_ok();
            assert_eq!((allowed(true), allowed(false)), (from_local, from_remote), "{url}");
        }
    }
}
