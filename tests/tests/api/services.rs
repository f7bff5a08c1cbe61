//! Services: their modes, deploys and limits.

use std::collections::HashSet;
use std::thread::scope;

use hotcell_e2e::service::{PROGRAM, Visitor, request};
use hotcell_e2e::{Answer, Api, Instance, Run, Running, eventually, profile, text};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::daemon;

#[track_caller]
fn await_counts(api: &Api, name: &str, running: u64, paused: u64) {
    eventually(&format!("{name} has {running} running and {paused} paused instances"), || {
        let service = api.get(&format!("services/{name}")).ok();
        (service["running_instances"] == running && service["paused_instances"] == paused)
            .then_some(())
    });
}

fn distinct(answers: &[Value], field: &str) -> HashSet<String> {
    answers.iter().map(|answer| text(&answer[field])).collect()
}

fn at_once(count: usize, visit: impl Fn(usize) -> Answer + Sync) -> Vec<Answer> {
    scope(|scope| {
        let visit = &visit;
        let visits = Vec::from_iter((0..count).map(|number| scope.spawn(move || visit(number))));
        visits.into_iter().map(|visit| visit.join().unwrap()).collect()
    })
}

#[test]
fn shared_instances_follow_the_requests_down_to_none_and_count_as_usage() {
    let api = daemon().tenant("sharing", "admin");
    let scaling = json!({ "concurrency": 2, "max_instances": 3, "idle_ms": 1000 });
    let visitor = Visitor::deploy(&api, "web", &request("v1", scaling));
    assert_eq!(visitor.host, "web--sharing.localhost");
    await_counts(&api, "web", 0, 0);
    assert_eq!(visitor.get("/").ok()["visit"], 1);

    let answers = visitor.answers_during(12, || {
        await_counts(&api, "web", 3, 0);
        assert_eq!(api.get("tenants/sharing").ok()["usage"]["sandboxes"], 3);
    });
    assert!((1..=3).contains(&distinct(&answers, "instance").len()));
    await_counts(&api, "web", 0, 0);
    let logs = api.get("services/web/logs").ok();
    assert!(logs["runs"].as_array().unwrap().len() >= 4, "{logs}");
    let rows = api.get("usage?by_label=hotcell.service").ok()["rows"].take();
    assert_eq!(rows[0]["labels"], json!({ "hotcell.service": "web" }));
    assert!(rows[0]["running_seconds"].as_f64().unwrap() > 1.0);

    Visitor::deploy(&api, "web", &request("v2", json!({ "min_instances": 2, "idle_ms": 1000 })));
    await_counts(&api, "web", 2, 0);
    let first = text(&api.get("sandboxes?ended=false").ok()["sandboxes"][0]["sandbox"]);
    api.send("DELETE", &format!("sandboxes/{first}"), "").ok();
    await_counts(&api, "web", 2, 0);
    api.send("DELETE", "services/web", "").ok();
    visitor.get("/").problem(401, "unauthenticated", "token");
    assert_eq!(api.get("sandboxes").ok()["sandboxes"], json!([]));
    daemon().hotcell(&["tenant", "delete", "sharing"]).ok();
}

#[test]
fn no_request_is_lost_in_a_deploy_a_failed_deploy_or_a_roll_back() {
    let api = daemon().tenant("deploying", "admin");
    let cli = |arguments: &[&str]| {
        let mut command = daemon().command(&[&["service"], arguments].concat());
        command.env("HOTCELL_KEY", api.key.as_ref().unwrap());
        command
    };
    let deploy = |options: &[&str], command: &[&str]| {
        let start = ["deploy", "web", "--json", "--template", "base", "--port", "8000"];
        cli(&[&start, options, &["--"], command].concat()).run()
    };
    let patient = ["--ready-timeout", "15m", "--queue-timeout", "15m"];
    let visitor =
        Visitor::of(&api, &deploy(&patient, &["python3", "-c", PROGRAM, "v1"]).ok().json());
    let version = || text(&visitor.get("/").ok()["version"]);
    let mut follower = Running::start(&mut cli(&["logs", "web", "--follow"]));
    assert_eq!(follower.line(), "starting v1");
    follower.signal(Signal::TERM);

    let answers = visitor.answers_during(4, || {
        let options = [&patient[..], &["-e", "MODE=fast"]].concat();
        let second = deploy(&options, &["python3", "-c", PROGRAM, "v2"]).ok().json();
        assert_eq!((&second["token"], version()), (&json!(visitor.token), "v2".into()));
        assert_eq!(visitor.get("/").ok()["env"]["MODE"], "fast");
        deploy(&[], &["sh", "-c", "echo no database; exit 3"]).refuses(&[
            "old one goes on",
            "exited with 3",
            "no database",
        ]);
        // Beside these visitors, an emulated guest needs many seconds to print a word.
        let limit = if profile::is_container() { "2s" } else { "45s" };
        deploy(&["--ready-timeout", limit], &["sh", "-c", "echo stuck; sleep 999"])
            .refuses(&[&format!("not ready within {limit}"), "stuck"]);
        assert_eq!(version(), "v2");
        cli(&["rollback", "web"]).run().ok().says("revision 3");
        assert_eq!(version(), "v1");
    });
    assert_eq!(distinct(&answers, "version"), HashSet::from(["v1".into(), "v2".into()]));
    assert!(answers.iter().all(|answer| answer["body"] == "once"));
    await_counts(&api, "web", 1, 0);
    let shown = cli(&["show", "web"]).run().ok().out();
    assert!(shown.contains("3 (as 1)") && !shown.contains(&visitor.token), "{shown}");
    assert!(cli(&["list"]).run().ok().out().contains("web--deploying.localhost"));
    assert!(cli(&["logs", "web"]).run().ok().says("served /?sleep").out().contains("starting v2"));
    cli(&["rollback", "web", "9"]).run().refuses(&["no revision", "service show web"]);
    cli(&["rm", "web"]).run().ok();
    cli(&["show", "web"]).run().refuses(&["no service \"web\""]);
    daemon().hotcell(&["tenant", "delete", "deploying"]).ok();
}

#[test]
fn each_key_keeps_its_state_through_pauses_deploys_and_restarts() {
    let instance = Instance::start_small("keys", 0, "");
    let api = instance.tenant("keyed", "admin");
    let scaling = json!({ "mode": "key", "key_header": "X-User", "idle_ms": 1000, "max_keys": 2 });
    let mut with_variable = request("v1", scaling.clone());
    with_variable["env"] = json!({ "TOKEN": "kept-out-of-the-database" });
    let visitor = Visitor::deploy(&api, "notes", &with_variable);
    let shared = Visitor::deploy(&api, "shared", &request("v1", json!({ "min_instances": 1 })));
    visitor.get("/").problem(400, "invalid_request", "the header X-User once");

    let first = at_once(6, |number| visitor.get_as(["ada", "grace"][number % 2], "/?note=x"));
    assert_eq!(distinct(&Vec::from_iter(first.iter().map(Answer::ok)), "instance").len(), 2);
    assert_eq!(first[1].ok()["env"]["HOTCELL_SERVICE_KEY"], "grace");
    visitor.get_as("third", "/").problem(429, "quota_exceeded", "2 keys, which is its max_keys");
    await_counts(&api, "notes", 0, 2);
    assert_eq!(visitor.get_as("ada", "/?note=a").ok()["notes"], "xxxa");
    assert!(!api.get("sandboxes").text().contains("grace"));

    let before = shared.get("/").ok()["instance"].take();
    for (stop, keeps_guests) in [(&["down", "--keep-running"][..], true), (&["down"], false)] {
        instance.hotcell(stop).ok();
        instance.up();
        assert_eq!(shared.get("/").ok()["instance"] == before, keeps_guests);
        assert_eq!(visitor.get_as("grace", "/").ok()["notes"], "xxx");
    }
    let mut databases =
        instance.files("data").into_iter().filter(|it| it.to_string_lossy().contains("records.db"));
    assert!(
        !databases
            .any(|it| String::from_utf8_lossy(&std::fs::read(it).unwrap()).contains("kept-out"))
    );

    let mut second = request("v2", scaling);
    Visitor::deploy(&api, "notes", &second);
    let kept = visitor.get_as("ada", "/").ok();
    assert_eq!((&kept["version"], &kept["notes"]), (&json!("v1"), &json!("xxxa")));
    for scaling in [json!({}), json!({ "mode": "key", "key_cookie": "X-User" })] {
        let refused = api.send("PUT", "services/notes", request("v3", scaling).to_string());
        refused.problem(409, "conflict", "--replace-keys");
    }
    (second["replace_keys"], second["scaling"]["forget_after_ms"]) = (true.into(), 1000.into());
    Visitor::deploy(&api, "notes", &second);
    let fresh = visitor.get_as("ada", "/").ok();
    assert_eq!((&fresh["version"], &fresh["notes"]), (&json!("v2"), &json!("")));
    await_counts(&api, "notes", 0, 0);
}

#[test]
fn a_request_that_meets_an_idle_pause_is_answered() {
    let api = daemon().tenant("pausing", "admin");
    let scaling = json!({ "mode": "key", "key_cookie": "session", "idle_ms": 1000 });
    let visitor = Visitor::deploy(&api, "notes", &request("v1", scaling));
    // The waits step across the moment at which the pause begins.
    at_once(3, |user| {
        let post = || {
            Answer::to(
                visitor
                    .request("POST", "/?note=x")
                    .header("cookie", format!("a=b; session={user}")),
            )
            .unwrap()
        };
        for (step, notes) in (0..4).zip(1..) {
            assert_eq!(post().ok()["notes"], "x".repeat(notes));
            std::thread::sleep(std::time::Duration::from_millis(
                980 + 25 * (3 * step + user as u64),
            ));
        }
        post()
    });
    let twice = visitor.request("GET", "/").header("cookie", "session=0; session=1");
    Answer::to(twice).unwrap().problem(400, "invalid_request", "once");
    assert!(api.get("events").text().contains("sandbox.resumed"));
    daemon().hotcell(&["tenant", "delete", "pausing"]).ok();
}

#[test]
fn each_request_gets_a_fresh_instance_within_the_quota() {
    let api = daemon().tenant("fresh", "admin");
    daemon().hotcell(&["tenant", "set", "fresh", "--sandboxes", "2"]).ok();
    let visitor = Visitor::deploy(&api, "once", &request("v1", json!({ "mode": "request" })));
    let answers = Vec::from_iter(at_once(6, |_| visitor.get("/?note=x")).iter().map(Answer::ok));
    assert_eq!(distinct(&answers, "instance").len(), 6);
    assert_eq!(distinct(&answers, "notes"), HashSet::from(["x".into()]));
    Visitor::deploy(&api, "once", &request("v2", json!({ "mode": "request", "idle_ms": 1000 })));
    await_counts(&api, "once", 0, 0);
    let _taken = [api.sandbox(), api.sandbox()];
    visitor.get("/").problem(429, "quota_exceeded", "quota of 2");
    daemon().hotcell(&["tenant", "delete", "fresh"]).ok();
}

#[test]
fn a_deploy_waits_for_the_quota_of_an_instance_that_is_ending_and_for_no_other() {
    let api = daemon().tenant("redeploying", "admin");
    daemon().hotcell(&["tenant", "set", "redeploying", "--sandboxes", "2"]).ok();
    let kept = |version| request(version, json!({ "min_instances": 1 }));
    let mut slow_to_end = kept("v1");
    let ignore_sigterm = ["sh", "-c", r#"trap '' TERM; exec "$@""#, "sh"].map(Value::from);
    slow_to_end["command"].as_array_mut().unwrap().splice(..0, ignore_sigterm);
    Visitor::deploy(&api, "web", &slow_to_end);
    Visitor::deploy(&api, "web", &kept("v2"));
    assert_eq!(Visitor::deploy(&api, "web", &kept("v3")).get("/").ok()["version"], "v3");

    await_counts(&api, "web", 1, 0);
    let _taken = api.sandbox();
    api.send("PUT", "services/web", kept("v4").to_string()).problem(429, "quota_exceeded", "of 2");
    daemon().hotcell(&["tenant", "delete", "redeploying"]).ok();
}

#[test]
fn a_full_queue_a_slow_answer_and_a_crash_are_told_and_pass() {
    let api = daemon().tenant("crowded", "admin");
    let scaling = json!({ "concurrency": 1, "max_instances": 1, "max_waiting": 1, "response_timeout_ms": 4000 });
    let visitor = Visitor::deploy(&api, "web", &request("v1", scaling));
    let await_load = |field: &str| {
        eventually(field, || (api.get("services/web").ok()[field] == 1).then_some(()))
    };
    scope(|scope| {
        let slow = scope.spawn(|| visitor.get("/?sleep=999"));
        await_load("in_flight");
        let waiting = scope.spawn(|| visitor.get("/"));
        await_load("waiting");
        visitor.get("/").problem(
            503,
            "unavailable",
            "1 requests wait for the service, which is its max_waiting",
        );
        slow.join().unwrap().problem(504, "request_timeout", "response_timeout of 4s");
        waiting.join().unwrap().ok();
    });

    Answer::to(visitor.request("POST", "/?exit=3")).unwrap().problem(
        502,
        "port_closed",
        "service logs",
    );
    assert_eq!(visitor.get("/").ok()["visit"], 1);
    let health = api.get("sandboxes?ended=false").ok()["sandboxes"][0]["health"].take();
    assert_eq!(
        health,
        json!({ "state": "ready", "restarts": 1, "last_failure": "it has exited with 3" })
    );
    daemon().hotcell(&["tenant", "delete", "crowded"]).ok();
}

#[test]
fn a_client_that_stops_reading_does_not_hold_an_instance() {
    let instance = Instance::start_small("stalling", 0, "[server]\nrequest_timeout = '1s'");
    let api = instance.tenant("stalled", "admin");
    let scaling = json!({ "mode": "request", "max_instances": 1 });
    let visitor = Visitor::deploy(&api, "web", &request("v1", scaling));
    let unread = visitor.request("GET", "/?endless=1").send().unwrap();
    assert_eq!(visitor.get("/").ok()["visit"], 1);
    assert!(unread.bytes().is_err(), "a body that is cut must not look whole");
}

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let api = daemon().tenant("mistaken", "admin");
    let put = |name: &str, change: Value| {
        let mut request = request("v1", json!({}));
        request.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        api.send("PUT", &format!("services/{name}"), request.to_string())
    };
    for name in ["a--b", "web-", "xn", "Web"] {
        put(name, json!({})).problem(400, "invalid_request", "name");
    }
    put(&"a".repeat(60), json!({})).problem(422, "limit_exceeded", "shorter name");
    for (change, status, words) in [
        (json!({ "port": null }), 400, "--port"),
        (json!({ "command": null }), 400, "no start, ENTRYPOINT or CMD"),
        (json!({ "scaling": { "mode": "key" } }), 400, "one header or of one cookie"),
        (json!({ "scaling": { "mode": "key", "key_header": "a b" } }), 400, "one header"),
        (json!({ "scaling": { "min_instances": 9 } }), 422, "min_instances must be from 0 to 8"),
        (json!({ "scaling": { "concurrency": 0 } }), 422, "concurrency"),
        (json!({ "sandbox": { "caches": ["/cache"] } }), 400, "no caches"),
        (json!({ "sandbox": { "template": "none" } }), 404, "no template"),
        (json!({ "command": ["no-such-program"] }), 422, "command not found"),
    ] {
        let answer = put("web", change);
        assert!(answer.status == status && answer.text().contains(words), "{}", answer.text());
    }
    assert_eq!(api.get("services").ok()["services"], json!([]));
    assert_eq!(api.get("sandboxes").ok()["sandboxes"], json!([]));
    daemon().hotcell(&["tenant", "delete", "mistaken"]).ok();
}
