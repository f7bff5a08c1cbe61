//! A sandbox's artifacts, report and receipt.

use hotcell_e2e::{Directory, Run, digest};
use serde_json::{Value, json};

use crate::daemon;

#[test]
fn a_sandbox_keeps_its_artifacts_through_a_pause_and_signs_them_at_its_end() {
    let (repository, files) = (Directory::committed(&[("file", "old\n")]), Directory::empty());
    repository.git(&["config", "remote.origin.url", "https://me:hunter2@git.example/app.git"]);
    let id = daemon().sandbox(&repository, &["--rev", "HEAD"]);
    let exec = |script| daemon().exec(&id, &[], script).run().ok();
    let versions = |list: &Value| {
        let artifacts = list["artifacts"].as_array().unwrap().iter();
        json!(Vec::from_iter(artifacts.map(|it| json!([it["path"], it["version"], it["digest"]]))))
    };
    let list = || versions(&daemon().hotcell(&["artifacts", "--json", &id]).ok().json());
    exec("echo 1 > /artifacts/log; echo true >> ~/.profile; echo new > file; echo shown");
    assert_eq!([list(), list()], [(); 2].map(|()| json!([["log", 1, digest("1\n")]])));
    daemon().hotcell(&["receipt", &id]).refuses(&["sandbox stop"]);
    daemon().hotcell(&["report", &id, "-o", &files.at("early")]).ok();
    assert!(files.read("early").contains("gets its receipt when it ends"));

    exec("echo 2 > /artifacts/log");
    for step in ["pause", "stop"] {
        daemon().hotcell(&["sandbox", step, &id]).ok();
    }
    daemon().hotcell(&["gc"]).ok();
    daemon().hotcell(&["artifacts", &id, &files.at("saved")]).ok();
    assert_eq!(files.read("saved/log"), "2\n");
    daemon().hotcell(&["receipt", &id, "-o", &files.at("receipt")]).ok();
    files.write("ledger", daemon().hotcell(&["ledger", &id]).ok().stdout);
    let verify = ["verify", "--json", &files.at("receipt"), "--ledger", &files.at("ledger")];
    let facts = daemon().hotcell(&verify).ok().json()["statement"]["predicate"].take();
    assert_eq!(versions(&facts), json!([["log", 1, digest("1\n")], ["log", 2, digest("2\n")]]));
    let commit = repository.git(&["rev-parse", "HEAD"]).out();
    assert_eq!(
        facts["revision"],
        json!({ "repository": "https://***@git.example/app.git", "commit": commit.trim() })
    );

    assert!(
        daemon().hotcell(&["report", &id]).ok().out().contains("~/.profile [persistence.shell]")
    );
    daemon().hotcell(&["report", &id, "-o", &files.at("page")]).ok();
    for part in ["holds for this ledger", "+new\n", "<pre>shown\n"] {
        assert!(files.read("page").contains(part), "{part}");
    }
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
    daemon().hotcell(&["receipt", &id]).refuses(&["no sandbox"]);
}
