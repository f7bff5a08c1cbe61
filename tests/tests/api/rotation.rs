//! The host's keys are replaced while it serves.

use std::fs;
use std::process::Command;

use hotcell_e2e::internet::TOKEN;
use hotcell_e2e::service::{Visitor, request};
use hotcell_e2e::{Directory, Instance, Run, eventually, text};
use serde_json::{Value, json};

use crate::{INTERNET, start};

#[test]
fn old_receipts_verify_after_a_new_key_has_begun_to_sign() {
    let (instance, files) = (Instance::start_small("receipt-keys", 0, ""), Directory::empty());
    let save = |name: &str| {
        let task = instance.sh(&Directory::empty(), &[], "true").ok().task();
        instance.hotcell(&["receipt", &task, "-o", &files.at(name)]).ok();
        instance
            .hotcell(&["receipt", "--public-key", "-o", &files.at(&format!("{name}.pem"))])
            .ok();
    };
    save("old");
    instance.tenant("other", "admin").post("rotations", json!({ "key": "receipts" })).problem(
        403,
        "forbidden",
        "",
    );
    let keys = instance.hotcell(&["host", "rotate", "receipts", "--json"]).ok().json();
    instance.kill_daemon();
    instance.up();
    save("new");
    let verifies = |receipt: &str, key: &str| {
        instance.hotcell(&["verify", &files.at(receipt), "--key", key]).status == 0
    };
    let (newest, [old, all]) =
        (text(&keys["keys"][0]), ["old.pem", "new.pem"].map(|it| files.at(it)));
    assert!(verifies("old", &all) && verifies("new", &all) && verifies("new", &newest));
    assert!(!verifies("new", &old) && !verifies("old", &newest));
    assert!(instance.hotcell(&["audit"]).ok().out().contains("host.rotate"));
}

#[test]
fn all_that_was_encrypted_works_on_and_the_old_key_opens_none_of_it() {
    let (instance, empty) = (start("rotation", ""), Directory::empty());
    let api = instance.api();
    instance.hotcell(&["tenant", "set", "default", "--allow", "web.test"]).ok();
    INTERNET.web.files.write("hooks/rotated", "");
    instance
        .hotcell(&[
            "webhook",
            "create",
            "http://web.test/hooks/rotated",
            "--event",
            "task.finished",
        ])
        .ok();
    let task = instance.sh(&empty, &["--env", "A=of-the-task"], "echo $A").ok().task();
    let mut create = instance.command(&["sandbox", "create", "--repo", &empty.at("")]);
    create.args(["--secret", "TOKEN=env:TOKEN", "--env", "A=of-the-sandbox"]).env("TOKEN", TOKEN);
    let sandbox = create.run().ok().out().trim().to_owned();
    let visitor = Visitor::deploy(&api, "site", &request("one", json!({ "pool": 0 })));

    let rotate = || _ = instance.hotcell(&["host", "rotate", "secrets"]).ok();
    assert!(!visitor.answers_during(2, rotate).is_empty());
    // Each of these writes a record from what the daemon has in memory.
    instance.hotcell(&["sandbox", "pause", &sandbox]).ok();
    instance.sh(&empty, &[], "true").ok();
    eventually("the webhook has both", || {
        (INTERNET.web.posted("/hooks/rotated").len() == 2).then_some(())
    });
    api.post("services/site/rollback", json!({ "revision": 1 })).ok();
    instance.hotcell(&["down"]).ok();

    let mut keys: Value =
        serde_json::from_slice(&fs::read(instance.home.join("data/host-keys.json")).unwrap())
            .unwrap();
    let count = |key: Value| {
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("opened_by.py"), &key.to_string()]);
        python.arg(instance.home.join("data/records.db")).run().ok().json()
    };
    assert_eq!(count(keys["key"].take()), json!([]));
    assert_eq!(
        count(keys["later_keys"][0].take()),
        json!(["evidence", "sandboxes", "services", "webhooks"])
    );

    INTERNET.up(&instance);
    instance.hotcell(&["sandbox", "resume", &sandbox]).ok();
    let shown =
        instance.exec(&sandbox, &[], "echo $A; wc -c < /run/secrets/TOKEN").run().ok().out();
    assert_eq!(shown, format!("of-the-sandbox\n{}\n", TOKEN.len()));
    instance.hotcell(&["replay", &task]).ok();
    assert_eq!(visitor.get("/").ok()["version"], "one");

    instance.hotcell(&["host", "rotate", "tokens"]).ok();
    assert_eq!(visitor.get("/").status, 401);
    let again = api.post("services/site/rollback", json!({ "revision": 1 })).ok();
    assert_eq!(Visitor::of(&api, &again).get("/").status, 200);
}
