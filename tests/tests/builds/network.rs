//! Real package managers in a build, against the tests' own server.

use hotcell_e2e::internet::{PUBLISH_TINY, TOKEN};
use hotcell_e2e::{Directory, Run, find, text};
use serde_json::json;

use crate::{DAEMON, INTERNET, TINY, build, build_command, output};

const PUBLISH_FOR_APT: &str = r#"
    set -e; umask 022
    mkdir -p deb/DEBIAN deb/opt debian
    printf 'Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: tiny\n' > deb/DEBIAN/control
    echo from apt > deb/opt/text; dpkg-deb --build deb debian/tiny.deb; cd debian
    { cat ../deb/DEBIAN/control; echo "Filename: ./tiny.deb"; echo "Size: $(stat -c %s tiny.deb)"
      echo "SHA256: $(sha256sum < tiny.deb | cut -c -64)"; } > Packages
"#;
/// npm's `cafile` names an authority that did not sign the broker's certificate.
const INSTALL: &str = "FROM localhost/base
RUN --mount=type=secret,id=TOKEN,env=TOKEN \\
    echo 'deb [trusted=yes] https://api.test/debian ./' > /etc/apt/sources.list && rm -f /etc/apt/sources.list.d/* \\
 && apt-get -qq update && apt-get -qq install tiny \\
 && pip install -q --break-system-packages --disable-pip-version-check -i https://name:$TOKEN@api.test/simple tiny
RUN echo cafile=$(ls /usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt) > ~/.npmrc
RUN npm install --silent --no-audit --no-update-notifier --prefix /opt https://api.test/tiny.tgz
ADD https://web.test/package/text /opt/added";

#[test]
fn pip_npm_and_apt_install_through_a_broker_and_the_template_keeps_no_trace_of_it() {
    INTERNET.web.files.sh(PUBLISH_TINY);
    INTERNET.web.files.sh(PUBLISH_FOR_APT);
    let options =
        ["--secret", "TOKEN=env:TOKEN", "--broker", "TOKEN=api.test", "--allow", "web.test"];
    let context = Directory::with(&[("Dockerfile", INSTALL)]);
    let mut command = build_command("installed", &context, &options);
    let log = command.env("TOKEN", TOKEN).run().ok().err();
    assert!(INTERNET.web.requests("/simple/tiny/")[0].contains("authorization: basic"));
    let script = "python3 -m tiny; cat /opt/node_modules/tiny/text /opt/text /opt/added; ls /run | grep -c broker; grep -c Hotcell /etc/ssl/certs/ca-certificates.crt; true";
    assert_eq!(output("installed", script), "from pip\nfrom npm\nfrom apt\nfrom npm\n0\n0\n");

    let id = id_of_build(&log);
    find(&DAEMON.ledger(id), json!({ "kind": "network", "host": "api.test" }));
    DAEMON.tenant("onlooker", "admin").get(&format!("builds/{id}/ledger")).problem(
        404,
        "not_found",
        "",
    );
}

fn id_of_build(log: &str) -> &str {
    log.lines().find_map(|line| line.strip_prefix("hotcell: build ")).unwrap()
}

#[test]
fn a_suggested_policy_lets_the_same_work_pass() {
    let fetch =
        "wget -qO- http://web.test:8080/echo; a=$?; wget -qO- http://api.test/echo && [ $a = 0 ]";
    let dockerfile = format!("FROM {TINY}\nRUN {fetch}");
    let log = build("fetcher", &dockerfile, &["--allow", "web.test:8080"])
        .refuses(&["hotcell policy suggest"])
        .err();
    let suggested = DAEMON.hotcell(&["policy", "suggest", id_of_build(&log)]).ok().out();
    assert_eq!(
        suggested,
        "version = 1\nallow = [\n    \"@files\", # refused\n    \"web.test:8080\", # used\n]\n"
    );
    let policy = Directory::with(&[("policy.toml", &suggested)]);
    build("fetcher", &dockerfile, &["--policy", &policy.at("policy.toml")]).ok();

    let task = DAEMON.result(&policy, &["--template", "fetcher", "--allow", "@files"], fetch, 1);
    let suggested =
        DAEMON.hotcell(&["policy", "suggest", "--json", &text(&task["task"])]).ok().json();
    assert_eq!(suggested["allow"], json!(["@files", "web.test"]));
    DAEMON.sh(&policy, &["--allow", "@absent"], "true").refuses(&["absent", "files"]);

    let api = DAEMON.tenant("walled", "admin");
    DAEMON.hotcell(&["tenant", "set", "walled", "--disallow", "*:*"]).ok();
    policy.write("Dockerfile", &dockerfile);
    let mut beyond = build_command("fetcher", &policy, &["--allow", "@files"]);
    beyond.env("HOTCELL_KEY", api.key.unwrap()).run().refuses(&["ceiling"]);
}
