//! The daemon's HTTP server, which turns requests into engine calls. `docs/api.md` describes the
//! routes.

mod access;
mod auth;
mod body;
mod certificate;
mod connection;
mod cutoff;
mod dashboard;
mod download;
mod e2b;
mod exposed;
mod extract;
mod fleet;
mod front_door;
mod listen;
mod log;
mod metering;
mod problem;
mod routes;
mod slots;
mod stall;
mod visitor;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hotcell_api::Profile;
use hotcell_cluster::Cluster;
use hotcell_engine::Engine;
use hotcell_guests::{HostResources, guest_limits};
use hotcell_home::Home;
use hotcell_home::config::{self, Config};
use hotcell_home::endpoint::{self, Endpoint};
use hotcell_runtime::assets::Assets;
use hotcell_runtime::host;
use hotcell_runtime::warden::{self, Charter};
use hotcell_tenant::Caller;
use nix::sys::resource::{Resource, getrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::listen::{Listeners, Sockets};
use crate::problem::ApiError;

/// How long the last answers get to reach their clients when the daemon stops.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// The flush time for a handover. It is short, since streams stay open and the next daemon is
/// waiting.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(200);
const TRIM_INTERVAL: Duration = Duration::from_secs(10);
/// The threads for file and database work. Each starts only when it is needed.
const SHARED_THREADS: usize = 512;

#[derive(Clone)]
struct App {
    engine: Arc<Engine>,
    owner_key: Option<blake3::Hash>,
    hand_over: mpsc::Sender<Caller>,
    e2b: e2b::Shared,
    fleet: Option<InFleet>,
    upstreams: front_door::Upstreams,
}

#[derive(Clone)]
struct InFleet {
    cluster: Cluster,
    peers: fleet::Peers,
}

#[derive(Clone, Default)]
pub struct Options {
    /// Whether the home's owner is outside this machine, and connects over TCP with the key in the
    /// home.
    pub for_outer_owner: bool,
    /// This host runs under QEMU.
    pub emulated: bool,
}

/// Runs the daemon until a signal or a request stops it.
pub fn serve(
    home: &Home,
    assets: &Assets,
    agent: &[u8],
    config: Config,
    options: Options,
) -> Result<()> {
    config
        .host
        .warm_profiles()
        .into_iter()
        .try_for_each(|profile| host::require_for(profile, &home.0))?;
    if !options.for_outer_owner {
        require_secrecy(&config.server)?;
    }
    let lock = home.lock()?;
    let home = Home(home.0.canonicalize()?);
    let assets = Assets(assets.0.canonicalize().unwrap_or_else(|_| assets.0.clone()));
    log::start(config.log);
    Endpoint::of_socket(&home, &config.server).publish(&home)?;
    let as_root = || {
        let sockets = Sockets::bind(&home, config.server.listen)?;
        let owner_key = options.for_outer_owner.then(|| endpoint::owner_key(&home)).transpose()?;
        warden::drop_root(charter(&home, &assets, &config), &config.jail()?, &lock)?;
        anyhow::Ok((sockets, owner_key.map(|key| blake3::hash(key.as_bytes()))))
    };
    let entrances = as_root().inspect_err(|_| _ = endpoint::withdraw(&home))?;
    host::return_large_blocks_at_once();
    // A guest holds a thread while it sends its diff, which it can drag out until its timeout.
    let (guests, _) = guest_limits(&config.host);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(SHARED_THREADS + guests as usize)
        .enable_all()
        .build()?;
    runtime.spawn(return_free_memory_regularly());
    let served = runtime.block_on(run(&home, config, (&assets, agent), entrances, options));
    runtime.shutdown_timeout(FLUSH_TIMEOUT);
    served.and(warden::withdraw().map_err(Into::into))
}

fn charter(home: &Home, assets: &Assets, config: &Config) -> Charter {
    let Config { server, fleet, host, egress, .. } = config;
    let pairs = server.tls.iter().chain(&fleet.nats_tls);
    let named = pairs.flat_map(|it| [&it.certificate, &it.private_key]);
    let named = named.chain(&fleet.nats_credentials).chain(&fleet.nats_ca);
    Charter {
        home: home.0.clone(),
        assets: assets.0.clone(),
        readable: named.map(|path| home.0.join(path)).collect(),
        published: endpoint::files(home).into(),
        allows_containers: host.profiles.as_ref().is_none_or(|it| it != &[Profile::Microvm]),
        allows_downloads: egress.enabled,
    }
}

/// Returns freed memory to the system, since the daemon would otherwise keep its peak usage.
async fn return_free_memory_regularly() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        host::return_free_memory();
    }
}

fn require_secrecy(server: &config::Server) -> Result<()> {
    let stays_here = server.listen.is_none_or(|address| address.ip().is_loopback());
    ensure!(
        stays_here || server.tls.is_some() || server.allow_plain_http,
        "keys would cross the network in the clear; set server.tls or, behind a proxy that has TLS, server.allow_plain_http"
    );
    Ok(())
}

async fn run(
    home: &Home,
    config: Config,
    (assets, agent): (&Assets, &[u8]),
    (sockets, owner_key): (Sockets, Option<blake3::Hash>),
    options: Options,
) -> Result<()> {
    let (descriptors, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut restart = signal(SignalKind::user_defined2())?;
    let mut listeners = Listeners::of(sockets, home, config.server.tls.as_ref())?;
    let (hand_over, mut asked_to_hand_over) = mpsc::channel(1);
    let routes = routes::Table::complete()?;
    let host = HostResources::open(home, config, assets, agent, options.emulated)?;
    // Nothing may fail after this call, since unwinding would destroy the adopted guests.
    let (engine, cluster) = Cluster::start(host).await?;
    let fleet = cluster.and_then(|cluster| {
        let (listener, identity) = cluster.take_peer_listener()?;
        listeners.peers = Some((listener, identity.clone()));
        let peers = fleet::Peers::new(
            identity,
            engine.host.config.server.request_timeout,
            options.emulated,
        );
        Some(InFleet { cluster, peers })
    });
    let cluster = fleet.as_ref().map(|it| it.cluster.clone());
    let mut failure = std::pin::pin!(async {
        tokio::select! {
            reason = warden::ended() => reason,
            Some(reason) = async { Some(cluster?.failure().await) } => reason,
        }
    });
    let router = routes.into_router(App {
        engine: engine.clone(),
        owner_key,
        hand_over,
        e2b: Arc::default(),
        fleet,
        upstreams: front_door::Upstreams::start(),
    });
    let stop_listening = CancellationToken::new();
    let connections = listeners.serve(
        &router,
        descriptors,
        engine.host.config.server.request_timeout,
        &stop_listening,
    );
    tracing::info!(home = %home.0.display(), version = env!("CARGO_PKG_VERSION"), "serving");

    let mut drained = std::pin::pin!(engine.daemon.drained());
    // A second signal cuts the drain short.
    let mut limit = [None].into_iter().chain(std::iter::repeat(Some(Duration::ZERO)));
    let (leaver, status) = loop {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = restart.recv() => break (engine.keys.owner(), 0),
            Some(caller) = asked_to_hand_over.recv() => break (caller, 0),
            reason = &mut failure => {
                tracing::error!("this daemon leaves its guests to the next, since {reason}");
                break (engine.keys.owner(), 1);
            }
            drained = &mut drained => {
                stop_listening.cancel();
                let _ = timeout(FLUSH_TIMEOUT, connections.wait()).await;
                return drained.context("cannot remove every VM");
            }
        }
        engine.daemon.begin_drain(&engine.keys.owner(), limit.next().flatten()).await;
    };
    engine.daemon.hand_over(&leaver).await;
    stop_listening.cancel();
    let _ = timeout(HAND_OVER_TIMEOUT, connections.wait()).await;
    std::process::exit(status)
}
