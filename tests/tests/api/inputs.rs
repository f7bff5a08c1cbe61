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
fn the_guest_blames_and_commits_under_the_nearest_identity() {
    let repository = Directory::committed(&[("file", "one\n")]);
    repository.write("file", "one\ntwo\n");
    repository.git(&["commit", "--all", "--message", "second"]);
    let look = ["blame -s file", "diff HEAD~1", "log --format=%s"];
    let at_home = look.map(|it| repository.git(&Vec::from_iter(it.split(' '))).out()).concat();
    let commit = "git commit -q --allow-empty -m new; git log -1 --format='%an <%ae>'";
    let script = format!(
        "git {}; {commit}; git config --global user.name Own; {commit}",
        look.join("; git ")
    );
    let result = daemon().result(&repository, &["--with-git"], &script, 0);
    assert_eq!(
        result["stdout"],
        at_home + "Hotcell <hotcell@localhost>\nOwn <hotcell@localhost>\n"
    );

    // What `upload` prints is enough for the API.
    let flags = ["--with-git", "--depth", "1", "--git-author", "Bot <bot@example.com>"];
    let upload = ["upload", "--json", "--repo", &repository.at("")];
    let sandbox = daemon().hotcell(&[&upload[..], &flags].concat()).ok().json()["sandbox"].take();
    let argv = ["sh", "-c", &format!("git rev-list --count HEAD; {commit}")];
    let (api, task) =
        (daemon().api(), serde_json::json!({ "command": { "argv": argv }, "sandbox": sandbox }));
    let id =
        hotcell_e2e::text(&api.post("tasks", hotcell_e2e::profile::in_request(task)).ok()["task"]);
    api.finished(&id);
    assert_eq!(api.get(&format!("tasks/{id}/logs/stdout")).text(), "1\nBot <bot@example.com>\n");
    daemon().sh(&repository, &["--with-git", "--depth", "0"], "true").refuses(&["from 1, or full"]);
}
