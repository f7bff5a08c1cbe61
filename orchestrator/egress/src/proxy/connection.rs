//! Handles one TCP connection from the guest: checks it, connects to the server, relays the data
//! and reports the outcome.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hotcell_evidence::{Event, Kind, Source, Verdict};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::dns::NameTable;
use super::greeting::{self, Greeting};
use super::meter::{Counts, Metered};
use super::{Proxy, bypass, denied, tunnel};
use crate::address::is_host_address;
use crate::rule::WEB_PORTS;
use crate::{Policy, Refusal, Rule};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const GREETING_TIMEOUT: Duration = Duration::from_mins(1);
/// Short, since the guest may be waiting for a server that it will never reach.
const FORWARDED_GREETING_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Connection {
    pub proxy: Rc<Proxy>,
    /// The host name that the guest looked up, or `None` if it connected straight to an address.
    pub name: Option<String>,
    pub port: u16,
    address: Cell<Option<IpAddr>>,
    counts: Arc<Counts>,
    has_verdict: Cell<bool>,
    is_open: Cell<bool>,
    pub is_download_only: Cell<bool>,
    /// The upstream proxy has refused a tunnel, and gets requests of plain HTTP instead.
    is_forwarded: Cell<bool>,
}

pub enum ConnectionError {
    Denied(Refusal),
    Failed(String),
}

impl From<Refusal> for ConnectionError {
    fn from(refusal: Refusal) -> Self {
        Self::Denied(refusal)
    }
}

pub async fn serve(proxy: Rc<Proxy>, guest: TcpStream, has_room: bool) {
    let Ok(SocketAddr::V4(target)) = guest.local_addr() else { return };
    let name = proxy.names.borrow().name_of(*target.ip());
    let address = name.is_none().then_some(IpAddr::V4(*target.ip()));
    let connection = Connection::new(proxy, name, address, target.port());
    if !has_room {
        let rule = format!("the guest has {} connections open", connection.proxy.setup.connections);
        let mut event = connection.refusal(
            "connect",
            Refusal { rule, allow_with: Some("raise egress.connections".into()) },
        );
        event
            .denial
            .iter_mut()
            .for_each(|denial| denial.kind = hotcell_evidence::DenialKind::Limit);
        return connection.report(event);
    } else if connection.name.is_none() && NameTable::is_synthetic(*target.ip()) {
        return connection.report(connection.refusal(
            "connect",
            Refusal::permanent("no lookup has given this address; look the name up again"),
        ));
    }
    let _ = guest.set_nodelay(true);
    let guest = Metered::new(guest, connection.counts.clone(), connection.proxy.bandwidth.clone());
    let mut policy = connection.proxy.policy.subscribe();
    let revoked = async {
        loop {
            if policy.changed().await.is_ok()
                && let Err(refusal) = connection.may_stay_open(&policy.borrow())
            {
                return refusal;
            }
        }
    };
    let outcome = tokio::select! {
        biased;
        refusal = revoked => {
            let event = connection.refusal("connect", refusal);
            return connection.report(Event { detail: Some(Event::REVOKED.into()), ..event });
        }
        outcome = connection.relay(guest) => outcome,
    };
    match outcome {
        Ok(()) => {}
        Err(ConnectionError::Denied(refusal)) => {
            connection.report(connection.refusal("connect", refusal))
        }
        Err(ConnectionError::Failed(cause)) => connection.report(Event {
            verdict: Some(Verdict::Failed),
            detail: Some(cause),
            ..network("connect")
        }),
    }
}

fn network(action: &str) -> Event {
    Event::new(Kind::Network, Source::Host, action)
}

impl Connection {
    pub fn new(proxy: Rc<Proxy>, name: Option<String>, address: Option<IpAddr>, port: u16) -> Self {
        let (counts, has_verdict, is_open, is_download_only, is_forwarded) = Default::default();
        let address = address.into();
        Self {
            proxy,
            name,
            port,
            address,
            counts,
            has_verdict,
            is_open,
            is_download_only,
            is_forwarded,
        }
    }

    pub fn report(&self, event: Event) {
        self.has_verdict.set(true);
        let address = self.address.get().map(|address| address.to_string());
        self.proxy.report(Event {
            host: self.name.clone(),
            address,
            port: Some(self.port),
            ..event
        });
    }

    pub fn refusal(&self, action: &str, refusal: Refusal) -> Event {
        denied(action, self.destination(), refusal)
    }

    /// The name that the guest looked up, or else the address.
    pub fn host(&self) -> String {
        self.name.clone().or(self.address.get().map(|it| it.to_string())).unwrap_or_default()
    }

    pub fn is_download_only(&self) -> bool {
        self.is_download_only.get()
    }

    pub fn is_forwarded(&self) -> bool {
        self.is_forwarded.get()
    }

    fn may_stay_open(&self, policy: &Policy) -> Result<(), Refusal> {
        match self.decide(policy)?.download_only && !self.is_download_only() {
            true => Err(Refusal::permanent("its rule has become download-only; connect again")),
            false => Ok(()),
        }
    }

    fn destination(&self) -> String {
        match (&self.name, self.address.get()) {
            (None, Some(address)) => SocketAddr::new(address, self.port).to_string(),
            (name, _) => format!("{}:{}", name.as_deref().unwrap_or_default(), self.port),
        }
    }

    /// Returns the rule that allows this connection.
    fn decide(&self, policy: &Policy) -> Result<Rule, Refusal> {
        let target = self
            .address
            .get()
            .map(|address| (SocketAddr::new(address, self.port), is_host_address(address)));
        match (&self.name, target) {
            (None, Some((target, is_host))) => policy.address(target, is_host),
            (name, _) => {
                target.map(|(target, is_host)| policy.resolved(target, is_host)).transpose()?;
                policy.name(name.as_deref().unwrap_or_default(), self.port)
            }
        }
        .cloned()
    }

    async fn relay(&self, mut guest: Metered) -> Result<(), ConnectionError> {
        let rule = self.decide(&self.proxy.policy.borrow())?;
        self.is_download_only.set(rule.download_only);
        let upstream = self.dial().await?;
        self.report(Event {
            verdict: Some(Verdict::Allowed),
            rule: Some(rule.to_string()),
            ..network("connect")
        });
        self.is_open.set(true);
        if self.is_forwarded() {
            let mut seen = Vec::new();
            let greeting =
                timeout(FORWARDED_GREETING_TIMEOUT, greeting::read(&mut guest, &mut seen));
            let has_broker =
                self.proxy.brokers.as_ref().is_some_and(|it| it.serve(&self.host(), self.port));
            if !matches!(greeting.await, Ok(Greeting::Http)) || has_broker {
                let cause = "the upstream proxy answered 403, and lets only plain HTTP through to that port";
                return Err(ConnectionError::Failed(cause.into()));
            }
            guest.unread = seen.into();
            return bypass::relay(self, guest, upstream).await;
        } else if self.name.is_none() && !rule.download_only {
            return Ok(tunnel::both_ways(guest, upstream, None).await?);
        }
        let name = &self.host();
        let brokers = self.proxy.brokers.as_ref().filter(|brokers| brokers.serve(name, self.port));
        // Where only HTTP may pass, the guest must speak first. Elsewhere the server may, as with SSH
        // or a database. The tunnel then checks any name that the guest sends later.
        let is_strict = brokers.is_some() || rule.download_only || WEB_PORTS.contains(&self.port);
        let (mut seen, mut first_byte) = (Vec::new(), [0]);
        let greeting = tokio::select! {
            biased;
            greeting = greeting::read(&mut guest, &mut seen) => greeting,
            _ = upstream.peek(&mut first_byte), if !is_strict => Greeting::Other,
            () = tokio::time::sleep(GREETING_TIMEOUT), if is_strict => Greeting::Silent,
        };
        guest.unread = seen.into();
        let refuse = |rule: String| Err(Refusal::permanent(rule).into());
        let is_intercepted = matches!(greeting, Greeting::Tls { .. })
            && (rule.download_only || self.proxy.policy.borrow().headers.of(name).is_some());
        match (greeting, brokers.or(self.proxy.brokers.as_ref().filter(|_| is_intercepted))) {
            (Greeting::Silent, _) if is_strict => Ok(()),
            (Greeting::Malformed, _) => refuse("its TLS greeting is malformed".into()),
            (Greeting::Tls { server_name }, _)
                if server_name.as_ref().map(|named| named.trim_end_matches('.'))
                    != self.name.as_deref() =>
            {
                refuse(format!(
                    "its TLS greeting names {}",
                    server_name.as_deref().unwrap_or("no host")
                ))
            }
            (Greeting::Tls { .. }, Some(brokers)) => {
                brokers.intercept(self, name, guest, upstream).await
            }
            (_, Some(_)) => refuse("a host with a brokered secret is reached only by TLS".into()),
            (Greeting::Tls { .. }, None) if rule.download_only => refuse(
                "its rule is download-only, and its guest trusts no certificate for that".into(),
            ),
            (Greeting::Http, _) => bypass::relay(self, guest, upstream).await,
            (Greeting::Other, _) if is_strict => bypass::relay(self, guest, upstream).await,
            (Greeting::Tls { .. } | Greeting::Other | Greeting::Silent, _) => {
                Ok(tunnel::both_ways(guest, upstream, Some(name)).await?)
            }
        }
    }

    /// Connects to exactly the address that was checked, so that DNS rebinding cannot get around a
    /// rule.
    async fn dial(&self) -> Result<TcpStream, ConnectionError> {
        let failed = |error: io::Error| ConnectionError::Failed(error.to_string());
        let candidates = match &self.name {
            Some(name) if self.proxy.setup.uplink.passes_on(name, self.port) => {
                return self.connect(None).await.map_err(failed);
            }
            Some(name) => self.proxy.resolve(name).await,
            None => self.address.get().into_iter().collect(),
        };
        let mut last_error = None;
        for address in candidates {
            self.address.set(Some(address));
            let decision = self.decide(&self.proxy.policy.borrow());
            last_error = match decision {
                Err(refusal) => last_error.or(Some(refusal.into())),
                Ok(_) => match self.connect(Some(address)).await {
                    Ok(stream) => return Ok(stream),
                    Err(error) => Some(failed(error)),
                },
            };
        }
        Err(last_error
            .unwrap_or_else(|| ConnectionError::Failed("the host cannot resolve the name".into())))
    }

    async fn connect(&self, address: Option<IpAddr>) -> io::Result<TcpStream> {
        let target = address.map(|address| SocketAddr::new(address, self.port));
        let connect = async {
            let uplink = &self.proxy.setup.uplink;
            let Some(upstream) = uplink.proxy_for(self.name.as_deref(), address, self.port) else {
                return TcpStream::connect(target.as_slice()).await;
            };
            let addresses: Vec<_> = self
                .proxy
                .resolve(&upstream.host)
                .await
                .into_iter()
                .map(|found| SocketAddr::new(found, upstream.port))
                .collect();
            let unreachable =
                |error| io::Error::other(format!("cannot reach the upstream proxy: {error}"));
            let open = async || TcpStream::connect(addresses.as_slice()).await.map_err(unreachable);
            let mut stream = open().await?;
            let target = target.map_or_else(|| self.destination(), |target| target.to_string());
            match upstream.tunnel(&mut stream, &target).await {
                Err(refusal) if uplink.can_forward_after(&refusal) => {
                    open().await.inspect(|_| self.is_forwarded.set(true))
                }
                tunnelled => tunnelled.map(|()| stream),
            }
        };
        let stream = timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| io::Error::from(io::ErrorKind::TimedOut))??;
        stream.set_nodelay(true).map(|()| stream)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.is_open.get() {
            let [sent, received] = [&self.counts.sent, &self.counts.received]
                .map(|count| Some(count.load(Ordering::Relaxed)));
            self.report(Event { sent, received, ..network("close") });
        } else if !self.has_verdict.get() {
            let detail = Some("there was no answer before the end".into());
            self.report(Event { verdict: Some(Verdict::Failed), detail, ..network("connect") });
        }
    }
}
