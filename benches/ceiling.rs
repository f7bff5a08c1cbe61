//! Measures the time for which a task holds each host-wide lock and single loop, on an empty host and
//! beside many idle guests. `benches/on-own-daemon` starts it, and `docs/performance.md` gives the
//! method.
//!
//! Usage: `ceiling [TASKS [GUESTS]]`, as root, under `tests/run`.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hotcell_benches::Daemon;
use hotcell_e2e::profile;
use serde_json::json;

fn main() -> Result<()> {
    let argument =
        |index, default| std::env::args().nth(index).map_or(Ok(default), |it| it.parse());
    let usage = "usage: ceiling [TASKS [GUESTS]]";
    let crowd = if profile::is_container() { 1000 } else { 20 };
    let (tasks, guests) = (argument(1, 50).context(usage)?, argument(2, crowd).context(usage)?);
    let most = guests + 100;
    let quotas = format!("sandboxes = {most}\nvcpus = {}\nmemory = '64 TiB'", 2 * most);
    let daemon = Daemon::start(None, &format!("sandboxes = {most}\n[quotas]\n{quotas}"));
    report(&daemon, tasks, 0);
    for _ in 0..guests {
        let sandbox = json!({ "sandbox": {}, "lifetime_ms": 3_600_000 });
        daemon.api.post("sandboxes", profile::in_request(sandbox)).ok();
    }
    daemon.instance.await_quiet();
    report(&daemon, tasks, guests);
    ensure!(daemon.instance.status()["active_sandboxes"] == guests, "some guests have ended");
    Ok(())
}

/// The tasks run one at a time, so that no holder of a lock waits for a core.
fn report(daemon: &Daemon, tasks: usize, guests: usize) {
    let (before, started) = (seconds_held(daemon), Instant::now());
    for _ in 0..tasks {
        daemon.run_task();
        daemon.instance.await_quiet();
    }
    let mut held = seconds_held(daemon);
    held.iter_mut().for_each(|(lock, seconds)| *seconds -= before[lock]);
    // This loop runs by the clock, and not for each task.
    let monitoring = held.remove("monitoring").map(|it| it / started.elapsed().as_secs_f64());
    held.values_mut().for_each(|seconds| *seconds = (*seconds * 1e6 / tasks as f64).round());
    let figures = json!({
        "idle_guests": guests,
        "held_us_per_task": held,
        "monitoring_share_of_a_thread": monitoring,
        "daemon_descriptors": daemon.instance.open_files().len(),
    });
    println!("{figures}");
}

fn seconds_held(daemon: &Daemon) -> BTreeMap<String, f64> {
    let parse = |line: &str| {
        let line = line.strip_prefix("hotcell_lock_held_seconds_total{lock=\"")?;
        let (lock, seconds) = line.split_once("\"} ")?;
        Some((lock.to_owned(), seconds.parse().ok()?))
    };
    daemon.api.get("/metrics").text().lines().filter_map(parse).collect()
}
