//! Many tasks, with a host and a NATS server killed midway.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::Value;

use super::{Fleet, script};
use crate::{Answer, Api, Run, eventually, text};

const CLIENTS: usize = 12;

/// Runs the tasks, and fails if one is lost or has two results. Returns how many were restarted.
pub fn churn(fleet: &mut Fleet, tasks: usize) -> usize {
    let apis: Vec<_> = fleet.hosts.iter().map(|host| host.api()).collect();
    let (next, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let client = || {
        let numbers =
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|it| *it < tasks);
        let results =
            numbers.map(|number| run(&apis, number)).inspect(|_| _ = done.fetch_add(1, Relaxed));
        results.map(|task| (text(&task["task"]), task)).collect::<Vec<_>>()
    };
    let results: BTreeMap<_, _> = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(client)).collect();
        eventually("half of them are done", || (done.load(Relaxed) >= tasks / 2).then_some(()));
        assert!(fleet.hosts.iter().all(|host| !host.log().contains("is sent again")));
        // This task is slow enough to be still running when its host is killed.
        let slow = text(&apis[0].post("tasks", script("sleep 5")).ok()["task"]);
        let (victim, leader) =
            (fleet.index_of(&super::started(&apis[0], &slow)), fleet.nats.leader());
        fleet.hosts[victim].kill_daemon();
        fleet.nats.kill(leader);
        let results = clients.into_iter().flat_map(|client| client.join().unwrap());
        let mut results: BTreeMap<_, _> = results.collect();
        let slow = apis[(victim + 1) % apis.len()].finished(&slow);
        assert_eq!(
            (&slow["exit_code"], slow["attempt"].as_u64() > Some(1)),
            (&0.into(), true),
            "{slow}"
        );
        results.insert(text(&slow["task"]), slow);
        // The killed host returns with its guests' stale results, which must be ignored.
        fleet.up(&fleet.hosts[victim]).run().ok();
        results
    });
    assert_eq!(results.len(), tasks + 1);

    let essence = |task: &Value| {
        ["host", "attempt", "result", "finished_at"].map(|field| task[field].clone())
    };
    let mut recorded = BTreeSet::new();
    for host in &fleet.hosts {
        let listed = host.hotcell(&["tasks", "--json", "--limit", "1000000"]).ok().json();
        let listed =
            listed.as_array().unwrap().iter().map(|task| (text(&task["task"]), essence(task)));
        let told = results.iter().map(|(id, task)| (id.clone(), essence(task)));
        assert_eq!(BTreeMap::from_iter(listed), BTreeMap::from_iter(told));
        for line in host.log().lines().filter(|line| line.contains("task finished")) {
            let id = text(&serde_json::from_str::<Value>(line).unwrap()["task"]);
            assert!(recorded.insert(id), "it was recorded twice: {line}");
        }
    }
    results.values().filter(|task| task["attempt"] != 1).count()
}

/// Runs one task like a client behind a load balancer: it retries on the next host, with the same
/// idempotency key.
fn run(apis: &[Api], number: usize) -> Value {
    let mut hosts = apis.iter().cycle().skip(number);
    let mut insist = |request: &dyn Fn(&Api) -> reqwest::blocking::RequestBuilder| {
        eventually("a host answers", || {
            let answer =
                Answer::to(request(hosts.next()?)).ok().filter(|answer| answer.status != 503)?;
            Some(answer.ok())
        })
    };
    let request = script(&format!("echo {number} | tee number"));
    let task = insist(&|api| {
        api.request("POST", "tasks").header("idempotency-key", number).json(&request)
    });
    let route = format!("tasks/{}?wait_ms=300000", text(&task["task"]));
    let task = insist(&|api| api.request("GET", &route));
    let digest = crate::digest(format!("{number}\n"));
    assert!(task["exit_code"] == 0 && task["changes"].to_string().contains(&digest), "{task}");
    task
}
