//! The SDKs and the platform example, on containers. The checks are in `sdk/`, and use the Python
//! SDK as a wheel that is installed outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use hotcell_e2e::{Instance, Run};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Where the wheel is installed. `tests/run` removes it.
static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
    let homes = std::env::var_os("HOTCELL_TEST_HOMES").expect("these tests run from scripts/test");
    let target = Path::new(&homes).join("sdk-wheel");
    python("install.py").arg(&target).run().ok();
    target
});

fn python(script: &str) -> Command {
    let mut python = Command::new("python3");
    python.arg(format!("{CHECKOUT}/tests/tests/api/sdk/{script}"));
    python.env("PYTHONDONTWRITEBYTECODE", "1");
    python.env_remove("HOTCELL_URL").env_remove("HOTCELL_KEY").env_remove("HOTCELL_CA");
    python
}

/// Runs the tests of `sdk/NAME.py` on a daemon of their own, which they may restart.
#[track_caller]
fn check(name: &str) {
    let instance = Instance::start_small(&format!("sdk-{name}"), 1, "");
    let mut python = python(&format!("{name}.py"));
    python.env("PYTHONPATH", &*INSTALLED).env("HOTCELL_HOME", &instance.home);
    python.run().ok().says("\nOK\n");
}

#[test]
fn generated_files_are_fresh() {
    check("generated");
}

#[test]
fn python_is_typed_as_the_api_is() {
    check("typed");
}

#[test]
fn python_uploads_what_the_cli_would() {
    check("uploads");
}

#[test]
fn python_runs_tasks_and_sandboxes() {
    check("work");
}

#[test]
fn python_deploys_services() {
    check("services");
}

#[test]
fn python_brings_commits_in_and_out() {
    check("commits");
}

#[test]
fn python_has_volumes_usage_events_and_webhooks() {
    check("tenants");
}

#[test]
fn python_finds_the_daemon_and_reconnects() {
    check("connections");
}

#[test]
fn the_typescript_example_prints_a_patch() {
    check("typescript");
}

#[test]
fn a_platforms_session_ends_as_a_branch_with_its_usage_and_its_webhook() {
    check("example");
}
