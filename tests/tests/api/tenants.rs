//! Keys, the audit log, and deletion.

use std::fs;

use hotcell_e2e::{Answer, Directory, Run, digest, eventually, profile, text};
use serde_json::json;

use crate::daemon;

/// Whether any file of the daemon's records, stores, output or drives holds these bytes. Only the
/// ballast and the images of templates are larger.
fn is_stored(bytes: &str) -> bool {
    let mut files = daemon().files("data");
    files.retain(|path| path.metadata().is_ok_and(|file| file.len() < 24 << 20));
    let mut grep = std::process::Command::new("grep");
    grep.env("LC_ALL", "C").args(["-qsF", bytes]).args(files).run().status == 0
}

#[test]
fn a_key_is_shown_once_kept_hashed_and_can_be_revoked() {
    let made = daemon()
        .hotcell(&["key", "create", "--tenant", "keyed", "--description", "for \x1b[31mtests"])
        .ok();
    let key = made.out().trim().to_owned();
    assert!(
        key.len() == 52
            && key.strip_prefix("e2b_").unwrap().bytes().all(|byte| byte.is_ascii_hexdigit())
    );
    let with_key = |arguments: &[&str]| daemon().command(arguments).env("HOTCELL_KEY", &key).run();
    assert_eq!(with_key(&["status", "--json"]).ok().json()["tenant"], "keyed");
    with_key(&["key", "create", "--tenant", "keyed"]).refuses(&["scope admin"]);
    daemon().hotcell(&["key", "create", "--tenant", "../Up"]).refuses(&["a-z"]);
    let table = daemon().hotcell(&["key", "list", "--tenant", "keyed"]).ok().out();
    assert!(
        table.lines().count() == 2 && !table.contains(['\x1b']) && !table.contains(&key),
        "{table}"
    );
    let id = table.lines().nth(1).unwrap().split(' ').next().unwrap();

    let (api, admin) = (daemon().api().with_key(&key), daemon().tenant("keyed", "admin"));
    let task = admin.submit("echo ready; cat");
    let mut events = api.events(&format!("tasks/{task}/events"));
    events.until("ready\n");
    daemon().hotcell(&["key", "revoke", &key]).refuses(&["by its id"]);
    daemon().hotcell(&["key", "revoke", id]).ok();
    assert_eq!(events.count(), 0);
    with_key(&["tasks"]).refuses(&["valid key"]);
    admin.send("POST", &format!("tasks/{task}/stdin?end=true"), "").ok();
    assert_eq!(admin.finished(&task)["outcome"], "exited");

    let audit = admin.get("audit").ok();
    let actions: Vec<_> = audit["entries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| text(&entry["action"]))
        .filter(|it| it != "tenant.set")
        .collect();
    assert_eq!(actions, ["key.revoke", "key.create", "key.create", "tenant.create"]);
    assert_eq!(
        (&audit["entries"][0]["actor"], &audit["entries"][0]["detail"]),
        (&json!("owner"), &json!(id))
    );
    assert!(is_stored(id) && !is_stored(&key[4..]) && !daemon().log().contains(&key[4..]));
}

#[test]
fn an_idempotency_key_gives_one_task_and_lists_come_in_pages() {
    let (api, other) = (daemon().tenant("repeater", "run"), daemon().tenant("repeater-two", "run"));
    let submit = |api: &hotcell_e2e::Api, key: &str, word: &str| {
        let request = api.request("POST", "tasks").header("idempotency-key", key);
        Answer::to(
            request.json(&profile::in_request(json!({ "command": { "argv": ["echo", word] } }))),
        )
        .unwrap()
    };
    let answers = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| submit(&api, "once", "a"))).map(|it| it.join().unwrap())
    });
    let first = text(&answers[0].ok()["task"]);
    assert!(answers.iter().all(|answer| answer.ok()["task"] == first.as_str()));
    assert_eq!(
        answers.iter().filter(|answer| answer.headers.contains_key("idempotent-replayed")).count(),
        3
    );
    api.finished(&first);
    assert_eq!(submit(&api, "once", "a").ok()["outcome"], "exited");
    submit(&api, "once", "b").problem(409, "conflict", "Idempotency-Key");
    submit(&api, &"k".repeat(256), "a").problem(400, "invalid_request", "255");
    assert_ne!(submit(&other, "once", "a").ok()["task"], first.as_str());

    let second = text(&submit(&api, "twice", "a").ok()["task"]);
    let page = api.get("tasks?limit=1").ok();
    let next = api.get(&format!("tasks?limit=1&cursor={}", text(&page["next_cursor"]))).ok();
    assert_eq!([&page, &next].map(|page| text(&page["tasks"][0]["task"])), [second, first]);
    assert!(next["next_cursor"].is_null());
    api.get("tasks?cursor=x").problem(400, "invalid_request", "cursor");
    api.get("tasks?limit=1001").problem(400, "invalid_request", "1000");
    api.get("tasks?state=asleep").problem(400, "invalid_request", "state");
}

#[test]
fn deletion_takes_the_data_along() {
    let api = daemon().tenant("leaver", "admin");
    let hotcell = |arguments: &[&str]| {
        daemon().command(arguments).env("HOTCELL_KEY", api.key.as_ref().unwrap()).run()
    };
    let repository = Directory::with(&[("file", "words-of-the-base")]);
    let run = |script| {
        hotcell(&["run", "--repo", &repository.at(""), "--", "sh", "-c", script]).ok().task()
    };
    let (doomed, kept) =
        (run("echo words-of-the-doomed | tee out"), run("echo words-of-the-kept > out"));
    assert!(is_stored("words-of-the-doomed"));
    hotcell(&["delete", &doomed]).ok();
    hotcell(&["logs", &doomed]).refuses(&["no task"]);
    assert_eq!(api.get(&format!("blobs/{}", digest("words-of-the-doomed\n"))).status, 404);
    assert!(!is_stored("words-of-the-doomed"));
    assert!(hotcell(&["diff", &kept]).ok().out().ends_with("+words-of-the-kept\n"));

    let before = daemon().jails();
    let (sandbox, running) = (api.sandbox(), api.submit("echo ready; sleep 3000"));
    api.events(&format!("tasks/{running}/events")).until("ready\n");
    api.events(&format!("{}/events", api.start(&sandbox, "echo ready; sleep 3000")))
        .until("ready\n");
    daemon().hotcell(&["tenant", "delete", "leaver"]).ok();
    api.get("tasks").problem(401, "unauthenticated", "key");
    // Only its usage stays, with the ids of its work.
    assert!(!is_stored("words-of-the") && !is_stored(&format!(r#""task":"{kept}""#)));
    assert!(
        [daemon().files("data"), daemon().files("cache")]
            .concat()
            .iter()
            .all(|path| !path.to_string_lossy().contains("leaver"))
    );
    eventually("its first guest is gone", || {
        before.iter().any(|jail| !fs::exists(jail).unwrap()).then_some(())
    });
    assert!(
        daemon()
            .hotcell(&["audit", "--limit", "500"])
            .ok()
            .out()
            .lines()
            .any(|line| line.contains("tenant.delete") && line.contains("leaver"))
    );

    // A new tenant of the same name inherits nothing.
    let heir = daemon().tenant("leaver", "admin");
    assert_eq!(heir.get("tasks").ok()["tasks"], json!([]));
    let entries = heir.get("audit").ok()["entries"].as_array().unwrap().len();
    assert_eq!(entries, 2 + usize::from(profile::is_container()));
    daemon().hotcell(&["tenant", "delete", "default"]).refuses(&["cannot be deleted"]);
}
