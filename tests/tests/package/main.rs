//! What `scripts/package` builds, installed where there is no checkout. These run as root, on the
//! machine itself.

mod deb;
mod machine;
mod others;
mod roots;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, iter};

use hotcell_e2e::{Run, changes};

use self::machine::{Machine, test_homes};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const IN_A_CONTAINER: &str = "--profile container --trust internal";
/// For the end of a configuration.
const SMALL_AND_OFFLINE: &str =
    "[egress]\nenabled = false\n[templates.base]\npool = 0\nmemory = \"256 MiB\"\nworking_set = 0";

static PACKAGES: LazyLock<Packages> = LazyLock::new(|| Packages::build("packages", "022"));

struct Packages {
    deb: String,
    tarball: String,
}

impl Packages {
    fn build(name: &str, umask: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", &format!(r#"umask {umask}; exec "$0" "$@""#), &script(), "--binary"]);
        command.arg(test_homes().join("bin/hotcell")).arg("--output").arg(test_homes().join(name));
        let printed = with_cargo(&mut command).run().ok().out();
        let (deb, tarball) = printed.trim().split_once('\n').unwrap();
        Self { deb: deb.into(), tarball: tarball.into() }
    }
}

fn script() -> String {
    format!("{CHECKOUT}/scripts/package")
}

/// The cargo that built these tests, which root may not have.
fn with_cargo(command: &mut Command) -> &mut Command {
    let (tools, path) = (Path::new(env!("CARGO")).with_file_name(""), env::var("PATH").unwrap());
    let path = env::join_paths(iter::once(tools).chain(env::split_paths(&path))).unwrap();
    command.env("PATH", path).env("CARGO_HOME", cargo_home())
}

fn cargo_home() -> PathBuf {
    option_env!("CARGO_HOME").map_or(Path::new(env!("HOME")).join(".cargo"), PathBuf::from)
}

/// Runs a task through the installed program, and returns its result.
#[track_caller]
fn run_a_task(machine: &Machine, options: &str) -> serde_json::Value {
    machine.out("mkdir -p ~/repository; echo old > ~/repository/file");
    let run = format!("hotcell run --json --repo ~/repository {options} -- sed -i s/old/new/ file");
    let result = machine.sh(&run).ok().json();
    assert_eq!(changes(&result), ["modified file"]);
    result
}

/// `setup` finds the template built, but has to prove it with the agent that the program carries.
#[track_caller]
fn set_up_and_run_in_a_container(machine: &Machine) -> serde_json::Value {
    machine.out("rm -rf /var/cache/hotcell/self-test-container");
    machine.sh("hotcell setup --profiles container").ok().says("running a first task as container");
    machine.out("hotcell up --profiles container");
    run_a_task(machine, IN_A_CONTAINER)
}

#[track_caller]
fn run_emulated(machine: &Machine) {
    machine.out("hotcell up --emulate");
    let result = run_a_task(machine, "");
    assert_eq!((&result["profile"], &result["emulated"]), (&"microvm".into(), &true.into()));
    machine.out("hotcell down");
}

/// All of `setup`, and then both kinds of daemon. Firecracker stays, since its release cannot be
/// reached everywhere.
#[track_caller]
fn set_up_from_nothing_and_run(machine: &Machine) {
    machine.out(
        "find /var/cache/hotcell -mindepth 1 -maxdepth 1 ! -name firecracker -exec rm -r {} +",
    );
    machine.sh("hotcell setup").ok().says("building the base template").says("self-test");
    machine.out(&format!("echo '{SMALL_AND_OFFLINE}' >> /var/lib/hotcell/config.toml"));
    run_emulated(machine);
    set_up_and_run_in_a_container(machine);
}

/// The manual, the completions and the unit are where their readers look, and work.
#[track_caller]
fn check_accessories(machine: &Machine, prefix: &str) {
    assert_eq!(machine.out("command -v hotcell"), format!("{prefix}/bin/hotcell"));
    for (page, words) in [("hotcell", "sandbox"), ("hotcell-sandbox-fork", "--count")] {
        assert!(machine.out(&format!("man --where {page}")).starts_with(&format!("{prefix}/")));
        assert!(machine.out(&format!("man {page}")).contains(words));
    }
    let complete = format!(
        "set +eu; . {prefix}/share/bash-completion/completions/hotcell
        COMP_WORDS=(hotcell sandbox for) COMP_CWORD=2; _hotcell hotcell for sandbox; echo $COMPREPLY"
    );
    assert_eq!(machine.out(&complete), "fork");
    machine.out(&format!("grep -q '^#compdef hotcell' {prefix}/share/zsh/*/_hotcell"));
    machine.out(&format!(
        "grep -q '^complete -c hotcell' {prefix}/share/fish/vendor_completions.d/hotcell.fish"
    ));
    // It also looks for the unit's program and its manual.
    assert_eq!(machine.sh("systemd-analyze verify hotcell.service").ok().err(), "");
    let licenses = machine.out(&format!("zcat {prefix}/share/doc/hotcell/third-party-licenses.gz"));
    assert!(licenses.contains("== tokio v") && licenses.contains("Tokio Contributors"));
}

#[test]
fn the_same_binary_gives_the_same_bytes() {
    let (first, second) = (&*PACKAGES, Packages::build("packages again", "077"));
    for (first, second) in [(&first.deb, &second.deb), (&first.tarball, &second.tarball)] {
        assert!(fs::read(first).unwrap() == fs::read(second).unwrap(), "{first} differs");
    }
}

#[test]
fn the_script_refuses_what_it_cannot_package() {
    let package = |arguments: &[&str]| Command::new(script()).args(arguments).run();
    package(&["--binary"]).exits(2).says("usage");
    package(&["--binary", "/no/such"]).exits(1).says("cannot run /no/such");
    package(&["--binary", "/bin/true"]).exits(1).says("packaging/debian/changelog is at");
}
