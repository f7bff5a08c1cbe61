//! An HTTP proxy that stands between the host and the internet.

use std::io;
use std::net::IpAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Uri;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::Rule;

const MAX_ANSWER_BYTES: usize = 16 << 10;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Upstream {
    url: String,
    pub host: String,
    pub(crate) port: u16,
    credentials: Option<String>,
}

/// How the host reaches the internet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Uplink {
    pub proxy: Option<Upstream>,
    /// Whether the proxy gets names, which the host then does not look up.
    pub resolves: bool,
    /// What is reached without the proxy.
    pub bypass: Vec<Rule>,
}

impl Uplink {
    /// The proxy for a name or, without one, for an address.
    pub(crate) fn proxy_for(
        &self,
        name: Option<&str>,
        address: Option<IpAddr>,
        port: u16,
    ) -> Option<&Upstream> {
        let fits = |rule: &Rule| {
            (name.is_some_and(|it| rule.has_name(it))
                || address.is_some_and(|it| rule.has_address(it, false)))
                && rule.has_port(port)
        };
        self.proxy.as_ref().filter(|_| !self.bypass.iter().any(fits))
    }

    pub(crate) fn passes_on(&self, name: &str, port: u16) -> bool {
        self.resolves && self.proxy_for(Some(name), None, port).is_some()
    }

    /// Whether plain HTTP may go to the proxy as requests, after `refusal` of a tunnel. A stock Squid
    /// tunnels only to port 443. A request names its host, so the proxy must be trusted with names.
    /// And it must carry no password, which Squid's error pages would show to the guest.
    pub(crate) fn can_forward_after(&self, refusal: &io::Error) -> bool {
        refusal.kind() == io::ErrorKind::PermissionDenied
            && self.resolves
            && self.proxy.as_ref().is_some_and(|it| it.credentials.is_none())
    }
}

/// The target of a request that goes to a proxy.
pub(crate) fn absolute_form(uri: &Uri, host: &str, port: u16) -> hyper::http::Result<Uri> {
    let target = uri.path_and_query().map(|it| it.as_str()).filter(|it| *it != "*").unwrap_or("/");
    let host = if host.parse::<std::net::Ipv6Addr>().is_ok() { &format!("[{host}]") } else { host };
    let authority = if port == 80 { host.into() } else { format!("{host}:{port}") };
    Uri::builder().scheme("http").authority(authority).path_and_query(target).build()
}

impl Upstream {
    /// Asks the proxy at the other end of `stream` for a tunnel to `target`.
    pub(crate) async fn tunnel(&self, stream: &mut TcpStream, target: &str) -> io::Result<()> {
        let login = self
            .credentials
            .iter()
            .map(|text| format!("Proxy-Authorization: Basic {text}\r\n"))
            .collect::<String>();
        stream
            .write_all(
                format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes(),
            )
            .await?;
        // Read one byte at a time, because whatever follows the headers belongs to the guest.
        // hyper-util's tunnel would drop those bytes, and with them the greeting of a server that
        // speaks first.
        let mut answer = Vec::new();
        while !answer.ends_with(b"\r\n\r\n") && answer.len() < MAX_ANSWER_BYTES {
            answer.push(stream.read_u8().await?);
        }
        match answer.split(|byte| byte.is_ascii_whitespace()).nth(1).unwrap_or_default() {
            [b'2', _, _] => Ok(()),
            b"403" => Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the upstream proxy answered 403; let it CONNECT to that port, or see egress.upstream_resolves and egress.upstream_bypass",
            )),
            status => Err(io::Error::other(format!(
                "the upstream proxy answered {}",
                hotcell_protocol::escape_start(status, 10)
            ))),
        }
    }
}

impl TryFrom<String> for Upstream {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let parse = || {
            let uri = url
                .parse::<Uri>()
                .ok()
                .filter(|uri| uri.scheme_str() == Some("http") && uri.path() == "/")?;
            let login = uri.authority()?.as_str().rsplit_once('@').map(|(login, _)| login);
            let credentials = login
                .map(|login| BASE64_STANDARD.encode(percent_decode_str(login).collect::<Vec<_>>()));
            Some(Self {
                url: url.clone(),
                host: uri.host()?.trim_matches(['[', ']']).into(),
                port: uri.port_u16()?,
                credentials,
            })
        };
        parse().ok_or("write the upstream proxy as http://[USER:PASSWORD@]HOST:PORT")
    }
}

impl From<Upstream> for String {
    fn from(upstream: Upstream) -> Self {
        upstream.url
    }
}

/// Leaves out the credentials.
impl std::fmt::Debug for Upstream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_server_that_speaks_first_loses_no_byte_to_the_tunnel() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut stream = TcpStream::connect(address).await.unwrap();
        let (mut proxy, _) = listener.accept().await.unwrap();
        proxy.write_all(b"HTTP/1.1 200 OK\r\n\r\nSSH-2.0").await.unwrap();
        proxy.shutdown().await.unwrap();
        let upstream = Upstream::try_from(format!("http://{address}")).unwrap();
        upstream.tunnel(&mut stream, "a.example:22").await.unwrap();
        let mut greeting = String::new();
        stream.read_to_string(&mut greeting).await.unwrap();
        assert_eq!(greeting, "SSH-2.0");
    }
}
