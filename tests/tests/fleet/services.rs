//! Services, through any host.

use std::collections::HashSet;
use std::process::Command;

use hotcell_e2e::fleet::{Fleet, SHORT_TIMEOUT, container};
use hotcell_e2e::service::{Visitor, request};
use hotcell_e2e::{Run, eventually, text};
use serde_json::{Value, json};

use crate::only;

fn in_container(version: &str, scaling: Value) -> Value {
    let mut request = request(version, scaling);
    request["sandbox"] = container();
    request
}

#[test]
fn every_host_reaches_the_same_instances_also_after_a_drain_and_a_loss() {
    let fleet = Fleet::start("services", 2, SHORT_TIMEOUT);
    let apis = fleet.tenant("acme", json!({}));
    let deploy = |name, request| {
        let visitor = Visitor::deploy(&apis[0], name, &request);
        [visitor.through(&apis[1]), visitor]
    };
    let shared = deploy("web", in_container("v1", json!({ "max_instances": 1 })));
    let seen = shared.each_ref().map(|visitor| visitor.get("/").ok());
    assert_eq!(
        (&seen[0]["instance"], &seen[0]["headers"]["forwarded"]),
        (&seen[1]["instance"], &seen[1]["headers"]["forwarded"])
    );
    for (host, api) in fleet.hosts.iter().zip(&apis) {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--fail", "--http2-prior-knowledge", "--unix-socket"])
            .arg(host.home.join("run/api.sock"));
        let url = format!("http://{}/?hotcell_token={}", shared[0].host, shared[0].token);
        assert_eq!(curl.arg(url).run().ok().json()["instance"], seen[0]["instance"]);
        let logs = api.get("services/web/logs").ok();
        assert!(
            logs["runs"].as_array().unwrap().iter().any(|run| run["stderr_bytes"] != 0),
            "{logs}"
        );
    }
    let answers = shared[0].answers_during(2, || {
        Visitor::deploy(&apis[1], "web", &in_container("v2", json!({ "max_instances": 1 })));
        assert!(shared.iter().all(|visitor| visitor.get("/").ok()["version"] == "v2"));
    });
    assert!(!answers.is_empty());

    let keyed = deploy(
        "notes",
        in_container("v1", json!({ "mode": "key", "key_header": "x-user", "idle_ms": 1000 })),
    );
    only(&fleet, 0);
    let instances =
        keyed.each_ref().map(|visitor| text(&visitor.get_as("ada", "/?note=x").ok()["notes"]));
    assert_eq!(HashSet::from(instances), HashSet::from(["x".into(), "xx".into()]));
    only(&fleet, 1);
    eventually("its host gives the paused instance up", || {
        apis[0].get("sandboxes?state=paused").ok()["sandboxes"][0]
            .get("host")?
            .is_null()
            .then_some(())
    });
    // Neither a stranger nor another tenant can make a host take it.
    let paused = || apis[0].get("sandboxes?state=paused").ok()["sandboxes"][0].take();
    let route = format!("sandboxes/{}", text(&paused()["sandbox"]));
    assert_eq!(apis[1].with_key("wrong").get(&route).status, 401);
    assert_eq!(fleet.hosts[1].api().get(&route).status, 404);
    assert!(paused()["host"].is_null());
    assert_eq!(keyed[1].get_as("ada", "/").ok()["notes"], "xx");

    fleet.hosts[0].hotcell(&["host", "drain", "--undo"]).ok();
    eventually("it has paused again", || {
        (apis[0].get("services").ok()["services"][0]["paused_instances"] == 1).then_some(())
    });
    fleet.hosts[1].kill_daemon();
    eventually("the other host takes over", || (shared[1].get("/").status == 200).then_some(()));
    eventually("it takes the key over too", || {
        Some(keyed[1].get_as("ada", "/")).filter(|it| it.status == 200)
    });
    assert_eq!(keyed[1].get_as("ada", "/").ok()["notes"], "xx");
    for name in ["web", "notes"] {
        apis[0].send("DELETE", &format!("services/{name}"), "").ok();
    }
    eventually("no instance is left", || {
        (apis[0].get("sandboxes").ok()["sandboxes"] == json!([])).then_some(())
    });
}
