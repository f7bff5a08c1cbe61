//! Caches that fall back, stay as they are, and come from sandboxes.

use hotcell_e2e::{Directory, Run, text};
use serde_json::{Value, json};

use crate::daemon;

fn of_each(caches: &Value, field: &str) -> Value {
    caches.as_array().unwrap().iter().map(|cache| cache[field].clone()).collect()
}

#[test]
fn only_downloads_fall_back_and_only_a_changed_cache_is_published() {
    let repository = Directory::with(&[("package-lock.json", "1")]);
    let paths = ["/home/user/.npm", "node_modules", "/var/a", "/var/b", "/var/c", "/var/d"];
    let mut options = vec!["--project", "fallback", "--trust", "internal"];
    options.extend(paths.iter().flat_map(|path| ["--cache", path]));
    let run = |script: &str| daemon().result(&repository, &options, script, 0);
    let all = paths.join(" ");
    let first = run(&format!("for it in {all}; do echo one > $it/file; done"));
    assert_eq!(of_each(&first["caches"], "published"), json!(vec![true; 6]));
    let second = run(&format!(
        "for it in {all}; do cat $it/file; touch $it/x; rm $it/x; done; echo two > /var/d/file"
    ));
    assert_eq!(second["stdout"], "one\n".repeat(6));
    assert_eq!(
        of_each(&second["caches"], "published"),
        json!([false, false, false, false, false, true])
    );

    repository.write("package-lock.json", "2");
    let third = daemon().sh(&repository, &options, "ls -A ~/.npm node_modules").ok().says("newest");
    assert_eq!(third.out(), "/home/user/.npm:\nfile\n\nnode_modules:\n");
    let record = daemon().api().finished(&third.task());
    assert_eq!(
        of_each(&record["caches"], "fallback"),
        json!([first["caches"][0]["key"], null, null, null, null, null])
    );
    let other = ["--project", "another", "--trust", "internal", "--cache", paths[0]];
    assert_eq!(daemon().result(&repository, &other, "ls -A ~/.npm", 0)["stdout"], "");
    daemon()
        .sh(&repository, &[&options[..], &["--cache", "/var/e"]].concat(), "true")
        .refuses(&["at most 6"]);
}

#[test]
fn a_sandbox_publishes_for_the_lock_files_that_it_has_now() {
    let repository = Directory::with(&[("deps.lock", "1")]);
    let options = ["--project", "published", "--cache", "/var/deps"];
    let trust: &[_] =
        if hotcell_e2e::profile::is_container() { &[] } else { &["--trust", "internal"] };
    let id = daemon().sandbox(&repository, &[&options, trust].concat());
    daemon().exec(&id, &[], "printf 2 > deps.lock; echo warm > /var/deps/file").run().ok();
    daemon().hotcell(&["sandbox", "publish", &id]).ok();
    let found = || text(&daemon().result(&repository, &options, "ls /var/deps", 0)["stdout"]);
    assert_eq!(found(), "");
    repository.write("deps.lock", "2");
    assert_eq!(found(), "file\n");
    daemon().exec(&id, &[], "echo more > /var/deps/file").run().ok();
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}
