//! What a guest can reach, and what it is told about the rest.

use std::process::Stdio;

use hotcell_e2e::internet::{HOST, PRIVATE, PROXY_PORT, PUBLIC};
use hotcell_e2e::{Directory, Run, Running, eventually, text};
use serde_json::json;

use crate::{DAEMON, INTERNET, denials, find, run, start, trusting};

/// `get HOST PORT [NAME]` prints the status of a plain request, or `-`. It costs no process.
const GET: &str = r#"get() { ( exec 3<> /dev/tcp/$1/$2 && printf 'GET /echo?%s HTTP/1.1\r\nHost: %s\r\n\r\n' "$mark" "${3:-$1}" >&3 && read -r _ status _ <&3 && echo "$status" ) 2> /dev/null || echo -; }"#;

fn bash(mark: &str, script: &str) -> Directory {
    Directory::with(&[("script", &format!("mark={mark}; {GET}\n{script}"))])
}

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
fn long_replies_arrive_whole_and_the_requests_behind_them_are_still_judged() {
    let long: String = (0..200_000).map(|line| format!("{line}\n")).collect();
    INTERNET.web.files.write("long", &long);
    let request = |path, host| {
        format!("GET /{path} HTTP/1.1\r\nHost: {host}\r\nConnection: keep-alive\r\n\r\n")
    };
    let requests = ["long", "echo?between", "long"].map(|path| request(path, "web.test")).concat()
        + &request("echo?smuggled", "api.test");
    let repository = Directory::with(&[("requests", &requests)]);
    let script = "bash -c 'exec 3<> /dev/tcp/web.test/80; cat requests >&3; cat <&3'
        curl -s -o /dev/null -w 'cut after %{size_download}' http://web.test/cut; echo , $?";
    let shown = DAEMON.sh(&repository, &["--allow", "web.test"], script).ok().out();
    let replies = shown.split("HTTP/1.1 ").skip(1);
    let bodies: Vec<_> = replies.map(|reply| reply.split_once("\r\n\r\n").unwrap().1).collect();
    assert!(bodies.len() == 4 && bodies[0] == long && bodies[2] == long);
    assert!(bodies[1].starts_with("GET /echo?between "));
    assert_eq!(
        bodies[3],
        "hotcell: denied: its Host header names api.test\ncut after 2097152, 18\n"
    );
    assert!(INTERNET.web.requests("smuggled").is_empty());
}

#[test]
fn tls_must_name_the_allowed_host_and_garbage_ends_only_its_own_connection() {
    let repository = trusting();
    repository.write(
        "script",
        r"for garbage in '\x16\x03\x01\x00\x04\x01\x00\x00\x00' '\x00\xff\r\n\r\n'; do
            exec 3<> /dev/tcp/web.test/443; printf $garbage >&3; cat <&3 > /dev/null
        done
        printf garbage > /dev/udp/198.18.0.53/53
        curl -sk --connect-to api.test::web.test: https://api.test/echo?fronted && exit 1
        curl -s --cacert ca.pem https://web.test/echo?whole",
    );
    let result = run(&repository, &["--allow", "web.test"], "bash script");
    assert!(text(&result["stdout"]).starts_with("GET /echo?whole "));
    assert!(INTERNET.web.requests("fronted").is_empty());
    let denials = denials(&result).join("\n");
    for words in ["greeting is malformed", "neither TLS nor", "DNS query", "names api.test"] {
        assert!(denials.contains(words), "{words} is not in\n{denials}");
    }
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
fn a_connection_is_on_record_even_if_the_task_ends_at_once() {
    let script = format!(": <> /dev/tcp/{PRIVATE}/80; : <> /dev/tcp/11.0.0.9/80");
    let result = run(&bash("brief", &script), &["--allow", "*"], "bash script");
    let events = DAEMON.ledger(&text(&result["task"]));
    find(&events, json!({ "address": PRIVATE, "verdict": "denied" }));
    find(&events, json!({ "address": "11.0.0.9", "verdict": "failed" }));
}

#[test]
fn a_private_address_needs_the_tenants_ceiling_and_a_rule_that_names_it() {
    let tenant = DAEMON.tenant("ceiled", "run");
    let submit = |allow: &[&str]| {
        let script = format!("mark=ceiled; {GET}; get private.test 80; get web.test 80");
        let command = json!({ "argv": ["bash", "-c", script] });
        tenant.post(
            "tasks",
            json!({ "command": command, "sandbox": { "network": { "allow": allow } } }),
        )
    };
    submit(&[PRIVATE]).problem(403, "forbidden", "hotcell tenant set ceiled --allow");
    let raise = ["--allow", PRIVATE, "--allow", "private.test", "--disallow", "*:*"];
    DAEMON.hotcell(&[&["tenant", "set", "ceiled"], &raise[..]].concat()).ok();
    submit(&["web.test"]).problem(403, "forbidden", "ceiling");
    let task = text(&submit(&[PRIVATE, "private.test"]).ok()["task"]);
    assert_eq!(tenant.events(&format!("tasks/{task}/events")).finish().0, b"200\n-\n");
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

/// A slow host only makes it take longer, so no clock can fail it by chance.
#[test]
fn all_connections_of_a_guest_share_its_bandwidth() {
    let instance = start("paced", "[egress]\nbytes_per_second = '128 KiB'");
    let script = format!(
        "curl -sZ --parallel-immediate -w '%{{size_download}} %{{time_total}}\\n' \
         -o /dev/null http://web.test/zeros/400000 -o /dev/null http://{PUBLIC}/zeros/400000"
    );
    let options = ["--allow", "web.test", "--allow", PUBLIC];
    let shown = instance.sh(&Directory::empty(), &options, &script).ok().out();
    let seconds = shown.lines().map(|line| line.strip_prefix("400000 ").unwrap().parse().unwrap());
    // Six seconds for both, less the last piece of each. Alone, each would need three.
    assert!(seconds.fold(0.0, f64::max) > 4.0, "{shown}");
}

#[test]
fn a_bad_rule_or_policy_is_refused_before_anything_runs() {
    let repository = Directory::with(&[("policy.toml", "allow = [\n'web.test',\n'a b',\n]")]);
    let policy = repository.at("policy.toml");
    DAEMON.sh(&repository, &["--policy", &policy], "true").refuses(&["policy.toml", "line 3"]);
    DAEMON.sh(&repository, &["--allow", "web.test:0"], "true").refuses(&["web.test:0"]);
    DAEMON.sh(&repository, &["--broker", "A=web.test"], "true").refuses(&["add --secret"]);
}
