//! The guides in `docs/guides/`, run as a reader would run them.
//!
//! All `sh` blocks of a guide run in one shell. A `text` block is the whole output of the `sh` block
//! before it, with `…` for whatever varies. The `console` block that installs Hotcell is not run.

use std::collections::HashSet;
use std::process::{Command, Stdio};

use hotcell_e2e::{Directory, Run};

use crate::DAEMON;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const END_OF_STEP: &str = "<end of step>";
/// The trap ends a guide's background jobs, which would keep the output open after a failure.
const PREAMBLE: &str =
    "exec 2>&1; set -euo pipefail; trap 'jobs -pr | xargs -r kill' EXIT; ip link set lo up\n";

struct Step<'a> {
    commands: &'a str,
    shown_output: Option<&'a str>,
}

fn steps(guide: &str) -> Vec<Step<'_>> {
    let mut steps = Vec::new();
    for block in guide.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push(Step { commands, shown_output: None }),
            ("text", output) => {
                let earlier = steps.last_mut().unwrap().shown_output.replace(output);
                assert_eq!(earlier, None, "one step has two outputs");
            }
            ("console", install) if install.starts_with("$ scripts/quickstart\n") => {}
            _ => panic!("nothing would test this block:\n{block}"),
        }
    }
    steps
}

/// Whitespace is ignored, because the widths of a table's columns vary.
fn matches(shown: &str, printed: &str) -> bool {
    let [shown, printed] = [shown, printed].map(|text| text.replace(char::is_whitespace, ""));
    let parts: Vec<_> = shown.split('…').collect();
    let [first, middle @ .., last] = parts.as_slice() else { return shown == printed };
    let after_middle = printed
        .strip_prefix(first)
        .and_then(|rest| middle.iter().try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)));
    after_middle.is_some_and(|rest| rest.ends_with(last))
}

/// Runs a guide, checks each output that it shows, and returns all that it printed.
/// The guide's `mktemp -d` makes its directory in `scratch`.
#[track_caller]
fn follow(guide: &str, scratch: &Directory) -> String {
    let steps = steps(guide);
    let script: Vec<_> =
        steps.iter().map(|step| format!("{}echo '{END_OF_STEP}'\n", step.commands)).collect();
    // In a network namespace of its own, a guide's local port is always free.
    let mut shell = Command::new("unshare");
    shell.args(["--net", "bash", "-c", &format!("{PREAMBLE}{}", script.concat())]);
    shell.current_dir(CHECKOUT).stdin(Stdio::null()).env("TMPDIR", scratch.path());
    shell.env("HOTCELL_HOME", &DAEMON.home).env("XDG_CACHE_HOME", DAEMON.home.join("client"));
    shell.env_remove("HOTCELL_URL").env_remove("HOTCELL_KEY").env("no_proxy", "*");
    let transcript = shell.run().ok().out();

    let outputs: Vec<_> = transcript.split(END_OF_STEP).collect();
    assert_eq!(outputs.len(), steps.len() + 1, "{transcript}");
    let mismatches: Vec<_> = std::iter::zip(steps, outputs)
        .filter_map(|(Step { commands, shown_output }, printed)| {
            let shown = shown_output.filter(|shown| !matches(shown, printed))?;
            Some(format!("{commands}The guide shows:\n{shown}It printed:{printed}"))
        })
        .collect();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    transcript
}

#[test]
fn the_coding_platform_applies_the_diff_that_it_reviewed() {
    let guide = include_str!("../../../docs/guides/coding-platform.md");
    let transcript = follow(guide, &Directory::empty());
    assert!(transcript.contains("app: 0 added, 1 modified, 0 deleted"), "{transcript}");
}

#[test]
fn the_security_team_catches_the_fork_and_keeps_the_evidence() {
    // The tests have no route to the internet, so their own server stands in for the allowed host.
    let guide = include_str!("../../../docs/guides/security-team.md");
    let scratch = Directory::empty();
    follow(&guide.replace("example.com", "web.test"), &scratch);
    let report = scratch.snapshot().into_keys().find(|path| path.ends_with("report.html")).unwrap();
    let report = scratch.read(report.to_str().unwrap());
    assert!(report.contains("collector.example") && report.contains(".npmrc"), "{report}");
}

#[test]
fn the_service_answers_tasks_and_its_address_from_different_clones() {
    // The example's script builds the same template, so here it costs no second snapshot.
    let guide = include_str!("../../../docs/guides/service.md");
    let guide = guide.replace("## 4.", "```sh\nweb/warm.sh\n```\n## 4.");
    let transcript = follow(&guide, &Directory::empty());
    let answers: HashSet<_> = transcript.lines().filter(|it| it.starts_with("hello, ")).collect();
    assert_eq!(answers.len(), 8, "{transcript}");
}

#[test]
fn an_output_matches_only_if_it_has_all_that_the_guide_shows_and_no_more() {
    assert!(matches("a  b\n", "\na b") && matches("a … c\n…", "a b c") && matches("…b…", "abc"));
    for (shown, printed) in [("a", "ab"), ("a…c", "abcd"), ("…b…a…", "ab"), ("ab…bc", "abc")]
    {
        assert!(!matches(shown, printed), "{shown} matches {printed}");
    }
}
