//! Usage, events, webhooks, volumes and commits, through any host.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use hotcell_e2e::fleet::{CONTAINER, Fleet, SHORT_TIMEOUT, script};
use hotcell_e2e::{Directory, Run, eventually, text};
use serde_json::json;

use crate::only;

/// Returns the URL of a webhook's receiver, and the ids of the events that it gets.
fn receiver() -> (String, mpsc::Receiver<String>) {
    let (listener, (ids, received)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                line.strip_prefix("webhook-id: ").inspect(|id| _ = ids.send(id.to_string()));
                // To the sender, an answer before its request is an error.
                if line.is_empty() {
                    _ = (&stream).write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
                }
            }
        }
    });
    (url, received)
}

#[test]
fn work_counts_once_and_every_host_has_the_same_events_also_after_a_loss() {
    let fleet = Fleet::start("metering", 2, SHORT_TIMEOUT);
    let apis = fleet.tenant("acme", json!({ "ceiling": ["127.0.0.1:*"] }));
    let (url, received) = receiver();
    apis[1].post("webhooks", json!({ "url": url })).ok();
    let mut follower = apis[1].events("events?follow=true");
    let run = |host: usize| {
        apis[host].finished(&text(&apis[host].post("tasks", script("true")).ok()["task"]))
    };
    let sandbox = json!({ "sandbox": script("")["sandbox"] });
    only(&fleet, 0);
    let route = format!("sandboxes/{}", text(&apis[0].post("sandboxes", sandbox).ok()["sandbox"]));
    let mut tasks = vec![run(1)];
    apis[0].post(&format!("{route}/pause"), json!({})).ok();
    only(&fleet, 1);
    tasks.push(run(0));
    eventually("its host gives it up", || {
        apis[0].get("sandboxes").ok()["sandboxes"][0]["host"].is_null().then_some(())
    });
    apis[0].post(&format!("{route}/resume"), json!({})).ok();
    let ended = apis[0].post(&format!("{route}/stop"), json!({})).ok();
    apis[0].send("DELETE", &format!("tasks/{}", text(&tasks[0]["task"])), "").ok();

    let followed = Vec::from_iter(follower.by_ref().take(8));
    let running =
        tasks.iter().chain([&ended]).map(|it| it["usage"]["running_seconds"].as_f64().unwrap());
    let running: f64 = running.sum();
    for api in &apis {
        assert_eq!(api.get("events").ok()["events"], json!(followed));
        let rows = api.get("usage").ok()["rows"].take();
        assert_eq!(json!([rows[0]["tasks"], rows[0]["sandboxes"], rows[1]]), json!([2, 1, null]));
        assert!((rows[0]["running_seconds"].as_f64().unwrap() - running).abs() < 1e-3, "{rows}");
    }

    fleet.hosts[0].kill_daemon();
    run(1);
    let mut missing = HashSet::<_>::from_iter(
        followed.into_iter().chain(follower.take(2)).map(|it| text(&it["id"])),
    );
    assert_eq!(missing.len(), 10);
    eventually("all are delivered", || {
        received.try_iter().for_each(|id| _ = missing.remove(&id));
        missing.is_empty().then_some(())
    });
    fleet.up(&fleet.hosts[0]).run().ok();
    assert_eq!(apis[0].get("usage").ok()["rows"][0]["tasks"], 3);
}

#[test]
fn a_volume_and_a_synced_sandboxs_commits_reach_another_host() {
    let (fleet, repository) =
        (Fleet::start("volumes", 2, ""), Directory::committed(&[("a", "one\n")]));
    let [first, second] = [&fleet.hosts[0], &fleet.hosts[1]];
    second.hotcell(&["volume", "create", "data", "--trust", "internal"]).ok();
    let options = [&CONTAINER[..], &["--with-git", "--volume", "data:/data"]].concat();
    only(&fleet, 0);
    let id = first.sandbox(&repository, &options);
    second.exec(&id, &[], "echo kept > /data/file; echo two > a; git commit -qam agent").run().ok();
    repository.git(&["commit", "--allow-empty", "--message", "upstream"]);
    second.hotcell(&["sandbox", "sync", &id, "--repo", &repository.at("")]).ok();
    first.hotcell(&["sandbox", "pause", &id]).ok();

    only(&fleet, 1);
    second
        .hotcell(&[&["sandbox", "create", "--repo", &repository.at("")], &options[..]].concat())
        .refuses(&["one writer"]);
    let listed = || second.api().get("sandboxes").ok()["sandboxes"][0].take();
    eventually("its host gives it up", || listed()["host"].is_null().then_some(()));
    second.hotcell(&["sandbox", "resume", &id]).ok();
    second.exec(&id, &[], "echo more >> /data/file").run().ok();
    second.hotcell(&["sandbox", "stop", &id]).ok();

    only(&fleet, 0);
    first.hotcell(&["gc"]).ok();
    second.hotcell(&["down"]).ok();
    let next = first.sandbox(&repository, &options);
    assert_eq!(first.exec(&next, &[], "cat /data/file").run().ok().out(), "kept\nmore\n");
    first.hotcell(&["apply", &id, &repository.at(""), "--branch", "agent"]).ok();
    repository.git(&["merge", "--ff-only", "agent"]);
    assert_eq!(repository.read("a"), "two\n");
    first.hotcell(&["receipt", &id]).ok();
    first.hotcell(&["report", &id, "--output", &repository.at("report.html")]).ok();
}
