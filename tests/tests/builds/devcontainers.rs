//! `devcontainer.json`.

use hotcell_e2e::{Directory, Run, changes};

use crate::{DAEMON, TINY, build_command};

const FILE: &str = r#"// As an editor writes it.
{
    "build": { "dockerfile": "Dockerfile", "context": "..", "args": { "WHO": "${localEnv:HOME:dev}" } },
    "workspaceFolder": "/src",
    "containerEnv": { "KIND": "dev" }, /* The path keeps the image's own. */
    "remoteEnv": { "PATH": "/home/dev/bin:${containerEnv:PATH}" },
    "remoteUser": "dev",
    "onCreateCommand": ["mkdir", "/home/dev/bin"],
    "postCreateCommand": { "install": "cp tool /home/dev/bin/ && chmod 755 /home/dev/bin/tool" },
    "postAttachCommand": "false",
}"#;

#[test]
fn a_dev_container_has_its_user_variables_workspace_and_created_files() {
    let dockerfile = format!(
        "FROM {TINY}\nARG WHO\nRUN echo $WHO:x:1500:1500::/home/$WHO:/bin/sh >> /etc/passwd && mkdir /home/$WHO && chown 1500 /home/$WHO"
    );
    let project = Directory::with(&[
        (".devcontainer/devcontainer.json", &format!("\u{feff}{}", FILE.replace('\n', "\r\n"))),
        (".devcontainer/Dockerfile", &dockerfile),
        ("tool", "#!/bin/sh\necho $KIND $(id -un) $PWD"),
    ]);
    build_command("dev", &project, &[])
        .run()
        .ok()
        .says("line 10: \"postAttachCommand\" has no effect");
    let result = DAEMON.result(&project, &["--template", "dev"], "tool | tee said", 0);
    assert_eq!(
        (result["stdout"].as_str(), changes(&result)),
        (Some("dev dev /src\n"), vec!["added said".into()])
    );

    for (file, words) in [
        (
            "{\n\"image\": \"web.test/tiny\",\n\"postCreateCommand\": \"exit 4\" }",
            ["line 3", "exited with 4"],
        ),
        ("{\n\"image\": \"x\", \"features\": { \"a\": {} } }", ["line 2", "features"]),
        ("{\n\n\"image\": [] }", ["line 3", "string"]),
        (
            "{ \"build\": { \"dockerfile\": \"Dockerfile\", \"context\": \"../..\" } }",
            ["../..", "outside the project"],
        ),
        ("{}", ["devcontainer.json", "needs an \"image\""]),
    ] {
        project.write(".devcontainer/devcontainer.json", file);
        build_command("dev", &project, &[]).run().refuses(&words);
    }
}
