//! Connects to NATS, and retries requests while its cluster elects a leader.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use async_nats::connection::State;
use async_nats::jetstream::stream::{Config, DiscardPolicy, Stream};
use async_nats::{Client, ConnectErrorKind, ConnectOptions, ServerAddr, jetstream};
use percent_encoding::percent_decode_str;
use tokio::time::{sleep, timeout};

use crate::{Result, Unavailable};

pub(crate) const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// An election takes up to nine seconds, and may need a second round.
pub(crate) const OUTAGE_TIMEOUT: Duration = Duration::from_secs(20);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct NatsSettings {
    /// Comma-separated server URLs. Each may have `USER:PASSWORD@` or `TOKEN@`.
    pub urls: String,
    pub credentials: Option<PathBuf>,
    pub authority: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub replicas: Option<usize>,
    /// The size limit of each new stream, which some accounts demand.
    pub stream_bytes: Option<u64>,
}

#[derive(Clone)]
pub struct Nats {
    pub(crate) client: Client,
    pub(crate) jetstream: jetstream::Context,
    servers: Vec<ServerAddr>,
    replicas: usize,
    stream_bytes: Option<u64>,
}

impl Nats {
    /// Connects to NATS. No error message includes a password.
    pub async fn connect(settings: NatsSettings) -> anyhow::Result<Self> {
        crate::choose_cryptography();
        let servers = parse(&settings.urls)?;
        let names: Vec<_> =
            servers.iter().map(|it| format!("{}:{}", it.host(), it.port())).collect();
        let names = names.join(", ");
        let mut options = ConnectOptions::new()
            .name("hotcell")
            .ping_interval(ATTEMPT_TIMEOUT)
            .connection_timeout(ATTEMPT_TIMEOUT * 2)
            .reconnect_delay_callback(|attempts| RETRY_PAUSE * attempts.min(10) as u32);
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        options = match servers.iter().find_map(|it| Some((it.username()?, it.password()))) {
            Some((user, Some(password))) => {
                options.user_and_password(decode(user), decode(password))
            }
            Some((token, None)) => options.token(decode(token)),
            None => options,
        };
        if let Some(path) = settings.credentials {
            let read = options.credentials_file(&path).await;
            options = read.context("fleet.nats_credentials: cannot use that file")?;
        }
        if let Some(path) = settings.authority {
            options = options.add_root_certificates(path).require_tls(true);
        }
        if let Some((certificate, key)) = settings.identity {
            options = options.add_client_certificate(certificate, key).require_tls(true);
        }
        let client = options.connect(servers.as_slice()).await.map_err(|error| {
            let advice = match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    "check the credentials in the URL, or fleet.nats_credentials"
                }
                ConnectErrorKind::Tls => "check fleet.nats_ca and fleet.nats_tls",
                _ => "check --nats or fleet.nats, and with TLS fleet.nats_ca",
            };
            anyhow!("cannot connect to NATS at {names}: {error}; {advice}")
        })?;
        let server = client.server_info();
        ensure!(server.jetstream, "NATS at {names} has no JetStream; start it with --jetstream");
        let replicas = settings.replicas.unwrap_or(if server.cluster.is_some() { 3 } else { 1 });
        let mut jetstream = jetstream::new(client.clone());
        jetstream.set_timeout(ATTEMPT_TIMEOUT);
        Ok(Self { client, jetstream, servers, replicas, stream_bytes: settings.stream_bytes })
    }

    /// Returns the local address that this machine uses to reach NATS. No packet is sent.
    pub async fn local_address(&self) -> anyhow::Result<IpAddr> {
        for server in &self.servers {
            for address in server.socket_addrs().await.into_iter().flatten() {
                let any = if address.is_ipv4() { IpAddr::from([0; 4]) } else { [0_u16; 8].into() };
                let socket = UdpSocket::bind(SocketAddr::new(any, 0));
                if let Ok(found) = socket.and_then(|it| it.connect(address).and(it.local_addr())) {
                    return Ok(found.ip());
                }
            }
        }
        Err(anyhow!("cannot tell this host's address; set fleet.advertise"))
    }

    /// Opens a stream, and creates it if needed.
    pub(crate) async fn stream(&self, config: Config) -> Result<Stream> {
        let max_bytes = self.stream_bytes.map_or(config.max_bytes, u64::cast_signed);
        // A full stream refuses new messages. By default, it would drop the oldest.
        let config = Config {
            num_replicas: self.replicas,
            max_bytes,
            discard: DiscardPolicy::New,
            ..config
        };
        Link::new(self).insist(|| self.jetstream.get_or_create_stream(config.clone())).await
    }
}

fn parse(urls: &str) -> anyhow::Result<Vec<ServerAddr>> {
    let one = |url: &str| {
        let server = url.trim().parse::<ServerAddr>().ok();
        server.filter(|server| !server.is_websocket() && !server.host().is_empty())
    };
    let servers: Option<_> = urls.split(',').map(one).collect();
    servers.context("--nats or fleet.nats must be like nats://HOST:4222,tls://HOST:4222")
}

pub(crate) fn unavailable(cause: impl Display) -> Unavailable {
    Unavailable { service: "NATS", cause: cause.to_string() }
}

/// Tracks the availability of one stream. Each stream elects its own leader.
pub(crate) struct Link {
    client: Client,
    failing_since: Mutex<Option<Instant>>,
}

impl Link {
    pub fn new(nats: &Nats) -> Self {
        Self { client: nats.client.clone(), failing_since: Mutex::default() }
    }

    /// Retries `attempt` for as long as an election can take. In a longer outage, each call tries
    /// once.
    pub async fn insist<T, E: Display, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, E>>,
    {
        loop {
            let started = Instant::now();
            let outcome = match self.client.connection_state() {
                State::Connected => match timeout(ATTEMPT_TIMEOUT * 2, attempt()).await {
                    Ok(outcome) => outcome.map_err(unavailable),
                    Err(_) => Err(unavailable("timed out")),
                },
                _ => Err(unavailable("no server answers")),
            };
            let failing_for = {
                let mut since = self.failing_since.lock().unwrap_or_else(PoisonError::into_inner);
                *since = outcome.is_err().then(|| since.unwrap_or(started));
                since.map(|since| since.elapsed())
            };
            if failing_for.is_none_or(|lasted| lasted > OUTAGE_TIMEOUT) {
                return outcome;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    pub fn is_down(&self) -> bool {
        let since = self.failing_since.lock().unwrap_or_else(PoisonError::into_inner);
        since.is_some_and(|since| since.elapsed() > OUTAGE_TIMEOUT)
    }
}
