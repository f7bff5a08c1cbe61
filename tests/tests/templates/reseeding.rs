//! The random state of a service that is in a snapshot.

use std::collections::HashSet;

use hotcell_e2e::service::Visitor;
use hotcell_e2e::{Directory, Run, eventually, output, text};
use serde_json::{Value, json};

use crate::daemon;

const RECIPE: &str = r#"
name = "tokens"
pool = 0
files = { "tokens.py" = "/opt/" }
start = ["python3", "/opt/tokens.py"]
ready = { port = 8000, timeout = "5m" }
start_in = "snapshot"
"#;

#[track_caller]
fn assert_distinct(answers: &[Value], generator: &str, expected: usize) {
    let tokens = HashSet::<String>::from_iter(answers.iter().map(|it| text(&it[generator])));
    assert_eq!(tokens.len(), expected, "{generator}: {tokens:?}");
}

#[test]
fn twenty_clones_give_twenty_tokens_and_a_fork_its_own() {
    let (tenant, clones) = ("reseeded", 20);
    let api = daemon().tenant(tenant, "admin");
    let directory =
        Directory::with(&[("template.toml", RECIPE), ("tokens.py", include_str!("tokens.py"))]);
    daemon()
        .command(&["template", "build", &directory.at("")])
        .env("HOTCELL_KEY", api.key.as_ref().unwrap())
        .run()
        .ok();
    let scaling = json!({ "mode": "request", "max_instances": 1, "idle_ms": 1000, "queue_timeout_ms": 900_000 });
    let visitor = Visitor::deploy(
        &api,
        "tokens",
        &json!({ "sandbox": { "template": "tokens" }, "scaling": scaling }),
    );
    // The first comes straight from the snapshot, and the others from the pool.
    let answers = Vec::from_iter((0..clones).map(|_| visitor.get("/").ok()));
    assert_eq!(answers[0].as_object().unwrap().len(), 9);
    for generator in answers[0].as_object().unwrap().keys() {
        assert_distinct(&answers, generator, if generator == "control" { 1 } else { clones });
    }
    api.send("DELETE", "services/tokens", "").ok();

    let original = text(
        &api.post("sandboxes", json!({ "sandbox": { "template": "tokens" } })).ok()["sandbox"],
    );
    let fork = text(
        &api.post(&format!("sandboxes/{original}/fork"), json!({})).ok()["sandboxes"][0]["sandbox"],
    );
    let answers = [original, fork].map(|id| {
        let commands = format!("sandboxes/{id}/commands");
        let run = eventually("the service is listed", || {
            api.get(&commands).ok()["commands"][0]["command"].as_str().map(String::from)
        });
        let first = api.events(&format!("{commands}/{run}/events")).nth(1).unwrap();
        assert_eq!(output(&first), b"before the snapshot\n");
        Visitor::of(&api, &api.send("PUT", &format!("sandboxes/{id}/ports/8000"), "").ok())
            .get("/")
            .ok()
    });
    ["random", "ssl", "file", "Math.random"]
        .iter()
        .for_each(|generator| assert_distinct(&answers, generator, 2));
    daemon().hotcell(&["tenant", "delete", tenant]).ok();
}
