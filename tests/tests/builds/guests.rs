//! A guest is as ordinary as a container.

use hotcell_e2e::{Directory, changes, profile, text};
use serde_json::json;

use crate::{DAEMON, TINY, build, output};

#[test]
fn an_images_user_owns_the_workspace_and_commands_start_in_the_repository() {
    let dockerfile = format!(
        "FROM {TINY}\nRUN echo app:x:1001:77::/home/app:/bin/sh >> /etc/passwd; mkdir -p /run/lock /run/postgresql\nWORKDIR /app\nUSER app"
    );
    build("app", &dockerfile, &[]).ok();
    let repository = Directory::with(&[("dir/file", "")]);
    let script = "echo $PWD $(stat -c %u:%g . dir/file) $(ls -d /run/lock /run/postgresql); echo >> dir/file; touch dir/new /artifacts/a";
    let result = DAEMON.result(&repository, &["--template", "app"], script, 0);
    assert_eq!(result["stdout"], "/workspace 1001:77 1001:77 /run/lock /run/postgresql\n");
    assert_eq!(changes(&result), ["modified dir/file", "added dir/new"]);

    let (api, sandbox) = (DAEMON.api(), json!({ "template": "app" }));
    let request =
        profile::in_request(json!({ "command": { "argv": ["pwd"] }, "sandbox": sandbox }));
    let task = text(&api.post("tasks", request).ok()["task"]);
    api.finished(&task);
    assert_eq!(api.get(&format!("tasks/{task}/logs/stdout")).text(), "/app\n");

    // The image has no user 1000.
    let script = "echo $(whoami) $HOME $(hostname -i); touch ~/mine; httpd -p 80 -h /etc; wget -qO- http://localhost/hostname";
    let ran = DAEMON.sh(&repository, &["--template", "app", "--user", "user"], script);
    assert_eq!(ran.ok().out(), "user /home/user 127.0.0.1\nhotcell\n");
}

#[test]
fn a_login_shell_keeps_the_images_path() {
    build("path", "FROM localhost/base\nENV PATH=/opt/tool/bin:$PATH", &[]).ok();
    assert!(
        output("path", "bash -l -c 'echo $PATH'").starts_with("/opt/tool/bin:/usr/local/sbin:")
    );
}

#[test]
fn without_an_input_the_workspace_starts_as_the_image_has_it_and_gives_a_patch() {
    let dockerfile = "FROM localhost/base\nWORKDIR /testbed
        RUN git init -q && echo bug > code && echo '*.o' > .gitignore && git add . && touch built.o \\
            && git -c user.name=a -c user.email=a@a.test commit -qm first";
    build("benchmark", dockerfile, &[]).ok();
    let elsewhere = Directory::empty();
    let script = "git log --format=%s; ls; echo fixed > code; git status --short";
    let run = [
        "run",
        "--template",
        "benchmark",
        "--workspace",
        "/testbed",
        "--patch",
        &elsewhere.at("fix.patch"),
    ];
    let ran = DAEMON.hotcell(&[&run[..], &["--", "sh", "-c", script]].concat());
    assert_eq!(ran.ok().out(), "first\nbuilt.o\ncode\n M code\n");
    elsewhere.write("code", "bug\n");
    elsewhere.git(&["apply", "fix.patch"]);
    assert_eq!(elsewhere.read("code"), "fixed\n");

    let repository = Directory::with(&[("mine", "")]);
    let options = ["--template", "benchmark", "--workspace", "/testbed"];
    let result = DAEMON.result(&repository, &options, "echo $PWD *; rm mine", 0);
    assert_eq!(
        (result["stdout"].as_str(), changes(&result)),
        (Some("/testbed mine\n"), vec!["deleted mine".into()])
    );
    for path in ["/", "/proc/x", "relative", "/a/../etc"] {
        DAEMON.sh(&repository, &["--workspace", path], "true").refuses(&["workspace"]);
    }
}
