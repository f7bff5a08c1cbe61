//! Relays HTTP/1 one request at a time, because each request may name another host.

use std::cell::RefCell;
use std::pin::pin;

use bytes::Bytes;
use hotcell_protocol::escape_start;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, HOST, UPGRADE};
use hyper::http::uri::Authority;
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::sync::Mutex;

use super::brokering::{self, Brokers};
use super::bypass::Bypass;
use super::connection::{Connection, ConnectionError};
use super::requests::RequestRecord;
use crate::Refusal;
use crate::upstream::absolute_form;

/// The largest buffer size. hyper starts small, and grows its buffers on a busy connection.
const BUFFER_BYTES: usize = 512 << 10;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// How the server's replies are treated on their way to the guest.
#[derive(Clone, Copy)]
pub enum Replies<'a> {
    Plain(&'a Bypass),
    Masked(&'a Brokers),
    /// The requests get headers from the policy. Replies are masked if those headers hold
    /// credentials.
    OfHeaderRule,
}

struct Relay<'a> {
    connection: &'a Connection,
    replies: Replies<'a>,
    sender: Mutex<SendRequest<Body>>,
    /// The pending upgrades of a WebSocket: the guest's once it asks, and then the server's once
    /// that agrees.
    upgrades: RefCell<Vec<OnUpgrade>>,
}

/// Relays requests until the connection ends. If the bypass takes over, this returns the guest's
/// socket and the bytes that hyper has already read from it.
pub async fn relay<G: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
    connection: &Connection,
    guest: G,
    upstream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    replies: Replies<'_>,
) -> Result<Option<(G, Bytes)>, ConnectionError> {
    let handshake = client::Builder::new()
        .preserve_header_case(true)
        .max_buf_size(BUFFER_BYTES)
        .handshake(TokioIo::new(upstream));
    let (sender, upstream) =
        handshake.await.map_err(|error| ConnectionError::Failed(error.to_string()))?;
    let relay = Relay { connection, replies, sender: sender.into(), upgrades: RefCell::default() };
    let mut settings = server::Builder::new();
    settings
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false)
        .max_buf_size(BUFFER_BYTES);
    let served =
        settings.serve_connection(TokioIo::new(guest), service_fn(|request| relay.answer(request)));
    let (mut served, mut upstream) = (served.with_upgrades(), pin!(upstream.with_upgrades()));
    let served = tokio::select! {
        served = &mut served => {
            if relay.upgrades.borrow().len() == 2 {
                let _ = upstream.await;
            }
            served
        }
        _ = &mut upstream => {
            if let Replies::Plain(bypass) = replies && bypass.is_taken() {
                return Ok(tokio::select! {
                    _ = &mut served => None,
                    () = bypass.takes_over() => served.into_parts().map(|it| (it.io.into_inner(), it.read_buf)),
                });
            }
            if relay.upgrades.borrow().is_empty() {
                std::pin::Pin::new(&mut served).graceful_shutdown();
            }
            served.await
        }
    };
    if served.is_err_and(|error| error.is_parse() && !error.is_user()) {
        return Err(Refusal::permanent("it speaks neither TLS nor well-formed HTTP/1").into());
    }
    if let Ok([guest, upstream]) = <[_; 2]>::try_from(relay.upgrades.take())
        && let Ok((guest, upstream)) = tokio::try_join!(guest, upstream)
    {
        let _ = copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(upstream)).await;
    }
    Ok(None)
}

impl Relay<'_> {
    async fn answer(&self, request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        let mut request = request.map(BodyExt::boxed_unsync);
        let name = &self.connection.host();
        if let Err(rule) = check_host(&request, name) {
            return Ok(self.refuse(Refusal::permanent(rule)));
        }
        let is_tls = !matches!(self.replies, Replies::Plain(_));
        let mut record = match RequestRecord::admit(self.connection, &mut request, is_tls).await {
            Ok(record) => record,
            Err(refusal) => return Ok(forbidden(&refusal)),
        };
        // Only WebSocket upgrades pass, because after one to HTTP/2, for example, requests could
        // name any host. With a brokered secret none passes, because the secret could come back
        // unmasked. Nor does one through an upstream proxy that reads the requests.
        let wanted: Vec<_> = request.headers().get_all(UPGRADE).iter().collect();
        if !matches!(self.replies, Replies::Masked(_))
            && !self.connection.is_forwarded()
            && matches!(wanted[..], [one] if one.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            self.upgrades.borrow_mut().push(upgrade::on(&mut request));
        } else {
            request.headers_mut().remove(UPGRADE);
        }
        if let Replies::Masked(brokers) = self.replies {
            self.connection.proxy.attempts.ready().await;
            self.connection.proxy.attempts.spend(1);
            if let Err(refusal) = brokers.prepare(self.connection, &mut request) {
                return Ok(self.refuse(refusal));
            }
        }
        let mut credentials = None;
        if let Replies::OfHeaderRule = self.replies {
            let rules = &self.connection.proxy.policy.borrow().headers;
            let Ok(masker) = rules.masker_of(name) else {
                return Ok(
                    self.refuse(Refusal::permanent("its rule's headers could not be masked"))
                );
            };
            rules.apply(name, request.headers_mut());
            if !masker.is_empty() {
                brokering::ask_for_a_plain_reply(request.headers_mut());
                credentials = Some(masker);
            }
        }
        if self.connection.is_forwarded() {
            let Ok(uri) = absolute_form(request.uri(), name, self.connection.port) else {
                return Ok(self.refuse(Refusal::permanent("its request has no path")));
            };
            *request.uri_mut() = uri;
        }
        let is_whole = request.body().is_end_stream();
        let mut sender = self.sender.lock().await;
        sender.ready().await?;
        record.is_sent = true;
        let mut response = sender.send_request(request).await?;
        record.note_reply(&response);
        drop(record);
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            self.upgrades.take();
        } else if self.upgrades.borrow().is_empty() {
            return Ok(self.refuse(Refusal::permanent("the server changed the protocol unasked")));
        } else {
            self.upgrades.borrow_mut().push(upgrade::on(&mut response));
        }
        if let Some(masker) = credentials {
            return Ok(brokering::mask(&masker, response).unwrap_or_else(|it| self.refuse(it)));
        }
        Ok(match self.replies {
            Replies::Masked(brokers) => {
                brokers.mask(response).unwrap_or_else(|refusal| self.refuse(refusal))
            }
            Replies::Plain(bypass) if is_whole => {
                let (head, body) = response.into_parts();
                Response::from_parts(head, bypass.shorten(body).await)
            }
            Replies::Plain(_) | Replies::OfHeaderRule => response.map(BodyExt::boxed_unsync),
        })
    }

    fn refuse(&self, refusal: Refusal) -> Response<Body> {
        let response = forbidden(&refusal);
        self.connection.report(self.connection.refusal("request", refusal));
        response
    }
}

fn forbidden(refusal: &Refusal) -> Response<Body> {
    let text = Full::from(format!("hotcell: denied: {}\n", refusal.rule));
    let mut response = Response::new(text.map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = StatusCode::FORBIDDEN;
    response.headers_mut().insert(CONNECTION, hyper::header::HeaderValue::from_static("close"));
    response
}

fn check_host<B>(request: &Request<B>, name: &str) -> Result<(), String> {
    let [header] = request.headers().get_all(HOST).iter().collect::<Vec<_>>()[..] else {
        return Err("a request must have one Host header".into());
    };
    let is_ours = |authority: &Authority| {
        let rest = &authority.as_str()[authority.host().len()..];
        authority.host().trim_end_matches('.').eq_ignore_ascii_case(name)
            && !authority.as_str().contains('@')
            && (rest.is_empty() || authority.port().is_some())
    };
    match request.uri().authority() {
        _ if request.method() == Method::CONNECT => Err("CONNECT is not passed on".into()),
        Some(other) if !is_ours(other) => {
            Err(format!("its request names {}", escape_start(other.as_str().as_bytes(), 100)))
        }
        _ if Authority::try_from(header.as_bytes()).is_ok_and(|named| is_ours(&named)) => Ok(()),
        _ => Err(format!("its Host header names {}", escape_start(header.as_bytes(), 100))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn check(uri: &str, hosts: &[&str]) -> Result<(), String> {
        let request =
            hosts.iter().fold(Request::get(uri), |request, host| request.header(HOST, *host));
        check_host(&request.body(()).unwrap(), "a.example")
    }

    #[test]
    fn every_place_that_names_a_host_must_name_ours() {
        assert_eq!(check("http://a.example/", &["A.Example.:8080"]), Ok(()));
        assert!(check("http://b.example/", &["a.example"]).is_err());
        assert!(check("/", &[]).is_err() && check("/", &["a.example", "b.example"]).is_err());
    }

    proptest! {
        #![proptest_config(crate::cases(5000))]

        #[test]
        fn no_header_with_another_name_in_it_passes(
            before in r"(a\.example|@|:|80|/| |,|\[|\]|\.){0,3}", after in r"(a\.example|@|:|80|/| |,|\[|\]|\.){0,3}",
        ) {
            let header = format!("{before}b.example{after}");
            prop_assert!(check("/", &[&header]).is_err());
        }
    }
}
