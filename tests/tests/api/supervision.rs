//! A template's service in a plain sandbox.

use hotcell_e2e::service::{PROGRAM, Visitor};
use hotcell_e2e::{Api, Directory, Run, eventually, profile, text};
use serde_json::{Value, json};

use crate::daemon;

const RECIPE: &str = r#"
name = "supervised"
pool = 0
start = "echo before the claim; touch /tmp/well; echo $$ > /tmp/pid; while sleep 0.1; do cat /tmp/say 2>/dev/null && rm /tmp/say || true; done"
ready = { command = "test -e /tmp/well" }
health = { command = "test -e /tmp/well || { echo unwell; exit 1; }", interval = "1s", retries = 2 }
on_claim = "echo $GREETING $(wc -c < /run/secrets/TOKEN) >> /tmp/claims; test -z $FAIL || { cat /run/secrets/TOKEN; exit 1; }"
"#;

fn sh(api: &Api, sandbox: &str, script: &str) -> String {
    String::from_utf8(api.events(&format!("{}/events", api.start(sandbox, script))).finish().0)
        .unwrap()
}

#[test]
fn it_is_a_command_with_all_its_output_and_is_checked_and_restarted() {
    let (api, directory) =
        (daemon().tenant("supervising", "admin"), Directory::with(&[("template.toml", RECIPE)]));
    daemon()
        .command(&["template", "build", &directory.at("")])
        .env("HOTCELL_KEY", api.key.as_ref().unwrap())
        .run()
        .ok();
    let spec = json!({ "template": "supervised", "secrets": { "TOKEN": { "value": "hunter22" } } });
    let create = |env: Value| {
        api.post("sandboxes", profile::in_request(json!({ "sandbox": spec, "env": env })))
    };
    let refused = create(json!({ "FAIL": "yes" }));
    refused.problem(422, "build_failed", "on_claim");
    assert!(!refused.text().contains("hunter22"));

    let sandbox =
        format!("sandboxes/{}", text(&create(json!({ "GREETING": "hello" })).ok()["sandbox"]));
    let runs = || {
        let all = api.get(&format!("{sandbox}/commands")).ok()["commands"].take();
        Vec::from_iter(all.as_array().unwrap().iter().filter(|it| it["service"] == true).cloned())
    };
    let await_health = |restarts: u64| {
        eventually("the service is ready again", || {
            let health = api.get(&sandbox).ok()["health"].take();
            (health["restarts"] == restarts && health["state"] == "ready").then_some(health)
        })
    };
    let [first] = <[_; 1]>::try_from(runs()).unwrap();
    assert_eq!(
        sh(
            &api,
            &sandbox,
            "cat /tmp/pid /tmp/claims; echo after it > /tmp/new; mv /tmp/new /tmp/say"
        ),
        format!("{}\nhello 8\n", first["pid"])
    );
    let output = api
        .events(&format!("{sandbox}/commands/{}/events", text(&first["command"])))
        .until("after it\n");
    assert_eq!(output, "before the claim\nafter it\n");

    sh(&api, &sandbox, "kill -KILL $(cat /tmp/pid)");
    assert_eq!(await_health(1)["last_failure"], "it was killed by signal 9");
    sh(&api, &sandbox, "rm /tmp/well");
    let failure = text(&await_health(2)["last_failure"]);
    assert!(failure.contains("health check fails") && failure.contains("unwell"), "{failure}");
    assert_eq!(sh(&api, &sandbox, "cat /tmp/claims"), "hello 8\n".repeat(3));
    assert_eq!(
        Vec::from_iter(runs().iter().map(|it| it["exit_code"].clone())),
        [json!(null), json!(137), json!(137)]
    );

    // Neither of these is a failure of the service.
    for (actions, count) in [(&["reset"][..], 4), (&["pause", "resume"], 5)] {
        actions
            .iter()
            .for_each(|action| _ = api.post(&format!("{sandbox}/{action}"), json!({})).ok());
        eventually("the new run is listed", || {
            Some(runs()).filter(|it| it.len() == count && it[0]["state"] == "running")
        });
        await_health(2);
    }

    let task = json!({ "command": { "argv": ["cat", "/tmp/claims"], "env": { "GREETING": "task" } }, "sandbox": spec });
    let task = text(&api.post("tasks", profile::in_request(task)).ok()["task"]);
    assert_eq!(api.events(&format!("tasks/{task}/events")).finish().0, b"task 8\n");
    daemon().hotcell(&["tenant", "delete", "supervising"]).ok();
}

#[test]
fn on_claim_gets_the_key_that_an_instance_is_for() {
    let recipe = r#"name = "keyed"
        pool = 0
        files = { "service.py" = "/opt/" }
        start = ["python3", "/opt/service.py", "one"]
        ready = { port = 8000, timeout = "5m" }
        on_claim = "printf %s $HOTCELL_SERVICE_KEY > /tmp/notes""#;
    let api = daemon().tenant("claiming", "admin");
    let directory = Directory::with(&[("template.toml", recipe), ("service.py", PROGRAM)]);
    let mut build = daemon().command(&["template", "build", &directory.at("")]);
    build.env("HOTCELL_KEY", api.key.as_ref().unwrap()).run().ok();
    let scaling = json!({ "mode": "key", "key_header": "x-user" });
    let request = json!({ "sandbox": { "template": "keyed" }, "scaling": scaling });
    let visitor = Visitor::deploy(&api, "keyed", &profile::in_request(request));
    for user in ["ada", "bob"] {
        assert_eq!(visitor.get_as(user, "/").ok()["notes"], user);
    }
    daemon().hotcell(&["tenant", "delete", "claiming"]).ok();
}
