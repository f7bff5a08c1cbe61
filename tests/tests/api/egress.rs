//! What the proxy lets through, and what it records.

use hotcell_e2e::internet::{GET, PRIVATE, PUBLIC, bash};

use hotcell_e2e::{Directory, denials, eventually, find, text};
use serde_json::json;

use crate::{INTERNET, ONLINE, run, start};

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
    let shown = ONLINE.sh(&repository, &["--allow", "web.test"], script).ok().out();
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
    let repository = INTERNET.trusting();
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
fn a_stock_squid_carries_tls_and_plain_http_but_not_what_bypasses_it() {
    let squid = INTERNET.start_squid();
    let proxy =
        "[egress]\nupstream_proxy = 'http://127.0.0.1:3128'\nupstream_bypass = ['api.test']";
    let repository = INTERNET.trusting();
    let script =
        "for url in https://web.test http://web.test http://web.test:8080 http://api.test; do
        curl -s --cacert ca.pem -o /dev/null -o /dev/null -w '%{http_code} ' $url/echo?1 $url/echo?2
    done; curl -sk https://web.test:8080 || echo refused";
    let options = ["--allow", "web.test:*", "--allow", "api.test"];

    let by_address = start("squid-by-address", proxy);
    let result = by_address.result(&repository, &options, script, 0);
    assert_eq!(result["stdout"], "200 200 000 000 000 000 200 200 refused\n");
    let ledger = json!(by_address.ledger(&text(&result["task"]))).to_string();
    assert!(ledger.contains("answered 403") && ledger.contains("egress.upstream_resolves"));

    let by_name = start("squid-by-name", &format!("{proxy}\nupstream_resolves = true"));
    by_name.hotcell(&["tenant", "set", "default", "--allow", "*:*"]).ok();
    INTERNET.web.files.write("hooks/squid", "");
    by_name.hotcell(&["webhook", "create", "http://web.test/hooks/squid"]).ok();
    let result = by_name.result(&repository, &options, script, 0);
    assert_eq!(result["stdout"], "200 ".repeat(8) + "refused\n");
    let logged = eventually("Squid has logged the webhook", || {
        Some(squid.access_log()).filter(|it| it.contains("POST http://web.test/hooks/squid"))
    });
    assert!(
        logged.contains("GET http://web.test:8080/echo") && !logged.contains("api.test"),
        "{logged}"
    );
}

#[test]
fn a_connection_is_on_record_even_if_the_task_ends_at_once() {
    let script = format!(": <> /dev/tcp/{PRIVATE}/80; : <> /dev/tcp/11.0.0.9/80");
    let result = run(&bash("brief", &script), &["--allow", "*"], "bash script");
    let events = ONLINE.ledger(&text(&result["task"]));
    find(&events, json!({ "address": PRIVATE, "verdict": "denied" }));
    find(&events, json!({ "address": "11.0.0.9", "verdict": "failed" }));
}

#[test]
fn a_private_address_needs_the_tenants_ceiling_and_a_rule_that_names_it() {
    let tenant = ONLINE.tenant("ceiled", "run");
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
    ONLINE.hotcell(&[&["tenant", "set", "ceiled"], &raise[..]].concat()).ok();
    submit(&["web.test"]).problem(403, "forbidden", "ceiling");
    let task = text(&submit(&[PRIVATE, "private.test"]).ok()["task"]);
    assert_eq!(tenant.events(&format!("tasks/{task}/events")).finish().0, b"200\n-\n");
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
    ONLINE.sh(&repository, &["--policy", &policy], "true").refuses(&["policy.toml", "line 3"]);
    ONLINE.sh(&repository, &["--allow", "web.test:0"], "true").refuses(&["web.test:0"]);
    ONLINE.sh(&repository, &["--broker", "A=web.test"], "true").refuses(&["add --secret"]);
}
