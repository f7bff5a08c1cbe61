//! Measures a fleet's latency, scaling and fault tolerance. It runs containers, without emulation.

use std::time::{Duration, Instant};

use hotcell_e2e::fleet::{CONTAINER, Fleet, churn, host, s3_counters, script};
use hotcell_e2e::{Api, Directory, Events, Instance, Run, text};
use serde_json::Value;

const WARM_RUNS: usize = 100;
/// How long idle traffic is measured. This is a whole number of heartbeat intervals.
const IDLE_PERIOD: Duration = Duration::from_secs(15);
const SLOTS_PER_HOST: usize = 4;
const SLEEP_SECONDS: usize = 3;
const SLEEP_ROUNDS: usize = 6;
const CHURN_TASKS: usize = 1000;

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let parts: [(&str, fn()); 3] =
        [("latency", latency), ("scale", scale), ("churn", fault_tolerance)];
    for (_, part) in
        parts.into_iter().filter(|it| wanted.is_empty() || wanted.iter().any(|name| name == it.0))
    {
        part();
    }
}

/// Compares a single host with a fleet. The samples alternate, so both see the same machine load.
fn latency() {
    let (fleet, single) = (Fleet::start("latency", 3, ""), host("latency-single", ""));
    single.hotcell(&["up", "--profiles", "container"]).ok();
    let repository = Directory::empty();
    (0..1000).for_each(|file| {
        repository.write(format!("src/{}/{file}.txt", file % 20), file.to_string())
    });
    let tree = [&single, &fleet.hosts[0]]
        .map(|host| host.hotcell(&["upload", "--repo", &repository.at("")]).ok().out());
    // This puts the repository on every host before the measurement.
    for host in fleet.hosts.iter().chain([&single]) {
        host.sh(&repository, &CONTAINER, "true").ok();
        let id = host.sandbox(&repository, &CONTAINER);
        host.hotcell(&["sandbox", "rm", &id]).ok();
    }
    let measure = |front: &dyn Fn(usize) -> usize| {
        let mut samples = [Vec::new(), Vec::new()];
        for run in 0..WARM_RUNS {
            let mut request = script(&format!("date +%N | tee src/{}/1.txt", run % 20));
            request["sandbox"]["base"] = tree[0].trim().into();
            for (samples, host) in samples.iter_mut().zip([&single, &fleet.hosts[front(run)]]) {
                std::thread::sleep(Duration::from_millis(200));
                samples.push(time(&host.api(), &request));
            }
        }
        let [alone, together] = samples.map(|mut samples| {
            samples.sort_by(f64::total_cmp);
            [samples[WARM_RUNS / 2], samples[WARM_RUNS * 95 / 100]]
        });
        println!("  p50 and p95: {alone:.1?} ms alone, {together:.1?} ms in a fleet of three");
        println!("  The fleet adds {:.1} ms to the p50 (goal: at most 25)", together[0] - alone[0]);
    };
    println!("A warm task, sent to each host in turn");
    measure(&|run| run % 3);

    println!("The same, sent to a drained host, so that it is queued and relayed");
    fleet.hosts[0].hotcell(&["host", "drain"]).ok();
    let (before, started) = (Traffic::of(&fleet), Instant::now());
    measure(&|_| 0);
    let (elapsed, after) = (started.elapsed(), Traffic::of(&fleet));
    std::thread::sleep(IDLE_PERIOD);
    let idle = Traffic::of(&fleet);
    for (index, title) in Traffic::TITLES.into_iter().enumerate() {
        let at_rest = (idle.0[index] - after.0[index]) / IDLE_PERIOD.as_secs_f64();
        let per_task =
            (after.0[index] - before.0[index] - at_rest * elapsed.as_secs_f64()) / WARM_RUNS as f64;
        println!("  {title}: {per_task:.1} for each task, {at_rest:.1} a second at rest");
    }
}

fn time(api: &Api, request: &Value) -> f64 {
    let started = Instant::now();
    let (_, task) = Events::of(api.request("POST", "tasks?attach=true").json(request)).finish();
    assert_eq!(task["exit_code"], 0, "{task}");
    started.elapsed().as_secs_f64() * 1000.0
}

/// Traffic counters, as the NATS and S3 servers report them.
struct Traffic([f64; 7]);

impl Traffic {
    const TITLES: [&str; 7] = [
        "NATS messages from hosts",
        "NATS bytes from hosts",
        "NATS messages to hosts",
        "NATS bytes to hosts",
        "NATS bytes stored, in one replica",
        "S3 writes",
        "S3 reads",
    ];

    fn of(fleet: &Fleet) -> Self {
        let servers =
            (0..3).map(|server| fleet.nats.monitor(server, "connz")["connections"].take());
        let hosts: Vec<Value> =
            servers.flat_map(|it| it.as_array().cloned().unwrap_or_default()).collect();
        let sum = |field: &str| hosts.iter().filter_map(|host| host[field].as_f64()).sum();
        let s3 = s3_counters();
        let requests = |kind: &str| s3["rgw"][kind].as_f64().unwrap_or(f64::NAN);
        let stored = fleet.nats.monitor(0, "jsz")["bytes"].as_f64().unwrap_or_default();
        let (writes, reads) = (requests("put"), requests("get"));
        Self([
            sum("in_msgs"),
            sum("in_bytes"),
            sum("out_msgs"),
            sum("out_bytes"),
            stored,
            writes,
            reads,
        ])
    }
}

fn scale() {
    let rates = [1, 3].map(|hosts| {
        let config = Instance::small_config(
            SLOTS_PER_HOST as u32,
            &format!("[host]\nsandboxes = {SLOTS_PER_HOST}"),
        );
        let mut fleet = Fleet::new(&format!("scale{hosts}"), 3);
        for index in 0..hosts {
            let host = Instance::new(&format!("scale{hosts}-{index}"), &config);
            fleet.up(&host).run().ok();
            fleet.hosts.push(host);
        }
        let (api, started, tasks) =
            (fleet.hosts[0].api(), Instant::now(), 3 * SLOTS_PER_HOST * SLEEP_ROUNDS);
        let submit =
            |_| text(&api.post("tasks", script(&format!("sleep {SLEEP_SECONDS}"))).ok()["task"]);
        for id in (0..tasks).map(submit).collect::<Vec<_>>() {
            assert_eq!(api.finished(&id)["exit_code"], 0);
        }
        tasks as f64 / started.elapsed().as_secs_f64()
    });
    println!(
        "Tasks that sleep {SLEEP_SECONDS} s, {SLOTS_PER_HOST} at once on a host: {rates:.2?} a second on one and on three"
    );
    println!("  Three finish {:.2} times as many (goal: at least 2.7)", rates[1] / rates[0]);
}

fn fault_tolerance() {
    let (mut fleet, started) = (Fleet::start("churn", 3, "[host]\nsandboxes = 4"), Instant::now());
    let again = churn(&mut fleet, CHURN_TASKS);
    println!(
        "{CHURN_TASKS} tasks, with a host and the leading NATS server killed midway, in {:.0?}",
        started.elapsed()
    );
    println!("  None is lost and none recorded twice; {again} were started again");
}
