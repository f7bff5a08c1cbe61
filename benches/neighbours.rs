//! Compares one tenant's tasks next to a noisy neighbour with the same tasks on a quiet host.
//! `benches/on-own-daemon` starts it.
//!
//! Usage: `neighbours [TASKS_IN_EACH_FLOOD]`, as root, under `tests/run`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use hotcell_e2e::neighbour::{self, Neighbour, run_task};
use hotcell_e2e::{Api, Instance};
use serde_json::json;

/// The pause between tasks, which is long enough for a quiet host to refill its pool.
const PAUSE: Duration = Duration::from_millis(300);
const BUSY_CLIENTS: usize = 32;

fn main() -> Result<()> {
    let each = std::env::args().nth(1).map_or(Ok(5), |count| count.parse());
    let each: usize = each.context("usage: neighbours [TASKS_IN_EACH_FLOOD]")?;
    let (config, address) = neighbour::config("");
    let daemon = Instance::start("neighbours", &config);
    let key = neighbour::tenant(&daemon, "quiet", json!({})).key.context("there is no key")?;
    let api = Api::over_tcp(address).with_key(&key);
    let mut count = 0;
    let mut sample = |samples: &mut Vec<Duration>, tasks: usize| {
        for _ in 0..tasks {
            std::thread::sleep(PAUSE);
            count += 1;
            samples.push(run_task(&api, &format!("task-{count}")));
        }
    };
    let noisy = Neighbour::move_in(&daemon, address);
    let (mut quiet, mut beside, mut backlogged) = (Vec::new(), Vec::new(), Vec::new());
    // The quiet samples are taken half before and half after, to cancel a drift in the host's
    // speed.
    sample(&mut quiet, 10 * each);
    let mut during = |flood: &str| {
        sample(&mut beside, each);
        eprintln!("{:.0?} beside {flood}", &beside[beside.len() - each..]);
    };
    noisy.flood_the_costly_routes(&mut during);
    noisy.try_every_route(&mut during);
    daemon.hotcell(&["tenant", "delete", neighbour::TENANT]).ok();
    beside_a_backlog(&daemon, || sample(&mut backlogged, 5 * each));
    sample(&mut quiet, 10 * each);

    let tasks = [quiet.len(), beside.len(), backlogged.len()];
    let [quiet, beside, backlogged] = [quiet, beside, backlogged].map(|mut samples| {
        samples.sort();
        [50, 95]
            .map(|rank| samples[(samples.len() * rank).div_ceil(100) - 1].as_secs_f64() * 1000.0)
    });
    let report = json!({
        "tasks": tasks,
        "quiet_p50_p95_ms": quiet.map(f64::round),
        "beside_p50_p95_ms": beside.map(f64::round),
        "beside_a_backlog_p50_p95_ms": backlogged.map(f64::round),
        "p95_beside_to_quiet": beside[1] / quiet[1],
        "is_within_3": beside[1] <= 3.0 * quiet[1],
    });
    println!("{report}");
    Ok(())
}

/// Has another tenant run more tasks than the host can start, until `work` is done.
fn beside_a_backlog(daemon: &Instance, work: impl FnOnce()) {
    let (busy, is_done) = (neighbour::tenant(daemon, "busy", json!({})), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..BUSY_CLIENTS {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    run_task(&busy, "busy");
                }
            });
        }
        work();
        is_done.store(true, Ordering::Relaxed);
    });
    daemon.await_quiet();
}
