//! What a guest can reach, and what it is told about the rest.

use std::process::Stdio;

use hotcell_e2e::internet::{HOST, PROXY_PORT, PUBLIC, bash};
use hotcell_e2e::{Run, Running, denials, eventually, find, text};
use serde_json::json;

use crate::{DAEMON, INTERNET, run, start};

#[test]
fn without_a_rule_nothing_leaves_and_each_refusal_names_its_flag() {
    let script = format!("get web.test 80; get {PUBLIC} 8080; echo > /dev/udp/{PUBLIC}/53");
    let outcome = DAEMON.sh(&bash("closed", &script), &[], "bash script").ok();
    let task = outcome.says("to allow it: --allow web.test").task();
    assert_eq!(
        denials(&DAEMON.api().finished(&task)),
        [
            "web.test: there is no network without a rule; --allow web.test".to_owned(),
            format!("{PUBLIC}:8080: there is no network without a rule; --allow {PUBLIC}:8080"),
            format!("UDP to {PUBLIC}:53: only TCP leaves a guest; -"),
        ]
    );
    assert!(INTERNET.web.requests("closed").is_empty());
}

#[test]
fn a_rule_opens_its_names_and_ports_and_nothing_behind_them() {
    let script = format!(
        "get web.test 80; get files.cdn.test 80; get api.test 8080; get {PUBLIC} 8080
        mark=forbidden; get web.test 8080; get {PUBLIC} 80; get web.test 80 api.test
        get private.test 80; get loopback.test 80; get host.test 80; get {HOST} 8080"
    );
    let rules =
        "web.test *.cdn.test api.test:8080 11.0.0.0/24:8080 private.test loopback.test host.test";
    let options: Vec<_> = rules.split(' ').flat_map(|rule| ["--allow", rule]).collect();
    let result = run(&bash("opened", &script), &options, "bash script");
    assert_eq!(result["stdout"], "200\n200\n200\n200\n-\n-\n403\n-\n-\n-\n-\n");
    assert_eq!([4, 0], ["opened", "forbidden"].map(|mark| INTERNET.web.requests(mark).len()));
    let denials = denials(&result).join("\n");
    for words in [
        "web.test:8080: no rule allows it; --allow web.test:8080",
        "web.test:80: its Host header names api.test",
        "private.test:80: 10.9.0.2 is a private address",
        "loopback.test:80: 127.0.0.1 is a loopback address",
        "host.test:80: 11.0.0.1 is a host address",
    ] {
        assert!(denials.contains(words), "{words} is not in\n{denials}");
    }
    let events = DAEMON.ledger(&text(&result["task"]));
    find(&events, json!({ "action": "lookup", "host": "files.cdn.test", "rule": "*.cdn.test" }));
    find(&events, json!({ "action": "connect", "address": PUBLIC, "verdict": "allowed" }));
    let closed = find(&events, json!({ "action": "close", "host": "api.test", "source": "host" }));
    assert!(closed["sent"] == 45 && closed["received"].as_u64() > Some(45), "{closed}");
}

#[test]
fn a_sandbox_cannot_reach_its_neighbour() {
    let server = DAEMON.sandbox(&bash("neighbour", "get 198.18.0.2 8080"), &["--allow", "*:*"]);
    let serve = r#"perl -MIO::Socket -e '$s = IO::Socket::INET->new(LocalPort => 8080, Listen => 5) or die;
        exit if fork; close STDOUT; close STDERR; print { $c = $s->accept } "HTTP/1.1 200 OK\n" while 1'
        bash script"#;
    assert_eq!(DAEMON.exec(&server, &[], serve).run().ok().out(), "200\n");
    let script =
        format!("get 198.18.0.2 8080; get 198.18.0.1 8080; get {HOST} 8080; get {PUBLIC} 8080");
    let result = run(&bash("neighbour", &script), &["--allow", "*:*"], "bash script");
    assert_eq!(result["stdout"], "-\n-\n-\n200\n");
    DAEMON.hotcell(&["sandbox", "rm", &server]).ok();
}

#[test]
fn a_sandboxs_network_outlives_the_daemon_and_closes_on_command() {
    let config = format!(
        "[egress]\nconnections = 2\nupstream_proxy = 'http://name:word@web.test:{PROXY_PORT}'"
    );
    let instance = start("changing", &config);
    let id = instance.sandbox(&bash("changing", "eval \"$1\""), &["--allow", "web.test:8080"]);
    let exec =
        |script: &str| instance.command(&["sandbox", "exec", &id, "--", "bash", "script", script]);
    assert_eq!(exec("get web.test 8080").run().ok().out(), "200\n");
    let tunnels = INTERNET.web.requests(&format!("connect {PUBLIC}:8080"));
    assert!(tunnels.len() == 1 && tunnels[0].contains("basic bmftztp3b3jk"), "{tunnels:?}");
    instance.kill_daemon();
    INTERNET.up(&instance);

    let hold = r"for n in 4 5; do eval exec $n'<> /dev/tcp/web.test/8080'; printf 'GET /hold HTTP/1.1\r\nHost: web.test\r\n\r\n' >&$n; read -u $n; done
        echo ready; get web.test 8080; cat <&4 > /dev/null; get web.test 8080";
    let mut holder = Running::until_ready(exec(hold).stdin(Stdio::null()));
    assert_eq!(holder.line(), "-");
    instance.hotcell(&["sandbox", "network", &id, "--none"]).ok();
    assert_eq!(holder.finish().ok().says("raise egress.connections").out(), "-\n");
    instance.hotcell(&["sandbox", "network", &id, "--allow", "api.test"]).ok();
    assert_eq!(exec("get api.test 80; get web.test 8080").run().ok().out(), "200\n-\n");

    let events = instance.ledger(&id);
    assert!(events.iter().zip(1..).all(|(event, number)| event["seq"] == number));
    find(&events, json!({ "action": "rules", "detail": "none" }));
    find(&events, json!({ "kind": "exec", "argv": ["cat"] }));
    instance.hotcell(&["sandbox", "rm", &id]).ok();
    let children = format!("/proc/{}/task/*/children", instance.daemon_pid());
    eventually("the proxy has ended", || {
        let script = format!("for p in $(cat {children}); do cat /proc/$p/cmdline; done");
        let commands = std::process::Command::new("sh").args(["-c", &script]).run().out();
        (!commands.contains("serve-egress")).then_some(())
    });
}
