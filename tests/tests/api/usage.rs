//! What work has used.

use std::process::Command;
use std::time::Instant;

use hotcell_e2e::{Directory, Instance, Run, profile, text};
use serde_json::{Value, json};

/// Spins until the guest's own clock has counted a second of CPU time.
const SPIN: &str = "perl -e '1 while (times)[0] + (times)[1] < 1'";

/// The least that the host counts for it. A VM's clock also runs while the VM waits for a core.
fn spun() -> f64 {
    if profile::is_container() { 0.9 } else { 0.05 }
}

fn number(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap_or_else(|| panic!("no {field} in {row}"))
}

#[test]
fn it_counts_once_and_outlasts_restarts_deletion_gc_and_its_tenant() {
    let (daemon, empty) = (crate::start("usage", ""), Directory::empty());
    let usage =
        |options: &[&str]| daemon.hotcell(&[&["usage", "--json"], options].concat()).ok().json();
    let script = format!(
        "{SPIN}; curl -s web.test/zeros/1000000 -o /dev/null; printf 12345 > file; printf 678"
    );
    let task = daemon.result(&empty, &["--label", "team=a", "--allow", "web.test"], &script, 0);
    let used = &task["usage"];
    assert!(
        (spun()..=number(used, "running_seconds") * 2.0).contains(&number(used, "cpu_seconds")),
        "{used}"
    );
    assert!(
        (1e6..1.001e6).contains(&number(used, "received_bytes"))
            && (50.0..200.0).contains(&number(used, "sent_bytes")),
        "{used}"
    );
    assert_eq!((&used["stored_bytes"], &task["vcpus"]), (&json!(8), &json!(1)));
    assert_eq!(daemon.hotcell(&["tasks", "--json", "--label", "team=b"]).ok().json(), json!([]));

    let started = Instant::now();
    let id = daemon.sandbox(&empty, &["--label", "team=a"]);
    let sandbox =
        |step: &str| daemon.hotcell(&["sandbox", step, &id, "--json"]).ok().json()["usage"].take();
    daemon.exec(&id, &[], SPIN).run().ok();
    assert!(number(&usage(&["--by-work"])[0], "cpu_seconds") > spun());
    daemon.kill_daemon();
    crate::INTERNET.up(&daemon);
    daemon.hotcell(&["sandbox", "label", &id, "team=b"]).ok();
    let paused = sandbox("pause");
    daemon.hotcell(&["down"]).ok();
    std::thread::sleep(std::time::Duration::from_secs(1));
    crate::INTERNET.up(&daemon);
    let resumed = sandbox("resume");
    assert!(
        number(&resumed, "paused_seconds") >= 1.0
            && number(&resumed, "stored_byte_seconds") >= number(&resumed, "stored_bytes")
    );
    assert_eq!(
        resumed["running_seconds"].as_f64().map(f64::round),
        paused["running_seconds"].as_f64().map(f64::round)
    );
    daemon.exec(&id, &[], SPIN).run().ok();
    let ended = sandbox("stop");
    assert!(
        number(&ended, "cpu_seconds") > 2.0 * spun() && number(&ended, "stored_bytes") > 0.0,
        "{ended}"
    );
    assert!(
        number(&ended, "running_seconds") + number(&ended, "paused_seconds")
            < started.elapsed().as_secs_f64()
    );

    let before = usage(&["--by-label", "team"]);
    let counts = |row: &Value| json!([row["labels"]["team"], row["tasks"], row["sandboxes"]]);
    assert_eq!(
        Value::from_iter(before.as_array().unwrap().iter().map(counts)),
        json!([["a", 1, 1], ["b", 0, 1]])
    );
    for field in
        ["running_seconds", "paused_seconds", "cpu_seconds", "received_bytes", "stored_bytes"]
    {
        let sum = number(&before[0], field) + number(&before[1], field);
        assert!((sum - number(used, field) - number(&ended, field)).abs() < 1e-3, "{field}");
    }
    daemon.hotcell(&["delete", &text(&task["task"])]).ok();
    daemon.hotcell(&["gc", "--max-age", "0s"]).ok();
    assert_eq!(usage(&["--by-label", "team"]), before);
    assert_eq!(usage(&["--to", "2020-01"]), json!([]));
    assert_eq!(usage(&["--label", "team=b"])[0]["paused_seconds"], before[1]["paused_seconds"]);
    daemon.hotcell(&["usage", "--from", "yesterday"]).refuses(&["from", "2030-01-31"]);

    let leaver = daemon.tenant("leaver", "run");
    leaver.finished(&leaver.submit("true"));
    daemon.hotcell(&["tenant", "delete", "leaver"]).ok();
    assert_eq!(usage(&["--tenant", "leaver"])[0]["tasks"], 1);
    assert_eq!(daemon.tenant("leaver", "run").get("usage").ok()["rows"], json!([]));
}

#[test]
fn a_label_stays_text_in_csv() {
    let (api, scratch) = (crate::daemon().tenant("spreadsheet", "run"), Directory::empty());
    let values = ["=1+1", "@x", "a,\"b\"\nc", "größe"];
    for value in values {
        let task = json!({ "command": { "argv": ["true"] }, "labels": { "name": value } });
        api.finished(&text(&api.post("tasks", task).ok()["task"]));
    }
    scratch.write("csv", api.get("usage?by_label=name&format=csv").body);
    let read = "import csv, json, sys; print(json.dumps(list(csv.DictReader(open(sys.argv[1], newline='', encoding='utf-8')))))";
    let rows = Command::new("python3").args(["-c", read, &scratch.at("csv")]).run().ok().json();
    let cells = rows.as_array().unwrap().iter().map(|row| json!([row["label:name"], row["tasks"]]));
    assert_eq!(
        Value::from_iter(cells),
        json!([["'=1+1", "1"], ["'@x", "1"], [values[2], "1"], [values[3], "1"]])
    );
    let task = json!({ "command": { "argv": ["true"] }, "labels": { "a=b": "" } });
    api.post("tasks", task).problem(400, "invalid_request", "labels");
}

#[test]
fn usage_and_events_go_with_age() {
    let ages = "[gc]\ninterval = '1s'\nusage_max_age = '4s'\nevents_max_age = '4s'";
    let daemon = Instance::start_small("aging", 1, ages);
    let (api, kept) =
        (daemon.api(), |route: &str, field: &str| daemon.api().get(route).ok()[field] != json!([]));
    let task = api.submit("true");
    api.finished(&task);
    assert!(kept("usage", "rows") && kept("events", "events"));
    hotcell_e2e::eventually("they go", || {
        (!kept("usage", "rows") && !kept("events", "events")).then_some(())
    });
    api.finished(&task);
}
