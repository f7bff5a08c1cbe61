//! What the daemon opens first: its home, its database and the runtime.

use std::sync::Arc;

use anyhow::Context;
use hotcell_api::Profile;
use hotcell_evidence::HostKeys;
use hotcell_home::config::Config;
use hotcell_home::{Disk, Home};
use hotcell_records::Records;
use hotcell_runtime::assets::Assets;
use hotcell_runtime::{Jails, Runtime, host};
use hotcell_tenant::Lifecycle;

use crate::admission::Admission;
use crate::metrics::Metrics;
use crate::profiles::AvailableProfiles;

/// The host-wide resources. Each service clones the ones it needs when it is created.
pub struct HostResources {
    pub config: Arc<Config>,
    pub home: Home,
    pub records: Records,
    pub disk: Arc<Disk>,
    pub runtime: Arc<Runtime>,
    pub host_keys: Arc<HostKeys>,
    pub lifecycle: Lifecycle,
    pub metrics: Arc<Metrics>,
    pub admission: Arc<Admission>,
    pub profiles: Arc<AvailableProfiles>,
    /// This host runs under QEMU, so its defaults are smaller and its results say so.
    pub emulated: bool,
    /// The id of the host's boot, which no guest outlives.
    pub host_boot: String,
}

impl HostResources {
    /// Opens the resources, and blocks. The caller must hold the home's lock.
    pub fn open(
        home: &Home,
        config: Config,
        assets: &Assets,
        agent: &[u8],
        emulated: bool,
    ) -> anyhow::Result<Self> {
        let device =
            |path| std::fs::metadata(path).map(|found| std::os::unix::fs::MetadataExt::dev(&found));
        let [top, data, cache] = [home.0.clone(), home.data(), home.cache()].map(device);
        let top = top?;
        anyhow::ensure!(
            top == data? && top == cache?,
            "jails are made of hard links, so all of {} must be on one filesystem",
            home.0.display()
        );
        let disk = Arc::new(Disk::new(home, config.host.min_free_disk));
        disk.tend_ballast();
        let jails = Jails::new(&home.0, config.jail()?)?;
        let profiles = AvailableProfiles::new(&config.host);
        let has_microvms = profiles.strictest() == Profile::Microvm;
        let runtime =
            Arc::new(Runtime::open(jails, assets, &home.cache(), agent, has_microvms, emulated)?);
        let key_file = home.data().join("host-keys.json");
        let host_keys = HostKeys::open(&key_file);
        let host_keys =
            Arc::new(host_keys.with_context(|| format!("cannot use {}", key_file.display()))?);
        let records =
            Records::open(&home.data().join("records.db"), host_keys.clone(), disk.clone())?;
        let admission = Admission::new(&config.host, disk.clone());

        Ok(Self {
            config: config.into(),
            home: home.clone(),
            records,
            disk,
            runtime,
            host_keys,
            lifecycle: Lifecycle::default(),
            metrics: Metrics::new()?.into(),
            admission,
            profiles: profiles.into(),
            emulated,
            host_boot: host::boot_id()?,
        })
    }
}
