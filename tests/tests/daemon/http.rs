//! TCP, TLS, and clients that misbehave.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use hotcell_e2e::{Directory, Events, Instance, Run, eventually, text};
use serde_json::{Value, json};

#[test]
fn tcp_has_tls_and_no_route_without_a_key() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let instance = Instance::new("tls", "[server]\nlisten = '0.0.0.0:7070'");
    instance.hotcell(&["up"]).refuses(&["in the clear", "server.tls"]);
    let server = format!(
        "[log]\nlevel = 'debug'\n[server]\nlisten = '127.0.0.1:{port}'\ntls = {{ certificate = 'cert.pem', private_key = 'key.pem' }}"
    );
    fs::write(instance.home.join("config.toml"), Instance::small_config(0, &server)).unwrap();
    instance.hotcell(&["up"]).refuses(&["server.tls", "cert.pem"]);
    let make = "req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1";
    Command::new("openssl").args(make.split(' ')).current_dir(&instance.home).run().ok();
    instance.hotcell(&["up"]).ok();

    let (url, certificate) = (format!("https://127.0.0.1:{port}"), instance.home.join("cert.pem"));
    let paths = instance.api().get("openapi.json").ok()["paths"].take();
    for method in ["get", "post", "put", "patch", "delete"] {
        let paths =
            paths.as_object().unwrap().iter().filter(|(_, item)| item.get(method).is_some());
        let urls: Vec<_> =
            paths.map(|(path, _)| format!("{url}{}", path.replace(['{', '}'], ""))).collect();
        let mut curl = Command::new("curl");
        let answers = curl
            .args(["--silent", "--request", &method.to_uppercase(), "--cacert"])
            .arg(&certificate)
            .args(&urls)
            .run()
            .ok()
            .out();
        assert_eq!(
            answers.matches(r#""status":401,"code":"unauthenticated""#).count(),
            urls.len(),
            "{answers}"
        );
    }

    let api = instance.tenant("remote", "admin");
    let key = api.key.as_deref().unwrap();
    let repository = Directory::empty();
    let mut run = instance.script(&repository, &[], "echo over tls");
    assert_eq!(
        run.env("HOTCELL_URL", &url)
            .env("HOTCELL_KEY", key)
            .env("HOTCELL_CA", &certificate)
            .run()
            .ok()
            .out(),
        "over tls\n"
    );
    instance
        .command(&["tasks"])
        .env("HOTCELL_URL", &url)
        .env("HOTCELL_KEY", key)
        .run()
        .refuses(&["HOTCELL_CA"]);

    // Wherever a client puts its key, the log does not get it.
    for route in [key.to_owned(), format!("tasks/{key}?key={key}")] {
        assert_eq!(api.get(&route).status, 404);
    }
    api.post("keys", json!({ "description": key })).ok();
    api.post("tasks", json!({ "command": { "argv": [key], "user": key } })).ok();
    instance.await_quiet();
    let log = instance.log();
    let lines: Vec<Value> =
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(
        lines.iter().any(|line| line["route"] == "/v1/tasks/{task}" && line["tenant"] == "remote"),
        "{log}"
    );
    assert!(!log.contains(&key[4..]));
}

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
