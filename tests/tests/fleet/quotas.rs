//! Quotas and fairness across hosts.

use hotcell_e2e::fleet::{CONTAINER, Fleet, SHORT_TIMEOUT, container, script, started};
use hotcell_e2e::{Api, Directory, eventually, text};
use serde_json::{Value, json};

use crate::only;

fn submit(api: &Api, work: &str) -> String {
    text(&api.post("tasks", script(work)).ok()["task"])
}

#[test]
fn a_tenant_gets_its_quota_once_however_many_hosts_it_asks() {
    let fleet = Fleet::start("quotas", 3, SHORT_TIMEOUT);
    let apis = fleet.tenant("small", json!({ "overrides": { "sandboxes": 2, "queued": 3 } }));
    let answers: Vec<_> = std::thread::scope(|scope| {
        let create = |api: &Api| api.post("sandboxes", json!({ "sandbox": container() }));
        let asking: Vec<_> =
            apis.iter().cycle().take(9).map(|api| scope.spawn(move || create(api))).collect();
        asking.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let (made, refused): (Vec<_>, Vec<_>) =
        answers.into_iter().partition(|answer| answer.status < 300);
    assert_eq!(made.len(), 2);
    refused.iter().for_each(|answer| answer.problem(429, "quota_exceeded", "2 sandboxes"));

    let queued: Vec<_> =
        apis.iter().map(|api| submit(api, "date +%s%N; sleep 0.3; date +%s%N")).collect();
    apis[0].post("tasks", script("true")).problem(429, "busy", "3 places");
    for api in &apis {
        eventually("each host counts all", || {
            let usage = api.get("tenants/small").ok()["usage"].take();
            (usage["sandboxes"] == 2 && usage["queued"] == 3).then_some(())
        });
    }
    // With room for one, they run one after another.
    apis[2].send("DELETE", &format!("sandboxes/{}", text(&made[0].json()["sandbox"])), "").ok();
    let span = |id: &String| {
        assert_eq!(apis[0].finished(id)["exit_code"], 0);
        apis[1]
            .get(&format!("tasks/{id}/logs/stdout"))
            .text()
            .lines()
            .map(|it| it.parse().unwrap())
            .collect()
    };
    let mut spans: Vec<Vec<u128>> = queued.iter().map(span).collect();
    spans.sort();
    assert!(spans.concat().is_sorted(), "{spans:?}");

    let stored = apis[0].get("tenants/small").ok()["usage"]["stored_bytes"].as_u64().unwrap();
    let limit = json!({ "overrides": { "stored_bytes": stored + 200_000 } });
    fleet.hosts[1].api().send("PUT", "tenants/small", limit.to_string()).ok();
    apis[0].finished(&submit(&apis[0], "head -c 300000 /dev/urandom > file"));
    for api in &apis {
        eventually("each host counts the bytes", || {
            (api.post("tasks", script("true")).status == 429).then_some(())
        });
    }
}

#[test]
fn hosts_share_the_load_and_a_flood_delays_no_other_tenant() {
    let fleet = Fleet::start("fairness", 3, &format!("{SHORT_TIMEOUT}[host]\nsandboxes = 1"));
    let [flooder, modest] = ["flooder", "modest"].map(|name| fleet.tenant(name, json!({})));
    let blockers: Vec<_> = (0..3).map(|_| submit(&flooder[0], "sleep 600")).collect();
    let mut hosts: Vec<_> =
        blockers.iter().map(|id| fleet.index_of(&started(&flooder[0], id))).collect();
    hosts.sort();
    assert_eq!(hosts, [0, 1, 2]);

    let flood: Vec<_> = (0..12).map(|_| submit(&flooder[0], "true")).collect();
    let few: Vec<_> = (0..2).map(|_| submit(&modest[1], "true")).collect();
    // One host frees its room, so the order in which they end is the order of their turns.
    flooder[2].post(&format!("tasks/{}/cancel", blockers[0]), json!({})).ok();
    let tasks = flood
        .iter()
        .map(|id| flooder[1].finished(id))
        .chain(few.iter().map(|id| modest[2].finished(id)));
    let mut tasks: Vec<Value> = tasks.collect();
    tasks.sort_by_key(|task| text(&task["finished_at"]));
    let turns: Vec<_> = tasks.iter().map(|task| few.contains(&text(&task["task"]))).collect();
    assert_eq!(turns[..4], [true, false, true, false]);
}

#[test]
fn a_host_hands_a_task_back_once_if_it_lacks_the_repository() {
    let fleet = Fleet::start("hand-back", 2, "[host]\nsandboxes = 1");
    let front = &fleet.hosts[0];
    // The front has every repository and is open, but has no room.
    only(&fleet, 0);
    started(&front.api(), &submit(&front.api(), "sleep 600"));
    fleet.hosts[1].hotcell(&["host", "drain", "--undo"]).ok();
    let redeliveries = || {
        let list = fleet.nats.request("$JS.API.CONSUMER.LIST.hotcell-tasks", "").unwrap();
        let count = |name| list["consumers"][0]["delivered"][name].as_u64().unwrap();
        count("consumer_seq") - count("stream_seq")
    };
    let run = |repository: &Directory| {
        front.sh(repository, &CONTAINER, "true").ok().says(&format!("on {}", fleet.name_of(1)))
    };
    let mut repositories = (0..).map(|n| Directory::committed(&[("file", &format!("{n}"))]));
    run(&repositories.next().unwrap());
    let handed_back = |repository: &Directory| {
        let before = redeliveries();
        run(repository);
        redeliveries() - before
    };
    // A task that has already waited is taken at once, so a busy machine needs several tries.
    let (repository, times) = eventually("a task is handed back", || {
        let repository = repositories.next()?;
        let times = handed_back(&repository);
        (times > 0).then_some((repository, times))
    });
    assert_eq!((times, handed_back(&repository)), (1, 0));
}
