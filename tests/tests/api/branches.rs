//! Commits on their way back, with git as the judge.

use hotcell_e2e::internet::TOKEN;
use hotcell_e2e::{Directory, text};
use serde_json::json;

use crate::{ONLINE, daemon, run};

fn task(repository: &Directory, script: &str) -> String {
    text(&daemon().result(repository, &["--with-git"], script, 0)["task"])
}

fn branches(repository: &Directory) -> String {
    repository.git(&["for-each-ref", "--format=%(refname)"]).out()
}

#[test]
fn a_branch_has_the_guests_commits_and_one_for_the_rest_and_nothing_else_changes() {
    let repository =
        Directory::committed(&[("a", "one\n"), ("gone", "x"), (".gitignore", "*.log\n")]);
    let script = "set -e; echo two >> a; git commit -qam 'Grüße' --author 'Ann <ann@example.com>'
        git checkout -qb side HEAD~; echo s > side; git add side; git commit -qm side; git checkout -q -
        git merge -q --no-edit -m merge side; git gc -q
        git rm -q gone; echo kept > kept.log; git add -f kept.log; git commit -qm tidy
        mkdir .git/hooks; printf '#!/bin/sh\\ntouch /tmp/hook-has-run' > .git/hooks/post-checkout; git config core.pager evil
        echo left > new; chmod +x new; ln -s a link; echo ignored > build.log; git rev-parse HEAD";
    let result = daemon().result(&repository, &["--with-git"], script, 0);
    let (id, head) = (text(&result["task"]), text(&result["stdout"]));
    repository.write("a", "the user's own edit");
    let (before, config) = (repository.snapshot(), repository.read(".git/config"));

    let apply = ["apply", &id, &repository.at(""), "--branch", "agent/work", "-m", "the rest"];
    daemon().hotcell(&apply).ok().says("5 new commits");
    repository.git(&["fsck", "--strict"]);
    assert_eq!(repository.git(&["rev-parse", "agent/work~"]).out(), head);
    let log =
        repository.git(&["log", "--first-parent", "-4", "--format=%an: %s", "agent/work"]).out();
    assert_eq!(log, "Hotcell: the rest\nHotcell: tidy\nHotcell: merge\nAnn: Grüße\n");
    let rest = repository.git(&["diff", "--summary", "agent/work~", "agent/work"]).out();
    assert_eq!(rest, " create mode 120000 link\n create mode 100755 new\n");
    assert!((repository.snapshot(), repository.read(".git/config")) == (before, config));
    assert_eq!(repository.git(&["status", "--short"]).out(), " M a\n");
    assert!(!repository.path().join(".git/hooks/post-checkout").exists());

    // A second try leaves the branch alone, and a bundle has the same commits.
    daemon().hotcell(&apply).refuses(&["exists already", "another name"]);
    let scratch = Directory::empty();
    daemon().hotcell(&["apply", &id, "--bundle", &scratch.at("cli"), "-m", "the rest"]).ok();
    let request = json!({ "message": "the rest" });
    scratch.write("api", daemon().api().post(&format!("tasks/{id}/bundle"), request).body);
    for bundle in ["cli", "api"] {
        repository.git(&["fetch", &scratch.at(bundle), "hotcell"]);
        let [fetched, made] =
            ["FETCH_HEAD", "agent/work"].map(|it| repository.git(&["rev-parse", it]).out());
        assert_eq!(fetched, made);
    }
}

#[test]
fn the_last_commit_has_only_what_the_guest_left_uncommitted() {
    let repository =
        Directory::committed(&[("edited", "1"), ("env", "1"), ("text", "1"), ("sparse", "1")]);
    repository
        .sh("echo 2 > edited; echo mine > untracked; git update-index --skip-worktree sparse");
    let script = "set -e; git rm -q --cached env; echo env > .gitignore; echo 2 > text; echo 1 > new
        git add .gitignore text new; git commit -qm agent; cat /run/secrets/TOKEN | tee -a text >> new
        touch left; git add left; echo 2 > sparse";
    let result = run(&repository, &["--with-git", "--secret", "TOKEN=env:TOKEN"], script);
    let withheld = result["withheld"].as_array().unwrap().iter().map(|it| text(&it["path"]));
    assert_eq!(Vec::from_iter(withheld), ["new", "text"]);
    ONLINE
        .hotcell(&["apply", &text(&result["task"]), &repository.at(""), "--branch", "b"])
        .ok()
        .says("such as \"sparse\";");
    assert_eq!(repository.git(&["diff", "--name-status", "b~", "b"]).out(), "A\tleft\n");
}

#[test]
fn hostile_and_damaged_commits_make_no_branch_and_the_changes_are_not_lost() {
    let repository = Directory::committed(&[("a", "one\n")]);
    let commit_tree = |entry: &str| {
        format!(
            r#"tree=$( {{ printf '100644 {entry}\0'; git rev-parse HEAD:a | tr -d '\n' | perl -ne 'print pack "H*", $_'; }} |
                git hash-object -w -t tree --literally --stdin)
            git update-ref HEAD $(git commit-tree -p HEAD -m bad $tree)
            git update-ref HEAD $(git commit-tree -p HEAD -m good HEAD~^{{tree}})"#
        )
    };
    let commit = "seq 5000 > b; git add b; git commit -qm b";
    for (number, (script, words)) in [
        (commit_tree(".git"), "hasDotgit"),
        (commit_tree(".."), "hasDotdot"),
        (format!("{commit}; git rm -q b; git commit -qm c; f=$(git rev-parse HEAD~:b | sed 's|..|.git/objects/&/|'); chmod +w $f; echo x > $f"), "damaged"),
        (format!("{commit}; git repack -qd; f=$(ls -t .git/objects/pack/*.pack | head -1); chmod +w $f; truncate -s -99 $f"), "no sound commit"),
        ("git commit -q --allow-empty -m b; git rebase -q --exec false HEAD~ || true".into(), "rebase is under way"),
        ("rm -rf .git".into(), "removed or replaced"),
    ].into_iter().enumerate() {
        let (id, before) = (task(&repository, &format!("set -e; {script}; echo two > a")), branches(&repository));
        let (name, path) = (format!("b{number}"), repository.at(""));
        daemon().hotcell(&["apply", &id, &path, "--branch", &name]).refuses(&[words, "--squash"]);
        assert_eq!(branches(&repository), before);
        daemon().hotcell(&["apply", &id, &path, "--branch", &name, "--squash"]).ok();
        assert_eq!(repository.git(&["show", &format!("{name}:a")]).out(), "two\n");
    }
    repository.git(&["fsck", "--strict"]);
    let plain = text(&daemon().result(&repository, &[], "echo two > a", 0)["task"]);
    daemon()
        .hotcell(&["apply", &plain, &repository.at(""), "--branch", "b"])
        .refuses(&["--with-git"]);
}

#[test]
fn commits_that_inflate_past_the_limit_are_refused() {
    let repository = Directory::committed(&[("a", "one\n")]);
    // One object of a few bytes, whose header claims 20 GiB.
    let script = r#"set -e; id=$(echo | git hash-object --stdin | tr 0-9 a-f); d=.git/objects/$(echo $id | cut -c1-2); mkdir -p $d
        python3 -c 'import sys, zlib; sys.stdout.buffer.write(zlib.compress(b"blob 21474836480\0" + bytes(99)))' > $d/$(echo $id | cut -c3-)
        git update-ref HEAD $(git commit-tree -p HEAD -m huge $(printf '100644 blob %s\thuge' $id | git mktree))"#;
    let id = task(&repository, script);
    daemon()
        .hotcell(&["apply", &id, &repository.at(""), "--branch", "huge"])
        .refuses(&["limit", "16 GiB", "--squash"]);
}

#[test]
fn a_secret_leaves_in_no_commit() {
    let repository = Directory::committed(&[("a", "one\n")]);
    let options = ["--with-git", "--secret", "TOKEN=env:TOKEN"];
    let in_a_file =
        "cp /run/secrets/TOKEN s; git add s; git commit -qm s; git rm -q s; git commit -qm gone";
    let in_a_message = "git commit -q --allow-empty -F /run/secrets/TOKEN";
    for (number, script) in
        [in_a_file, &format!("{in_a_file}; git gc -q"), in_a_message].into_iter().enumerate()
    {
        let id =
            text(&run(&repository, &options, &format!("set -e; {script}; echo two > a"))["task"]);
        let apply = ["apply", &id, &repository.at(""), "--branch", &format!("b{number}")];
        ONLINE.hotcell(&apply).refuses(&["withheld", "secret", "--squash"]);
        ONLINE.hotcell(&[&apply[..], &["--squash"]].concat()).ok();
    }
    let clean =
        text(&run(&repository, &options, "echo two > a; git commit -qam clean; git gc -q")["task"]);
    ONLINE
        .hotcell(&["apply", &clean, &repository.at(""), "--branch", "clean"])
        .ok()
        .says("1 new commit");
    assert!(!repository.git(&["cat-file", "--batch", "--batch-all-objects"]).out().contains(TOKEN));
}
