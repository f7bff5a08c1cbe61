//! Secrets that the guest has as files.

use std::fs;

use hotcell_e2e::internet::TOKEN;
use hotcell_e2e::{Directory, Run, changes, find, text};
use serde_json::json;

use crate::{DAEMON, run};

const SECRET: [&str; 2] = ["--secret", "TOKEN=env:TOKEN"];

#[test]
fn a_secret_is_readable_and_in_nothing_that_is_kept() {
    let script = r#"s=/run/secrets/TOKEN; wc -c < $s; echo x 2> /dev/null > $s && exit 1
        cat $s; echo; base64 $s; head -c 9 $s; sleep 1; tail -c +10 $s; echo
        echo s3cr3t%2Fvalue%2Bof%20the-token | tr -d , >&2; /bin/true $(cat $s)
        (echo before; cat $s) > leak; base64 $s > /artifacts/leak; echo fine | tee fine > /artifacts/fine"#;
    let result = run(&Directory::empty(), &SECRET, &script.replace("%2F", ",%2F"));
    let (stdout, masked) = (text(&result["stdout"]), "*".repeat(TOKEN.len()));
    let lines: Vec<_> = stdout.lines().collect();
    assert_eq!([lines[0], lines[1], lines[3]], [&TOKEN.len().to_string(), &masked, &masked]);
    assert!(
        lines[2].starts_with(&masked) && text(&result["stderr"]).starts_with(&masked),
        "{result}"
    );
    assert_eq!(changes(&result), ["added fine"]);
    assert_eq!(result["artifacts"].as_array().unwrap().len(), 1);
    assert_eq!(
        result["withheld"],
        json!([{ "path": "leak", "artifact": false }, { "path": "leak", "artifact": true }])
    );
    let task = text(&result["task"]);
    let events = DAEMON.ledger(&task);
    find(&events, json!({ "kind": "secret", "action": "read", "program": "/usr/bin/base64" }));
    find(&events, json!({ "argv": ["/bin/true", "***************", "*********"] }));
    find(&events, json!({ "kind": "secret", "action": "revoke", "name": "TOKEN" }));
    let kept = DAEMON.files("").into_iter().filter(|path| {
        let top = path.strip_prefix(&DAEMON.home).unwrap();
        top.starts_with("data") || top.starts_with("daemon.log")
    });
    let kept: Vec<_> =
        kept.filter(|path| path.metadata().is_ok_and(|it| it.len() < 8 << 20)).collect();
    assert!(kept.len() > 5);
    for path in kept {
        let bytes = fs::read(&path).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(TOKEN), "{}", path.display());
    }

    DAEMON.hotcell(&["replay", &task]).refuses(&["TOKEN", "--secret"]);
    let mut replay = DAEMON.command(&[&["replay", &task], &SECRET[..]].concat());
    assert_eq!(replay.env("TOKEN", TOKEN).run().ok().out(), "the same result\n");
}

#[test]
fn the_memory_of_a_sandbox_with_a_secret_is_saved_only_on_demand() {
    let repository = Directory::with(&[("token", TOKEN)]);
    let id = DAEMON
        .sandbox(&Directory::empty(), &["--secret", &format!("A=@{}", repository.at("token"))]);
    DAEMON.hotcell(&["sandbox", "fork", &id]).refuses(&["--allow-secrets"]);
    DAEMON.exec(&id, &[], "cat /run/secrets/A; echo kept > ~/c").run().ok();
    DAEMON.hotcell(&["sandbox", "pause", &id]).ok().says("only its files");
    let saved = DAEMON.files("data").into_iter().filter(|it| it.to_string_lossy().contains(&id));
    assert!(saved.into_iter().all(|file| !file.ends_with("memory")));
    DAEMON.hotcell(&["sandbox", "resume", &id]).ok();
    let back = DAEMON.exec(&id, &[], "cat ~/c; wc -c < /run/secrets/A").run().ok();
    assert_eq!(back.out(), format!("kept\n{}\n", TOKEN.len()));
    let reader = DAEMON.tenant("default", "read");
    reader.get(&format!("sandboxes/{id}/files?path=/run/secrets/A")).problem(
        403,
        "forbidden",
        "secret",
    );
    let copy = DAEMON.hotcell(&["sandbox", "fork", &id, "--allow-secrets"]).ok().out();
    let shown = DAEMON.exec(copy.trim(), &[], "cat /run/secrets/A").run().ok().out();
    assert_eq!(shown, "*".repeat(TOKEN.len()));
    find(&DAEMON.ledger(copy.trim()), json!({ "kind": "secret", "action": "read", "name": "A" }));
    for id in [&id, copy.trim()] {
        DAEMON.hotcell(&["sandbox", "rm", id]).ok();
    }
    let refused =
        DAEMON.sh(&repository, &["--secret", "A=plain-value"], "true").refuses(&["NAME=@FILE"]);
    assert!(!refused.err().contains("plain-value"));
}
