//! Connects a starting daemon to its fleet, and brings its index up to date.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hotcell_api::DEFAULT_TENANT;
use hotcell_fleet::{Bucket, KvTable, Nats, NatsSettings, Queue, Watch};
use hotcell_guests::HostResources;
use hotcell_home::config;
use hotcell_records::{Durability, Records, Table};
use hotcell_runtime::random_hex;
use hotcell_sync::KeyedGuard;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::enrollment::{Enrollment, enroll};
use super::membership::{Heartbeat, Membership};
use super::revocations::Revocations;
use super::rewind::has_rewound;
use super::rotation::EXPELLED;
use super::secret::FleetSecret;
use super::sweep::horizon;
use super::{Fleet, credentials};

/// The version of the protocol between hosts. A new kind of record needs a new one: an older host would
/// skip such records, and sweep away the objects that only they refer to.
const PROTOCOL: u32 = 2;
const FOUNDER_TIMEOUT: Duration = Duration::from_mins(1);
const CLOCK_SKEW: Duration = Duration::from_mins(1);
/// Where an emulated host finds the loopback interface of the machine that it runs on.
const OUTER_LOOPBACK: &str = "10.0.2.2";

pub struct Joined {
    pub fleet: Arc<Fleet>,
    /// Keeps the fleet's changes out of the index until it is dropped.
    _stillness: KeyedGuard,
    /// Whether the index was rebuilt, and so has lost what only this host knew of its tasks.
    pub is_rebuilt: bool,
}

/// Rewrites a loopback URL or address so that an emulated host can reach it.
pub fn reachable_url(url: &str, emulated: bool) -> String {
    if !emulated {
        return url.into();
    }
    let outer = format!("{OUTER_LOOPBACK}:");
    url.replace("127.0.0.1:", &outer).replace("localhost:", &outer)
}

impl Fleet {
    /// Joins the configured fleet, and gives the host the fleet's keys. Returns
    /// `None` if no fleet is configured.
    pub(super) async fn join(host: &HostResources) -> Result<Option<Joined>> {
        let HostResources { home, config, records, host_keys: keys, emulated, .. } = host;
        let (config, emulated) = (&config.fleet, *emulated);
        let reachable_url = |url: &str| reachable_url(url, emulated);
        let enrollment = Enrollment::read(home)?;
        let Some((urls, s3)) = config.services()? else {
            ensure!(
                enrollment.is_none(),
                "this home belongs to a fleet, and holds only a part of its data; give --nats and --s3, or set [fleet]"
            );
            return Ok(None);
        };
        let scratch = host.runtime.scratch();
        let copy = |path: &Path, name| credentials::follow(home.0.join(path), &scratch, name);
        let identity = |tls: &config::Tls| {
            let certificate = copy(&tls.certificate, "nats_tls.certificate")?;
            anyhow::Ok((certificate, copy(&tls.private_key, "nats_tls.private_key")?))
        };
        let settings = NatsSettings {
            urls: reachable_url(urls),
            credentials: config
                .nats_credentials
                .as_deref()
                .map(|it| copy(it, "nats_credentials"))
                .transpose()?,
            authority: config.nats_ca.as_deref().map(|it| copy(it, "nats_ca")).transpose()?,
            identity: config.nats_tls.as_ref().map(identity).transpose()?,
            replicas: config.replicas,
            stream_bytes: config.stream_size.map(|size| size.0),
        };
        let (nats, bucket) =
            tokio::try_join!(Nats::connect(settings), Bucket::open(s3, reachable_url))?;
        let (listener, address) = listen(config, &nats).await?;
        let [rows, hosts, tasks] =
            ["records", "hosts", "tasks"].map(|it| format!("{}-{it}", config.name));
        let timeout = config.host_timeout;
        let streams = async {
            let (rows, hosts) =
                (KvTable::open(&nats, &rows).await?, KvTable::open(&nats, &hosts).await?);
            hotcell_fleet::Result::Ok((rows, hosts, Queue::open(&nats, &tasks, timeout).await?))
        };
        let (rows, hosts, queue) = streams.await.context(
            "cannot open the fleet's streams; check that most servers are up, the account's rights, fleet.replicas and fleet.stream_size",
        )?;

        let enrollment = enroll(home, enrollment, (&hosts, &bucket), records, keys).await?;
        let (read_at, secret) =
            (Instant::now(), FleetSecret::fetch(&bucket, &enrollment.fleet).await?);
        ensure!(!secret.expelled.contains(&enrollment.host), EXPELLED);
        keys.set_fleet_ring(secret.ring.clone());
        let (revocations, connections) = (Revocations::in_index(records)?, rows.connections());
        let revisions = horizon(&hosts).await?..=rows.last_revision().await?;
        let is_whole = !has_rewound(records, (&rows, 0), &hosts).await?;
        let mirrored =
            prepare_index(records, &enrollment, |it| is_whole && revisions.contains(&it))?;
        let heartbeat = Heartbeat {
            protocol: PROTOCOL,
            version: env!("CARGO_PKG_VERSION").into(),
            run: random_hex::<8>()?,
            address,
            timeout_ms: timeout.as_millis() as u64,
            profiles: host.profiles.warm.clone(),
            emulated,
            machine: host.runtime.host_fingerprint.clone(),
            capacity: host.admission.capacity(),
            ..Heartbeat::default()
        };
        let fleet = Arc::new(Self {
            work_index: Default::default(),
            members: Membership::new(&enrollment.host, timeout),
            host: enrollment.host,
            queue,
            rows: Watch::new(rows, mirrored.unwrap_or(0)),
            hosts: Watch::new(hosts, 0),
            locks: Default::default(),
            timeout,
            id: enrollment.fleet,
            bucket,
            identity: watch::Sender::new(secret.identity()?),
            secret: Mutex::new((secret.into(), read_at)),
            writing: Default::default(),
            revocations,
            probe_now: Default::default(),
            checked_connections: connections.into(),
            failure: Default::default(),
            keys: keys.clone(),
            listener: Mutex::new(Some(listener)),
            heartbeat,
            send_heartbeat_now: Default::default(),
            has_bucket: AtomicBool::new(true),
            home: home.clone(),
            records: records.clone(),
            engine: Default::default(),
            absorbing: Arc::default(),
            accounts: Mutex::default(),
            known_files: Default::default(),
            unreadable: Mutex::default(),
        });
        fleet.wake(enrollment.is_founder).await?;
        let stillness = fleet.absorbing.clone().lock_owned().await;
        Ok(Some(Joined { fleet, _stillness: stillness, is_rebuilt: mirrored.is_none() }))
    }

    async fn wake(self: &Arc<Self>, is_founder: bool) -> Result<()> {
        self.members.expel(&self.secret().expelled);
        self.load_work_index()?;
        self.load_revocations().await?;
        let fleet = self.clone();
        tokio::spawn(async move {
            let note = |entries: Vec<_>| {
                entries.into_iter().for_each(|entry| fleet.note_host_entry(entry));
                std::future::ready(Ok::<_, std::convert::Infallible>(()))
            };
            fleet.hosts.follow(note).await;
        });
        self.hosts.catch_up().await?;
        self.require_compatible_peers()?;
        self.hosts.reach(self.send(&self.signed_heartbeat()).await?).await?;
        // From now on a rotation waits for this host, but one may have just passed it by.
        self.refresh_secret().await?;
        tokio::spawn(self.clone().send_heartbeats());

        let fleet = self.clone();
        tokio::spawn(async move { fleet.rows.follow(|entries| fleet.mirror(entries)).await });
        self.rows.catch_up().await.context("cannot read the fleet's records")?;
        // A joining host waits for the founder's default tenant, lest it create one that replaces
        // it.
        let deadline = Instant::now() + FOUNDER_TIMEOUT;
        while !is_founder && self.row(Table::Tenant, DEFAULT_TENANT).await?.0.is_none() {
            ensure!(
                Instant::now() < deadline,
                "the host that founded the fleet has not finished; start it again"
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        tokio::spawn(self.clone().keep_probing());
        Ok(())
    }

    fn require_compatible_peers(&self) -> Result<()> {
        let unfit = self.members.filter_map(|name, heard| {
            let Heartbeat { protocol, version, timeout_ms, has_left, .. } = &heard.heartbeat;
            let silence = heard.written_at.elapsed().unwrap_or_default();
            let may_live = !has_left && silence < Duration::from_millis(*timeout_ms) + CLOCK_SKEW;
            (*protocol != PROTOCOL && may_live && name != self.host).then(|| {
                let [name, version] =
                    [name, version].map(|it| hotcell_protocol::escape_start(it.as_bytes(), 100));
                format!("the host {name} runs Hotcell {version} with the fleet protocol {protocol}")
            })
        });
        ensure!(
            unfit.is_empty(),
            "{}, and this one speaks {PROTOCOL}; stop those hosts, or install their version here",
            unfit.join(", ")
        );
        Ok(())
    }
}

/// Returns the listener for other hosts, and the address to tell them.
async fn listen(config: &config::Fleet, nats: &Nats) -> Result<(TcpListener, String)> {
    let wanted = match config.listen {
        Some(address) => address,
        None => SocketAddr::new(nats.local_address().await?, 0),
    };
    let listener = TcpListener::bind(wanted).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {wanted}; change fleet.listen"))?;
    let mut address = listener.local_addr()?;
    if address.ip().is_unspecified() && config.advertise.is_none() {
        address.set_ip(nats.local_address().await?);
    }
    Ok((listener, config.advertise.clone().unwrap_or_else(|| address.to_string())))
}

/// Returns the revision that the index has reached, or `None` if it must be rebuilt.
fn prepare_index(
    records: &Records,
    enrollment: &Enrollment,
    can_follow: impl Fn(u64) -> bool,
) -> Result<Option<u64>> {
    let mut mirrored = records.read_now(|tables| tables.mirrored())?;
    // The index has missed deletions whose tombstones are gone, or NATS has lost writes.
    if mirrored.is_some_and(|revision| !can_follow(revision)) {
        records.write_now(Durability::PowerLoss, |tables| tables.empty_index())?;
        mirrored = None;
    }
    records.read_now(|tables| tables.act_as(&enrollment.host))?;
    if mirrored.is_none() {
        records.write_now(Durability::PowerLoss, |it| {
            it.note_all_as_changed().and_then(|()| it.set_mirrored(0))
        })?;
    }
    Ok(mirrored)
}
