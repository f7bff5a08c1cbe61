//! Download-only rules, and the install step that alone has the network.

use hotcell_e2e::internet::{PUBLIC, TOKEN};
use hotcell_e2e::{Directory, Run, Running, denials, find, text};
use serde_json::json;

use crate::{INTERNET, ONLINE, run, start};

const STATUS: &str = "status() { curl -s -o /dev/null -w '%{http_code} ' \"$@\" || true; }";

#[test]
fn reads_pass_uploads_are_refused_and_each_url_is_on_record() {
    INTERNET.web.files.write("packages/tiny-1.2-py3-none-any.whl", "a wheel");
    let script = format!(
        "{STATUS}; for site in https://files.cdn.test http://web.test:8080 https://{PUBLIC}; do
            status $site/packages/tiny-1.2-py3-none-any.whl; status -d data $site/echo?limited
        done
        status -X GET -d data https://files.cdn.test/echo?limited
        status -d data -H 'Content-Type: application/x-git-upload-pack-request' https://web.test/git-upload-pack
        status -H 'Upgrade: websocket' https://files.cdn.test/echo?limited
        status -H 'Host: api.test' https://files.cdn.test/echo?limited
        status https://forged.test/echo?limited; status -d data http://api.test/echo?opened
        bash -c 'exec 3<> /dev/tcp/web.test/8080; echo SSH-2.0-limited >&3; cat <&3' > /dev/null"
    );
    let rules = ["*.test", "web.test:8080", PUBLIC].map(|it| format!("--allow=download+{it}"));
    let options = [&*rules[0], &rules[1], &rules[2], "--allow=api.test"];
    let result = run(&Directory::empty(), &options, &script);
    assert_eq!(result["stdout"], "200 403 200 403 200 403 403 403 403 403 000 200 ");
    assert_eq!(INTERNET.web.requests("echo?limited"), [""; 0]);
    assert_eq!(
        denials(&result)[0],
        "files.cdn.test:443: its rule is download-only; --allow files.cdn.test"
    );

    let (task, page) = (text(&result["task"]), Directory::empty());
    let (events, url) =
        (ONLINE.ledger(&task), "https://files.cdn.test/packages/tiny-1.2-py3-none-any.whl");
    find(&events, json!({ "action": "download", "method": "GET", "url": url, "status": 200 }));
    find(
        &events,
        json!({ "kind": "denied", "method": "POST", "url": "http://web.test:8080/echo?limited" }),
    );
    find(
        &events,
        json!({ "kind": "network", "action": "upload", "url": "http://api.test/echo?opened" }),
    );
    ONLINE.hotcell(&["report", &task, "-o", &page.at("page")]).ok();
    assert!(page.read("page").contains(">tiny</td><td class=\"text\">1.2</td><td>pypi<"));
}

#[test]
fn git_fetches_through_a_broker_that_opens_no_upload() {
    let origin = Directory::committed(&[("file", "fetched\n")]);
    origin.git(&["clone", "--quiet", "--bare", ".", &INTERNET.web.files.at("limited.git")]);
    let options = ["--allow=download+web.test", "--secret=T=env:TOKEN", "--broker=T=web.test"];
    let script = format!(
        "{STATUS}; git clone -q https://x-access-token:$T@web.test/smart/limited.git /tmp/a; cat /tmp/a/file
        status -d data https://web.test/echo"
    );
    let result = run(&Directory::empty(), &options, &script);
    assert_eq!(result["stdout"], "fetched\n403 ");
    assert!(!json!(ONLINE.ledger(&text(&result["task"]))).to_string().contains(TOKEN));
}

#[test]
fn neither_a_ceiling_nor_an_unprepared_sandbox_takes_such_a_rule() {
    let rule = "--allow=download+web.test";
    ONLINE.hotcell(&["tenant", "set", "downloader", rule]).refuses(&["leave out download+"]);
    let [plain, prepared] = ["--allow=web.test", "--allow=download+api.test"]
        .map(|it| ONLINE.sandbox(&Directory::empty(), &[it]));
    ONLINE.hotcell(&["sandbox", "network", &plain, rule]).refuses(&["create it with such a rule"]);
    ONLINE.hotcell(&["sandbox", "network", &prepared, rule]).ok();
    let script =
        format!("{STATUS}; status https://web.test/echo; status -d a https://web.test/echo");
    assert_eq!(ONLINE.exec(&prepared, &[], &script).run().ok().out(), "200 403 ");
    for sandbox in [plain, prepared] {
        ONLINE.hotcell(&["sandbox", "rm", &sandbox]).ok();
    }
}

#[test]
fn only_the_install_step_has_the_network_whichever_step_the_daemon_dies_in() {
    let daemon = start("install-step", "");
    let install = "echo ready; until curl -fso page http://web.test/installable; do sleep 1; done; echo installed";
    let command =
        "echo testing; sleep 4; cat page; curl -s http://web.test/echo?late || echo closed";
    let options = ["--allow", "web.test", "--install", install];
    let mut running =
        Running::until_ready(&mut daemon.script(&Directory::empty(), &options, command));
    let restart = || {
        daemon.kill_daemon();
        INTERNET.up(&daemon);
    };
    restart();
    INTERNET.web.files.write("installable", "a package\n");
    assert_eq!([running.line(), running.line()], ["installed", "testing"]);
    restart();
    assert_eq!(running.finish().ok().out(), "a package\nclosed\n");

    let failed =
        daemon.result(&Directory::empty(), &["--install", "echo no; exit 4"], "echo ran", 4);
    assert_eq!(json!([failed["stdout"], failed["install"]["succeeded"]]), json!(["no\n", false]));
    let slow = ["--timeout", "3s", "--install", "sleep 1"];
    assert_eq!(daemon.result(&Directory::empty(), &slow, "sleep 600", 124)["outcome"], "timed_out");
}
