//! The stream of events, and webhooks. The SDK's tests check the signatures.

use hotcell_e2e::internet::{PROXY_PORT, PUBLIC};
use hotcell_e2e::{Directory, Running, eventually, text};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::INTERNET;

fn kinds(events: &[Value]) -> String {
    Vec::from_iter(events.iter().map(|event| text(&event["event"]))).join(" ")
}

#[test]
fn a_follower_gets_each_event_once_and_in_order_across_a_crash() {
    let (daemon, empty) = (crate::start("events", ""), Directory::empty());
    let mut follower = Running::start(&mut daemon.command(&["events", "--follow", "--json"]));
    let mut next = |count| {
        Vec::from_iter((0..count).map(|_| serde_json::from_str::<Value>(&follower.line()).unwrap()))
    };
    let script = "curl -s denied.test; curl -s denied.test; exit 3";
    let task = daemon.result(&empty, &["--label", "job=1", "--allow", "web.test"], script, 3);
    let of_task = next(3);
    assert_eq!(kinds(&of_task), "task.started denied task.finished");
    assert!(
        of_task
            .iter()
            .all(|it| it["task"] == task["task"] && it["labels"] == json!({ "job": "1" }))
    );
    assert!(text(&of_task[1]["denial"]["subject"]).contains("denied.test"));
    assert_eq!((&of_task[2]["exit_code"], &of_task[2]["usage"]), (&json!(3), &task["usage"]));

    let id = daemon.sandbox(&empty, &[]);
    daemon.kill_daemon();
    INTERNET.up(&daemon);
    for step in ["pause", "pause", "resume", "rm"] {
        daemon.hotcell(&["sandbox", step, &id]).ok();
    }
    let of_sandbox = next(4);
    assert_eq!(kinds(&of_sandbox), "sandbox.started sandbox.paused sandbox.resumed sandbox.ended");
    follower.signal(Signal::INT);

    let page = |query: &str| daemon.api().get(&format!("events?{query}"));
    let after = page(&format!("cursor={}&limit=2", text(&of_task[2]["cursor"]))).ok();
    assert_eq!(after, json!({ "events": of_sandbox[..2], "next_cursor": of_sandbox[1]["cursor"] }));
    assert_eq!(
        page("cursor=now").ok(),
        json!({ "events": [], "next_cursor": of_sandbox[3]["cursor"] })
    );
    page("cursor=17&follow=true").problem(400, "invalid_request", "cursor");
    assert_eq!(daemon.tenant("other", "read").get("events").ok()["events"], json!([]));
}

#[test]
fn a_dead_webhook_says_why_and_later_gets_all_that_it_missed() {
    let (daemon, empty) = (crate::start("webhooks", ""), Directory::empty());
    let create = |url: &str| daemon.hotcell(&["webhook", "create", url]);
    daemon.result(&empty, &[], "echo before the webhook", 0);
    let secret = create("https://api.test/hooks/late").ok().out();
    let error = || daemon.hotcell(&["webhook", "list", "--json"]).ok().json()[0]["error"].take();
    let task = daemon.result(&empty, &[], "true", 0);
    assert!(
        text(&eventually("it fails", || Some(error()).filter(Value::is_string))).contains("404")
    );

    daemon.kill_daemon();
    INTERNET.web.files.write("hooks/late", "");
    INTERNET.up(&daemon);
    eventually("it recovers", || error().is_null().then_some(()));
    let posted = eventually("both arrive", || {
        Some(INTERNET.web.posted("/hooks/late")).filter(|it| it.len() > 1)
    });
    assert_eq!(kinds(&posted), "task.started task.finished");
    assert!(posted.iter().all(|event| event["task"] == task["task"]));
    let key = secret.trim().strip_prefix("whsec_").unwrap();
    let stored = daemon.files("data").into_iter().filter_map(|file| std::fs::read(file).ok());
    assert!(!stored.into_iter().any(|bytes| String::from_utf8_lossy(&bytes).contains(key)));

    for (url, words) in [
        ("http://private.test/hooks/never", "private address"),
        ("http://host.test/hooks/never", "host address"),
        ("http://127.0.0.1/hooks/never", "ceiling"),
        ("https://nowhere.test/", "cannot find"),
        ("ftp://web.test/", "write https://"),
    ] {
        create(url).refuses(&[words]);
    }
    // The rules hold at each delivery, a redirect is not followed, and the certificate counts.
    for url in [
        "https://api.test/redirect",
        "https://forged.test/hooks/never",
        "http://web.test/hooks/never",
    ] {
        create(url).ok();
    }
    daemon
        .hotcell(&[
            "tenant",
            "set",
            "default",
            "--disallow",
            "*:*",
            "--allow",
            "api.test",
            "--allow",
            "forged.test",
        ])
        .ok();
    daemon.result(&empty, &[], "true", 0);
    let errors = eventually("all three fail", || {
        let listed = daemon.hotcell(&["webhook", "list", "--json"]).ok().json();
        (0..3)
            .map(|index| Some(listed[index]["error"].as_str()?.to_owned()))
            .collect::<Option<Vec<_>>>()
    });
    for (error, words) in errors.iter().zip(["ceiling", "certificate", "302"]) {
        assert!(error.contains(words), "{error}");
    }
    assert!(INTERNET.web.requests("/hooks/never").is_empty());
}

#[test]
fn a_webhook_that_fails_now_and_then_does_not_wait_ever_longer() {
    let daemon = crate::start("flaky-webhook", "");
    daemon.hotcell(&["webhook", "create", "https://api.test/hooks/flaky"]).ok();
    let script = "for n in $(seq 10); do curl -s denied$n.test; done; true";
    daemon.result(&Directory::empty(), &["--allow", "web.test"], script, 0);
    // The next daemon finds all events waiting. Twelve pauses that double would take 20 minutes.
    daemon.kill_daemon();
    INTERNET.web.files.write("hooks/flaky", "");
    INTERNET.up(&daemon);
    let posted = eventually("all arrive", || {
        Some(INTERNET.web.posted("/hooks/flaky")).filter(|it| it.len() >= 12)
    });
    assert_eq!(kinds(&posted), format!("task.started {}task.finished", "denied ".repeat(10)));
}

#[test]
fn a_webhook_goes_through_the_upstream_proxy_until_it_is_removed() {
    let daemon = crate::start(
        "proxied-webhooks",
        &format!("[egress]\nupstream_proxy = 'http://{PUBLIC}:{PROXY_PORT}'"),
    );
    daemon.hotcell(&["tenant", "set", "default", "--allow", "web.test:8080"]).ok();
    let run = || daemon.result(&Directory::empty(), &[], "true", 0);
    let [first, _] = ["removed", "kept"].map(|name| {
        INTERNET.web.files.write(format!("hooks/{name}"), "");
        let url = format!("http://web.test:8080/hooks/{name}");
        daemon
            .hotcell(&["webhook", "create", &url, "--event", "task.finished", "--json"])
            .ok()
            .json()
    });
    let count = |name: &str| INTERNET.web.posted(&format!("/hooks/{name}")).len();
    run();
    eventually("it arrives", || (count("removed") == 1).then_some(()));
    daemon.hotcell(&["webhook", "rm", &text(&first["webhook"])]).ok();
    run();
    eventually("the other gets both", || (count("kept") == 2).then_some(()));
    assert_eq!(count("removed"), 1);
    assert!(INTERNET.web.requests(&format!("connect {PUBLIC}:8080")).len() >= 3);
}
