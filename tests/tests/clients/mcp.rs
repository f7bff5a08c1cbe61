//! `hotcell mcp` under the official Python client. The scenarios are in `mcp_scenarios.py`.

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use hotcell_e2e::{Directory, Instance, Run, conformance};

/// Containers start at once, and can do all but fork. `scripts/test` stops it.
static NATIVE: LazyLock<Instance> = LazyLock::new(|| {
    let more = "[host]\nprofiles = ['container']\n[tasks]\nstored_output = '1 MiB'";
    let instance = Instance::start("mcp", &Instance::offline_config(1, more));
    conformance::waive_signals(&instance);
    instance
});
const CONTAINER: [&str; 4] = ["--profile", "container", "--trust", "internal"];

/// The scenario starts in a repository, and gives each server these flags.
fn play(instance: &Instance, scenario: &str, flags: &[&str]) {
    let repository = Directory::committed(&[("greet.txt", "Helo\n"), (".gitignore", "build/\n")]);
    let hotcell = instance.command(&[]);
    let mut python = Command::new("timeout");
    python.args(["10m", "python3", "-c", include_str!("mcp_scenarios.py"), scenario]).args(flags);
    for (name, value) in hotcell.get_envs() {
        match value {
            Some(value) => python.env(name, value),
            None => python.env_remove(name),
        };
    }
    python.current_dir(repository.path()).stdin(Stdio::null()).run().ok();
}

macro_rules! on_containers {
    ($($scenario:ident),+ $(,)?) => {$(
        #[test]
        fn $scenario() {
            play(&NATIVE, stringify!($scenario), &CONTAINER);
        }
    )+};
}

on_containers![
    a_model_edits_reviews_and_applies,
    apply_stays_in_its_directory_and_spares_the_users_edits,
    long_things_come_in_pages,
    bytes_that_are_no_text_are_said_and_kept,
    a_model_has_only_its_own_sandboxes_and_the_users_settings,
    calls_overlap_and_a_cancelled_run_dies,
    sandboxes_end_with_their_client,
];

#[test]
fn without_a_daemon_tools_are_listed_and_say_how_to_start_one() {
    let instance = Instance::new("mcp-absent", "");
    play(&instance, "without_a_daemon", &[]);
    instance.hotcell(&["mcp", "--repo", "/dev/null"]).refuses(&["is no directory", "--repo"]);
    assert!(instance.hotcell(&["mcp"]).ok().stdout.is_empty());
}

#[test]
fn forks_are_independent_and_belong_to_the_server() {
    play(crate::daemon(), "forks", &[]);
}
