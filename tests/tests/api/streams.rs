//! Stdin, stdout and stderr.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use hotcell_e2e::{Directory, Running, noise};

use crate::daemon;

#[test]
fn stdin_never_holds_a_task() {
    let repository = Directory::empty();
    for options in [&[][..], &["-i"]] {
        let running =
            Running::start(daemon().script(&repository, options, "echo hi").stdin(Stdio::piped()));
        assert_eq!(running.finish().ok().out(), "hi\n");
    }
    let running = Running::start(daemon().script(&repository, &[], "cat").stdin(Stdio::piped()));
    assert_eq!(running.finish().ok().out(), "");
}

#[test]
fn a_character_cut_in_two_arrives_exactly() {
    let print = r"printf %8191s | tr ' ' a; printf '\342'; sleep 0.5; printf '\202\254\377\000'";
    let run = daemon().sh(&Directory::empty(), &[], &format!("{print}; {{ {print}; }} >&2")).ok();
    let expected = [&[b'a'; 8191][..], b"\xe2\x82\xac\xff\x00"].concat();
    assert_eq!(run.stdout, expected);
    assert_eq!(run.stderr[..expected.len()], expected);
    let logs = daemon().hotcell(&["logs", &run.task()]).ok();
    assert_eq!((logs.stdout, logs.stderr), (expected.clone(), expected));
}

#[test]
fn a_slow_reader_holds_the_command_back_and_loses_nothing() {
    let (repository, content) = (Directory::empty(), noise(2, 1 << 20));
    repository.write("data", &content);
    let script = "echo ready; for i in 1 2 3 4 5 6 7 8; do cat data; done # slow reader";
    let running = Running::until_ready(&mut daemon().script(&repository, &[], script));
    std::thread::sleep(Duration::from_secs(10));
    let tasks = daemon().hotcell(&["tasks", "--json", "--limit", "200"]).ok().json();
    let task = tasks.as_array().unwrap().iter().find(|task| task["argv"][2] == script).unwrap();
    assert_eq!(task["state"], "running");

    let run = running.finish().ok();
    assert!(run.stdout == content.repeat(8));
    let logs = daemon().hotcell(&["logs", &run.task()]).ok().says("longer than what is stored");
    assert_eq!(logs.stdout.len(), 1 << 20);
}

#[test]
fn a_stalled_reader_does_not_stop_the_timeout() {
    let script = "echo ready; exec cat /dev/zero";
    let running = Running::until_ready(&mut daemon().script(
        &Directory::empty(),
        &["--timeout", "10s"],
        script,
    ));
    hotcell_e2e::eventually("the task times out", || {
        let tasks = daemon().hotcell(&["tasks", "--json", "--limit", "200"]).ok().json();
        tasks
            .as_array()?
            .iter()
            .find(|task| task["argv"][2] == script && task["outcome"] == "timed_out")
            .map(drop)
    });
    running.finish().exits(124);
}

#[test]
fn stdin_comes_back_byte_for_byte() {
    let input = noise(1, 1_500_000);
    let repository = Directory::empty();
    let mut running =
        Running::start(daemon().script(&repository, &["-i"], "cat").stdin(Stdio::piped()));
    let mut stdin = running.child.stdin.take().unwrap();
    let sent = input.clone();
    std::thread::spawn(move || stdin.write_all(&sent));
    assert!(running.finish().ok().stdout == input);
}
