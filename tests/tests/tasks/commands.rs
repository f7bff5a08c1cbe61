//! How a command starts and ends in a microVM.

use hotcell_e2e::{Directory, Running, changes};
use rustix::process::Signal;
use serde_json::json;

use crate::daemon;

#[test]
fn the_main_job_streams_exits_and_writes_a_patch_that_git_accepts() {
    let repository =
        Directory::committed(&[("a.txt", "one\n"), ("gone", "x\n"), ("run.sh", "true\n")]);
    let (before, scratch) = (repository.snapshot(), Directory::empty());
    let script =
        "echo two >> a.txt; rm gone; chmod +x run.sh; mkdir d; echo new > d/new; ln -s a.txt link";
    let run = daemon().sh(
        &repository,
        &["--patch", &scratch.at("out.patch")],
        &format!("{script}; echo out; echo err >&2; exit 3"),
    );
    let run = run.exits(3).says("exited 3, 5 changes");
    assert_eq!(run.out(), "out\n");
    assert!(run.err().starts_with("err\n"));
    assert_eq!(repository.snapshot(), before);

    let model = repository.copy();
    model.sh(script);
    repository.git(&["apply", &scratch.at("out.patch")]);
    assert_eq!(repository.snapshot(), model.snapshot());
}

#[test]
fn a_background_process_does_not_hold_the_task() {
    // If it did, the task would time out long before the sleep ends.
    let run = daemon().sh(&Directory::empty(), &["--timeout", "200s"], "sleep 3000 & echo started");
    assert_eq!(run.ok().out(), "started\n");
}

#[test]
fn orphans_are_reaped() {
    let script = "orphan=$(sh -c 'sleep 0.2 > /dev/null & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.1; done";
    daemon().sh(&Directory::empty(), &["--timeout", "60s"], script).ok();
}

#[test]
fn a_timeout_kills_every_descendant_and_keeps_the_diff() {
    let script = "echo x > early; setsid sh -c 'sleep 60; touch late' & sleep 60; touch late";
    let result = daemon().result(&Directory::empty(), &["--timeout", "10s"], script, 124);
    assert_eq!(
        (&result["outcome"], changes(&result)),
        (&json!("timed_out"), vec!["added early".into()])
    );
    assert_eq!(result["salvaged"], false);
}

#[test]
fn nothing_still_writes_when_the_diff_is_taken() {
    // Root can leave its cgroup. Were it still writing, the clean VM would see another file.
    let script =
        "setsid sh -c 'echo $$ > /sys/fs/cgroup/cgroup.procs; while :; do echo x >> log; done' &
        until [ -s log ]; do sleep 0.1; done";
    let result =
        daemon().result(&Directory::empty(), &["--user", "root", "--verify-diff"], script, 0);
    assert_eq!(
        (&result["diff_verified"], changes(&result)),
        (&json!(true), vec!["added log".into()])
    );
}

#[test]
fn ctrl_c_cancels_and_keeps_the_diff() {
    let (repository, scratch) = (Directory::empty(), Directory::empty());
    let script = "trap '' INT TERM; echo x > made; echo ready; sleep 3000";
    let running = Running::until_ready(&mut daemon().script(
        &repository,
        &["--patch", &scratch.at("p")],
        script,
    ));
    running.signal(Signal::INT);
    running.finish().exits(130).says("cancelled, 1 change");
    assert!(scratch.read("p").contains("+++ b/made"));
}

#[test]
fn a_read_only_workspace_refuses_writes() {
    let repository = Directory::with(&[("file", "text")]);
    let result = daemon().result(&repository, &["--read-only"], "cat file; echo x > file", 2);
    assert_eq!((&result["stdout"], &result["result"]), (&json!("text"), &result["base"]));
    assert!(result["stderr"].as_str().unwrap().contains("Read-only file system"));
}
