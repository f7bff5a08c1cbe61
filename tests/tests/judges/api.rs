//! The API and the metrics.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use hotcell_e2e::{Directory, Instance, Run, text};

/// These end what the other operations need, or need it ended. So each runs alone after them, in
/// this order.
const ENDINGS: [&str; 9] = [
    "pause_sandbox",
    "resume_sandbox",
    "update_sandbox",
    "stop_sandbox",
    "get_sandbox_receipt",
    "remove_sandbox",
    "delete_task",
    "delete_tenant",
    "collect_garbage",
];

/// Runs schemathesis, and meanwhile removes every running sandbox but `kept`. Those that it makes
/// would fill the quota, and its tasks would wait for their end.
fn judge(instance: &Instance, kept: &str, schemathesis: &mut Command) {
    let judged = std::thread::scope(|scope| {
        let judging = scope.spawn(|| schemathesis.run());
        while !judging.is_finished() {
            let listed = instance.hotcell(&["sandbox", "list", "--json"]).ok().json();
            let running = listed.as_array().unwrap().iter().filter(|it| it["state"] == "running");
            for id in running.map(|it| text(&it["sandbox"])).filter(|id| id != kept) {
                instance.hotcell(&["sandbox", "rm", &id]);
            }
            std::thread::sleep(Duration::from_secs(2));
        }
        judging.join().unwrap()
    });
    assert!(judged.ok().out().contains(" passed"));
}

#[test]
fn schemathesis_and_promtool_find_no_fault() {
    let instance = crate::daemon();
    let url = crate::url(&instance);
    let operator =
        ["key", "create", "--tenant", "default", "--scope", "admin", "--trust", "internal"];
    let header = format!("Authorization: Bearer {}", instance.hotcell(&operator).ok().out().trim());

    // With real things to name, so that the answers of success are checked too.
    let repository = Directory::with(&[("file", "text")]);
    let task = instance.result(&repository, &[], "echo new | tee file /artifacts/a", 0);
    let sandbox = instance.sandbox(&repository, &["--label", "a=b"]);
    let command =
        instance.exec(&sandbox, &["--json"], "ln -s file link; echo text").run().ok().json();
    instance.hotcell(&["sandbox", "diff", &sandbox]).ok();
    let key = instance.hotcell(&["key", "create", "--tenant", "judged", "--json"]).ok().json();
    let (task, tree, blob, command, key) = (
        &task["task"],
        &task["result"],
        &task["changes"][0]["digest"],
        &command["command"],
        &key["id"],
    );
    let settings = format!(
        "{}
        [[operations]]
        include-operation-id = 'get_blob'
        parameters = {{ 'path.digest' = {blob} }}
        [[operations]]
        exclude-operation-id = ['get_blob', 'list_events', 'watch_files']
        parameters = {{ 'path.task' = {task}, 'path.digest' = {tree}, 'path.sandbox' = '{sandbox}', 'path.command' = {command}, 'path.key' = {key}, 'path.diff' = 1, 'path.template' = 'base', 'path.tenant' = 'judged' }}",
        include_str!("schemathesis.toml")
    );
    let scratch = Directory::with(&[("schemathesis.toml", &settings)]);
    let run = |selection: &[&str]| {
        let mut schemathesis = Command::new("schemathesis");
        schemathesis
            .args(["run", &format!("{url}/v1/openapi.json"), "--header", &header])
            .args(selection)
            .env("NO_PROXY", "*")
            .current_dir(scratch.path());
        judge(&instance, &sandbox, &mut schemathesis);
    };
    run(&ENDINGS.map(|ending| ["--exclude-operation-id", ending]).concat());
    // Had they gone, it would have judged little but 404 and 409.
    instance.ledger(&text(task));
    instance.exec(&sandbox, &[], "true").run().ok();
    for ending in ENDINGS {
        run(&["--include-operation-id", ending]);
    }
    assert!(!instance.log().contains("ERROR") && !instance.log().contains("panicked"));

    let metrics = Command::new("curl")
        .args(["--fail", "--noproxy", "*", "--header", &header, &format!("{url}/metrics")])
        .run()
        .ok()
        .out();
    scratch.write("metrics", &metrics);
    Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::from(fs::File::open(scratch.at("metrics")).unwrap()))
        .run()
        .ok();
    for series in [
        "hotcell_pool_target{template=\"base\"} 1",
        "hotcell_tenant_queued{tenant=\"default\"} ",
        "hotcell_task_phase_seconds_count{phase=\"diff\"}",
        "hotcell_tenant_runs_total{kind=\"command\",outcome=\"exited\",tenant=\"default\"} ",
    ] {
        assert!(metrics.contains(series), "{series} is not in\n{metrics}");
    }
}
