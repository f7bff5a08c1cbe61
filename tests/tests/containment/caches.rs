//! Who reads and writes which cache, and real package managers with and without a network.

use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hotcell_e2e::internet::{PUBLISH_TINY, TOKEN};
use hotcell_e2e::{Directory, Run, changes, text};
use serde_json::json;

use crate::{DAEMON, INTERNET, run};

#[test]
fn trust_flows_only_down_and_a_cache_belongs_to_its_project_and_lock_files() {
    let repository = Directory::with(&[("deps.lock", "1")]);
    let found = |project: &str, trust: &str, status: i32| {
        let options = ["--cache", "deps", "--project", project, "--trust", trust];
        let script =
            format!("cat deps/by 2> /dev/null; printf {trust}{status} > deps/by; exit {status}");
        let result = DAEMON.result(&repository, &options, &script, status);
        assert!(changes(&result).is_empty());
        text(&result["stdout"])
    };
    assert_eq!(found("one", "internal", 0), "");
    assert_eq!(found("one", "external", 0), "internal0");
    assert_eq!(found("one", "semi", 0), "internal0");
    assert_eq!(found("one", "internal", 1), "internal0");
    assert_eq!(found("one", "internal", 1), "internal0");
    assert_eq!(found("one", "external", 0), "semi0");
    assert_eq!(found("other", "external", 0), "");
    repository.write("deps.lock", "2");
    assert_eq!(found("one", "external", 0), "");

    let request = json!({ "command": { "argv": ["true"] }, "sandbox": { "trust": "semi" } });
    let outsider = DAEMON.tenant("default", "run");
    outsider.post("tasks", request).problem(403, "forbidden", "trust");
    let trusted = format!("sandboxes/{}", DAEMON.sandbox(&repository, &["--trust", "semi"]));
    outsider.get(&trusted).ok();
    outsider.get(&format!("{trusted}/files?path=deps.lock")).problem(403, "forbidden", "trust");
    outsider.post(&format!("{trusted}/fork"), json!({})).problem(403, "forbidden", "trust");
    DAEMON.api().send("DELETE", &trusted, "").ok();
    DAEMON
        .sh(&repository, &["--cache", "/proc/x"], "true")
        .refuses(&["no cache or volume can be at"]);
}

#[test]
fn git_pip_and_npm_work_through_a_broker_and_from_a_warm_cache_without_a_network() {
    let (files, source) = (&INTERNET.web.files, Directory::committed(&[("text", "from git\n")]));
    files.sh(PUBLISH_TINY);
    source.git(&["clone", "--quiet", "--bare", "--template=", ".", &files.at("tiny.git")]);
    files.git(&["-C", "tiny.git", "update-server-info"]);
    let mut openssl = Command::new("openssl");
    let sum = openssl.args(["sha512", "-binary", &files.at("tiny.tgz")]).run().ok().stdout;
    let (root, integrity) =
        (json!({ "dependencies": { "tiny": "1.0.0" } }), BASE64_STANDARD.encode(sum));
    let tiny = json!({ "version": "1.0.0", "resolved": "https://api.test/tiny.tgz", "integrity": format!("sha512-{integrity}") });
    let lock = json!({ "lockfileVersion": 3, "packages": { "": root, "node_modules/tiny": tiny } });
    let repository = Directory::with(&[
        ("package.json", &root.to_string()),
        ("package-lock.json", &lock.to_string()),
        ("requirements.txt", "tiny==1"),
    ]);
    let install = "set -e
        pip install -q --user --break-system-packages --disable-pip-version-check -i https://name:$TOKEN@api.test/simple -r requirements.txt
        npm ci --silent --no-audit --no-update-notifier --registry https://api.test
        python3 -m tiny; cat node_modules/tiny/text";
    let caches = ["--cache", "/home/user/.local", "--cache", "/home/user/.npm"];
    let online =
        ["--trust", "internal", "--secret", "TOKEN=env:TOKEN", "--broker", "TOKEN=api.test"];
    let script =
        format!("{install}; git clone -q https://api.test/tiny.git /tmp/tiny; cat /tmp/tiny/text");
    let first = run(&repository, &[&caches[..], &online].concat(), &script);
    assert_eq!(first["stdout"], "from pip\nfrom npm\nfrom git\n");
    let login = BASE64_STANDARD.encode(format!("name:{TOKEN}")).to_lowercase();
    assert!(INTERNET.web.requests("/simple/tiny/")[0].contains(&login));

    let second = run(&repository, &caches, install);
    assert_eq!(second["stdout"], "from pip\nfrom npm\n");
    assert_eq!(
        (&second["denials"], &second["caches"][1]["read"]),
        (&json!([]), &json!("internal"))
    );
}
