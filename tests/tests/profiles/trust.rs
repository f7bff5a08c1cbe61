//! A key can affect no work above its trust, and variables stay off the disk.

use std::process::Command;

use hotcell_e2e::neighbour::{self, container};
use hotcell_e2e::{Answer, Api, Directory, Instance, Run, digest, routes, text};
use serde_json::{Value, json};

fn start(name: &str) -> Instance {
    Instance::start(name, &neighbour::config("[tasks]\nstored_output = '1 MiB'").0)
}

fn submit(api: &Api, script: &str) -> String {
    let command = json!({ "argv": ["sh", "-c", script], "stdin": true });
    text(&api.post("tasks", json!({ "command": command, "sandbox": container() })).ok()["task"])
}

#[test]
fn no_route_lets_a_key_affect_work_above_its_trust() {
    let daemon = start("trust");
    // Its administrators are operators, so the routes of the whole host are tried too.
    let inside = neighbour::tenant(&daemon, "default", json!({}));
    let key_id = text(&inside.get("keys").ok()["keys"][0]["id"]);
    let outside = daemon.tenant("default", "admin");
    let flood = "read go; head -c 30000000 /dev/zero";
    let task = submit(&inside, flood);
    let sandbox =
        text(&inside.post("sandboxes", json!({ "sandbox": container() })).ok()["sandbox"]);
    let command = inside.start(&format!("sandboxes/{sandbox}"), flood);
    inside.post("volumes", json!({ "name": "trusted", "trust": "internal" })).ok();
    let mut service = hotcell_e2e::service::request("v1", json!({}));
    service["sandbox"] = container();
    inside.send("PUT", "services/trusted", service.to_string()).ok();
    let mut names = routes::absent_names();
    names.extend([
        ("service", "trusted".into()),
        ("task", task.clone()),
        ("sandbox", sandbox.clone()),
        ("command", command.rsplit('/').next().unwrap().into()),
        ("key", key_id),
        ("tenant", "default".into()),
        ("volume", "trusted".into()),
        ("trust", "internal".into()),
    ]);

    let mut all = routes::own(&inside);
    all.extend(routes::of_e2b(&inside));
    let mut refused = 0;
    for route in all {
        let name = route.name();
        if route.operation["x-trust"] == "any" {
            let is_harmless = route.path.starts_with("/v1/objects")
                || ["/v1/fsck", "/v1/imports/archive"].contains(&route.path.as_str());
            assert!(route.method == "get" || is_harmless, "{name} must need trust");
        } else if route.is_inside_a_sandbox() {
            // They take an access token, which only `connect` gives, and never a key.
            let request =
                outside.request(&route.method, &route.path).header("e2b-sandbox-id", &sandbox);
            let request = request.header("e2b-sandbox-port", "49983");
            let answer =
                Answer::to(request.header("x-access-token", outside.key.as_ref().unwrap()));
            assert_eq!(
                (answer.unwrap().status, &route.operation["x-trust"]),
                (401, &json!("work")),
                "{name}"
            );
        } else if route.path.starts_with("/v1/") || route.operation["x-trust"] != "requested" {
            // What is left out names a snapshot, which only a microVM has: see `daemon/storage.rs`.
            let answer = route.call(&outside, &names);
            assert!(
                answer.status == 403 && answer.text().contains("may claim at most external"),
                "{name}: {} {}",
                answer.status,
                answer.text()
            );
            refused += 1;
        }
    }
    assert!(refused > 50, "{refused}");

    for (method, route) in
        [("PUT", "/volumecontent/trusted/file?path=a"), ("DELETE", "/volumes/trusted")]
    {
        let (api, key) = (daemon.api(), outside.key.as_ref().unwrap());
        let opened = Answer::to(api.request("GET", "/volumes/trusted").header("x-api-key", key))
            .unwrap()
            .ok();
        let request =
            api.request(method, route).header("x-api-key", key).bearer_auth(text(&opened["token"]));
        let answer = Answer::to(request).unwrap();
        assert!(answer.text().contains("may claim at most external"), "{route}: {}", answer.text());
    }

    let task = format!("tasks/{task}");
    outside.get(&format!("{task}/events?cancel_on_disconnect=true")).problem(
        403,
        "forbidden",
        "trust",
    );
    for work in [task, command] {
        let _never_read = outside.events(&format!("{work}/events"));
        inside.send("POST", &format!("{work}/stdin"), "go\n").ok();
        let result = inside.get(&format!("{work}?wait_ms=120000")).ok();
        assert_eq!(
            (&result["exit_code"], &result["stdout_bytes"]),
            (&json!(0), &json!(30_000_000))
        );
    }

    // Where no key is trusted more, there is nothing to protect.
    let alone = daemon.tenant("alone", "admin");
    alone.post("gc", json!({})).ok();
    daemon.api().post("keys", json!({ "tenant": "alone", "trust": "semi" })).ok();
    alone.post("gc", json!({})).problem(403, "forbidden", "--trust semi");
}

#[test]
fn variables_are_in_no_file_and_outlive_the_daemon() {
    let daemon = start("variables");
    neighbour::tenant(&daemon, "default", json!({}));
    let is_stored = |text: &str| {
        let mut grep = Command::new("grep");
        grep.args(["-rqsF", "-D", "skip", text])
            .arg(daemon.home.join("data"))
            .arg(daemon.home.join("daemon.log"));
        grep.run().status == 0
    };
    let (nothing, check) = (Directory::empty(), "test ${#V} = 16");
    let options = crate::under("container", &["-e", "V=hidden-value-one"]);
    let task = daemon.sh(&nothing, &options, check).ok().task();
    let sandbox = daemon.sandbox(&nothing, &options);
    daemon.exec(&sandbox, &["-d", "-e", "W=hidden-value-two"], "sleep 3000").run().ok();
    assert!(is_stored(check) && !is_stored("hidden-value"));

    daemon.hotcell(&["down", "--keep-running"]).ok();
    daemon.hotcell(&["up"]).ok();
    daemon.exec(&sandbox, &[], check).run().ok();
    daemon.hotcell(&["replay", &task]).ok();
    assert!(!is_stored("hidden-value"));
}

#[test]
fn deleting_a_task_takes_what_only_it_needs_and_looks_at_nothing_else() {
    let daemon = start("deletion");
    let api = neighbour::tenant(&daemon, "default", json!({}));
    let run = |script: &str| api.finished(&submit(&api, script));
    let doomed = run("mkdir d; echo shared > d/a; echo own > b; echo artifact > c");
    let kept = run("mkdir e; echo shared > e/a; echo artifact > /artifacts/c");
    // Only a whole collection would find this file.
    let orphan = daemon.home.join("data/tenants/default/store/large").join("0".repeat(64));
    std::fs::write(&orphan, "").unwrap();
    let delete =
        |task: &Value| api.send("DELETE", &format!("tasks/{}", text(&task["task"])), "").ok();
    let stored = || {
        ["own\n", "shared\n", "artifact\n"]
            .map(|it| api.get(&format!("blobs/{}", digest(it))).status)
    };

    delete(&doomed);
    assert_eq!(stored(), [404, 200, 200]);
    assert_eq!(api.post("fsck", json!({})).ok()["affected_tasks"], json!([]));
    delete(&kept);
    assert_eq!(stored(), [404; 3]);
    assert!(orphan.exists());
}
