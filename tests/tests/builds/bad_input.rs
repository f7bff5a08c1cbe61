//! A build that fails names its line and its cause, and changes nothing.

use hotcell_e2e::{Directory, Instance, Run, Running, eventually, noise};

use crate::{DAEMON, TINY, build_command, output};

#[test]
fn each_failure_names_its_line_and_the_old_template_goes_on() {
    let context =
        Directory::with(&[("file", "old\n"), ("hidden", ""), (".dockerignore", "hidden")]);
    context.sh("ln -s /etc/passwd escape; ln -s .. up");
    let build = |instructions: &str| {
        context.write("Dockerfile", format!("FROM {TINY}\n\n{instructions}\n"));
        build_command("steady", &context, &["--allow", "web.test", "--secret", "token=env:TOKEN"])
            .env("TOKEN", "a secret value")
            .run()
    };
    let digest = build("COPY file /").ok().json()["digest"].take();
    for (instruction, words) in [
        ("RUN printf 'last \\033words'; exit 3", &["exited with 3", "last \\"][..]),
        ("COPY absent /", &["absent"]),
        ("COPY hidden /", &["hidden"]),
        ("COPY ../x /", &["outside"]),
        ("COPY escape /", &["escape"]),
        ("COPY up/x /", &["up/x"]),
        ("COPY file Dockerfile /one", &["slash"]),
        ("COPY --chown=nobody-here file /", &["no user"]),
        (
            "COPY --from=later /a /\nFROM scratch AS later\nCOPY --from=0 /a /",
            &["must come before"],
        ),
        ("COPY --from=web.test/tiny /absent /", &["absent"]),
        ("COPY --from=web.test/absent /a /", &["has no `latest`"]),
        ("RUN wget -q http://api.test/echo", &["denied api.test", "--allow api.test"]),
        ("RUN --network=none wget -q http://web.test/echo", &["no network"]),
        ("ADD http://api.test/echo /", &["denied api.test", "--allow api.test"]),
        ("ADD http://web.test/absent /", &["404"]),
        ("ADD --checksum=sha256:00 http://web.test/echo /", &["--checksum"]),
        ("ADD https://web.test/x.git /", &["git repository"]),
        ("RUN --mount=type=secret,id=token cp /run/secrets/token /kept", &["secret"]),
        ("RUN --mount=type=secret,id=other,required true", &["--secret other="]),
        ("RUN --mount=type=ssh true", &["SSH"]),
        ("RUN --security=insecure true", &["not supported"]),
        ("RUN <<EOF\ntrue", &["no end"]),
        ("RUM true", &["RUM"]),
        ("ENV A=${B", &["not closed"]),
        ("FROM localhost/absent", &["no template"]),
        ("FROM --platform=linux/arm64 scratch", &["linux/amd64"]),
    ] {
        let said = build(instruction).refuses(&[&["line 3"], words].concat()).err();
        assert!(!said.contains('\x1b') && !said.contains("a secret value"), "{said}");
    }
    assert_eq!(DAEMON.api().get("templates/steady").ok()["digest"], digest);
    assert_eq!(output("steady", "cat /file"), "old\n");
}

#[test]
fn a_full_quota_names_the_line_and_leaves_no_template() {
    let api = DAEMON.tenant("frugal", "admin");
    DAEMON.hotcell(&["tenant", "set", "frugal", "--stored", "24MiB"]).ok();
    let context = Directory::empty();
    context.write("large", noise(1, 30 << 20));
    for instruction in ["RUN head -c 30000000 /dev/urandom > /large", "COPY large /"] {
        context.write("Dockerfile", format!("FROM {TINY}\n{instruction}"));
        let mut build = build_command("large", &context, &[]);
        build.env("HOTCELL_KEY", api.key.as_ref().unwrap()).run().refuses(&["line 2", "quota"]);
    }
    let listed = api.get("templates").ok();
    assert!(
        listed["templates"].as_array().unwrap().iter().all(|it| it["built_in"] == true),
        "{listed}"
    );
}

#[test]
fn a_sandbox_that_never_gets_ready_does_not_hold_up_a_stop() {
    let instance = Instance::start_small("unready", 0, "");
    let template = "start = 'sleep 9999'\non_claim = '[ ! -e /workspace/stall ] || sleep 9999'\nready = { command = 'true', timeout = '30m' }";
    let work = Directory::with(&[("stalls.toml", template), ("stall", "")]);
    instance.hotcell(&["template", "build", "--name", "stalls", &work.at("stalls.toml")]).ok();
    let create = ["sandbox", "create", "--template", "stalls", "--repo", &work.at("")];
    let creating = Running::start(&mut instance.command(&create));
    eventually("the sandbox has its place", || {
        let usage = instance.api().get("tenants/default").ok();
        (usage["usage"]["sandboxes"] == 1).then_some(())
    });
    instance.hotcell(&["down", "--timeout", "0s"]).ok();
    creating.finish().refuses(&["stopping"]);
}
