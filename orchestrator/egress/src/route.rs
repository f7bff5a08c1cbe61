//! Posts to a tenant's URL from the host, by the same rules and the same way as a guest's traffic.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{HOST, USER_AGENT};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::outside::explain;
use crate::upstream::absolute_form;
use crate::{Policy, Uplink, tls};

const TIMEOUT: Duration = Duration::from_secs(15);

static CONNECTOR: LazyLock<Result<TlsConnector, String>> =
    LazyLock::new(|| tls::connector().map_err(|error| error.to_string()));

/// A URL whose addresses have been checked. It connects to no other, whatever DNS says later.
pub struct Route {
    uri: Uri,
    host: String,
    port: u16,
    /// There is none if the upstream proxy looks the name up.
    addresses: Vec<SocketAddr>,
    uplink: Uplink,
    tls: Option<TlsConnector>,
}

impl Route {
    /// Fails with the reason if `policy` refuses the URL. This call blocks.
    pub fn check(policy: &Policy, url: &str, uplink: Uplink) -> Result<Self, String> {
        let uri = url.parse::<Uri>().map_err(|error| error.to_string())?;
        let tls = (uri.scheme_str() == Some("https")).then(|| CONNECTOR.clone()).transpose()?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let port = uri.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
        let addresses =
            match uplink.passes_on(&host, port) && host.parse::<std::net::IpAddr>().is_err() {
                true => policy
                    .name(&host, port)
                    .map(|_| Vec::new())
                    .map_err(|it| explain(&host, port, it))?,
                false => policy.resolve(&host, port)?,
            };
        Ok(Self { uri, host, port, addresses, uplink, tls })
    }

    /// Fails unless the answer's status is a success. It follows no redirect, and reads no body.
    pub async fn post(&self, headers: &[(&str, String)], body: String) -> Result<()> {
        let mut request = Request::post(self.uri.path_and_query().map_or("/", |it| it.as_str()))
            .header(HOST, self.uri.authority().map_or("", |it| it.as_str()))
            .header(USER_AGENT, concat!("hotcell/", env!("CARGO_PKG_VERSION")));
        for (name, value) in headers {
            request = request.header(*name, value);
        }
        let mut request = request.body(Full::from(body))?;
        let exchange = async {
            let (stream, is_forwarded) = self
                .connect()
                .await
                .with_context(|| format!("cannot reach {}:{}", self.host, self.port))?;
            if is_forwarded {
                *request.uri_mut() = absolute_form(&self.uri, &self.host, self.port)?;
            }
            match &self.tls {
                Some(tls) => {
                    send(
                        tls.connect(ServerName::try_from(self.host.clone())?, stream).await?,
                        request,
                    )
                    .await
                }
                None => send(stream, request).await,
            }
        };
        let answer = timeout(TIMEOUT, exchange).await;
        answer
            .ok()
            .with_context(|| format!("there was no answer within {} seconds", TIMEOUT.as_secs()))?
    }

    /// Also returns whether the other end is a proxy that takes the request itself.
    async fn connect(&self) -> std::io::Result<(TcpStream, bool)> {
        let target = self.addresses.iter().min_by_key(|address| address.is_ipv6());
        let upstream =
            self.uplink.proxy_for(Some(&self.host), target.map(SocketAddr::ip), self.port);
        let Some(upstream) = upstream else {
            return Ok((TcpStream::connect(self.addresses.as_slice()).await?, false));
        };
        let target =
            target.map_or_else(|| format!("{}:{}", self.host, self.port), ToString::to_string);
        let open = || TcpStream::connect((upstream.host.as_str(), upstream.port));
        let mut stream = open().await?;
        match upstream.tunnel(&mut stream, &target).await {
            Err(refusal) if self.tls.is_none() && self.uplink.can_forward_after(&refusal) => {
                Ok((open().await?, true))
            }
            tunnelled => tunnelled.map(|()| (stream, false)),
        }
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
) -> Result<()> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut answer = std::pin::pin!(sender.send_request(request));
    let status = tokio::select! {
        answer = &mut answer => answer,
        _ = connection => answer.await,
    }?
    .status();
    ensure!(status.is_success(), "the answer was {status}");
    Ok(())
}
