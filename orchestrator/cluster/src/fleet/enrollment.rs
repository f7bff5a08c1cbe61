//! Founds or joins a fleet, and checks that the home, the bucket and NATS belong to the same one.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::Task;
use hotcell_evidence::HostKeys;
use hotcell_fleet::{Bucket, KvTable, Swap};
use hotcell_home::Home;
use hotcell_records::{Durability, Records};
use hotcell_runtime::random_hex;
use serde::{Deserialize, Serialize};

use super::secret::{FleetSecret, secret_key};

/// The format version of the fleet's stored data and of the home's `fleet.json`.
const FORMAT: u32 = 1;
const CHARTER_KEY: &str = "fleet";

/// The fleet's identity, stored in NATS.
#[derive(Serialize, Deserialize)]
struct Charter {
    format: u32,
    #[serde(default)]
    id: String,
}

/// This host's membership of a fleet, stored in its home.
#[derive(Serialize, Deserialize)]
pub(super) struct Enrollment {
    format: u32,
    pub fleet: String,
    pub host: String,
    pub is_founder: bool,
}

/// Founds the fleet if there is none, or joins it.
pub(super) async fn enroll(
    home: &Home,
    mut enrollment: Option<Enrollment>,
    (hosts, bucket): (&KvTable, &Bucket),
    records: &Records,
    keys: &HostKeys,
) -> Result<Enrollment> {
    let is_indexed = records.read_now(|tables| tables.mirrored())?.is_some();
    let charter = match hosts.get(CHARTER_KEY).await?.and_then(|entry| entry.value) {
        Some(charter) => charter,
        None => {
            ensure!(
                !is_indexed && !bucket.has_any("tenants").await?,
                "NATS knows no such fleet, though this home or this bucket holds one; check --nats and fleet.name, or restore NATS"
            );
            let unfinished =
                records.read_now(|tables| tables.unfinished::<Task, serde::de::IgnoredAny>())?;
            ensure!(
                unfinished.is_empty(),
                "this home has unfinished tasks; start it alone, and let them end first"
            );
            let founder = enrollment.insert(Enrollment::new(random_hex::<8>()?, true)?);
            found(home, founder, (hosts, bucket), keys).await?
        }
    };
    let charter: Charter =
        serde_json::from_slice(&charter).context("the fleet's charter in NATS is damaged")?;
    ensure!(
        charter.format == FORMAT,
        "the fleet has the format {}, and this Hotcell reads only {FORMAT}; upgrade Hotcell",
        charter.format
    );
    match enrollment {
        Some(enrollment) if enrollment.fleet == charter.id => return Ok(enrollment),
        // This host tried to found a fleet, but another host was first.
        Some(Enrollment { is_founder: true, .. }) if !is_indexed => remove_membership(home)?,
        Some(_) => bail!(
            "this home belongs to another fleet; check --nats and fleet.name, or use a new home"
        ),
        None => {}
    }
    ensure!(
        !records.read_now(|tables| tables.has_users_data())?,
        "this home has data of its own, which can only go into a fleet that it founds; use a new home, or another fleet.name and bucket"
    );
    FleetSecret::fetch(bucket, &charter.id).await?;
    records.write_now(Durability::PowerLoss, |tables| tables.empty_index())?;
    let enrollment = Enrollment::new(charter.id, false)?;
    enrollment.write(home).map(|()| enrollment)
}

/// Founds the fleet and returns its charter, which is another host's if that host was first. The
/// founder's keys become the fleet's, so data that it has already encrypted stays readable.
async fn found(
    home: &Home,
    founder: &Enrollment,
    (hosts, bucket): (&KvTable, &Bucket),
    keys: &HostKeys,
) -> Result<bytes::Bytes> {
    let (mut secret, key) = (FleetSecret::new(keys.own_ring()), secret_key(&founder.fleet));
    secret.retired_at.resize(secret.ring.keys().count() - 1, 0);
    secret.receipt_keys.insert(founder.host.clone(), keys.receipt_keys().into_iter().collect());
    secret.store(bucket, &founder.fleet).await?;
    founder.write(home)?;
    let charter = serde_json::to_vec(&Charter { format: FORMAT, id: founder.fleet.clone() })?;
    let entry = match hosts.swap(CHARTER_KEY, Some(charter.into()), 0).await? {
        Swap::Done(entry) => Some(entry),
        Swap::Refused(entry) => bucket.delete(vec![key]).await.map(|()| entry)?,
    };
    entry
        .and_then(|entry| entry.value)
        .context("the fleet's charter in NATS was deleted; restore NATS")
}

fn remove_membership(home: &Home) -> Result<()> {
    hotcell_runtime::remove_path(&Enrollment::path(home))
}

impl Enrollment {
    fn new(fleet: String, is_founder: bool) -> Result<Self> {
        let system = rustix::system::uname();
        let name = system.nodename().to_string_lossy().to_ascii_lowercase();
        let name: String = name
            .chars()
            .take_while(|it| it.is_ascii_alphanumeric() || *it == '-')
            .take(24)
            .collect();
        let name = Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("host");
        Ok(Self {
            format: FORMAT,
            fleet,
            host: format!("{name}-{}", random_hex::<4>()?),
            is_founder,
        })
    }

    fn path(home: &Home) -> std::path::PathBuf {
        home.data().join("fleet.json")
    }

    pub fn read(home: &Home) -> Result<Option<Self>> {
        let path = Self::path(home);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        let read = serde_json::from_slice::<Self>(&bytes).ok().filter(|it| it.format == FORMAT);
        read.map(Some)
            .with_context(|| format!("{} is damaged, or a newer Hotcell wrote it", path.display()))
    }

    fn write(&self, home: &Home) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(home.data())?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.persist(Self::path(home))?.sync_all()?;
        Ok(std::fs::File::open(home.data())?.sync_all()?)
    }
}
