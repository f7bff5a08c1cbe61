//! Runs tasks, sandboxes, services and builds while guests, helpers and the daemon are killed, and
//! the disk fills.
//! `benches/on-own-daemon` starts it, and `docs/performance.md` gives the method.
//!
//! Usage: `soak [TASKS [SEED]]`, as root, or `soak --power [LOSSES [SEED]]`, under `tests/run`.

mod faults;
mod footprint;
mod power;
mod stories;
mod work;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hotcell_e2e::{Instance, SmallDisk, profile, text};
use serde_json::json;

use crate::faults::{Fault, Faults};
use crate::footprint::{Footprints, await_idle, leases};
use crate::stories::Stories;
use crate::work::{Report, Tenant};

const TENANTS: usize = 4;
const CONCURRENCY: usize = 8;
const POOL: usize = 2;
const MEMORY_LIMIT_MIB: f64 = 100.0;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).peekable();
    let cuts_power = arguments.next_if_eq("--power").is_some();
    let mut numbers =
        arguments.map(|word| word.parse().context("usage: soak [--power] [COUNT [SEED]]"));
    let (tasks, seed): (usize, usize) = (
        numbers.next().unwrap_or(Ok(if cuts_power { 10 } else { 1000 }))?,
        numbers.next().unwrap_or(Ok(1))?,
    );
    if cuts_power {
        return power::run(tasks, seed as u64);
    }
    let instance = Instance::new(
        "soak",
        &Instance::small_config(POOL as u32, "[host]\nmin_free_disk = '64 MiB'"),
    );
    let disk = SmallDisk::under(&instance.home);
    up(&instance);
    instance.allow_the_profile("default");
    let mut stories = Stories::new(&instance);
    let tenants: Vec<_> = (0..TENANTS).map(|number| Tenant::new(&instance, number)).collect();
    let mut faults = Faults::new(&instance, &disk, seed as u64);

    // A restart would hide a leak, so the second half of the rounds has no restarts.
    let (rounds, started) = ((tasks / 100).clamp(4, 20), Instant::now());
    let (mut reports, mut footprints) = (Vec::new(), Footprints::default());
    for round in 0..rounds {
        let (first, end) = (tasks * round / rounds, tasks * (round + 1) / rounds);
        let restarts = round < rounds / 2;
        let mut plan = vec![Fault::FillDisk, Fault::KillHelper];
        plan.extend(vec![Fault::KillVm; ((end - first) / 12).clamp(2, 20)]);
        plan.extend(
            [Fault::KillDaemon, Fault::KillWarden, Fault::HandOver]
                .into_iter()
                .filter(|_| restarts),
        );
        let (next, done) = (AtomicUsize::new(first), AtomicUsize::new(0));
        let work = || {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::SeqCst))
                .take_while(|&number| number < end);
            let reports = numbers.map(|number| tenants[number % TENANTS].run(number));
            let reports = reports.inspect(|report| {
                report.as_ref().err().iter().for_each(|error| eprintln!("{error}"))
            });
            reports.inspect(|_| _ = done.fetch_add(1, Ordering::SeqCst)).collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            let workers = [(); CONCURRENCY].map(|()| scope.spawn(work));
            let teller = scope.spawn(|| {
                while done.load(Ordering::SeqCst) < end - first {
                    stories.tell_next().inspect_err(|error| eprintln!("{error}"))?;
                }
                anyhow::Ok(())
            });
            faults.inject(plan, end - first, &done);
            reports.extend(
                workers.into_iter().flat_map(|worker| worker.join().expect("a worker ends")),
            );
            teller.join().expect("the stories end")
        })?;
        stories.tidy_up()?;
        await_idle(&instance);
        if round + 1 >= rounds / 2 {
            footprints.add(&instance);
        }
        eprintln!("{end} of {tasks} tasks, {:.0?}: {}", started.elapsed(), footprints.json());
    }

    let reports = reports.into_iter().collect::<Result<Vec<_>>>()?;
    let failed = reports.iter().filter(|report| report.failed).count();
    for Report { task, lifetime, .. } in reports.iter().filter(|report| report.failed) {
        let (code, error) = (text(&task["error"]["code"]), &task["error"]);
        ensure!(faults.can_explain(&code, lifetime), "no fault explains {error} of {task}");
    }
    tenants.iter().enumerate().try_for_each(|(number, tenant)| {
        tenant.check_records(reports.iter().filter(|report| report.number % TENANTS == number))
    })?;
    instance.hotcell(&["fsck"]).ok();
    let peak_mib = faults.peak_mib();
    let summary = json!({
        "emulated": instance.status()["emulated"], "seed": seed, "seconds": started.elapsed().as_secs(),
        "tasks": reports.len(), "right": reports.len() - failed, "failed_by_a_fault": failed,
        "stories": stories.counts, "faults": faults.counts, "idle": footprints.json(), "daemon_peak_mib": peak_mib,
    });
    println!("{summary}");
    // The bound is loose because one full disk can fail every running task, which in a short run is
    // a whole round.
    ensure!(failed < tasks * 7 / 8, "nearly all tasks failed, so the run shows little");
    footprints.require_flat()?;
    ensure!(peak_mib < MEMORY_LIMIT_MIB, "the daemon needed more than {MEMORY_LIMIT_MIB} MiB");

    let cgroup = instance.vms()[0].cgroup();
    instance.hotcell(&["down"]).ok();
    ensure!(
        cgroup.parent().is_some_and(|parent| !parent.exists()) && leases(&instance) == 0,
        "a VM is left"
    );
    Ok(())
}

/// Beside containers, there are gVisor guests.
fn up(instance: &Instance) {
    instance
        .hotcell(if profile::is_container() { &["up", "--profiles", "gvisor"] } else { &["up"] })
        .ok();
}
