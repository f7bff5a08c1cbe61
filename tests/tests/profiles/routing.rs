//! Which profile work gets, and when it gets none.

use base64::prelude::{BASE64_STANDARD, Engine};
use hotcell_e2e::{Directory, Instance, Run, text};
use serde_json::{Value, json};

use crate::{start, under};

#[test]
fn auto_picks_the_cheapest_that_the_policy_allows_and_never_a_weaker_one() {
    let daemon = start("routing");
    let plain = Directory::with(&[("main.py", ""), ("key", "a-secret-value")]);
    let native = Directory::with(&[("deep/down/fast.c", "")]);
    let hooked = Directory::with(&[("package.json", r#"{"scripts":{"postinstall":"x"}}"#)]);
    let secret = format!("--secret=KEY=@{}", plain.at("key"));
    let ask = |repository, trust: &str, more: &[&str]| {
        daemon.sh(
            repository,
            &[&["--dry-run", "--profile", "auto", "--trust", trust], more].concat(),
            "true",
        )
    };
    for (repository, trust, more, profile, reason) in [
        (&plain, "internal", &[][..], "container", "internal code needs container"),
        (&plain, "semi", &["--read-only"], "container", "only reads"),
        (&plain, "semi", &[], "gvisor", "may write"),
        (&plain, "semi", &["--read-only", "--allow", "web.test"], "gvisor", "with a network"),
        (&plain, "internal", &["--user", "0:0"], "gvisor", "running as root raises"),
        (&plain, "internal", &[&secret], "gvisor", "access to secrets raises"),
        (&native, "internal", &[], "gvisor", "native code (deep/down/fast.c) raises"),
        (&hooked, "internal", &[], "gvisor", "an install script (package.json) raises"),
    ] {
        let shown = ask(repository, trust, more).ok().out();
        assert!(shown.starts_with(&format!("{profile}\n")) && shown.contains(reason), "{shown}");
    }
    ask(&plain, "external", &[]).refuses(&["external code needs microvm", "the profile microvm"]);
    ask(&native, "internal", &[&secret])
        .refuses(&["raises that to microvm", "the profile microvm"]);
    daemon.sh(&plain, &[], "true").refuses(&["the profile microvm"]);
    daemon
        .sh(&native, &under("container", &[]), "true")
        .refuses(&["weaker than the policy allows", "--profile gvisor"]);
    daemon
        .sh(&plain, &["--profile", "docker"], "true")
        .refuses(&["write microvm, gvisor, container or auto"]);
    assert_eq!(daemon.api().get("tasks").ok()["tasks"], json!([]));

    daemon.hotcell(&["tenant", "set", "default", "--waive", "native_code"]).ok();
    assert!(ask(&native, "internal", &[]).ok().out().starts_with("container\n"));
    daemon.hotcell(&["tenant", "set", "default", "--waive"]).ok();
    assert!(ask(&native, "internal", &[]).ok().out().starts_with("gvisor\n"));

    let result = daemon.result(&plain, &under("gvisor", &[]), "true", 0);
    let reasons = ["internal code needs container", "gvisor was asked for, which is stricter"];
    assert_eq!(
        result["routing"],
        json!({ "requested": "gvisor", "profile": "gvisor", "reasons": reasons })
    );
    let receipt = daemon.hotcell(&["receipt", &text(&result["task"])]).ok().json();
    let statement: Value =
        serde_json::from_slice(&BASE64_STANDARD.decode(text(&receipt["payload"])).unwrap())
            .unwrap();
    assert_eq!(statement["predicate"]["routing"], result["routing"]);

    let id = daemon.sandbox(&plain, &["--profile", "auto", "--trust", "semi", "--read-only"]);
    daemon.exec(&id, &["--user", "root"], "true").run().refuses(&["running as root raises"]);
    let wider = daemon
        .api()
        .request("PUT", &format!("sandboxes/{id}/network"))
        .json(&json!({ "allow": ["web.test"] }));
    hotcell_e2e::Answer::to(wider).unwrap().problem(403, "forbidden", "with a network");
    daemon.api().get(&format!("sandboxes/{id}/files/stat?user=root&path=/")).problem(
        403,
        "forbidden",
        "as root",
    );

    // Either would fit gVisor alone.
    let id = daemon.sandbox(&plain, &["--profile", "gvisor", "--trust", "semi", "--read-only"]);
    daemon.exec(&id, &["--user", "root"], "true").run().ok();
    let wider = daemon
        .api()
        .request("PUT", &format!("sandboxes/{id}/network"))
        .json(&json!({ "allow": ["web.test"] }));
    hotcell_e2e::Answer::to(wider).unwrap().problem(
        403,
        "forbidden",
        "as root raises that to microvm",
    );
}

#[test]
fn a_new_tenant_has_only_microvms_until_the_operator_lowers_its_floor() {
    let daemon = start("floors");
    let key = daemon
        .api()
        .post("keys", json!({ "tenant": "acme", "scope": "admin", "trust": "internal" }))
        .ok();
    let acme = daemon.api().with_key(&text(&key["key"]));
    let route = |profile: &str| {
        acme.post("routing", json!({ "command": { "argv": ["true"] }, "sandbox": { "trust": "internal", "profile": profile } }))
    };
    route("auto").problem(409, "profile_unavailable", "the tenant's floor is microvm");
    route("gvisor").problem(403, "forbidden", "the tenant's floor is microvm");
    let own = acme.request("PUT", "tenants/acme").json(&json!({ "floor": "container" }));
    hotcell_e2e::Answer::to(own).unwrap().problem(403, "forbidden", "");

    daemon.hotcell(&["tenant", "set", "acme", "--floor", "gvisor"]).ok();
    daemon.hotcell(&["down"]).ok();
    daemon.hotcell(&["up"]).ok();
    assert_eq!(route("auto").ok()["profile"], "gvisor");
    route("container").problem(403, "forbidden", "the tenant's floor is gvisor");
    daemon.hotcell(&["tenant", "set", "acme", "--defaults"]).ok();
    route("gvisor").problem(403, "forbidden", "the tenant's floor is microvm");
}

#[test]
fn a_missing_runtime_is_named_by_doctor_by_up_and_by_the_refusal() {
    let (daemon, tools) =
        (Instance::new("no-runsc", &Instance::small_config(1, "")), Directory::empty());
    tools.sh("mkdir bin; PATH=$PATH:/usr/sbin; for tool in hotcell runc mke2fs; do ln -s $(command -v $tool) bin; done");
    let without = |arguments: &[&str]| daemon.command(arguments).env("PATH", tools.at("bin")).run();
    let words = ["runsc is not on the PATH", "apt-get install runsc"];
    let report = without(&["doctor", "--profiles", "gvisor"]).exits(1).out();
    assert!(words.iter().all(|words| report.contains(words)), "{report}");
    without(&["doctor", "--profiles", "container"]).ok();
    tools.sh(
        "printf '#!/bin/sh\\necho runsc version 0.0~20221219.0' > bin/runsc; chmod +x bin/runsc",
    );
    without(&["up", "--profiles", "gvisor"])
        .refuses(&["runsc 20221219 is older than", "backports"]);
    tools.sh("rm bin/runsc");
    without(&["up", "--profiles", "container,gvisor"]).refuses(&words);
    without(&["up", "--profiles", "container"]).ok();
    without(&["up", "--profiles", "gvisor"]).refuses(&["runs already", "hotcell down"]);
    daemon.sh(&tools, &under("gvisor", &[]), "true").refuses(&words);
    daemon.sh(&tools, &["--trust", "semi", "--profile", "auto"], "true").refuses(&words);
}

#[test]
fn a_kernel_without_user_namespaces_is_named() {
    let daemon = Instance::new("no-namespaces", "");
    // The limit is that of a namespace of the test's own.
    let script = "echo 0 > /proc/sys/user/max_user_namespaces; hotcell doctor --profiles container; hotcell up --profiles container";
    let mut unshare = std::process::Command::new("unshare");
    unshare
        .args(["--user", "--map-root-user", "sh", "-c", script])
        .env("HOTCELL_HOME", &daemon.home);
    let report = unshare
        .run()
        .refuses(&["user namespaces are turned off", "user.max_user_namespaces"])
        .out();
    assert!(report.contains("user namespaces are turned off"), "{report}");
}
