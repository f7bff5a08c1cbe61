//! `template build`, names, and sizes.

use hotcell_e2e::{Directory, Instance, Outcome, Run, eventually, text};
use serde_json::json;

use crate::{daemon, sandbox, sh};

fn build(key: &str, directory: &Directory, recipe: &str) -> Outcome {
    directory.write("template.toml", recipe);
    daemon()
        .command(&["template", "build", "--json", &directory.at("template.toml")])
        .env("HOTCELL_KEY", key)
        .run()
}

#[test]
fn steps_change_the_root_exactly_and_are_cached_by_their_inputs() {
    let (api, stranger) =
        (daemon().tenant("builder", "admin"), daemon().tenant("stranger", "admin"));
    let (key, directory) =
        (api.key.as_deref().unwrap(), Directory::with(&[("app/sub/file", "one\n")]));
    let recipe = r#"
        name = "tools"
        pool = 0
        env = { WORD = "built" }
        [[steps]]
        run = """
            echo $WORD by $(id -un) | tee /made; chown 12:34 /made; chmod 4750 /made; ln /made /linked
            rm /etc/issue; rm -r /etc/apt /etc/skel /etc/default; mkdir /etc/apt; touch /etc/apt/new
            perl -e 'rename "/etc/profile.d", "/etc/moved" or die; rename "/etc/pam.d", "/pam" or die'
        """
        [[steps]]
        run = "mkdir /etc/skel; touch /etc/apt/newer; rm /pam/su; ln -s made /pointer"
        [[steps]]
        copy = "app"
        to = "/opt/app"
    "#;
    let first = build(key, &directory, recipe).ok().says("built by root");
    let digest = text(&first.json()["digest"]);
    let hotcell = |arguments: &[&str]| daemon().command(arguments).env("HOTCELL_KEY", key).run();
    let old = hotcell(&[
        "sandbox",
        "create",
        "--repo",
        &Directory::empty().at(""),
        "--template",
        "tools",
    ])
    .ok()
    .out();
    let in_old =
        |script| hotcell(&["sandbox", "exec", old.trim(), "--", "sh", "-c", script]).ok().out();
    let look = "stat -c '%u:%g %a %h' /made; readlink /pointer; ls -A /etc/apt /etc/skel | xargs; echo $WORD $(cat /opt/app/sub/file)
        for path in /etc/issue /etc/default /etc/pam.d /pam/su /pam/login /etc/moved; do test -e $path && echo $path; done";
    assert_eq!(
        in_old(look),
        "12:34 4750 2\nmade\n/etc/apt: new newer /etc/skel:\nbuilt one\n/pam/login\n/etc/moved\n"
    );

    let again = build(key, &directory, recipe).ok();
    assert_eq!(
        (again.err().matches(": cached").count(), text(&again.json()["digest"])),
        (4, digest.clone())
    );
    directory.write("app/sub/file", "two\n");
    let edited = build(key, &directory, &recipe.replace("pool = 0", "pool = 1")).ok();
    assert_eq!(edited.err().matches(": cached").count(), 2);

    // The name has moved, with its pool. The old sandbox lives on, and keeps its template.
    eventually("the new pool is warm", || {
        (api.get("templates/tools").ok()["pool"]["ready"] == 1).then_some(())
    });
    let cat = |template| {
        hotcell(&[
            "run",
            "--json",
            "--repo",
            &Directory::empty().at(""),
            "--template",
            template,
            "--",
            "cat",
            "/opt/app/sub/file",
        ])
    };
    let result = cat("tools").ok().json();
    assert_eq!(
        (&result["stdout"], &result["start"], &result["template_digest"]),
        (&json!("two\n"), &json!("pool"), &edited.json()["digest"])
    );
    hotcell(&["template", "rm", &digest]).ok();
    assert_eq!(in_old("cat /opt/app/sub/file"), "one\n");
    assert_eq!(cat(&digest).ok().json()["stdout"], "one\n");
    hotcell(&["sandbox", "rm", old.trim()]).ok();
    hotcell(&["gc"]).ok();
    cat(&digest).refuses(&["no template"]);

    for name in ["tools", edited.json()["digest"].as_str().unwrap()] {
        stranger.get(&format!("templates/{name}")).problem(
            404,
            "unknown_template",
            "choose one of: base",
        );
        stranger.post("sandboxes", json!({ "sandbox": { "template": name } })).problem(
            404,
            "unknown_template",
            "base",
        );
        stranger.post("templates", json!({ "parent": name })).problem(
            404,
            "unknown_template",
            "base",
        );
    }
    hotcell(&["template", "tag", "base", "tools"]).refuses(&["built-in"]);
    daemon().hotcell(&["tenant", "delete", "builder"]).ok();
}

#[test]
fn a_service_is_running_in_every_claim_and_a_failed_build_changes_nothing() {
    let api = daemon().tenant("server", "admin");
    let (key, directory) = (
        api.key.as_deref().unwrap(),
        Directory::with(&[("server.py", include_str!("../../../examples/web/server.py"))]),
    );
    let digest = build(key, &directory, include_str!("../../../examples/web/template.toml"))
        .ok()
        .json()["digest"]
        .take();
    let fetch = || {
        let request = json!({ "command": { "argv": ["curl", "-s", "localhost:8000"] }, "sandbox": { "template": "web" } });
        let task = text(&api.post("tasks", request).ok()["task"]);
        assert_eq!(api.finished(&task)["template_digest"], digest);
        api.get(&format!("tasks/{task}/logs/stdout")).text()
    };
    let answers = [fetch(), fetch()];
    assert!(
        answers[0] != answers[1] && answers.iter().all(|answer| answer.starts_with("hello, ")),
        "{answers:?}"
    );
    let id = format!(
        "sandboxes/{}",
        text(&api.post("sandboxes", json!({ "sandbox": { "template": "web" } })).ok()["sandbox"])
    );
    api.post(&format!("{id}/reset"), json!({})).ok();
    assert!(
        api.events(&format!("{}/events", api.start(&id, "curl -s localhost:8000")))
            .finish()
            .0
            .starts_with(b"hello, ")
    );

    for (recipe, words) in [
        (
            "[[steps]]\nrun = 'printf \"last \\033words\"; exit 3'",
            &["step 1", "exited with 3", "last \\"][..],
        ),
        (
            "start = 'echo warming; sleep 999'\nready = { port = 1, timeout = '3s' }",
            &["not ready within 3s", "port 1", "warming"],
        ),
        ("start = 'true'\nready = { port = 0 }", &["a port is from 1 to 65535"]),
        ("start = 'true'", &["start and ready go together"]),
        ("[[steps]]\ncopy = '..'\nto = '/x'", &["outside the directory"]),
        ("[[steps]]\ncopy = 'server.py'\nto = '/workspace/x'", &["keeps nothing in /workspace"]),
        ("parent = 'none'", &["no template \"none\""]),
        ("memory = '1 MiB'", &["192 MiB"]),
        ("\nstep = 1", &["line 3", "unknown field `step`"]),
    ] {
        assert!(
            !build(key, &directory, &format!("name = 'web'\n{recipe}"))
                .refuses(words)
                .err()
                .contains('\x1b')
        );
    }
    assert!(fetch().starts_with("hello, "));
    assert_eq!(api.get("templates").ok()["templates"].as_array().unwrap().len(), 3);
    let images = daemon()
        .files("data")
        .into_iter()
        .filter(|path| path.ends_with("root.ext4") && path.to_string_lossy().contains("/server."));
    assert_eq!(images.count(), 1);
    daemon().hotcell(&["tenant", "delete", "server"]).ok();
}

#[test]
fn without_on_claim_no_two_guests_share_what_their_service_has_made() {
    let api = daemon().tenant("tokens", "admin");
    let recipe = r#"
        name = "tokens"
        start = "od -An -N16 -tx8 /dev/urandom > /tmp/token; exec sleep 9999"
        ready = { command = "test -s /tmp/token" }
    "#;
    build(api.key.as_deref().unwrap(), &Directory::empty(), recipe).ok();
    let token = |start: &str| {
        let sandbox = json!({ "template": "tokens", "start": start });
        let request = json!({ "command": { "argv": ["cat", "/tmp/token"] }, "sandbox": sandbox });
        let task = text(&api.post("tasks", request).ok()["task"]);
        let result = api.finished(&task);
        assert_eq!(
            (&result["start"], &result["exit_code"]),
            (&json!(start), &json!(0)),
            "{result}"
        );
        api.get(&format!("tasks/{task}/logs/stdout")).text()
    };
    eventually("one is warm", || {
        (api.get("templates/tokens").ok()["pool"]["ready"] == 1).then_some(())
    });
    let tokens = std::collections::BTreeSet::from(["pool", "restore", "restore"].map(token));
    assert_eq!(tokens.len(), 3, "{tokens:?}");
    daemon().hotcell(&["tenant", "delete", "tokens"]).ok();
}

#[test]
fn a_size_without_a_pool_gets_its_snapshot_on_first_use() {
    let instance: &Instance = daemon();
    let id = instance.sandbox(&Directory::empty(), &["--cpus", "2", "--memory", "320MiB"]);
    assert_eq!(sandbox(instance, &["show", &id])["start"], "restore");
    assert_eq!(
        sh(instance, &id, "nproc; awk '/MemTotal/ { print ($2 > 256 * 1024) }' /proc/meminfo"),
        "2\n1\n"
    );
    instance.hotcell(&["sandbox", "rm", &id]).ok();
    instance.sh(&Directory::empty(), &["--cpus", "33"], "true").refuses(&["1 to 32"]);
}
