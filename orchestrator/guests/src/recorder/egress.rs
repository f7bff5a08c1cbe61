//! Starts a guest's proxy when the guest first sends something, and records what the proxy reports.
//! So a task that uses no network costs no process.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hotcell_api::Rule;
use hotcell_egress::Policy;
use hotcell_egress::control::{self, DaemonMessage, ProxyMessage, Setup};
use hotcell_evidence::{Event, Kind, Source, Verdict};
use hotcell_runtime::{Cell, Network, confine};
use rustix::process::{Resource, Rlimit, setrlimit};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{FlushAck, LedgerRecorder};
use crate::agent::GRACE;
use crate::containment::NetworkRules;

const MAX_MEMORY_BYTES: u64 = 4 << 30;
const RESTART_PAUSE: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: usize = 8;
const LOOKUPS_OF_A_GUEST: usize = 4;
/// Limits DNS lookups across all guests, because each takes a blocking thread that the database
/// needs too.
static LOOKUPS: Semaphore = Semaphore::const_new(128);

/// Runs the proxy. This is the entry point of its child process.
pub fn serve_egress(uid: u32) -> Result<()> {
    hotcell_egress::proxy::run(|| {
        setrlimit(
            Resource::As,
            Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: Some(MAX_MEMORY_BYTES) },
        )?;
        confine::drop_privileges(uid, confine::Helper::Proxy)
    })
}

struct ProxySupervisor {
    recorder: Arc<LedgerRecorder>,
    network: Arc<Network>,
    uid: u32,
    enforced: Policy,
    rules: watch::Receiver<NetworkRules>,
    ceiling: watch::Receiver<Vec<Rule>>,
    requests: mpsc::UnboundedReceiver<FlushAck>,
    /// Pending flush requests, in the order in which the proxy will answer them.
    waiting: VecDeque<FlushAck>,
    stop: CancellationToken,
}

impl LedgerRecorder {
    /// Serves the guest's network until the returned guard is dropped.
    pub fn serve_network(self: &Arc<Self>, vm: &Cell) -> hotcell_api::Result<DropGuard> {
        self.serve_network_of(vm.network(), vm.uid())
    }

    pub(crate) fn serve_network_of(
        self: &Arc<Self>,
        network: Option<Arc<Network>>,
        uid: u32,
    ) -> hotcell_api::Result<DropGuard> {
        let stop = self.closing.child_token();
        if let Some(network) = network {
            let mut supervisor = ProxySupervisor {
                recorder: self.clone(),
                network,
                uid,
                enforced: Policy::default(),
                rules: self.rules.subscribe(),
                ceiling: self.tenant.ceiling.subscribe(),
                requests: self.add_source(),
                waiting: VecDeque::new(),
                stop: stop.clone(),
            };
            supervisor.renew_policy()?;
            self.background.spawn(supervisor.attend());
        }
        Ok(stop.drop_guard())
    }

    /// Records an event from the proxy. The proxy parses what a guest sends, so only its network,
    /// denial and secret events are trusted.
    fn record_from_proxy(&self, mut event: Event) {
        let denial = event.denial.iter_mut().flat_map(|denial| {
            [&mut denial.subject, &mut denial.rule].into_iter().chain(&mut denial.allow_with)
        });
        for text in denial.chain(
            [
                &mut event.host,
                &mut event.path,
                &mut event.url,
                &mut event.method,
                &mut event.detail,
            ]
            .into_iter()
            .flatten(),
        ) {
            // Text from the guest comes last in each field, and may be truncated inside a secret.
            *text =
                String::from_utf8_lossy(&self.masker.mask_truncated(text.as_bytes())).into_owned();
        }
        let is_its_own = matches!(event.kind, Kind::Network | Kind::Denied | Kind::Secret);
        let leak = self.leak_in_name(&event);
        let event = is_its_own.then_some(Event { source: Source::Host, report: None, ..event });
        self.record(event.into_iter().chain(leak));
    }
}

impl ProxySupervisor {
    /// Rebuilds the policy from the current rules, and returns whether it has changed.
    fn renew_policy(&mut self) -> Result<bool> {
        let config = &self.recorder.config;
        let NetworkRules { allow, filters } = self.rules.borrow_and_update().clone();
        let policy = Policy {
            rules: if config.egress.enabled { allow } else { Vec::new() },
            denied: filters.denied,
            headers: filters.headers,
            ceiling: self.ceiling.borrow_and_update().clone(),
            tenant: self.recorder.tenant.name.clone(),
            api_port: config.server.listen.map(|address| address.port()),
        };
        self.network.accept_bare_addresses(policy.takes_addresses())?;
        Ok(std::mem::replace(&mut self.enforced, policy) != self.enforced)
    }

    async fn attend(mut self) {
        loop {
            let Err(error) = self.await_traffic_and_serve().await else { return };
            tracing::error!(uid = self.uid, "a guest's proxy failed: {error:#}");
            let detail = Some(format!("the proxy failed: {error:#}"));
            self.recorder.record([Event {
                verdict: Some(Verdict::Failed),
                detail,
                ..Event::new(Kind::Network, Source::Host, "proxy")
            }]);
            self.waiting.clear();
            if self.stop.run_until_cancelled(sleep(RESTART_PAUSE)).await.is_none() {
                return;
            }
        }
    }

    async fn await_traffic_and_serve(&mut self) -> Result<()> {
        // Pending traffic is checked first, so that it is judged by the rules that applied when the
        // guest sent it, even if they change or the guest ends.
        while !self.network.has_traffic() {
            self.renew_policy()?;
            self.waiting.drain(..).for_each(|ack| _ = ack.send(()));
            if self.stop.is_cancelled() {
                return Ok(());
            }
            tokio::select! {
                traffic = self.network.await_traffic() => traffic?,
                Some(ack) = self.requests.recv() => self.waiting.push_back(ack),
                _ = self.ceiling.changed() => {}
                () = self.stop.cancelled() => {}
            }
        }
        let (mut child, channel) = self.start().await.context("cannot start it")?;
        let stop = self.stop.clone();
        let overdue = async {
            stop.cancelled().await;
            sleep(GRACE).await;
        };
        let served =
            tokio::select! { served = self.serve(channel) => served, () = overdue => Ok(()) };
        let _ = child.kill();
        tokio::task::spawn_blocking(move || child.wait());
        served
    }

    async fn start(&self) -> Result<(Child, UnixStream)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        control::send_sockets(&ours, self.network.sockets())?;
        ours.set_nonblocking(true)?;
        let channel = UnixStream::from_std(ours)?;
        let mut command = confine::command(control::COMMAND, &self.recorder.scratch);
        command
            .arg(self.uid.to_string())
            .envs(confine::certificate_variables())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok((hotcell_runtime::blocking(move || Ok(command.spawn()?)).await?, channel))
    }

    async fn serve(&mut self, channel: UnixStream) -> Result<()> {
        let (recorder, (notices, mut proxy)) = (self.recorder.clone(), channel.into_split());
        let limits = &recorder.config.egress;
        let setup = Setup {
            policy: self.enforced.clone(),
            brokered: recorder.secrets.brokered(&recorder.policy.network.brokers),
            identity: recorder.secrets.identity.clone(),
            decoy: recorder.decoys.as_ref().map(|it| it.marker.clone()),
            connections: limits.connections,
            bytes_per_second: limits.bytes_per_second.0,
            uplink: limits.uplink(),
        };
        control::send(&mut proxy, &setup).await?;
        let (mut notices, mut line) = (BufReader::new(notices), Vec::new());
        let (mut lookups, turns) = (JoinSet::new(), Arc::new(Semaphore::new(LOOKUPS_OF_A_GUEST)));
        let (mut asked, mut is_stopping) = (0, false);
        loop {
            let is_stale = self.rules.has_changed()? || self.ceiling.has_changed()?;
            if !is_stopping && is_stale && self.renew_policy()? {
                control::send(&mut proxy, &DaemonMessage::Enforce(self.enforced.clone())).await?;
            }
            while !is_stopping && asked < self.waiting.len() {
                control::send(&mut proxy, &DaemonMessage::Flush).await?;
                asked += 1;
            }
            tokio::select! {
                notice = control::receive(&mut notices, &mut line) => match notice? {
                    None if is_stopping => return Ok(()),
                    None => bail!("it has ended"),
                    Some(ProxyMessage::Event(event)) => recorder.record_from_proxy(*event),
                    Some(ProxyMessage::Flushed) => {
                        asked = asked.saturating_sub(1);
                        let _ = self.waiting.pop_front().map(|ack| ack.send(()));
                    }
                    Some(ProxyMessage::Resolve { id, name }) => {
                        let is_upstream = limits.upstream_proxy.as_ref().is_some_and(|upstream| upstream.host == name);
                        let is_allowed = (is_upstream || self.enforced.lookup(&name).is_ok()) && lookups.len() < 2 * limits.connections;
                        let turns = turns.clone();
                        match is_allowed {
                            true => drop(lookups.spawn(async move { DaemonMessage::Resolved { id, addresses: resolve(name, &turns).await } })),
                            false if is_stopping => {}
                            false => control::send(&mut proxy, &DaemonMessage::Resolved { id, addresses: Vec::new() }).await?,
                        }
                    }
                },
                Some(answer) = lookups.join_next(), if !is_stopping => control::send(&mut proxy, &answer?).await?,
                Some(ack) = self.requests.recv() => self.waiting.push_back(ack),
                _ = self.ceiling.changed(), if !is_stopping => self.ceiling.mark_changed(),
                () = self.stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    proxy.shutdown().await?;
                }
            }
        }
    }
}

/// Resolves `name` with the host's resolver. IPv4 addresses come first, since many hosts have no
/// route for IPv6.
async fn resolve(name: String, turns: &Semaphore) -> Vec<IpAddr> {
    let _turns = (turns.acquire().await, LOOKUPS.acquire().await);
    let found = timeout(GRACE, tokio::net::lookup_host((name, 0))).await;
    let mut addresses: Vec<_> =
        found.into_iter().flatten().flatten().map(|address| address.ip()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses.truncate(MAX_ADDRESSES);
    addresses
}
