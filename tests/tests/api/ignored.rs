//! Edits are kept apart from build output, as git would keep them.

use hotcell_e2e::{Directory, changes};
use serde_json::json;

use crate::daemon;

const FILES: &[(&str, &str)] = &[
    (".gitignore", "build/\n*.log\n!keep.log\n*.pyc\n/top\n"),
    ("build/tracked", "old\n"),
    ("src/.gitignore", "local\n"),
    ("src/main.py", "old\n"),
];
const SCRIPT: &str = "mkdir -p build/deep src/__pycache__ src/top
    for file in build/tracked build/new build/deep/new a.log keep.log top src/top/kept src/local local \
        src/__pycache__/m.pyc src/main.py private; do echo new > $file; done";

#[test]
fn what_git_would_ignore_is_left_out_and_summarised() {
    let repository = Directory::committed(FILES);
    repository.write(".git/info/exclude", "private\n");
    let result = daemon().result(&repository, &[], SCRIPT, 0);

    repository.sh(SCRIPT);
    repository.git(&["add", "--all"]);
    let staged = repository.git(&["diff", "--cached", "--name-only"]).out();
    let paths: Vec<_> =
        result["changes"].as_array().unwrap().iter().map(|change| &change["path"]).collect();
    assert_eq!(json!(paths), json!(staged.lines().collect::<Vec<_>>()));
    let summary = [("a.log", 1), ("build", 2), ("private", 1), ("src", 2), ("top", 1)];
    let summary =
        summary.map(|(path, files)| json!({ "path": path, "files": files, "bytes": files * 4 }));
    assert_eq!((&result["ignored"], &result["hidden_by_task"]), (&json!(summary), &json!([])));
}

#[test]
fn include_ignored_brings_it_in() {
    let result = daemon().result(&Directory::with(FILES), &["--include-ignored"], SCRIPT, 0);
    assert_eq!((changes(&result).len(), &result["ignored"]), (12, &json!([])));
}

#[test]
fn ignored_output_may_pass_every_limit() {
    let script = "mkdir build; cd build; truncate -s 1T huge; perl -e 'mkdir q(d) and chdir q(d) for 1..400'";
    let result = daemon().result(&Directory::with(&FILES[..1]), &[], script, 0);
    assert_eq!((changes(&result).len(), &result["ignored"][0]["bytes"]), (0, &json!(1u64 << 40)));
}

#[test]
fn rules_that_the_task_wrote_hide_no_base_file_and_are_pointed_out() {
    let script =
        "printf 'main.py\\nbackdoor\\n' >> .gitignore; echo x | tee backdoor src/main.py a.log
        mkdir hideout; echo '*' > hideout/.gitignore; echo x > hideout/payload";
    let run = daemon().sh(&Directory::with(FILES), &[], script).ok();
    let run =
        run.says("rules that the task wrote: backdoor, hideout/.gitignore, hideout/payload\n");
    let result = daemon().hotcell(&["diff", "--json", &run.task()]).ok().json();
    assert_eq!(changes(&result), ["modified .gitignore", "modified src/main.py"]);
}

#[test]
fn rules_above_a_subdirectory_apply() {
    let repository =
        Directory::committed(&[(".gitignore", "/service/out\n*.o\n"), ("service/main.c", "")]);
    let run =
        ["run", "--json", "--repo", &repository.at("service"), "touch", "out", "main.o", "new.c"];
    let first = daemon().hotcell(&run).ok().json();
    assert_eq!(changes(&first), ["added new.c"]);
    let chained =
        ["run", "--json", "--from", first["task"].as_str().unwrap(), "touch", "out", "next.c"];
    assert_eq!(changes(&daemon().hotcell(&chained).ok().json()), ["added next.c"]);
}
