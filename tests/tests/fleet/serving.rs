//! Any host answers any request.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use hotcell_e2e::fleet::{CONTAINER, Fleet, SHORT_TIMEOUT, script, started};
use hotcell_e2e::{Answer, Directory, Events, Run, Running, changes, eventually, noise, text};
use serde_json::json;

use crate::{busybox_image, only};

#[test]
fn a_task_comes_in_at_one_host_runs_on_another_and_is_read_from_a_third() {
    let fleet = Fleet::start("tasks", 3, SHORT_TIMEOUT);
    let [front, runner, reader] = &fleet.hosts[..] else { unreachable!() };
    only(&fleet, 1);
    let repository = Directory::committed(&[("a/b/c.txt", "old\n"), ("same/d.txt", "same\n")]);
    repository.write("large", noise(1, 9 << 20));
    let work = "cat a/b/c.txt; echo new > a/b/c.txt; head -c 600000 large > part; echo note > /artifacts/note; echo bad >&2; exit 3";
    let ran =
        front.sh(&repository, &CONTAINER, work).exits(3).says(&format!("on {}", fleet.name_of(1)));
    let id = ran.task();
    assert_eq!(ran.out(), "old\n");

    let with_variable = [&CONTAINER[..], &["-e", "V=hidden-value"]].concat();
    front.sh(&repository, &with_variable, "test ${#V} = 12").ok();
    for file in fleet.hosts.iter().flat_map(|host| host.files("data")) {
        let content = std::fs::read(&file).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&content).contains("hidden-value"), "{file:?}");
    }

    // Its input comes by way of the front, and so does its end.
    let mut echo =
        front.script(&repository, &[&CONTAINER[..], &["-i"]].concat(), "echo ready; cat");
    let mut echo = Running::until_ready(echo.stdin(Stdio::piped()));
    echo.child.stdin.take().unwrap().write_all(b"typed").unwrap();
    assert_eq!(echo.finish().ok().out(), "typed");
    let waiting = script("echo ready; sleep 600");
    let mut attached = Events::of(front.api().request("POST", "tasks?attach=true").json(&waiting));
    let left = text(&attached.next().unwrap()["id"]);
    attached.until("ready\n");
    assert_eq!(reader.api().get(&format!("tasks/{left}/logs/stdout")).text(), "ready\n");
    assert_eq!(reader.api().get("tasks?finished=false").ok()["tasks"][0]["task"], left);
    drop(attached);
    assert_eq!(reader.api().finished(&left)["outcome"], "cancelled");

    // Its record is too large for a message.
    let mut large = script("echo $A$B$C$D$E$F | wc -c");
    let value =
        |seed| noise(seed, 60_000).iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    large["command"]["env"] =
        ["A", "B", "C", "D", "E", "F"].into_iter().zip((0..).map(value)).collect();
    let (stdout, _) =
        Events::of(front.api().request("POST", "tasks?attach=true").json(&large)).finish();
    assert_eq!(stdout, b"720001\n");

    let small = front.sh(&repository, &CONTAINER, "echo small > a/b/small").ok().task();
    runner.hotcell(&["down"]).ok();
    let logs = reader.hotcell(&["logs", &id]).ok();
    assert_eq!((logs.out(), logs.err()), ("old\n".into(), "bad\n".into()));
    let out = Directory::empty();
    out.write("patch", reader.hotcell(&["diff", &id]).ok().stdout);
    repository.git(&["apply", &out.at("patch")]).ok();
    assert_eq!(std::fs::read(repository.at("part")).unwrap(), noise(1, 600_000));
    reader.hotcell(&["artifacts", &id, &out.at("artifacts")]).ok();
    assert_eq!(out.read("artifacts/note"), "note\n");
    reader.api().get(&format!("tasks/{id}/report")).ok();
    assert!(front.hotcell(&["ledger", "--path", "a/b/c.txt"]).ok().out().contains(&id));

    // Each host signs with its own key, and the fleet publishes all three.
    out.write("ledger", reader.hotcell(&["ledger", &id]).ok().stdout);
    reader.hotcell(&["receipt", &id, "-o", &out.at("receipt")]).ok();
    front.hotcell(&["receipt", "--public-key", "-o", &out.at("keys")]).ok();
    let verify = |key: &str| {
        front.hotcell(&["verify", &out.at("receipt"), "--ledger", &out.at("ledger"), "--key", key])
    };
    verify(&out.at("keys")).ok();
    for host in front.hotcell(&["host", "list", "--json"]).ok().json().as_array().unwrap() {
        verify(&text(&host["receipt_key"])).exits(i32::from(host["state"] != "left"));
    }

    // With no host to take it, a task waits, and can be cancelled.
    let queued = text(&front.api().post("tasks", script("true")).ok()["task"]);
    assert_eq!(reader.api().get(&format!("tasks/{queued}?wait_ms=300")).ok()["state"], "queued");
    reader.hotcell(&["cancel", &queued]).ok();
    assert_eq!(front.api().finished(&queued)["outcome"], "cancelled");
    reader.hotcell(&["host", "drain", "--undo"]).ok();
    front.hotcell(&["replay", &id]).ok();

    // A result that went as a parcel can be read, and be a base that outlives its task.
    let blob = format!("blobs/{}", hotcell_e2e::digest("small\n"));
    assert_eq!(reader.api().get(&blob).text(), "small\n");
    let next = front
        .hotcell(
            &[&["run", "--from", &small], &CONTAINER[..], &["--", "cat", "a/b/small"]].concat(),
        )
        .ok();
    assert_eq!(next.out(), "small\n");
    front.hotcell(&["delete", &small]).ok();
    assert!(
        fleet
            .keys("tenants/default/blobs")
            .iter()
            .any(|key| key.ends_with(&blob[blob.len() - 64..]))
    );
}

#[test]
fn a_sandbox_is_reached_through_any_host_and_only_by_its_tenant() {
    let fleet = Fleet::start("sandboxes", 3, SHORT_TIMEOUT);
    let [front, holder, other] = &fleet.hosts[..] else { unreachable!() };
    only(&fleet, 1);
    let repository =
        Directory::with(&[("a.txt", "old\n"), ("echo.pl", include_str!("../templates/echo.pl"))]);
    let id = front.sandbox(&repository, &CONTAINER);
    let route = format!("sandboxes/{id}");
    assert_eq!(fleet.index_of(&other.api().get("sandboxes").ok()["sandboxes"][0]), 1);
    other.exec(&id, &[], "echo new > a.txt; echo printed").run().ok();
    let command =
        text(&front.api().get(&format!("{route}/commands")).ok()["commands"][0]["command"]);
    let content = noise(2, 3 << 20);
    front.api().send("PUT", &format!("{route}/files?path=b"), content.clone()).ok();
    assert!(other.api().get(&format!("{route}/files?path=b")).body == content);

    let server = Running::until_ready(&mut other.exec(&id, &[], "exec perl echo.pl"));
    let token =
        text(&front.hotcell(&["sandbox", "expose", &id, "8000", "--json"]).ok().json()["token"]);
    let mut visit =
        std::os::unix::net::UnixStream::connect(other.home.join("run/api.sock")).unwrap();
    let head = format!(
        "host: 8000-{id}.localhost\r\nhotcell-token: {token}\r\nconnection: upgrade\r\nupgrade: websocket"
    );
    write!(visit, "GET / HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    let mut seen = Vec::new();
    let mut until = |visit: &mut std::os::unix::net::UnixStream, end: &[u8]| {
        while !seen.ends_with(end) {
            let mut byte = [0];
            visit.read_exact(&mut byte).unwrap();
            seen.extend(byte);
        }
        String::from_utf8_lossy(&seen).into_owned()
    };
    assert!(until(&mut visit, b"\r\n\r\n").starts_with("HTTP/1.1 101"));
    visit.write_all(b"ping\n").unwrap();
    until(&mut visit, b"ping\n");

    // Neither a key of another tenant nor what hosts tell each other gets a client in.
    let stranger = fleet.tenant("stranger", json!({}));
    stranger[2].get(&route).problem(404, "not_found", "sandbox");
    let forged = stranger[2]
        .request("GET", &route)
        .header("hotcell-actor", r#"["default","admin","internal"]"#);
    Answer::to(forged).unwrap().problem(404, "not_found", "sandbox");
    let address = text(&front.api().get("hosts").ok()["hosts"][0]["address"]);
    let mut curl = std::process::Command::new("curl");
    assert_ne!(
        curl.args(["--silent", "--insecure", &format!("https://{address}/v1/status")]).run().status,
        0
    );
    TcpStream::connect(address).unwrap();

    other.hotcell(&["sandbox", "stop", &id]).ok();
    server.finish();
    holder.hotcell(&["host", "drain", "--wait"]).ok();
    holder.hotcell(&["down"]).ok();
    assert_eq!(
        changes(&front.hotcell(&["sandbox", "diff", &id, "--json"]).ok().json()),
        ["modified a.txt", "added b"]
    );
    assert_eq!(
        front.api().get(&format!("{route}/commands/{command}/logs/stdout")).text(),
        "printed\n"
    );
    assert!(!other.ledger(&id).is_empty());
    front.hotcell(&["sandbox", "rm", &id]).ok();
    other.api().get(&route).problem(404, "not_found", "sandbox");
    other.api().post("sandboxes", json!({})).problem(503, "unavailable", "drained");
}

#[test]
fn keys_tenants_and_templates_are_the_same_everywhere_at_once() {
    let fleet = Fleet::start("tenants", 3, SHORT_TIMEOUT);
    let owners: Vec<_> = fleet.hosts.iter().map(|host| host.api()).collect();
    // Each host makes the same new tenant.
    let keys: Vec<_> = std::thread::scope(|scope| {
        let making = owners
            .iter()
            .map(|api| scope.spawn(|| api.post("keys", json!({ "tenant": "acme" })).ok()));
        making.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    for (index, key) in keys.iter().enumerate() {
        let with_key =
            |host: usize| owners[(index + host) % 3].with_key(&text(&key["key"])).get("tasks");
        with_key(1).ok();
        owners[(index + 2) % 3].post(&format!("keys/{}/revoke", text(&key["id"])), json!({})).ok();
        with_key(1).problem(401, "unauthenticated", "key");
    }
    assert_eq!(owners[1].get("audit").text().matches("tenant.create").count(), 1);

    let acme = fleet.tenant("acme", json!({}));
    let (_dir, image) = busybox_image();
    let mut import = fleet.hosts[0].command(&["template", "import", "small", &image]);
    import.env("HOTCELL_KEY", acme[0].key.as_ref().unwrap()).run().ok();
    only(&fleet, 2);
    let mut request = script("readlink /bin/ls; sleep 600");
    request["sandbox"]["template"] = "small".into();
    let submit = |api: &hotcell_e2e::Api| {
        Answer::to(api.request("POST", "tasks").header("idempotency-key", "once").json(&request))
    };
    let ids: Vec<_> = std::thread::scope(|scope| {
        let sent: Vec<_> =
            acme.iter().map(|api| scope.spawn(|| submit(api).unwrap().ok())).collect();
        sent.into_iter().map(|thread| text(&thread.join().unwrap()["task"])).collect()
    });
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    assert_eq!(fleet.index_of(&started(&acme[1], &ids[0])), 2);
    acme[1].events(&format!("tasks/{}/events", ids[0])).until("busybox\n");

    owners[1].send("DELETE", "tenants/acme", "").ok();
    acme[2].get("tasks").problem(401, "unauthenticated", "key");
    eventually("nothing of the tenant is left", || {
        let files = fleet.hosts.iter().flat_map(|host| host.files("data/tenants"));
        let is_left = files.into_iter().any(|path| path.to_string_lossy().contains("acme"));
        (!is_left && fleet.keys("tenants/acme").is_empty()).then_some(())
    });
    let again = fleet.tenant("acme", json!({}));
    assert_eq!(again[2].get("tasks").ok()["tasks"], json!([]));
    again[2].get("templates/small").problem(404, "unknown_template", "small");
}
