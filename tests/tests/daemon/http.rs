//! Clients that misbehave.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use hotcell_e2e::{Events, Instance, eventually, text};
use serde_json::json;

#[test]
fn slow_cut_and_vanishing_clients_get_a_4xx_and_leak_nothing() {
    let instance = Instance::start_small(
        "clients",
        1,
        "[server]\nrequest_timeout = '2s'\n[host]\nsandboxes = 2",
    );
    let api = instance.api();
    // The first boot opens a blank drive that the daemon keeps.
    let first = json!({ "command": { "argv": ["true"] }, "sandbox": { "start": "boot" } });
    api.finished(&text(&api.post("tasks", first).ok()["task"]));
    instance.await_quiet();
    let descriptors = instance.descriptors();
    let open = |request: &str| {
        let mut stream = UnixStream::connect(instance.home.join("run/api.sock")).unwrap();
        stream.write_all(request.replace('\n', "\r\n").as_bytes()).unwrap();
        stream
    };
    let assert_answer = |mut stream: &UnixStream, status: &str, words: &str| {
        let mut answer = Vec::new();
        let _ = stream.read_to_end(&mut answer);
        let answer = String::from_utf8_lossy(&answer);
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(words),
            "{answer}"
        );
    };
    let post = |route: &str, length: u64, start: &str| {
        open(&format!("POST /v1/{route} HTTP/1.1\nhost: x\ncontent-length: {length}\n\n{start}"))
    };
    let stalled = [
        open("GET /v1/status HTTP/1.1\nhost"),
        post("tasks", 100, "{"),
        post("objects", 100, "hcpack1"),
    ];
    stalled.iter().for_each(|stream| assert_answer(stream, "408", "server.request_timeout"));
    let trickling = post("tasks", 100_000, "{");
    while (&trickling).write_all(b" ").is_ok() {
        std::thread::sleep(Duration::from_millis(300));
    }
    assert_answer(&trickling, "408", "bytes a second");
    assert_answer(&post("tasks", 1 << 40, ""), "413", "4194304 bytes");
    for route in ["tasks", "objects"] {
        let cut = post(route, 100, "hc");
        cut.shutdown(Shutdown::Write).unwrap();
        assert_answer(&cut, "400", "cut short");
    }
    assert_answer(&open("NOT HTTP AT ALL\n\n"), "400", "");
    assert_answer(
        &open(&format!("GET /v1/status HTTP/1.1\nlong: {}\n\n", "x".repeat(300_000))),
        "431",
        "",
    );

    // Clients leave while attached to a task and a command, watching, waiting and creating.
    let sandbox = api.sandbox();
    let command = api.start(&sandbox, "cat /dev/zero | head -c 3000000; sleep 3000");
    let mut attached = Events::of(
        api.request("POST", "tasks?attach=true")
            .json(&json!({ "command": { "argv": ["sh", "-c", "echo ready; sleep 3000"] } })),
    );
    let task = text(&attached.next().unwrap()["id"]);
    attached.until("ready\n");
    let routes = [
        format!("{command}/events"),
        format!("{command}?wait_ms=3000000"),
        format!("{sandbox}/files/watch?path=."),
        format!("{sandbox}/files?path=/usr/bin/node"),
    ];
    let leavers = routes.map(|route| open(&format!("GET /v1/{route} HTTP/1.1\nhost: x\n\n")));
    let queued = post("sandboxes", 0, "");
    let usage = || api.get("tenants/default").ok()["usage"].take();
    eventually("the creation is queued", || (usage()["queued"] == 1).then_some(()));
    drop((leavers, queued));
    eventually("the queue is empty", || (usage()["queued"] == 0).then_some(()));
    drop(attached);
    assert_eq!(api.finished(&task)["outcome"], "cancelled");
    let booting = r#"{"sandbox": {"start": "boot"}}"#;
    let creating = post("sandboxes", booting.len() as u64, booting);
    eventually("it is booting", || (usage()["sandboxes"] == 2).then_some(()));
    drop(creating);
    eventually("only the first sandbox is left", || (usage()["sandboxes"] == 1).then_some(()));
    assert_eq!(api.get(&command).ok()["state"], "running");
    api.send("DELETE", &sandbox, "").ok();
    instance.await_quiet();
    eventually("the descriptors are as they were", || {
        (instance.descriptors() <= descriptors).then_some(())
    });
    assert_eq!(
        (instance.vms().len(), api.get("sandboxes").ok()["sandboxes"].take()),
        (1, json!([]))
    );
}
