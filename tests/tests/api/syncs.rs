//! A sandbox whose upstream moves.

use hotcell_e2e::{Directory, Outcome, Run, changes};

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
