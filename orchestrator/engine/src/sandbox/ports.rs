//! Connections into a sandbox. They pass through its agent, so the guest gets no network.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hotcell_api::{
    Code, Error, ExposedPort, Exposure, HealthState, Result, ServiceHealth, check_port,
};
use hotcell_guests::{GRACE, with_timeout};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{Channel, Request};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Sandboxes;
use super::live::LiveSandbox;

const QUIET_CHECK: Duration = Duration::from_secs(5);
const MAX_PORTS: usize = 32;
const MAX_CONNECTIONS: usize = 128;
const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Connections {
    room: Arc<Semaphore>,
    /// A cancellation token for each exposed port. It ends the port's connections when the port is
    /// closed or exposed again.
    exposed: Mutex<HashMap<u16, CancellationToken>>,
}

impl Default for Connections {
    fn default() -> Self {
        Self { room: Arc::new(Semaphore::new(MAX_CONNECTIONS)), exposed: Mutex::default() }
    }
}

fn hash(token: &str) -> String {
    blake3::hash(token.as_bytes()).to_hex().to_string()
}

impl Sandboxes {
    /// Exposes a port. Unless it is public, each call issues a new token that replaces the last.
    pub async fn expose_port(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        port: u16,
        public: bool,
    ) -> Result<Exposure> {
        let live = self.live_sandbox(tenant, id).await?;
        check_port(port)?;
        let token = (!public).then(hotcell_runtime::random_hex::<24>).transpose()?;
        let host = format!("{port}-{}.{}", live.id, self.config.server.sandbox_domain);
        tenant.run_detached(live.set_port(port, Some(token.clone()))).await?;
        Ok(Exposure { port, host, token })
    }

    pub async fn close_port(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        port: u16,
    ) -> Result<()> {
        let live = self.live_sandbox(tenant, id).await?;
        check_port(port)?;
        tenant.run_detached(live.set_port(port, None)).await
    }

    /// Connects to any port, for a caller who may run commands in the sandbox. The connection ends
    /// when `revoked` is cancelled.
    pub async fn connect(
        &self,
        tenant: &Tenant,
        id: &str,
        port: u16,
        revoked: CancellationToken,
    ) -> Result<DuplexStream> {
        let live = self.live_sandbox(tenant, id).await?;
        check_port(port)?;
        live.connect(port, revoked).await
    }

    /// Connects a visitor to an exposed port. A missing sandbox, a closed port and a wrong token
    /// all give the same error.
    pub async fn connect_exposed(
        &self,
        id: &str,
        port: u16,
        token: Option<&str>,
    ) -> Result<DuplexStream> {
        let live = self.live.find(id);
        let admitted = live.and_then(|live| {
            // The cancellation token is taken before the check, so that a concurrent change ends
            // this connection too.
            let is_exposed =
                || live.record.borrow().ports.iter().any(|exposed| exposed.port == port);
            let closed = is_exposed()
                .then(|| lock(&live.connections.exposed).entry(port).or_default().clone())?;
            let fits = lock(&live.job)
                .tokens
                .get(&port)
                .is_none_or(|wanted| token.map(hash).as_ref() == Some(wanted));
            (fits && is_exposed()).then_some((live, closed))
        });
        let (live, closed) = admitted.ok_or_else(|| {
            Code::Unauthenticated.because(
                "this needs the token of an exposed port; `hotcell sandbox expose` makes one",
            )
        })?;
        live.ready.cancelled().await;
        live.connect(port, closed).await
    }
}

impl LiveSandbox {
    /// Sets a port's token. `None` closes the port, and `Some(None)` makes it public.
    async fn set_port(self: Arc<Self>, port: u16, token: Option<Option<String>>) -> Result<()> {
        let edited = self.edit(|record, job| {
            self.require_not_ending()?;
            record.ports.retain(|exposed| exposed.port != port);
            record
                .ports
                .extend(token.as_ref().map(|token| ExposedPort { port, public: token.is_none() }));
            job.tokens.remove(&port);
            job.tokens.extend(token.flatten().map(|token| (port, hash(&token))));
            match record.ports.len() {
                ..=MAX_PORTS => Ok(()),
                _ => Err(Code::LimitExceeded
                    .because(format!("a sandbox can expose at most {MAX_PORTS} ports; close one"))),
            }
        });
        edited.await?;
        lock(&self.connections.exposed).remove(&port).inspect(CancellationToken::cancel);
        Ok(())
    }

    async fn connect(self: Arc<Self>, port: u16, cut: CancellationToken) -> Result<DuplexStream> {
        let busy = |_| {
            Code::Busy.because(format!("the sandbox has {MAX_CONNECTIONS} connections; close one"))
        };
        let room = self.connections.room.clone().try_acquire_owned().map_err(busy)?;
        let in_use = self.wake().await?;
        self.open_connection(port, cut, (room, in_use)).await
    }

    /// Keeps `held` for as long as the connection is open.
    pub(super) async fn open_connection(
        &self,
        port: u16,
        cut: CancellationToken,
        held: impl Send + 'static,
    ) -> Result<DuplexStream> {
        let link = self.link();
        let call =
            with_timeout(hotcell_runtime::connect(&link, port)).await?.map_err(|reason| {
                let is_down = |it: &ServiceHealth| it.state == HealthState::Restarting;
                let is_restarting = self.record.borrow().health.as_ref().is_some_and(is_down);
                let cause = if is_restarting { "its service is restarting" } else { &reason };
                Code::PortClosed
                    .because(format!("nothing in the sandbox answers on port {port}: {cause}"))
            })?;
        let (ours, theirs) = duplex(BUFFER_BYTES);
        tokio::spawn(async move {
            let _held = held;
            cut.run_until_cancelled(relay(ours, &link, &call)).await
        });
        Ok(theirs)
    }
}

/// Copies bytes between a client and the guest. Each direction ends separately, so a half-closed
/// connection works.
async fn relay(stream: DuplexStream, link: &Link, call: &Call) -> Result<()> {
    let (mut reader, mut writer) = split(stream);
    let inward = async {
        loop {
            let mut bytes = Vec::with_capacity(BUFFER_BYTES);
            let end = reader.read_buf(&mut bytes).await? == 0;
            link.call_with_backpressure(Request::Input {
                exec: call.id(),
                offset: None,
                bytes,
                end,
            })
            .await
            .reply()
            .await?;
            if end {
                return Ok::<(), Error>(());
            }
        }
    };
    let outward = async {
        loop {
            match timeout(QUIET_CHECK, call.read(Channel::Main)).await {
                Ok(bytes) => match bytes? {
                    Some(bytes) => writer.write_all(&bytes).await?,
                    None => return Ok::<(), Error>(writer.shutdown().await?),
                },
                // An empty write fails if the client has gone, but not if it has only half-closed.
                Err(_) => _ = writer.write(&[]).await?,
            }
        }
    };
    // After a client leaves, what it has sent gets a grace period to arrive.
    let abandoned = async {
        let has_failed = outward.await.is_err();
        sleep(if has_failed { GRACE } else { Duration::ZERO }).await;
        has_failed
    };
    let (mut inward, mut abandoned) = (std::pin::pin!(inward), std::pin::pin!(abandoned));
    tokio::select! {
        sent = &mut inward => {
            abandoned.await;
            sent
        }
        has_failed = &mut abandoned => if has_failed { Ok(()) } else { inward.await },
    }
}
