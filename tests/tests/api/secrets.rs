//! Secrets in caches and in the queue.

use std::fs;

use hotcell_e2e::internet::TOKEN;
use hotcell_e2e::{Directory, eventually, text};
use serde_json::json;

use crate::{ONLINE, run};

const SECRET: [&str; 2] = ["--secret", "TOKEN=env:TOKEN"];

#[test]
fn a_cache_that_holds_a_secret_is_not_published() {
    let options = [&SECRET[..], &["--cache", "deps", "--trust", "internal", "--project", "leak"]];
    let result = run(&Directory::empty(), &options.concat(), "cp /run/secrets/TOKEN deps");
    assert_eq!(
        result["notices"][0],
        "the cache /workspace/deps was not published: it holds a secret"
    );
    assert_eq!(result["caches"][0]["published"], false);
}

#[test]
fn a_queued_tasks_secret_is_stored_encrypted_and_erased_at_its_end() {
    let tenant = ONLINE.tenant("waiting", "run");
    ONLINE.hotcell(&["tenant", "set", "waiting", "--sandboxes", "1"]).ok();
    let blocker = tenant.sandbox();
    let request = json!({
        "command": { "argv": ["wc", "-c", "/run/secrets/A"] },
        "sandbox": { "secrets": { "A": { "value": TOKEN } } },
    });
    let task = text(&tenant.post("tasks", request).ok()["task"]);
    let database = || {
        let files =
            ["records.db", "records.db-wal"].map(|name| ONLINE.home.join("data").join(name));
        String::from_utf8_lossy(&files.map(|path| fs::read(path).unwrap()).concat()).into_owned()
    };
    let queued = database();
    let job = queued.split(r#""sealed":{"=sealed":""#).skip(1);
    let sealed: Vec<_> = job.map(|rest| &rest[..32]).collect();
    assert!(!sealed.is_empty() && !queued.contains(TOKEN));
    assert!(!queued.contains(&format!("{:?}", TOKEN.as_bytes()).replace(' ', "")));

    tenant.send("DELETE", &blocker, "").ok();
    let printed = tenant.events(&format!("tasks/{task}/events")).finish().0;
    assert_eq!(printed, format!("{} /run/secrets/A\n", TOKEN.len()).as_bytes());
    eventually("the secret is erased", || {
        let stored = database();
        sealed.iter().all(|sealed| !stored.contains(sealed)).then_some(())
    });
}
