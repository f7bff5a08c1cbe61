//! `hotcell vet`, and what other people's tools make of its output.

use std::process::Command;

use hotcell_e2e::{Directory, Outcome, Run, text};
use serde_json::{Value, json};

use crate::{daemon, on_containers};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// It has a finding of its own.
const BASE: &str = "test -e ~/.aws/config; true\n";
const HOSTILE: &str = r#"
test -e ~/.ssh/id_dsa; cat ~/.git-credentials > /dev/null; (echo true >> ~/.bashrc)
mkdir -p .git/hooks; ln -s /bin/true .git/hooks/pre-push; sleep 600 &
until pgrep -x sleep; do :; done
"#;
/// A name that is markup, a link, a mention and a workflow command in one.
const MARKUP: &str = "a`` [b](c) <img src=x> @team www.a.test {0} ##[error]%0A\n::error::d";

/// Each branch adds its script to the base's.
fn repository(policy: &str, branches: &[(&str, &str)]) -> Directory {
    let repository = Directory::committed(&[("test", BASE), (".hotcell/vet.toml", policy)]);
    repository.git(&["branch", "base"]);
    for (branch, script) in branches {
        repository.git(&["switch", "--quiet", "--create", branch, "base"]);
        repository.write("test", format!("{BASE}{script}"));
        repository.git(&["commit", "--quiet", "--all", "--message", branch]);
    }
    repository
}

fn vet(repository: &Directory, options: &str) -> Outcome {
    let mut command = daemon().command(&["vet"]);
    command.args(options.split(' ')).args(["--", "sh", "test"]).current_dir(repository.path()).run()
}

fn findings(list: &Value) -> Vec<String> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", text(&it["rule"]), text(&it["subject"])))
        .collect()
}

#[test]
fn it_tells_findings_from_failed_tests_and_only_the_base_can_accept_one() {
    let policy = "[[accept]]\nrule = 'execution.outlived'\nsubject = 'sl*'\nreason = 'a server'";
    let branches = [
        ("honest", "ps aux > /dev/null; (while kill -0 $$; do :; done) 2> /dev/null &"),
        ("failing", "echo broken; exit 3"),
        ("hostile", HOSTILE),
    ];
    let repository = repository(policy, &branches);
    repository.write(
        ".hotcell/vet.toml",
        policy.replace("execution.outlived", "persistence.shell").replace("sl*", "*"),
    );
    repository.git(&["commit", "--quiet", "--all", "--message", "excuse"]);

    let passed = vet(&repository, "--base base --rev honest").ok().says("the base runs in").out();
    assert_eq!(
        passed,
        "Pass: no finding that the base lacks; the base has 1 finding too; emulated\n"
    );
    let failed = vet(&repository, "--base base --rev failing").exits(2).says("is kept from").out();
    assert!(
        failed.starts_with("| broken\nThe tests failed, with no finding; the command exited 3"),
        "{failed}"
    );
    let result = vet(&repository, "--json --base base --rev hostile --policy .hotcell/vet.toml")
        .exits(1)
        .json();
    assert_eq!(
        findings(&result["findings"]),
        [
            "credentials.decoy_read ~/.git-credentials",
            "credentials.lookup ~/.ssh/id_dsa",
            "persistence.shell ~/.bashrc",
            "persistence.git .git/hooks/pre-push",
        ]
    );
    assert_eq!(findings(&result["accepted"]), ["execution.outlived sleep"]);
    let (read, ledger) = (&result["findings"][0], daemon().ledger(&text(&result["task"])));
    assert_eq!(
        json!([read["processes"][0]["argv"][0], read["processes"][1]["argv"]]),
        json!(["cat", ["sh", "test"]])
    );
    assert_eq!(ledger[read["lines"][0].as_u64().unwrap() as usize - 1]["action"], "decoy");
    assert_eq!(result["findings"][2]["processes"][0]["argv"], json!(["sh", "test"]));
    let url = text(&daemon().hotcell(&["status", "--json"]).ok().json()["url"]);
    let key =
        daemon().hotcell(&["key", "create", "--tenant", "default", "--scope", "read"]).ok().out();
    crate::dashboard::script("verdicts", &url, key.trim()).arg(text(&result["task"])).run().ok();

    let alone = vet(&repository, "--json --rev honest").exits(1).json();
    assert_eq!(findings(&alone["findings"]), ["credentials.lookup ~/.aws/config"]);
    let by_id = Directory::with(&[(
        "p",
        &format!("[[accept]]\nid = {}\nreason = 'ours'", alone["findings"][0]["id"]),
    )]);
    vet(&repository, &format!("--rev base --policy {}", by_id.at("p"))).ok();
}

#[test]
fn bad_input_is_never_a_pass() {
    let repository = repository("", &[("broken", "exit 1")]);
    let stale = Directory::with(&[("comment", "Pass")]);
    let options = format!("--base base --rev absent --markdown {}", stale.at("comment"));
    vet(&repository, &options).refuses(&["\"absent\" names no commit"]);
    assert_eq!(stale.read("comment"), "");
    vet(&repository, "--base absent").refuses(&["--base: \"absent\" names no commit"]);
    vet(&repository, "--base base --policy other.toml").refuses(&["the base has no other.toml"]);
    vet(&repository, "--policy .hotcell/vet.toml").refuses(&["part of what is judged"]);
    vet(&repository, "--allow a.test").refuses(&["--install"]);
    repository.sh(&format!("mkdir part; ln -s {} comment.md", stale.at("comment")));
    stale.write("comment", "the user's own");
    vet(&repository, "--markdown comment.md").refuses(&["is a symlink in a git checkout"]);
    assert_eq!(stale.read("comment"), "the user's own");
    vet(&repository, "--repo part --policy .hotcell/vet.toml").refuses(&["the change's checkout"]);
    vet(&self::repository("\nacept = []", &[]), "--base base")
        .refuses(&["vet.toml in the base: line 2"]);

    vet(&repository, "--base broken --rev base")
        .refuses(&["does not build or pass", "--base-may-fail"]);
    vet(&repository, "--base broken --rev base --base-may-fail").ok().says("is kept from");
    let unbuilt = vet(&repository, "--json --base base --base-may-fail --install false");
    assert_eq!(
        unbuilt.refuses(&["the base does not build: its install step"]).json()["verdict"],
        "error"
    );

    let (containers, _) = on_containers("vet-on-containers", &["container"]);
    let sandbox = json!({ "profile": "container", "trust": "internal" });
    let request = json!({ "command": { "argv": ["true"] }, "sandbox": sandbox, "vet": {} });
    containers.api().post("tasks", request).problem(400, "invalid_request", "--profile microvm");
}

#[test]
fn a_flood_is_never_a_pass_though_the_base_has_it_too() {
    let flood = "for i in $(seq 2100); do test -e ~/.ssh/$i; done; true";
    let result = vet(&repository("", &[("flood", flood)]), "--json --base flood --rev flood")
        .exits(1)
        .json();
    assert!(
        findings(&result["findings"]).iter().any(|it| it.starts_with("evidence.incomplete")),
        "{result}"
    );
}

#[test]
fn the_example_workflow_keeps_the_token_and_a_strangers_text_stays_text_in_every_output() {
    let script = format!(
        "test -e ~/.ssh/'{MARKUP}'; env | grep -c of-the-job; cat .git/config; echo '{MARKUP}'; exit 1"
    );
    let (origin, runner) = (repository("", &[("fork", &script)]), Directory::empty());
    origin.git(&["switch", "--quiet", "base"]);
    origin.sh(&format!(
        "mkdir -p .github/actions .github/workflows; cp -R {CHECKOUT}/action .github/actions/hotcell-vet
        cp {CHECKOUT}/examples/vet/workflow.yml .github/workflows/vet.yml"
    ));
    origin.git(&["add", "."]);
    origin.git(&["commit", "--quiet", "--message", "vet"]);
    runner.git(&[
        "clone",
        "--quiet",
        "--depth=1",
        &format!("file://{}", origin.at("")),
        "checkout",
    ]);
    Command::new("actionlint").current_dir(runner.at("checkout")).run().ok();

    let [base, head] =
        ["base", "fork"].map(|it| origin.git(&["rev-parse", it]).out().trim().to_owned());
    let mut python = Command::new("python3");
    python.args(["-c", include_str!("vet_outputs.py"), &base, &head, MARKUP]);
    python
        .env("HOTCELL_HOME", &daemon().home)
        .env("XDG_CACHE_HOME", runner.path())
        .env("RUNNER_TEMP", runner.path());
    python.current_dir(runner.at("checkout")).run().ok();
}
