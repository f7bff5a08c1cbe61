//! Quotas, the queue and its fairness.

use hotcell_e2e::{Directory, Instance, Run, noise, text};
use serde_json::json;

#[test]
fn a_flood_delays_another_tenant_by_one_turn_at_most() {
    let instance =
        Instance::start_small("flood", 1, "[host]\nsandboxes = 1\n[quotas]\nqueued = 200");
    let (flooder, patient) = (instance.tenant("flooder", "run"), instance.tenant("patient", "run"));
    let first = flooder.submit("echo ready; cat");
    flooder.events(&format!("tasks/{first}/events")).until("ready\n");
    let flood: Vec<_> = (0..200).map(|_| flooder.submit("true")).collect();
    flooder.post("tasks", json!({ "command": { "argv": ["true"] } })).problem(
        429,
        "busy",
        "200 places",
    );
    let late = patient.submit("echo ready; cat");
    let metrics = instance.api().get("/metrics").text();
    assert!(metrics.contains("hotcell_tenant_queued{tenant=\"flooder\"} 200\n"), "{metrics}");

    flooder.send("POST", &format!("tasks/{first}/stdin?end=true"), "").ok();
    patient.events(&format!("tasks/{late}/events")).until("ready\n");
    let queued = flooder.get("tasks?state=queued&limit=1000").ok();
    assert_eq!(queued["tasks"].as_array().unwrap().len(), 200);

    // The flood goes on in its own order.
    patient.send("POST", &format!("tasks/{late}/stdin?end=true"), "").ok();
    let finished = [0, 1].map(|index| text(&flooder.finished(&flood[index])["finished_at"]));
    assert!(finished.is_sorted());
    instance.hotcell(&["tenant", "delete", "flooder"]).ok();
    assert_eq!(instance.status()["active_tasks"], 0);
}

#[test]
fn each_quota_refuses_and_names_itself() {
    let instance = Instance::start_small(
        "quotas",
        1,
        "[host]\nmemory = '600 MiB'\n[sandboxes]\nqueue_timeout = '1s'",
    );
    let (api, neighbour) = (instance.tenant("small", "admin"), instance.tenant("neighbour", "run"));
    let set = |options: &[&str]| {
        instance.hotcell(&[&["tenant", "set", "small", "--defaults"], options].concat()).ok();
        instance.allow_the_profile("small");
    };
    let sandbox = api.sandbox();
    for (option, limit, named) in [
        ("--sandboxes", "1", "1 sandboxes"),
        ("--vcpus", "1", "1 vcpus"),
        ("--memory", "300MiB", "memory"),
    ] {
        set(&[option, limit]);
        api.post("sandboxes", json!({})).problem(429, "quota_exceeded", named);
    }
    // A task waits for its tenant's room, and keeps nobody else waiting.
    let waiting = api.submit("true");
    let neighbours = neighbour.sandbox();
    assert_eq!(api.get(&format!("tasks/{waiting}")).ok()["state"], "queued");
    neighbour.post("sandboxes", json!({})).problem(429, "busy", "no room");
    for (api, sandbox) in [(&neighbour, neighbours), (&api, sandbox)] {
        api.send("DELETE", &sandbox, "").ok();
    }
    assert_eq!(api.finished(&waiting)["outcome"], "exited");
    set(&["--memory", "100MiB"]);
    api.post("tasks", json!({ "command": { "argv": ["true"] } })).problem(
        422,
        "limit_exceeded",
        "memory",
    );

    set(&["--stored", "1MiB"]);
    let repository = Directory::empty();
    repository.write("data", noise(1, 6 << 20));
    let run = |repository: &Directory, script| {
        instance.script(repository, &[], script).env("HOTCELL_KEY", api.key.as_ref().unwrap()).run()
    };
    run(&repository, "true").refuses(&["quota of 1.0 MiB"]);
    // A result is never dropped for the quota, but new work waits until it is deleted.
    let large = run(&Directory::empty(), "head -c 2000000 /dev/urandom > large").ok().task();
    run(&Directory::empty(), "true").refuses(&["quota of 1.0 MiB"]);
    api.send("DELETE", &format!("tasks/{large}"), "").ok();
    run(&Directory::empty(), "true").ok();

    set(&["--requests-per-second", "1"]);
    let refused =
        std::iter::repeat_with(|| api.get("health")).take(100).find(|answer| answer.status != 204);
    refused.unwrap().problem(429, "rate_limited", "1 requests a second");
    neighbour.get("health").ok();
    run(&Directory::empty(), "true").ok();

    instance.kill_daemon();
    instance.hotcell(&["up"]).ok();
    assert_eq!(instance.api().get("tenants/small").ok()["quota"]["requests_per_second"], 1);
}
