//! What the daemon and its warden hold when they have nothing to do.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use hotcell_e2e::privileges::Process;
use hotcell_e2e::{Instance, eventually};
use serde_json::{Value, json};

/// The daemon keeps a few connections to its warden, as many as it has once needed.
const SPARE_DESCRIPTORS: usize = 4;
/// The six databases fill a cache of 2 MiB each, and the allocator keeps pages that are partly free.
const SPARE_MIB: f64 = 24.0;

/// Idle threads end after ten seconds, and their memory is returned within another ten.
const REST: Duration = Duration::from_secs(21);

/// One reading for each round since the last restart. The heap is that of both processes.
#[derive(Default)]
pub struct Footprints {
    /// The daemon's and the warden's.
    descriptors: Vec<[usize; 2]>,
    heap_mib: Vec<f64>,
}

impl Footprints {
    pub fn add(&mut self, instance: &Instance) {
        std::thread::sleep(REST);
        let (daemon, warden) = (instance.daemon_pid(), instance.warden_pid());
        let of_warden = fs::read_dir(format!("/proc/{warden}/fd")).expect("the warden lives");
        self.descriptors.push([descriptors(instance), of_warden.count()]);
        self.heap_mib
            .push(mib(Process(daemon).figure("RssAnon") + Process(warden).figure("RssAnon")));
    }

    pub fn json(&self) -> Value {
        json!({ "descriptors": self.descriptors, "heap_mib": self.heap_mib })
    }

    pub fn require_flat(&self) -> Result<()> {
        let Self { descriptors, heap_mib } = self;
        for (index, name) in ["daemon", "warden"].into_iter().enumerate() {
            let most = descriptors[0][index] + SPARE_DESCRIPTORS;
            ensure!(descriptors.iter().all(|it| it[index] <= most), "the {name} leaks descriptors");
        }
        ensure!(heap_mib.iter().all(|&it| it <= heap_mib[0] + SPARE_MIB), "memory leaks");
        Ok(())
    }
}

pub fn mib(kib: u64) -> f64 {
    (kib as f64 / 102.4).round() / 10.0
}

/// Waits until only the pool's jails, cgroups and uids are left.
pub fn await_idle(instance: &Instance) {
    instance.await_quiet();
    eventually("only the pool's jails, cgroups and uids are left", || {
        let cgroup = instance.vms().into_iter().find(|vm| vm.is_running())?.cgroup();
        let entries = fs::read_dir(cgroup.parent()?).ok()?.flatten();
        let cgroups = entries.filter(|it| it.path().is_dir() && it.file_name() != "daemon").count();
        let pooled = instance.status()["pool"]["target"].as_u64()? as usize;
        ([instance.jails().len(), cgroups, leases(instance)] == [pooled; 3]).then_some(())
    });
    instance.await_quiet();
}

fn descriptors(instance: &Instance) -> usize {
    // For containers, the host keeps each drive that was used lately mounted, with two descriptors.
    let open = instance.open_files();
    let drives = open
        .iter()
        .filter(|file| [".base", ".ext4"].iter().any(|it| file.to_string_lossy().contains(it)));
    open.len() - 2 * BTreeSet::from_iter(drives).len()
}

pub fn leases(instance: &Instance) -> usize {
    let leases = fs::read_dir("/run/hotcell/uids").into_iter().flatten().flatten();
    leases
        .filter(|lease| {
            fs::read_link(lease.path()).is_ok_and(|jail| jail.starts_with(&instance.home))
        })
        .count()
}
