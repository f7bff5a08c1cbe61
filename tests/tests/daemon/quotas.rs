//! Quotas, the queue and its fairness.

use std::fs;

use hotcell_e2e::{Directory, Instance, Run, eventually, noise, text};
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
        instance.hotcell(&[&["tenant", "set", "small", "--defaults"], options].concat()).ok()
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

#[test]
fn the_pool_follows_demand_and_drives_have_their_rate_limits() {
    let config = "[host]\npool_idle = '20s'\n[drives]\nbytes_per_second = '100 MiB'\noperations_per_second = 5000";
    let instance = Instance::start(
        "demand",
        &Instance::small_config(1, config).replace("max_pool = 1", "max_pool = 3"),
    );
    let api = instance.api();
    let target = || instance.status()["pool"]["target"].as_u64().unwrap();
    assert_eq!(target(), 1);
    let sandboxes = std::thread::scope(|scope| {
        let creations = [(); 5].map(|()| scope.spawn(|| api.sandbox()));
        // Not afterwards: on a slow host it may have shrunk again by then.
        eventually("the pool has grown", || (target() == 3).then_some(()));
        creations.map(|creation| creation.join().unwrap())
    });

    // Firecracker's own word, after the drives were swapped in.
    let is_serving = |vm: &hotcell_e2e::Vm| {
        fs::read_to_string(vm.cgroup().join("cpu.weight")).is_ok_and(|weight| weight == "100\n")
    };
    let vm = instance.vms().into_iter().find(is_serving).unwrap();
    let directory = fs::File::open(vm.jail.join("root")).unwrap();
    let socket = format!("/proc/self/fd/{}/api.sock", std::os::fd::AsRawFd::as_raw_fd(&directory));
    let machine = hotcell_e2e::Api::new(socket.as_ref()).get("/vm/config").ok();
    for drive in machine["drives"].as_array().unwrap() {
        let per_second = |bucket: &str| {
            let bucket = &drive["rate_limiter"][bucket];
            bucket["size"].as_u64().unwrap() * 1000 / bucket["refill_time"].as_u64().unwrap()
        };
        assert_eq!([per_second("bandwidth"), per_second("ops")], [100 << 20, 5000], "{drive}");
    }

    sandboxes.iter().for_each(|sandbox| _ = api.send("DELETE", sandbox, "").ok());
    eventually("the pool has shrunk", || {
        (target() == 1 && instance.vms().len() == 1).then_some(())
    });
}
