//! Measures many tasks and many VMs at once. The large pools belong to a temporary tenant.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, sleep};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use hotcell_api::{
    Code, KeyRequest, NewKey, PooledGuest, QuotaOverrides, Scope, Start, TemplateRequest,
    TemplateSettings, TenantReport, TenantRequest,
};
use indicatif::ProgressBar;
use reqwest::Method;
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::samples::{Measure, Pair, Sample, percentile, timed};
use super::workload::Workload;
use crate::arguments::Bench;
use crate::client::{Client, has_code};
use crate::commands::interrupt::on_interrupt;
use crate::commands::template;
use crate::terminal::note;

const TENANT: &str = "hotcell-bench";
const TEMPLATE: &str = "crowd";
/// How many concurrent clients keep the daemon busy in the sustained measure.
const CLIENTS: u16 = 4;

#[derive(Serialize)]
pub struct Sustained {
    pub tasks: u32,
    pub per_second: f64,
    /// The baseline, which is sampled before and after the sustained run.
    pub restore_task: Measure,
}

#[derive(Serialize)]
pub struct Burst {
    pub tasks: u16,
    pub total_ms: f64,
    /// The round trip of a single task on a quiet host.
    pub single_p50_ms: f64,
}

#[derive(Serialize)]
pub struct Density {
    pub vms: usize,
    pub private_mib: f64,
    pub idle_seconds: u64,
    /// The share of one core that one idle VM uses.
    pub idle_cpu_percent: f64,
    pub idle_wakeups_per_second: f64,
    /// A task on a VM that has idled, against one on a fresh VM.
    pub aged_task: Pair,
    /// A restore with the large pool full, against one with it empty.
    pub restore: Pair,
}

/// Measures sustained throughput. The time includes refilling the pool and removing the last VM.
pub fn sustain(workload: &Workload, runs: u16) -> Result<Sustained> {
    let restores = || (0..runs.div_ceil(6)).map(|_| workload.run_when_quiet(Start::Restore));
    let mut baseline = restores().collect::<Result<Vec<_>>>()?;
    let (tasks, started) = (2 * u32::from(runs), AtomicU32::new(0));
    workload.await_quiet()?;
    let ((), total_ms) = timed(|| {
        in_parallel(CLIENTS, || {
            while started.fetch_add(1, Ordering::Relaxed) < tasks {
                workload.attempt(Start::Pool)?;
            }
            Ok(())
        })?;
        workload.await_quiet().map(drop)
    })?;
    baseline.extend(restores().collect::<Result<Vec<_>>>()?);
    let per_second = f64::from(tasks) / total_ms * 1000.0;
    Ok(Sustained { tasks, per_second, restore_task: Measure::of_tasks(&baseline) })
}

fn in_parallel(threads: u16, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, &work);
        let threads = (0..threads).map(spawn).collect::<Result<Vec<_>, _>>()?;
        threads.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("a client failed"))?)
    })
}

/// A temporary tenant with a large pool. The tenant is deleted on drop.
pub struct BenchTenant {
    operator: Client,
    /// The workload on the template with the large pool. `base_workload` uses the usual template.
    pool_workload: Workload,
    base_workload: Workload,
    template: String,
}

impl BenchTenant {
    pub fn open(workload: &Workload, options: &Bench) -> Result<Self> {
        let operator = workload.client.clone();
        remove_tenant(&operator)?;
        let leaving = operator.clone();
        on_interrupt(&[SIGHUP, SIGINT, SIGTERM], move |signal| {
            remove_tenant(&leaving).unwrap_or_else(note);
            std::process::exit(128 + signal);
        })?;
        let mut bench_tenant = Self {
            operator: operator.clone(),
            pool_workload: workload.clone(),
            base_workload: workload.clone(),
            template: String::new(),
        };
        let (most, unlimited) = (options.vms.max(options.burst), Some(u64::from(u32::MAX) << 20));
        let overrides = QuotaOverrides {
            sandboxes: Some(most.into()),
            vcpus: unlimited,
            memory_bytes: unlimited,
            ..Default::default()
        };
        let tenant = TenantRequest { overrides, ..Default::default() };
        let put = operator.request(Method::PUT, &["tenants", TENANT], &[]).json(&tenant);
        operator.exchange::<TenantReport>(put)?;
        let key =
            KeyRequest { tenant: Some(TENANT.into()), scope: Scope::Admin, ..Default::default() };
        let client = operator.with_key(operator.post::<NewKey>(&["keys"], &key)?.key);

        // This variable gives the template its own digest, and so its own pool.
        let env = [("HOTCELL_BENCH".into(), "1".into())].into();
        let settings = TemplateSettings { env, ..Default::default() };
        let request = TemplateRequest { settings, ..Default::default() };
        bench_tenant.template = template::build(&client, &request)?.digest.to_string();
        bench_tenant.base_workload = Workload::upload(client, &workload.repository, &None)?;
        bench_tenant.pool_workload = bench_tenant.base_workload.clone();
        bench_tenant.pool_workload.request.sandbox.template = Some(TEMPLATE.into());
        bench_tenant.fill(0)?;
        bench_tenant.pool_workload.run(Start::Restore)?;
        Ok(bench_tenant)
    }

    pub fn burst(&self, tasks: u16) -> Result<Burst> {
        self.fill(tasks)?;
        let alone = self.singles(tasks / 2 + 1)?;
        self.await_quiet()?;
        let ((), total_ms) =
            timed(|| in_parallel(tasks, || self.pool_workload.run(Start::Pool).map(drop)))?;
        let single_p50_ms = percentile(alone.iter().map(|sample| sample.whole_ms), 50);
        Ok(Burst { tasks, total_ms, single_p50_ms })
    }

    pub fn idle(&self, options: &Bench, progress: &ProgressBar) -> Result<Density> {
        let samples = options.runs.div_ceil(3).min(options.vms / 2);
        let restores = || {
            let restore =
                |_| Ok(self.run_when_quiet(&self.pool_workload, Start::Restore)?.timings.claim);
            (0..samples).map(restore).collect::<Result<Vec<_>>>().map(|ms| Measure::of(&ms))
        };
        self.fill(0)?;
        let first = restores()?;
        // Half of these VMs get the repository pre-mounted. Being the oldest such VMs, they are
        // claimed first later on.
        self.fill(2 * samples)?;
        self.singles(samples + 1)?;
        self.await_quiet()?;
        let old_enough = Instant::now() + options.idle;
        progress.set_message("filling the pool");
        self.fill(options.vms)?;
        let restore = Pair { measured: restores()?, baseline: first };

        progress.set_message("idling");
        let window = options.idle / 5;
        sleep(old_enough.saturating_duration_since(Instant::now() + window).max(window / 2));
        let (before, started) =
            (self.pool_workload.pooled_as_seen_by(&self.operator)?, Instant::now());
        sleep(window);
        let (after, seconds) =
            (self.pool_workload.pooled_as_seen_by(&self.operator)?, started.elapsed());
        ensure!(before.len() == after.len(), "the pool changed; measure on a quiet host");
        let rate = |counter: fn(&PooledGuest) -> u64| {
            let sum = |guests: &[PooledGuest]| guests.iter().map(counter).sum::<u64>() as f64;
            (sum(&after) - sum(&before)) / after.len() as f64 / seconds.as_secs_f64()
        };

        progress.set_message("tasks");
        // The base template's VMs have idled too, so they are used up to get fresh ones.
        for _ in 0..=self.base_workload.pooled_as_seen_by(&self.operator)?.len() {
            self.run_when_quiet(&self.base_workload, Start::Pool)?;
        }
        let (mut aged, mut fresh) = (Vec::new(), Vec::new());
        for _ in 0..samples {
            aged.push(self.run_when_quiet(&self.pool_workload, Start::Pool)?);
            fresh.push(self.run_when_quiet(&self.base_workload, Start::Pool)?);
        }
        Ok(Density {
            vms: after.len(),
            private_mib: private_mib(&after),
            idle_seconds: options.idle.as_secs(),
            idle_cpu_percent: rate(|guest| guest.cpu_ns) / 1e7,
            idle_wakeups_per_second: rate(|guest| guest.wakeups),
            aged_task: Pair::of_tasks(&aged, &fresh),
            restore,
        })
    }

    fn singles(&self, count: u16) -> Result<Vec<Sample>> {
        (0..count).map(|_| self.run_when_quiet(&self.pool_workload, Start::Pool)).collect()
    }

    fn fill(&self, vms: u16) -> Result<()> {
        template::tag(&self.pool_workload.client, TEMPLATE, self.template.clone(), Some(vms))?;
        self.await_quiet()
    }

    /// Waits with both keys, because only the operator sees the background work, and only the
    /// tenant sees its pool.
    fn await_quiet(&self) -> Result<()> {
        self.pool_workload.await_quiet()?;
        super::await_quiet(&self.operator).map(drop)
    }

    fn run_when_quiet(&self, workload: &Workload, start: Start) -> Result<Sample> {
        self.await_quiet().and_then(|()| workload.run(start))
    }
}

impl Drop for BenchTenant {
    fn drop(&mut self) {
        remove_tenant(&self.operator).unwrap_or_else(note);
    }
}

fn remove_tenant(operator: &Client) -> Result<()> {
    match operator.delete(&["tenants", TENANT]) {
        Err(error) if !has_code(&error, Code::NotFound) => {
            Err(anyhow!("cannot delete the benchmark's tenant, {TENANT}: {error}"))
        }
        _ => Ok(()),
    }
}

/// Returns the guests' median private memory, rounded to a tenth of a MiB.
pub fn private_mib(guests: &[PooledGuest]) -> f64 {
    let mebibytes = guests.iter().map(|guest| guest.private_bytes as f64 / f64::from(1 << 20));
    (percentile(mebibytes, 50) * 10.0).round() / 10.0
}
