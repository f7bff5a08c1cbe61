//! Terminates TLS for download-only rules, and for the hosts of brokered secrets. For those it puts the
//! real value into requests, and masks it in replies. The proxy follows no redirect. If the guest does,
//! it has only the placeholder to send.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream;
use hotcell_evidence::{Event, Kind, MaskStream, Masker, Source};
use hotcell_protocol::escape_start;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, HeaderValue, IF_RANGE, RANGE, TE, TRANSFER_ENCODING,
};
use hyper::{Request, Response};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::connection::{Connection, ConnectionError};
use super::http::{self, Body};
use super::meter::Metered;
use crate::control::Brokered;
use crate::{Identity, Refusal, tls};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_mins(1);
/// These headers could make a server act on another method or path than the one that was checked.
pub const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

pub struct Brokers {
    all: Vec<((String, u16), Brokered)>,
    masker: Masker,
    identity: Identity,
    connector: TlsConnector,
}

impl Brokers {
    /// This reads the host's root certificates, so it must run before the proxy is confined.
    pub fn new(identity: &Identity, brokered: &[Brokered]) -> anyhow::Result<Self> {
        Ok(Self {
            all: brokered
                .iter()
                .filter_map(|one| Some((one.broker.target().ok()?, one.clone())))
                .collect(),
            masker: Masker::new(brokered.iter().map(|one| one.value.as_slice()))?,
            identity: identity.clone(),
            connector: tls::connector()?,
        })
    }

    fn acceptor(&self, connection: &Connection, name: &str) -> anyhow::Result<TlsAcceptor> {
        let certificate = match connection.is_download_only() {
            true => &self.identity.certify(name)?,
            false => &self.identity.certificate,
        };
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(self.identity.key.as_bytes())?;
        let server = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?;
        Ok(Arc::new(server.with_no_client_auth().with_single_cert(chain, key)?).into())
    }

    pub fn serve(&self, name: &str, port: u16) -> bool {
        self.of(name, port).next().is_some()
    }

    fn of(&self, name: &str, port: u16) -> impl Iterator<Item = &Brokered> {
        self.all
            .iter()
            .filter(move |(target, _)| target.0 == name && target.1 == port)
            .map(|(_, brokered)| brokered)
    }

    pub async fn intercept(
        &self,
        connection: &Connection,
        name: &str,
        guest: Metered,
        upstream: TcpStream,
    ) -> Result<(), ConnectionError> {
        let replies = match self.serve(name, connection.port) {
            true => http::Replies::Masked(self),
            false => http::Replies::OfHeaderRule,
        };
        let acceptor = self.acceptor(connection, name);
        let acceptor = acceptor.map_err(|error| ConnectionError::Failed(error.to_string()))?;
        let handshakes = async {
            let name = ServerName::try_from(name.to_owned())
                .map_err(|error| ConnectionError::Failed(error.to_string()))?;
            let unverified = |error| match self.serve(&connection.host(), connection.port) {
                false if connection.is_download_only() => {
                    ConnectionError::Failed(format!("the host cannot verify the server ({error})"))
                }
                _ => ConnectionError::Denied(Refusal::permanent(format!(
                    "a secret goes only to a server that the host can verify ({error})"
                ))),
            };
            let upstream = self.connector.connect(name, upstream).await.map_err(unverified)?;
            let rejected = |error| {
                ConnectionError::Failed(format!(
                    "the guest's client did not accept the broker's certificate: {error}"
                ))
            };
            Ok::<_, ConnectionError>((acceptor.accept(guest).await.map_err(rejected)?, upstream))
        };
        let (guest, upstream) = timeout(HANDSHAKE_TIMEOUT, handshakes)
            .await
            .map_err(|_| ConnectionError::Failed("TLS timed out".into()))??;
        http::relay(connection, guest, upstream, replies).await.map(drop)
    }

    pub fn prepare(
        &self,
        connection: &Connection,
        request: &mut Request<Body>,
    ) -> Result<(), Refusal> {
        let (name, method, path) = (
            connection.name.as_deref().unwrap_or_default(),
            request.method().clone(),
            request.uri().path().to_owned(),
        );
        let permitted: Vec<_> = self
            .of(name, connection.port)
            .filter(|one| one.broker.permits(&method, &path))
            .collect();
        if permitted.is_empty() {
            let asked = escape_start(format!("{method} {path}").as_bytes(), 200);
            let allow_with = Some("add the method or the path to its --broker".into());
            return Err(Refusal {
                rule: format!("the limits of its brokered secret exclude {asked}"),
                allow_with,
            });
        }
        let headers = request.headers_mut();
        for Brokered { broker, placeholder, value } in permitted {
            for (_, header) in headers.iter_mut().filter(|(name, _)| broker.fills(name)) {
                let Some(filled) =
                    fill(header.as_bytes(), placeholder.as_bytes(), value.trim_ascii())
                else {
                    continue;
                };
                *header = filled;
                let (name, path, detail) = (
                    Some(broker.secret.clone()),
                    Some(escape_start(path.as_bytes(), 1000)),
                    Some(method.to_string()),
                );
                connection.report(Event {
                    name,
                    path,
                    detail,
                    ..Event::new(Kind::Secret, Source::Host, "broker")
                });
            }
        }
        ask_for_a_plain_reply(headers);
        OVERRIDES.into_iter().for_each(|name| _ = headers.remove(name));
        Ok(())
    }

    pub fn mask(&self, response: Response<Incoming>) -> Result<Response<Body>, Refusal> {
        mask(&self.masker, response)
    }
}

/// A reply that is compressed, or cut into ranges, could not be masked.
pub fn ask_for_a_plain_reply(headers: &mut hyper::HeaderMap) {
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    [RANGE, IF_RANGE, TE].into_iter().for_each(|name| _ = headers.remove(name));
}

pub fn mask(masker: &Masker, response: Response<Incoming>) -> Result<Response<Body>, Refusal> {
    let (head, body) = response.into_parts();
    let is_only = |name, plain: &str| {
        head.headers
            .get_all(name)
            .iter()
            .all(|value| value.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    if !is_only(CONTENT_ENCODING, "identity") || !is_only(TRANSFER_ENCODING, "chunked") {
        return Err(Refusal::permanent(
            "the reply is compressed, so a secret in it could not be masked",
        ));
    }
    // Build a new response without the reason phrase and the trailers, which could hold a secret
    // too.
    let pieces = stream::try_unfold(Some((body, masker.stream())), next_piece);
    let mut masked = Response::new(StreamBody::new(pieces).boxed_unsync());
    *masked.status_mut() = head.status;
    for (name, value) in head.headers.iter().filter(|(name, _)| !masker.finds(name.as_ref())) {
        if let Ok(value) = HeaderValue::from_bytes(&masker.mask(value.as_bytes())) {
            masked.headers_mut().append(name, value);
        }
    }
    Ok(masked)
}

type Rest = Option<(Incoming, MaskStream)>;

async fn next_piece(rest: Rest) -> hyper::Result<Option<(Frame<bytes::Bytes>, Rest)>> {
    let Some((mut body, mut mask)) = rest else { return Ok(None) };
    let (piece, has_more) = tokio::select! {
        frame = body.frame() => match frame.transpose()? {
            Some(frame) => (mask.push(frame.into_data().unwrap_or_default().into()), true),
            None => (mask.release(), false),
        },
        () = sleep(MaskStream::IDLE_TIMEOUT), if mask.can_release_safely() => (mask.release(), true),
    };
    Ok(Some((Frame::data(piece.into()), has_more.then_some((body, mask)))))
}

/// Replaces the placeholder in a header. It also looks inside basic authentication, where git and
/// pip put it.
fn fill(header: &[u8], placeholder: &[u8], value: &[u8]) -> Option<HeaderValue> {
    let replace = |text: &[u8]| {
        let start = text.windows(placeholder.len()).position(|window| window == placeholder)?;
        Some([&text[..start], value, &text[start + placeholder.len()..]].concat())
    };
    let filled = replace(header).or_else(|| {
        let (_, login) = header
            .split_at_checked(6)
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "))?;
        Some(
            format!(
                "Basic {}",
                BASE64_STANDARD.encode(replace(&BASE64_STANDARD.decode(login).ok()?)?)
            )
            .into(),
        )
    });
    HeaderValue::from_bytes(&filled?).ok()
}
