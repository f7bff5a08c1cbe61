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
