//! Each kind of input, as the guest sees it.

use std::process::Command;

use hotcell_e2e::{Directory, Run};

use crate::daemon;

const LIST: &[&str] = &["--", "sh", "-c", "find . -type f | sort | xargs grep -H ''"];

#[track_caller]
fn seen(options: &[&str]) -> String {
    daemon().hotcell(&[&["run"], options, LIST].concat()).ok().out()
}

#[test]
fn a_working_tree_a_revision_a_remote_and_an_archive() {
    let repository = Directory::committed(&[
        (".gitignore", "*.env"),
        ("file", "committed"),
        ("tracked.env", "t"),
    ]);
    for (path, content) in [("file", "edited"), ("untracked", "u"), ("secret.env", "s")] {
        repository.write(path, content);
    }
    let (path, scratch) = (repository.at(""), Directory::empty());
    let committed = "./.gitignore:*.env\n./file:committed\n./tracked.env:t\n";
    assert_eq!(
        seen(&["--repo", &path]),
        committed.replace("committed", "edited") + "./untracked:u\n"
    );
    assert_eq!(seen(&["--repo", &path, "--rev", "HEAD"]), committed);
    assert_eq!(seen(&["--git", &format!("file://{path}")]), committed);
    Command::new("tar").args(["-czf", &scratch.at("t.tgz"), "-C", &path, "untracked"]).run().ok();
    assert_eq!(seen(&["--tar", &scratch.at("t.tgz")]), "./untracked:u\n");
}

#[test]
fn tasks_chain_by_id_and_by_digest() {
    let first = daemon().result(&Directory::with(&[("file", "one\n")]), &[], "echo two >> file", 0);
    for field in ["task", "result"] {
        assert_eq!(seen(&["--from", first[field].as_str().unwrap()]), "./file:one\n./file:two\n");
    }
}

#[test]
fn with_git_the_guest_has_history_and_nothing_of_the_hosts() {
    let repository = Directory::committed(&[("file", "one\n")]);
    repository.git(&["tag", "--annotate", "--message", "tag", "v1"]);
    repository.git(&["remote", "add", "origin", "https://user:hunter2@example.invalid/r"]);
    repository.write(".git/hooks/pre-commit", "hunter2");
    repository.write("file", "two\n");
    let script = "git status --short; git describe; ! grep -r hunter2 .git";
    let result = daemon().result(&repository, &["--with-git"], script, 0);
    assert_eq!(result["stdout"], " M file\nv1\n");
    assert_eq!(result["result"], daemon().result(&repository, &[], "test ! -e .git", 0)["base"]);
}

#[test]
fn a_tree_close_to_a_cached_one_gets_a_delta_drive() {
    let repository = Directory::with(&[
        ("to-dir", "f"),
        ("to-file/inner", "d"),
        ("gone/inner", "g"),
        ("edit", "old"),
    ]);
    (0..300).for_each(|index| repository.write(format!("many/{index}"), format!("delta {index}")));
    let delta_size = "cat /sys/block/vdd/size";
    assert_eq!(daemon().sh(&repository, &[], delta_size).ok().out(), "0\n");

    repository.sh("rm -r to-dir to-file gone many/7; mkdir to-dir; echo > to-dir/new; echo > to-file; echo new > edit");
    let script =
        format!("test edit -nt many/1 && mkdir all && mv edit many to-* all && ls && {delta_size}");
    let run = daemon().sh(&repository, &[], &script).ok();
    let sectors: u64 = run.out().strip_prefix("all\n").unwrap().trim().parse().unwrap();
    assert!((1..200).contains(&sectors), "{sectors} sectors");
    let checkout = Directory::empty();
    daemon().hotcell(&["checkout", &run.task(), &checkout.at("")]).ok();
    assert_eq!(Directory::snapshot_of(&checkout.path().join("all")), repository.snapshot());

    // Root could read the other tree below a delta.
    assert_eq!(daemon().sh(&repository, &["--user", "root"], delta_size).ok().out(), "0\n");
}
