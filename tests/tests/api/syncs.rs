//! A sandbox whose upstream moves.

use hotcell_e2e::{Directory, Instance, Outcome, Run, changes};

use crate::daemon;

const LINES: &str = "1\n2\n3\n4\n5\n6\n7\n";

#[track_caller]
fn sh(sandbox: &str, script: &str) -> String {
    daemon().exec(sandbox, &[], &format!("set -e; {script}")).run().ok().out()
}

fn sync(sandbox: &str, repository: &Directory, options: &[&str]) -> Outcome {
    daemon()
        .hotcell(&[&["sandbox", "sync", sandbox, "--repo", &repository.at("")], options].concat())
}

fn diff(sandbox: &str) -> Vec<String> {
    changes(&daemon().hotcell(&["sandbox", "diff", sandbox, "--json"]).ok().json())
}

fn commit(repository: &Directory, script: &str) {
    repository.sh(script);
    repository.git(&["add", "--all"]);
    repository.git(&["commit", "--message", "upstream"]);
}

#[test]
fn files_and_commits_arrive_while_processes_run_on_and_the_branch_merges() {
    let repository =
        Directory::committed(&[("text", LINES), ("old/file", "x"), (".gitignore", "*.o\n")]);
    let id = daemon().sandbox(&repository, &["--with-git"]);
    let sleeper = daemon().api().start(&format!("sandboxes/{id}"), "sleep 3000");
    commit(&repository, "echo first > first");
    sync(&id, &repository, &[]).ok();
    assert_eq!(
        sh(&id, "git status --short; git rev-parse HEAD"),
        repository.git(&["rev-parse", "HEAD"]).out()
    );
    assert!(diff(&id).is_empty());

    sh(&id, "sed -i s/^2/agent/ text; git commit -qam agent; echo draft > draft; touch built.o");
    commit(
        &repository,
        "sed -i s/^6/upstream/ text; rm -r old; mkdir new; echo n > new/tracked.o; git add -f new; ln -s text link; chmod +x first",
    );
    for _ in 0..2 {
        sync(&id, &repository, &[]).ok();
        let seen = sh(
            &id,
            "cat link; git status --short; git fsck --strict --no-dangling; ls -F . new | xargs; git rev-list --count HEAD",
        );
        assert_eq!(
            seen,
            "1\nagent\n3\n4\n5\nupstream\n7\n?? draft\n.: built.o draft first* link@ new/ text new: tracked.o\n5\n"
        );
        assert_eq!(diff(&id), ["added draft", "modified text"]);
    }
    assert_eq!(daemon().api().get(&sleeper).ok()["state"], "running");
    sh(&id, "echo edited > new/tracked.o");
    daemon().hotcell(&["sandbox", "pause", &id]).ok();
    assert_eq!(diff(&id), ["added draft", "modified new/tracked.o", "modified text"]);
    daemon().hotcell(&["sandbox", "stop", &id]).ok();

    daemon().hotcell(&["apply", &id, &repository.at(""), "--branch", "agent"]).ok();
    repository.git(&["merge", "--ff-only", "agent"]);
    assert_eq!(
        repository.read("text") + &repository.read("draft"),
        "1\nagent\n3\n4\n5\nupstream\n7\ndraft\n"
    );
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn a_conflict_changes_nothing_until_markers_are_asked_for_and_git_then_finishes_the_merge() {
    let repository = Directory::committed(&[("text", LINES)]);
    let id = daemon().sandbox(&repository, &["--with-git"]);
    sh(&id, "sed -i s/^2/agent/ text; git commit -qam agent");
    commit(&repository, "sed -i s/^2/upstream/ text; echo new > new");
    sync(&id, &repository, &[]).refuses(&["conflict in \"text\"", "--markers"]);
    assert_eq!(sh(&id, "ls; git status --short; git rev-list --count HEAD"), "text\n2\n");

    sync(&id, &repository, &["--markers"]).exits(1).says("conflict: text").says("unfinished");
    assert_eq!(sh(&id, "git status --short; grep -c '^[<=>]' text"), "A  new\nUU text\n3\n");
    sh(&id, "sed -i '/^[<=>]/d' text; git commit -qa --no-edit");
    daemon().hotcell(&["apply", &id, &repository.at(""), "--branch", "agent"]).ok();
    repository.git(&["merge", "--ff-only", "agent"]);
    assert_eq!(repository.read("text"), LINES.replace('2', "agent\nupstream"));
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn the_files_follow_gits_merge_through_renames_and_a_round_trip() {
    let repository = Directory::committed(&[
        ("text", LINES),
        ("d/file", "x"),
        ("dirty", "1\n"),
        (".gitignore", "*.o\n"),
    ]);
    repository.write("dirty", "2\n");
    let id = daemon().sandbox(&repository, &["--with-git"]);
    let take_branch = |name: &str| {
        daemon().hotcell(&["apply", &id, &repository.at(""), "--branch", name]).ok();
        repository.git(&["merge", "--ff-only", name]);
    };
    sh(&id, "sed -i s/^2/agent/ text; git commit -qm agent text; touch d/built.o");
    repository.sh("git mv text moved; git rm -qr d; echo file > d; git add d; echo 3 > dirty");
    repository.git(&["commit", "--message", "rename"]);
    sync(&id, &repository, &[]).ok();
    assert_eq!(
        sh(&id, "git status --short; cat d dirty; sed -n 2p moved"),
        " M dirty\nfile\n3\nagent\n"
    );

    take_branch("first");
    sh(&id, "sed -i s/^agent/again/ moved; git commit -qm again moved");
    repository.git(&["commit", "--allow-empty", "--message", "unrelated"]);
    sync(&id, &repository, &[]).ok();
    take_branch("second");
    assert_eq!(repository.read("moved"), LINES.replace('2', "again"));
    assert_eq!(repository.git(&["status", "--short"]).out(), " M dirty\n");
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn a_sync_brings_back_no_dropped_commit_and_no_older_history() {
    let repository = Directory::committed(&[("older", "")]);
    commit(&repository, "rm older; echo hunter2 > password");
    let id = daemon().sandbox(&repository, &["--with-git", "--depth", "1"]);
    commit(&repository, "touch newer");
    sync(&id, &repository, &[]).ok();
    assert_eq!(sh(&id, "git commit -q --allow-empty -m agent; git rev-list --all --count"), "3\n");
    repository.git(&["reset", "--hard", "HEAD~2"]);
    commit(&repository, "touch rewritten");
    sync(&id, &repository, &[]).refuses(&["rewritten", "hotcell apply --branch"]);
    assert_eq!(sh(&id, "git status --short; ls"), "newer\npassword\n");
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn a_tenant_at_its_quota_can_still_sync_and_get_its_commits() {
    let (daemon, repository) =
        (Instance::start_small("full-quota", 1, ""), Directory::committed(&[("a", "")]));
    daemon.hotcell(&["tenant", "set", "default", "--sandboxes", "1"]).ok();
    let id = daemon.sandbox(&repository, &["--with-git"]);
    daemon.exec(&id, &[], "touch new").run().ok();
    daemon.hotcell(&["sandbox", "sync", &id, "--repo", &repository.at("")]).ok();
    daemon.hotcell(&["apply", &id, &repository.at(""), "--branch", "new"]).ok();
}

#[test]
fn without_git_a_sync_merges_files_and_a_reset_goes_back_to_the_start() {
    let repository = Directory::with(&[("text", LINES)]);
    let id = daemon().sandbox(&repository, &[]);
    sh(&id, "sed -i s/^2/agent/ text");
    repository.sh("sed -i s/^6/upstream/ text; head -c 3000000 /dev/zero > large");
    sync(&id, &repository, &[]).ok();
    assert_eq!(diff(&id), ["modified text"]);
    assert_eq!(sh(&id, "xargs < text; wc -c < large"), "1 agent 3 4 5 upstream 7\n3000000\n");
    daemon().hotcell(&["sandbox", "reset", &id]).ok();
    assert_eq!((sh(&id, "ls"), diff(&id)), ("text\n".into(), Vec::new()));
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}
