//! E2B's own SDKs, unmodified. `e2b/` has what they are made to do.

use std::process::Command;

use hotcell_e2e::{Directory, Run, changes, text};

/// Runs a program with a new tenant's key, and with every URL of the SDKs pointed at the daemon.
fn client(tenant: &str, program: &str, script: &str) -> Command {
    let daemon = crate::daemon();
    let url = text(&daemon.hotcell(&["status", "--json"]).ok().json()["url"]);
    let key = daemon.hotcell(&["key", "create", "--tenant", tenant, "--json"]).ok().json();
    let mut client = Command::new(program);
    client.arg(format!("{}/tests/clients/e2b/{script}", env!("CARGO_MANIFEST_DIR")));
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "HOTCELL_URL"] {
        client.env(name, &url);
    }
    client.envs(["E2B_API_KEY", "HOTCELL_KEY"].map(|name| (name, text(&key["key"]))));
    client.envs([("E2B_DOMAIN", "localhost"), ("NO_PROXY", "*"), ("no_proxy", "*")]);
    client.env("PYTHONDONTWRITEBYTECODE", "1").env("HOTCELL_OWNERS_HOME", &daemon.home);
    client.env_remove("E2B_DEBUG");
    client
}

#[test]
fn python_runs_commands_and_moves_files() {
    client("python", "python3", "inside.py").run().ok().says("\nOK");
}

#[test]
fn python_pauses_forks_and_restores() {
    client("lifecycle", "python3", "lifecycle.py").run().ok().says("\nOK");
}

#[test]
fn python_is_refused_in_e2bs_terms() {
    client("refused", "python3", "refusals.py").run().ok().says("\nOK");
}

#[test]
fn node_does_it_all() {
    assert_eq!(client("node", "node", "everything.cjs").run().ok().out(), "done\n");
}

#[test]
fn asynchronous_python_works_on_a_repository_whose_diff_and_ledger_outlast_the_sandbox() {
    let repository = Directory::with(&[("a.txt", "old\n")]);
    let mut python = client("asynchronous", "python3", "asynchronous.py");
    let hotcell = |arguments: &[&str]| {
        let mut hotcell = crate::daemon().command(arguments);
        hotcell.envs(python.get_envs().filter_map(|(name, value)| Some((name, value?))));
        hotcell
    };
    let tree = hotcell(&["upload", "--repo", &repository.at("")]).run().ok().out();
    let (mut diff, mut apply, mut ledger) =
        (hotcell(&["sandbox", "diff", "--json"]), hotcell(&["apply"]), hotcell(&["ledger"]));
    let sandbox = python.arg(tree.trim()).run().ok().out().trim().to_owned();

    let diff = diff.arg(&sandbox).run().ok().json();
    assert_eq!(changes(&diff), ["modified a.txt", "added b.txt"]);
    apply.args([&sandbox, &repository.at("")]).run().ok();
    assert_eq!((repository.read("a.txt"), repository.read("b.txt")), ("new\n".into(), "b".into()));
    assert!(ledger.arg(&sandbox).run().ok().out().contains("s/old/new/"));
}
