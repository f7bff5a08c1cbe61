//! Looking at results, and applying them.

use std::process::Command;

use hotcell_e2e::{Directory, Run};

use crate::daemon;

#[test]
fn diff_is_exact_in_a_pipe_and_harmless_on_a_terminal() {
    let repository = Directory::with(&[("file", "old\n")]);
    let task = daemon().sh(&repository, &[], r"printf 'new\033]0;title\007\n' > file").ok().task();
    let piped = daemon().hotcell(&["diff", &task]).ok().out();
    assert!(piped.ends_with("-old\n+new\x1b]0;title\x07\n"), "{piped:?}");
    let stat = daemon().hotcell(&["diff", "--stat", &task]).ok().out();
    assert_eq!(stat, " file | 2 +-\n 1 file changed, 1 insertion(+), 1 deletion(-)\n");

    let mut on_terminal = Command::new("script");
    on_terminal.args(["-qec", &format!("hotcell diff {task}"), "/dev/null"]);
    let shown =
        on_terminal.env("HOTCELL_HOME", &daemon().home).env_remove("NO_COLOR").run().ok().out();
    assert!(shown.contains("\x1b[32m+new\\x1b]0;title\\x07"), "{shown:?}");
}

#[test]
fn a_conflict_changes_nothing_and_an_apply_can_be_repeated() {
    let repository = Directory::with(&[("a", "1"), ("b", "2")]);
    let task = daemon().sh(&repository, &[], "echo x | tee a b c").ok().task();
    let apply = || daemon().hotcell(&["apply", &task, &repository.at("")]);
    repository.write("b", "edited meanwhile");
    let before = repository.snapshot();
    apply().exits(1).says("conflict: b ");
    assert_eq!(repository.snapshot(), before);

    repository.write("b", "2");
    apply().ok().says("1 added, 2 modified");
    apply().ok().says("3 already there");
    assert_eq!(["a", "b", "c"].map(|name| repository.read(name)), ["x\n"; 3]);
}

#[test]
fn run_applies_only_after_success_and_flags_escaping_symlinks() {
    let repository = Directory::empty();
    daemon().sh(&repository, &["--apply"], "touch file; false").exits(1).says("not applied");
    assert!(repository.snapshot().is_empty());
    let run = daemon().sh(&repository, &["--apply"], "ln -s ../outside up; ln -s here fine");
    run.ok().says("symlinks that leave the tree: up\n").says("the symlink up leads out");
    assert_eq!(repository.snapshot().len(), 2);
}

#[test]
fn apply_never_writes_through_a_symlink_in_the_target() {
    let (base, target, outside) = (Directory::empty(), Directory::empty(), Directory::empty());
    let task = daemon().sh(&base, &[], "mkdir dir; echo x > dir/file").ok().task();
    std::os::unix::fs::symlink(outside.path(), target.at("dir")).unwrap();
    daemon().hotcell(&["apply", &task, &target.at("")]).exits(1);
    assert!(outside.snapshot().is_empty());
    daemon().hotcell(&["checkout", &task, &target.at("")]).refuses(&["not empty", "hotcell apply"]);
}
