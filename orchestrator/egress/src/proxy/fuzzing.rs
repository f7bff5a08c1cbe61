//! The ways in which `fuzz/` reaches the proxy's parsers. Each returns whether the input was accepted,
//! and panics if something has passed that must not.

use std::cell::Cell;
use std::convert::Infallible;

use http_body_util::{BodyExt, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::header::HOST;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, duplex};

use super::connection::Connection;
use super::greeting::{self, Greeting};
use super::http::{self, Replies};
use super::inspection::Inspector;
use super::{Proxy, dns, git_fetch};
use crate::control::Setup;

const NAME: &str = "a.example";

pub fn dns(bytes: &[u8]) -> bool {
    let Some(query) = dns::Query::parse(bytes) else { return false };
    assert!(query.name.bytes().all(|byte| byte.is_ascii_graphic()));
    let answer = query.answer(Some([198, 19, 0, 1].into()));
    answer.inspect(|answer| assert_eq!(answer[..2], bytes[..2])).is_some()
}

/// The bytes come in two pieces. rustls judges our own reader of greetings.
pub async fn greeting(first: &[u8], second: &[u8]) -> bool {
    let greeting = greeting::read(&mut AsyncReadExt::chain(first, second), &mut Vec::new()).await;
    let mut inspector = Inspector::new(NAME);
    let passes = inspector.check(first).and_then(|()| inspector.check(second)).is_ok();
    let Greeting::Tls { server_name: Some(name) } = greeting else { return false };
    assert!(!passes || name.trim_end_matches('.') == NAME, "{name} has passed");
    passes
}

/// A server of hyper's reads what the proxy passes on.
pub async fn requests(bytes: &[u8], is_download_only: bool) -> anyhow::Result<bool> {
    let (policy, brokered, identity, uplink) = Default::default();
    let decoy = Some("decoy-decoy-decoy".into());
    let setup =
        Setup { policy, brokered, identity, decoy, connections: 1, bytes_per_second: 0, uplink };
    let proxy = Proxy::new(setup, tokio::sync::mpsc::unbounded_channel().0)?;
    let connection = Connection::new(proxy, Some(NAME.into()), None, 80);
    connection.is_download_only.set(is_download_only);
    let ((near, far), has_passed) = (duplex(1 << 16), Cell::new(false));
    let judge = async |request: Request<Incoming>| {
        let (head, body) = request.into_parts();
        let hosts =
            head.headers.get_all(HOST).into_iter().map(|it| it.to_str().unwrap_or_default());
        assert!(head.headers.contains_key(HOST));
        for host in hosts.chain(head.uri.host()) {
            let host = host.split(':').next().unwrap_or_default().trim_end_matches('.');
            assert!(host.eq_ignore_ascii_case(NAME), "{host} has passed");
        }
        let body = body.collect().await.map(|it| it.to_bytes()).unwrap_or_default();
        let is_fetch = head.method == Method::POST
            && git_fetch::decompressed(&head.headers, &body)
                .is_some_and(|it| git_fetch::has_only_commands(&it));
        assert!(
            !is_download_only || is_fetch || (body.is_empty() && head.method.is_safe()),
            "{head:?}"
        );
        has_passed.set(true);
        Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
    };
    let server = http1::Builder::new().serve_connection(TokioIo::new(far), service_fn(&judge));
    let guest = tokio::io::join(std::io::Cursor::new(bytes.to_vec()), tokio::io::sink());
    let _ = tokio::join!(http::relay(&connection, guest, near, Replies::OfHeaderRule), server);
    Ok(has_passed.get())
}
