//! The ledger, and the receipt that binds it.

use std::fs;

use hotcell_e2e::{Directory, Outcome, Run, denials, digest, find, text};
use serde_json::{Value, json};

use crate::{DAEMON, run};

#[test]
fn the_ledger_has_what_a_task_did_and_its_receipt_shows_any_change() {
    let repository = Directory::with(&[("input", "text"), ("doomed", "")]);
    let script = "(cat input > output); rm doomed; mkdir ~/.ssh; echo key > ~/.ssh/evidence_keys
        echo made > /artifacts/a; sleep 1000 > /dev/null 2>&1 &
        touch /etc/motd; perl -e 'syscall 165, $a = q(none), $b = q(/mnt), $c = q(tmpfs), 0, 0'; sh -c 'exit 3'; true";
    let result = run(&repository, &[], script);
    let task = text(&result["task"]);
    let events = DAEMON.ledger(&task);
    let shell = &find(&events, json!({ "kind": "exec", "argv": ["sh", "-c", script] }))["pid"];
    for wanted in [
        json!({ "kind": "mount", "source": "host", "path": "/workspace", "digest": result["base"] }),
        json!({ "kind": "mount", "source": "guest", "path": "/workspace" }),
        json!({ "kind": "exec", "argv": ["cat", "input"], "parent": shell, "uid": 1000 }),
        json!({ "kind": "exit", "status": 3 }),
        json!({ "kind": "exit", "action": "outlive", "program": "/usr/bin/sleep" }),
        json!({ "kind": "read", "path": "/workspace/input", "program": "/usr/bin/cat" }),
        json!({ "kind": "write", "source": "guest", "path": "/workspace/output", "class": "edit" }),
        json!({ "kind": "write", "source": "host", "path": "/workspace/doomed", "action": "deleted" }),
        json!({ "kind": "write", "path": "/home/user/.ssh/evidence_keys", "class": "credential" }),
        json!({ "kind": "artifact", "path": "/artifacts/a", "digest": digest("made\n") }),
    ] {
        find(&events, wanted);
    }
    assert_eq!(
        denials(&result),
        [
            "access /etc/motd: the guest's file permissions forbid it; --user root",
            "mount /mnt: only root may change mounts; --user root",
        ]
    );
    let found = DAEMON.hotcell(&["ledger", "--path", "evidence_keys", "--kind", "write"]).ok();
    assert_eq!(found.json()["of"], task);
    assert_eq!(DAEMON.tenant("stranger", "read").get("ledger?kind=exec").ok()["events"], json!([]));

    let (files, ledger) = (Directory::empty(), DAEMON.hotcell(&["ledger", &task]).ok().out());
    let mut previous = digest(&task);
    for (line, event) in ledger.lines().zip(&events) {
        assert_eq!(event["prev"], std::mem::replace(&mut previous, digest(line)));
    }
    DAEMON.hotcell(&["receipt", &task, "-o", &files.at("receipt")]).ok();
    DAEMON.hotcell(&["receipt", "--public-key", "-o", &files.at("key")]).ok();
    let verify = |ledger: &str| -> Outcome {
        files.write("ledger", ledger);
        let [receipt, key, ledger] = ["receipt", "key", "ledger"].map(|name| files.at(name));
        let mut verify =
            DAEMON.command(&["verify", "--json", &receipt, "--key", &key, "--ledger", &ledger]);
        verify.env("HOTCELL_HOME", files.at("no daemon")).run()
    };
    let facts = verify(&ledger).ok().json()["statement"]["predicate"].take();
    for name in
        ["task", "base", "result", "outcome", "emulated", "diff_verified", "policy", "ledger"]
    {
        assert!(facts[name] == result[name] && facts.get(name).is_some(), "{name}: {facts}");
    }
    assert_eq!((&facts["root"], &facts["ledger"]["head"]), (&json!(false), &json!(previous)));
    verify(&ledger.replacen("evidence_keys", "evidence_kays", 1)).exits(1).says("not verified");
    verify(&ledger[..ledger.trim_end().rfind('\n').unwrap() + 1]).exits(1).says("does not end");
    let mut receipt: Value = serde_json::from_str(&files.read("receipt")).unwrap();
    receipt["payload"] = text(&receipt["payload"]).replacen('e', "f", 1).into();
    fs::write(files.at("receipt"), receipt.to_string()).unwrap();
    verify(&ledger).exits(1).says("was changed");
}

#[test]
fn root_is_on_record_and_a_replay_that_differs_says_how() {
    let script = "mount -t tmpfs none /mnt; rm /etc/issue; head -c 9 /dev/urandom > random";
    let result = run(&Directory::empty(), &["--user", "root"], script);
    let task = text(&result["task"]);
    assert_eq!(result["root"], true);
    let events = DAEMON.ledger(&task);
    find(&events, json!({ "kind": "mount", "action": "mount", "verdict": "allowed" }));
    find(&events, json!({ "kind": "write", "action": "deleted", "path": "/etc/issue" }));
    let replay = DAEMON.hotcell(&["replay", "--json", &task]).exits(1).json();
    assert_eq!(replay["differences"][0]["original"], result["result"]);
}
