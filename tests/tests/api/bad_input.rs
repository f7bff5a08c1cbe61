//! Each mistake gets one message with the next step, and status 125.

use std::os::unix::process::CommandExt;

use hotcell_e2e::{Directory, Run};

use crate::daemon;

const NOBODY: u32 = 65_534;

#[test]
fn mistakes_on_the_command_line() {
    let repository = Directory::with(&[("file", "mistakes")]);
    let missing_tree = hotcell_e2e::digest("no tree");
    for (options, words) in [
        (&["--repo", "/no/such/place"][..], &["/no/such/place"][..]),
        (&["--template", "nope"], &["no template \"nope\"", "choose one of: base, e2b"]),
        (&["--timeout", "soon"], &["--timeout", "such as 30s"]),
        (&["--timeout", "100d"], &["tasks.max_timeout"]),
        (&["--disk", "1"], &["the disk must be from 16.0 MiB"]),
        (&["--env", "NO_SUCH_VARIABLE"], &["write NAME=VALUE"]),
        (&["--patch", "/no/such/dir/out.patch"], &["choose another file"]),
        (&["--from", "t0"], &["no task \"t0\"", "hotcell tasks"]),
        (&["--from", &missing_tree], &["no tree blake3:"]),
    ] {
        let arguments = [&["run"], options, &["--", "never-run"]].concat();
        daemon().command(&arguments).current_dir(repository.path()).run().refuses(words);
    }
    assert!(!daemon().hotcell(&["tasks", "--limit", "1000"]).ok().out().contains("never-run"));
    assert_eq!(repository.snapshot().len(), 1);
    for id in ["t0", "../status", "..", "\x1b[2J"] {
        assert!(
            !daemon().hotcell(&["logs", id]).refuses(&["hotcell tasks"]).err().contains('\x1b')
        );
    }
}

#[test]
fn mistakes_that_only_the_guest_can_see() {
    let repository = Directory::empty();
    daemon()
        .sh(&repository, &["--user", "nope"], "true")
        .refuses(&["no user \"nope\"", "\"root\""]);
    daemon().sh(&repository, &["--workdir", "nope"], "true").refuses(&["directory \"nope\""]);
}

#[test]
fn only_root_and_the_group_may_open_the_socket() {
    daemon()
        .command(&["status"])
        .uid(NOBODY)
        .gid(NOBODY)
        .run()
        .refuses(&["may not open", "group hotcell"]);
}
