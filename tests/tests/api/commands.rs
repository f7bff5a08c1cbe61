//! How a command starts and ends.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use hotcell_e2e::{Directory, Run, Running, changes, digest, eventually, profile};
use rustix::process::Signal;
use serde_json::json;

use crate::daemon;

#[test]
fn json_has_the_documented_fields() {
    let repository = Directory::with(&[("src/a.py", "old")]);
    let result =
        daemon().result(&repository, &[], "printf new > src/a.py; echo hi; printf '\\377' >&2", 0);
    for (field, expected) in [
        ("outcome", json!("exited")),
        ("exit_code", json!(0)),
        ("profile", json!(profile::name())),
        ("emulated", daemon().status()["emulated"].clone()),
        ("stdout", json!("hi\n")),
        ("stderr_base64", json!("/w==")),
    ] {
        assert_eq!(result[field], expected, "{field}");
    }
    assert_ne!(result["base"], result["result"]);
    let mut change = result["changes"][0].clone();
    assert_eq!(change["before"].take()["digest"], digest("old"));
    let expected = json!({
        "path": "src/a.py", "change": "modified", "kind": "file", "executable": false, "size": 3,
        "digest": digest("new"), "before": null,
    });
    assert_eq!(change, expected);
    let phase = |name: &str| result["timings_ms"][name].as_f64().unwrap();
    let phases: f64 = ["queue", "drive", "claim", "attach", "exec", "diff"].map(phase).iter().sum();
    assert!(phases > 0.0 && phases <= phase("total") + 0.01, "{}", result["timings_ms"]);
}

#[test]
fn statuses_are_those_of_a_shell() {
    let repository = Directory::with(&[("data", "no program")]);
    let run = |program| daemon().hotcell(&["run", "--repo", &repository.at(""), "--", program]);
    run("no-such-program").exits(127).says("no-such-program: command not found");
    run("./data").exits(126).says("cannot execute");
    assert_eq!(daemon().result(&repository, &[], "kill -TERM $$", 143)["outcome"], "signaled");
}

#[test]
fn arguments_environment_directory_and_user_arrive_exactly() {
    let repository = Directory::with(&[("sub/file", "")]);
    let script =
        r#"id -un; pwd; echo "$A|$PASSED|${NOT_PASSED-unset}|$HOME" > /dev/stdout; printf %s "$0""#;
    let mut command = daemon().script(
        &repository,
        &["-e", "A=b c=d", "-e", "PASSED", "--workdir", "sub"],
        script,
    );
    let run = command
        .arg(OsStr::from_bytes(b"$(x) '\xff"))
        .env("PASSED", "yes")
        .env("NOT_PASSED", "no")
        .run();
    assert_eq!(run.ok().stdout, b"user\n/workspace/sub\nb c=d|yes|unset|/home/user\n$(x) '\xff");

    let as_root = daemon().result(&repository, &["--user", "root"], "id -u; echo x > /etc/new", 0);
    assert_eq!((as_root["stdout"].as_str(), changes(&as_root)), (Some("0\n"), vec![]));
}

#[test]
fn the_base_template_has_its_tools() {
    let script = "for tool in bash git curl python3 pip node npm make; do command -v $tool > /dev/null || exit 1; done
        test -s /etc/ssl/certs/ca-certificates.crt && test -d /usr/lib/python3.11/ensurepip &&
        echo 'int main() { return 42; }' | gcc -x c -o /tmp/a - && /tmp/a";
    daemon().sh(&Directory::empty(), &[], script).exits(42);
}

#[test]
fn a_client_that_dies_cancels_its_task() {
    let script = "echo ready; sleep 3000 # abandoned";
    let running = Running::until_ready(&mut daemon().script(&Directory::empty(), &[], script));
    running.signal(Signal::KILL);
    running.finish();
    let outcome = eventually("the task ends", || {
        let tasks = daemon().hotcell(&["tasks", "--json"]).ok().json();
        let task = tasks.as_array()?.iter().find(|task| task["argv"][2] == script)?;
        task["outcome"].as_str().map(String::from)
    });
    assert_eq!(outcome, "cancelled");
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

#[test]
fn a_full_disk_is_named() {
    let repository = Directory::with(&[(".gitignore", "big")]);
    let result = daemon().result(&repository, &["--disk", "16MiB"], "cat /dev/zero > big", 1);
    assert!(
        result["notices"].to_string().contains("workspace disk of 16.0 MiB is full"),
        "{result}"
    );
}

#[test]
fn the_process_limit_is_named() {
    let result = daemon().result(&Directory::empty(), &[], "while :; do sleep 3000 & done", 2);
    assert!(result["notices"].to_string().contains("limit of 64 processes"), "{result}");
}
