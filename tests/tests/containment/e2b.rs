//! E2B's network rules, as its SDKs send them.

use hotcell_e2e::internet::PUBLIC;
use hotcell_e2e::{Answer, Run, text};
use serde_json::{Value, json};

use crate::{DAEMON, INTERNET};

#[test]
fn egress_is_the_ceiling_until_it_is_denied_and_headers_are_set_until_they_are_cleared() {
    let api = DAEMON.api();
    let rules = |value| json!({ "api.test": [{ "transform": { "headers": { "X-Key": value } } }] });
    // Our own base, by its digest, which has a snapshot already.
    let template = api.get("templates/base").ok()["digest"].take();
    let wanted =
        json!({ "templateID": template, "timeout": 3600, "network": { "rules": rules("one") } });
    let id = text(&api.post("/v2/sandboxes", wanted).ok()["sandboxID"]);
    let update = |network: Value| {
        let request = api.request("PUT", &format!("/sandboxes/{id}/network")).json(&network);
        assert_eq!(Answer::to(request).unwrap().status, 204);
    };
    let sh = |script: &str| DAEMON.exec(&id, &[], script).run().out();
    let reachable = || {
        sh(&format!(
            "for place in web.test/80 api.test/8080 {PUBLIC}/80 private.test/80; do
                bash -c \"exec <> /dev/tcp/$place; printf 'GET /echo HTTP/1.1\\r\\nHost: ${{place%/*}}\\r\\n\\r\\n' >&0; read\" && echo $place
            done"
        ))
    };
    let key_sent = |mark| {
        let trust =
            format!("echo '{}' | cat - /run/broker-authority.pem > /tmp/ca", INTERNET.authority());
        let echo = sh(&format!(
            "{trust}; curl -s --cacert /tmp/ca -H 'X-Key: own' https://api.test/echo?{mark}"
        ));
        assert!(echo.contains(mark) && !echo.contains("second-value"), "{echo}");
        let head = INTERNET.web.requests(mark).concat();
        head.lines().filter_map(|line| line.strip_prefix("x-key: ")).collect::<String>()
    };
    assert_eq!(reachable(), format!("web.test/80\napi.test/8080\n{PUBLIC}/80\n"));
    assert_eq!(key_sent("first-key"), "one");

    update(json!({ "denyOut": ["11.0.0.0/8"] }));
    assert_eq!(reachable(), "");
    update(
        json!({ "denyOut": ["11.0.0.0/8"], "allowOut": [PUBLIC], "rules": rules("second-value") }),
    );
    assert_eq!(key_sent("second-key"), "second-value");
    update(json!({ "denyOut": ["0.0.0.0/0"], "allowOut": ["web.test", "api.test"] }));
    assert_eq!((reachable(), key_sent("no-key")), ("web.test/80\n".into(), "own".into()));

    DAEMON.hotcell(&["sandbox", "stop", &id]).ok();
    let ledger = DAEMON.hotcell(&["ledger", &id]).ok().out();
    assert!(ledger.contains("11.0.0.0/8 is denied") && ledger.contains("headers=api.test"));
}
