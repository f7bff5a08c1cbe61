//! E2B's template API and the programs that are built on it, all unmodified. The daemon pulls its
//! images from the tests' own server. `scripts/test` runs these on containers, and without `--quick`
//! on microVMs too.

use std::process::Command;
use std::sync::LazyLock;

use hotcell_e2e::internet::{Internet, PUBLIC, Web};
use hotcell_e2e::{Directory, Instance, Run, profile, text};
use serde_json::{Value, json};

static INTERNET: LazyLock<Internet> = LazyLock::new(|| {
    let (internet, layer) =
        (Internet::around_this_process(), Web::layer_of(&["bash", "install", "tar"]));
    for name in ["shell", "twin"] {
        internet.web.publish_image(
            name,
            &[&layer],
            json!({ "Env": ["PATH=/opt/bin:/bin", "OF_IMAGE=yes"] }),
        );
    }
    internet
});
/// `scripts/test` stops it.
static DAEMON: LazyLock<Instance> = LazyLock::new(|| {
    let config =
        format!("[server]\nlisten = '127.0.0.1:7070'\n[egress]\nregistry_mirrors = ['{PUBLIC}']");
    let instance = Instance::new("harnesses", &format!("[templates.base]\npool = 0\n{config}"));
    match profile::is_container() {
        true => INTERNET.up(&instance),
        false => {
            LazyLock::force(&INTERNET);
            instance.hotcell(&["up", "--emulate"]).ok();
        }
    }
    instance
});

/// Runs a program with a new tenant's key, and with every URL of the SDKs pointed at the daemon.
fn client(tenant: &str, program: &str) -> Command {
    let url = DAEMON.hotcell(&["status", "--json"]).ok().json()["url"].take();
    let url = url.as_str().filter(|url| url.starts_with("http")).unwrap_or("http://127.0.0.1:7070");
    let key =
        ["key", "create", "--json", "--tenant", tenant, "--scope", "admin", "--trust", "internal"];
    let key = text(&DAEMON.hotcell(&key).ok().json()["key"]);
    DAEMON.allow_the_profile(tenant);
    let mut client = Command::new(program);
    client.envs([
        ("E2B_API_URL", url),
        ("E2B_SANDBOX_URL", url),
        ("E2B_API_KEY", &key),
        // An emulated host does not know the names of the tests' servers.
        ("REGISTRY", if profile::is_container() { "web.test" } else { PUBLIC }),
    ]);
    client.envs([
        ("E2B_DOMAIN", "localhost"),
        ("NO_PROXY", "*"),
        ("no_proxy", "*"),
        ("PYTHONDONTWRITEBYTECODE", "1"),
    ]);
    client.env("PYTHONPATH", here("../clients/e2b")).env("HOTCELL_OWNERS_HOME", &DAEMON.home);
    client.env("HOTCELL_TEST_PROFILE", profile::name()).env_remove("E2B_DEBUG");
    client
}

fn here(name: &str) -> String {
    format!("{}/tests/harnesses/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_sdk_builds_tags_lists_and_deletes_templates() {
    client("builder", "python3").arg(here("templates.py")).run().ok().says("\nOK");
    // Of two images on one layer, only the first downloads it.
    let blobs = INTERNET.web.requests("/v2/twin/blobs/");
    assert_eq!(
        (INTERNET.web.requests("/v2/twin/manifests/").len(), blobs.len()),
        (1, 1),
        "{blobs:?}"
    );
}

#[test]
fn harbor_builds_a_tasks_dockerfile_and_its_oracle_scores_1() {
    let dockerfile = format!(
        "FROM {PUBLIC}/shell\nENV FACTOR=7\nWORKDIR /app\nCOPY input.txt .\nRUN echo built > stamp"
    );
    let test = "#!/bin/bash\n[ \"$(cat /app/stamp /app/answer | xargs)\" = 'built 42' ]; echo $(($? == 0)) > /logs/verifier/reward.txt";
    let work = Directory::with(&[
        (
            "task/task.toml",
            "version = \"1.0\"\n[environment]\ncpus = 1\nmemory_mb = 256\nbuild_timeout_sec = 1800",
        ),
        ("task/instruction.md", "Multiply the input by $FACTOR, into /app/answer."),
        ("task/environment/Dockerfile", &dockerfile),
        ("task/environment/input.txt", "6\n"),
        ("task/solution/solve.sh", "#!/bin/bash\necho $(($(cat input.txt) * FACTOR)) > answer"),
        ("task/tests/test.sh", test),
    ]);
    for (agent, reward) in [("oracle", 1.0), ("nop", 0.0)] {
        let mut harbor = client("harbor", "harbor");
        harbor.args(["run", "-e", "e2b", "-a", agent, "-p", "task", "--job-name", agent]);
        let said = harbor.env("HOME", work.path()).current_dir(work.path()).run().ok().out();
        let result: Value =
            serde_json::from_str(&work.read(&format!("jobs/{agent}/result.json"))).unwrap();
        let evaluation = result["stats"]["evals"].as_object().unwrap().values().next().unwrap();
        let outcome = (&evaluation["metrics"][0]["mean"], &evaluation["n_errors"]);
        let why = Command::new("sh")
            .args(["-c", "cat jobs/*/*/exception.txt"])
            .current_dir(work.path())
            .run()
            .out();
        assert_eq!(outcome, (&json!(reward), &json!(0)), "{said}\n{why}");
    }
}

#[test]
fn inspects_self_check_passes_through_its_provider() {
    print!(
        "{}",
        client("inspect", "harness-python").arg(here("inspect_check.py")).run().ok().out()
    );
}

#[test]
fn the_code_interpreter_keeps_state_and_returns_charts() {
    client("interpreter", "harness-python").arg(here("interpreter.py")).run().ok().says("\nOK");
}
