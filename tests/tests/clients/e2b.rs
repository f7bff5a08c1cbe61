//! E2B's own SDKs, unmodified. `e2b/` has what they are made to do.

use std::process::Command;

use hotcell_e2e::{Directory, Instance, Run, changes, text};

use crate::{daemon, on_containers};

/// Runs a program with a new tenant's key, and with every URL of the SDKs pointed at the daemon.
fn client(tenant: &str, program: &str, script: &str) -> Command {
    let url = text(&daemon().hotcell(&["status", "--json"]).ok().json()["url"]);
    client_of(daemon(), &url, [tenant, "external"], program, script)
}

fn client_of(
    daemon: &Instance,
    url: &str,
    [tenant, trust]: [&str; 2],
    program: &str,
    script: &str,
) -> Command {
    let key = ["key", "create", "--tenant", tenant, "--trust", trust, "--json"];
    let key = daemon.hotcell(&key).ok().json();
    let mut client = Command::new(program);
    client.arg(format!("{}/tests/clients/e2b/{script}", env!("CARGO_MANIFEST_DIR")));
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "HOTCELL_URL"] {
        client.env(name, url);
    }
    client.envs(["E2B_API_KEY", "HOTCELL_KEY"].map(|name| (name, text(&key["key"]))));
    client.envs([("E2B_DOMAIN", "localhost"), ("NO_PROXY", "*"), ("no_proxy", "*")]);
    client.env("PYTHONDONTWRITEBYTECODE", "1").env("HOTCELL_OWNERS_HOME", &daemon.home);
    client.env_remove("E2B_DEBUG");
    client
}

#[test]
fn python_runs_commands_and_moves_files_in_a_container() {
    let (daemon, url) = on_containers("e2b", &["container"]);
    daemon.hotcell(&["tenant", "set", "python", "--floor", "container", "--waive", "root"]).ok();
    let mut python = client_of(&daemon, &url, ["python", "internal"], "python3", "inside.py");
    python.args(["Commands", "Files"]).run().ok().says("\nOK");
}

#[test]
fn python_has_volumes_and_repositories_in_containers_and_gvisor() {
    let (daemon, url) = on_containers("e2b-storage", &["container", "gvisor"]);
    daemon.hotcell(&["tenant", "set", "storage", "--floor", "container", "--waive", "root"]).ok();
    client_of(&daemon, &url, ["storage", "internal"], "python3", "storage.py")
        .run()
        .ok()
        .says("\nOK");
}

#[test]
fn python_runs_commands_and_moves_files_in_a_microvm() {
    let mut python = client("python", "python3", "inside.py");
    python.args(["Commands", "Files"]).run().ok().says("\nOK");
}

#[test]
fn python_has_a_machine_of_its_own() {
    client("machine", "python3", "inside.py").arg("Machine").run().ok().says("\nOK");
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
        let mut hotcell = daemon().command(arguments);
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
