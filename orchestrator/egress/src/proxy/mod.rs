//! The proxy of one guest, which is a confined process with one thread. It listens on sockets
//! inside the guest's network namespace, and connects to servers from the host's.

mod brokering;
mod bypass;
mod connection;
mod connections;
mod datagrams;
mod dns;
#[doc(hidden)]
pub mod fuzzing;
mod git_fetch;
mod greeting;
mod http;
mod inspection;
mod meter;
mod requests;
mod tunnel;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use anyhow::{Context, Result};
use hotcell_evidence::{Denial, DenialKind, Event, Masker, Source};
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{LocalSet, spawn_local};

use self::brokering::Brokers;
use self::connections::Connections;
use self::datagrams::Datagrams;
use self::meter::RateLimiter;
use crate::control::{self, DaemonMessage, ProxyMessage, Setup, Sockets};
use crate::{Policy, Refusal};

/// The limit on lookups, connections and recorded requests together. It bounds the proxy's CPU time
/// and the number of its reports.
const ATTEMPTS_PER_SECOND: u64 = 1000;

struct Proxy {
    setup: Setup,
    policy: watch::Sender<Policy>,
    brokers: Option<Brokers>,
    decoy: Masker,
    names: RefCell<dns::NameTable>,
    bandwidth: RateLimiter,
    attempts: RateLimiter,
    notices: mpsc::UnboundedSender<Option<ProxyMessage>>,
    resolving: RefCell<HashMap<u64, oneshot::Sender<Vec<IpAddr>>>>,
    last_request_id: Cell<u64>,
}

/// Runs the proxy, with the daemon's control socket as stdin. `confine` is called before any byte
/// from the guest is read.
pub fn run(confine: impl FnOnce() -> Result<()>) -> Result<()> {
    let channel =
        std::os::unix::net::UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let sockets = control::receive_sockets(&channel)?;
    channel.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new()
        .block_on(&runtime, async { serve(UnixStream::from_std(channel)?, sockets, confine).await })
}

async fn serve(
    channel: UnixStream,
    [listener, udp, syns]: Sockets<OwnedFd>,
    confine: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (orders, mut daemon) = channel.into_split();
    let (mut orders, mut line) = (BufReader::new(orders), Vec::new());
    let setup: Setup =
        control::receive(&mut orders, &mut line).await?.context("the daemon has left")?;
    let (notices, mut outbox) = mpsc::unbounded_channel();
    let proxy = Proxy::new(setup, notices)?;
    confine()?;
    let reporter = spawn_local(async move {
        while let Some(Some(notice)) = outbox.recv().await
            && control::send(&mut daemon, &notice).await.is_ok()
        {}
    });
    let (mut connections, datagrams) = (Connections::new(listener)?, Datagrams::new(udp, syns)?);
    loop {
        proxy.attempts.ready().await;
        tokio::select! {
            biased;
            order = control::receive(&mut orders, &mut line) => match order {
                Ok(Some(order)) => proxy.handle(order, &datagrams, &mut connections).await,
                _ => break,
            },
            () = connections.waiting() => connections.admit(&proxy).await,
            () = datagrams.readable() => datagrams.drain(&proxy),
        }
    }
    datagrams.drain(&proxy);
    connections.admit(&proxy).await;
    connections.close().await;
    let _ = proxy.notices.send(None);
    Ok(reporter.await?)
}

impl Proxy {
    fn new(setup: Setup, notices: mpsc::UnboundedSender<Option<ProxyMessage>>) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            policy: watch::Sender::new(setup.policy.clone()),
            brokers: setup
                .identity
                .as_ref()
                .map(|identity| Brokers::new(identity, &setup.brokered))
                .transpose()?,
            decoy: Masker::of_decoy(setup.decoy.as_deref())?,
            names: dns::NameTable::of(&setup.policy).into(),
            bandwidth: RateLimiter::new(setup.bytes_per_second),
            attempts: RateLimiter::new(ATTEMPTS_PER_SECOND),
            notices,
            resolving: RefCell::default(),
            last_request_id: Cell::default(),
            setup,
        }))
    }

    async fn handle(
        self: &Rc<Self>,
        order: DaemonMessage,
        datagrams: &Datagrams,
        connections: &mut Connections,
    ) {
        match order {
            DaemonMessage::Enforce(policy) => {
                // Attempts that are already waiting are checked against the old policy.
                datagrams.drain(self);
                connections.admit(self).await;
                self.policy.send_replace(policy);
            }
            DaemonMessage::Resolved { id, addresses } => {
                let _ =
                    self.resolving.borrow_mut().remove(&id).map(|sender| sender.send(addresses));
            }
            DaemonMessage::Flush => {
                datagrams.drain(self);
                connections.admit(self).await;
                // Yield, so that connections which a new policy forbids are closed and reported
                // first.
                tokio::task::yield_now().await;
                self.notify_daemon(ProxyMessage::Flushed);
            }
        }
    }

    fn notify_daemon(&self, notice: ProxyMessage) {
        let _ = self.notices.send(Some(notice));
    }

    fn report(&self, event: Event) {
        self.notify_daemon(ProxyMessage::Event(event.into()));
    }

    async fn resolve(&self, name: &str) -> Vec<IpAddr> {
        let (id, (sender, answer)) = (self.last_request_id.get() + 1, oneshot::channel());
        self.last_request_id.set(id);
        self.resolving.borrow_mut().insert(id, sender);
        self.notify_daemon(ProxyMessage::Resolve { id, name: name.into() });
        answer.await.unwrap_or_default()
    }
}

fn denied(action: &str, subject: String, Refusal { rule, allow_with }: Refusal) -> Event {
    Event::denied(
        Source::Host,
        action,
        Denial::new(DenialKind::Connection, subject, rule, allow_with),
    )
}
