//! The dashboard in Chromium, and the routes that it stands on. Containers serve as well as microVMs.

use std::process::Command;

use hotcell_e2e::{Api, Directory, Run, text};
use serde_json::{Value, json};

use crate::on_containers;

fn finish(api: &Api, script: &str) -> Value {
    let request = json!({
        "command": { "argv": ["sh", "-c", script] },
        "sandbox": { "profile": "container", "trust": "internal" },
    });
    api.finished(&text(&api.post("tasks", request).ok()["task"]))
}

pub fn script(name: &str, url: &str, key: &str) -> Command {
    let mut python = Command::new("python3");
    python.arg(format!("{}/tests/clients/dashboard/{name}.py", env!("CARGO_MANIFEST_DIR")));
    python
        .env("HOTCELL_URL", url)
        .env("HOTCELL_KEY", key)
        .env("NO_PROXY", "*")
        .env("PYTHONDONTWRITEBYTECODE", "1");
    python
}

/// Runs a script against a daemon of its own.
fn browse(name: &str) {
    let (instance, url) = on_containers(&format!("dashboard-{name}"), &["container"]);
    let operator = json!({ "scope": "admin", "trust": "internal" });
    script(name, &url, &text(&instance.api().post("keys", operator).ok()["key"])).run().ok();
    // The log would blank a key, and leave this in its place.
    assert!(!instance.log().contains("[key]") && !instance.log().contains("ERROR"));
}

#[test]
fn an_operator_can_follow_tasks_in_chromium() {
    browse("tasks");
}

#[test]
fn an_operator_can_steer_sandboxes_and_see_services_and_builds_in_chromium() {
    browse("sandboxes");
}

#[test]
fn only_its_files_need_no_key_and_it_gets_what_the_cli_gets() {
    let (instance, _) = on_containers("dashboard-routes", &["container"]);
    let (api, stranger) = (instance.api(), instance.api().with_key("e2b_0123"));
    let shell = stranger.get("/dashboard/");
    let policy = shell.headers["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none';") && policy.contains("frame-ancestors 'none'"));
    assert!(!policy.contains("unsafe") && shell.text().contains("Sign in"));
    for (method, route) in [("POST", "/dashboard/"), ("GET", "/dashboard/x.js"), ("GET", "latency")]
    {
        stranger.send(method, route, "").problem(401, "unauthenticated", "key");
    }

    let long = finish(&api, "seq 200000 > Numbers; seq 20000; ln -s /etc link");
    let failed = finish(&api, "echo Größe; exit 3");
    let found = |query: &str| {
        let page = api.get(&format!("tasks?{query}")).ok();
        page["tasks"].as_array().unwrap().iter().map(|it| text(&it["task"])).collect::<Vec<_>>()
    };
    let ids = [&failed, &long].map(|task| text(&task["task"]));
    for (query, expected) in [
        ("search=container+BASE&finished=true", &ids[..]),
        ("search=GRÖßE", &ids[..1]),
        ("succeeded=false", &ids[..1]),
        ("search=numbers&succeeded=true", &ids[1..]),
        (&format!("search={}", &ids[1][3..]), &ids[1..]),
        ("search=numbers+echo", &[]),
        ("search=%25", &[]),
        ("finished=false", &[]),
    ] {
        assert_eq!(found(query), expected, "{query}");
    }
    api.get(&format!("tasks?search={}", "x".repeat(201))).problem(400, "invalid_request", "200");

    let latency = api.get("latency").ok();
    let mut totals = [&long, &failed].map(|task| task["timings_ms"]["total"].as_f64().unwrap());
    totals.sort_by(f64::total_cmp);
    assert_eq!(
        latency["whole"]["timings_ms"]["total"],
        json!({ "p50": totals[0], "p95": totals[1], "p99": totals[1] })
    );
    api.get("latency?window_ms=0").problem(400, "invalid_request", "a minute");

    let files = Directory::empty();
    let told =
        instance.hotcell(&["report", &ids[1], "-o", &files.at("page"), "--json"]).ok().json();
    assert_eq!(told["findings"][0], "Made a symlink that leaves the tree");
    let report = api.get(&format!("tasks/{}/report", ids[1]));
    assert!(report.text() == files.read("page"), "the two reports differ");
    assert_eq!(report.text().matches("This is only the start").count(), 1);
    assert!(report.text().contains("holds for this ledger"));
    assert!(report.headers["content-security-policy"].to_str().unwrap().starts_with("sandbox;"));
}
