//! How a command starts and ends in a microVM.

use hotcell_e2e::{Directory, changes};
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
