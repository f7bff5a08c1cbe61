//! `hotcell doctor --full`: proves a host by using it as a user would, on a daemon of its own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hotcell_api::Profile;
use hotcell_home::config::Config;
use hotcell_runtime::assets::{self, Assets};
use hotcell_runtime::{confine, host};
use serde_json::{Value, json};

use crate::arguments::{Doctor, Fleet};
use crate::terminal::{note, print_json, print_line, step};
use crate::{output_file, places};

/// The address of the web server. It exists only in the trial's own network namespace.
const WEB: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 80);
const CONFIGURATION: &str = "[templates.base]\nvcpus = 2\npool = 2\n";

/// Returns its figures, if it has any.
type Check = fn(&Trial<'_>) -> Result<Value>;

/// Each check has a name, and says whether it needs a microVM.
const CHECKS: [(&str, bool, Check); 7] = [
    ("start", false, |it| it.up().map(|_| Value::Null)),
    ("task with two vCPUs", false, |it| it.task()),
    ("egress", false, |it| it.egress()),
    ("pause and resume", false, |it| it.pause()),
    ("fork", true, |it| it.fork()),
    ("restart", false, |it| it.restart()),
    ("benchmark", true, |it| it.benchmark()),
];

struct Trial<'a> {
    profile: Profile,
    assets: &'a Assets,
    web: SocketAddr,
    /// It holds the home, and the repository.
    directory: PathBuf,
}

/// Exits with 1 if a check fails.
pub fn run(options: &Doctor, json: bool) -> Result<u8> {
    ensure!(places::is_root(), "--full starts a daemon, which needs root; use sudo");
    let profiles = match &options.profiles.profiles {
        Some(named) => named.clone(),
        None => Config::load(&places::home()?.config_file())?.host.warm_profiles(),
    };
    let assets = places::assets()?;
    if profiles.contains(&Profile::Microvm) {
        host::find_tool("git").context("the benchmark needs git")?;
    }
    profiles.iter().try_for_each(|&profile| host::require_for(profile, &assets.0))?;
    assets.require(&assets::template("base"))?;
    let output = output_file::create(&options.output);
    let output = output.with_context(|| format!("cannot write {}", options.output.display()))?;
    confine::isolate_from_host(&[WEB])?;
    let (web, mut checks) = (serve_web()?, Vec::new());
    for profile in profiles {
        // An interrupted trial leaves this directory, and the next one stops its daemon.
        let trial = Trial { profile, assets: &assets, web, directory: assets.0.join("trial") };
        trial.clean_up()?;
        let made = trial.make_checks();
        trial.clean_up()?;
        checks.extend(made?);
    }

    // An error may name a path or a host, so the report has none.
    let healthy = checks.iter().all(|check| check["passed"] == true);
    let version = |name| Some(assets.find(name).ok()??.stamp.version);
    let report = json!({
        "healthy": healthy,
        "hotcell": env!("CARGO_PKG_VERSION"),
        "firecracker": version(assets::FIRECRACKER),
        "guest_kernel": version(assets::GUEST_KERNEL),
        "host_kernel": host::version_numbers(&fs::read_to_string("/proc/sys/kernel/osrelease")?),
        "cpu": host::cpu_field("model name"),
        "hardware_threads": std::thread::available_parallelism()?,
        "memory_bytes": host::memory_bytes(),
        "emulated": host::is_emulated(),
        "checks": checks,
    });
    writeln!(&output, "{report:#}")?;
    match (json, healthy) {
        (true, _) => print_json(&report),
        (false, true) => print_line("every check has passed"),
        (false, false) => print_line("some checks have failed"),
    }?;
    note(format_args!("the report is in {}", options.output.display()));
    Ok(u8::from(!healthy))
}

fn serve_web() -> Result<SocketAddr> {
    let listener = TcpListener::bind((WEB, 0))?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head = BufReader::new(&stream).lines().map_while(Result::ok);
            head.take_while(|line| !line.is_empty()).for_each(drop);
            let _ = stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nreached");
        }
    });
    Ok(address)
}

fn expect(what: &str, found: &str, wanted: &str) -> Result<Value> {
    ensure!(found == wanted, "{what} is {found:?}, and should be {wanted:?}");
    Ok(Value::Null)
}

impl Trial<'_> {
    fn make_checks(&self) -> Result<Vec<Value>> {
        for name in ["home", "repository"] {
            hotcell_home::create_dir(&self.directory.join(name), 0o755)?;
        }
        fs::write(self.directory.join("home/config.toml"), CONFIGURATION)?;
        fs::write(self.directory.join("repository/file"), "old\n")?;
        let mut checks = Vec::new();
        for (name, _, check) in CHECKS.into_iter().filter(|it| !it.1 || self.is_microvm()) {
            let (title, started) = (format!("{}: {name}", self.profile), Instant::now());
            let figures = step(&title, |_| check(self));
            let figures = figures.inspect_err(|error| note(format_args!("{title}: {error:#}")));
            let has_no_daemon = figures.is_err() && checks.is_empty();
            checks.push(json!({
                "profile": self.profile,
                "check": name,
                "passed": figures.is_ok(),
                "ms": started.elapsed().as_millis(),
                "figures": figures.ok(),
            }));
            if has_no_daemon {
                break;
            }
        }
        Ok(checks)
    }

    fn clean_up(&self) -> Result<()> {
        self.hotcell("down --timeout 0s", &[])?;
        hotcell_runtime::remove_path(&self.directory)
    }

    fn is_microvm(&self) -> bool {
        self.profile == Profile::Microvm
    }

    /// Runs this program with `words`, and then with `more` as they are. Returns its output.
    fn hotcell(&self, words: &str, more: &[&str]) -> Result<String> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(words.split(' ')).args(more);
        for name in ["HOTCELL_URL", "HOTCELL_KEY", Fleet::NATS_VARIABLE, Fleet::S3_VARIABLE] {
            command.env_remove(name);
        }
        command
            .env("HOTCELL_HOME", self.directory.join("home"))
            .env("HOTCELL_ASSETS", &self.assets.0);
        Ok(String::from_utf8_lossy(&host::run_tool(&mut command)?).trim().into())
    }

    fn in_a_guest(&self, words: &str, more: &[&str]) -> Result<String> {
        let repository = self.directory.join("repository").display().to_string();
        let words = format!("{words} --trust internal --profile {} --repo", self.profile);
        self.hotcell(&words, &[&[&*repository], more].concat())
    }

    fn up(&self) -> Result<String> {
        self.hotcell(&format!("up --profiles {}", self.profile), &[])?;
        self.hotcell(&format!("tenant set default --floor {} --allow {WEB}:*", self.profile), &[])
    }

    fn task(&self) -> Result<Value> {
        // A container sees all the host's CPUs, so only a microVM is held to its second one.
        let pin = if self.is_microvm() { "taskset --cpu-list 1 " } else { "" };
        let script = format!("{pin}sed -i s/old/new/ file");
        let task: Value =
            serde_json::from_str(&self.in_a_guest("run --json", &["--", "sh", "-c", &script])?)?;
        let patch = self.hotcell("diff", &[task["task"].as_str().unwrap_or_default()])?;
        expect("the end of the patch", patch.lines().last().unwrap_or_default(), "+new")
    }

    fn egress(&self) -> Result<Value> {
        let fetch = format!("curl --silent --max-time 60 {} || echo refused", self.web);
        let fetched =
            |rule: &str| self.in_a_guest("run", &["--allow", rule, "--", "sh", "-c", &fetch]);
        expect("the answer of an allowed server", &fetched(&self.web.to_string())?, "reached")?;
        expect("the answer of a forbidden server", &fetched(&format!("{WEB}:1"))?, "refused")
    }

    fn exec(&self, sandbox: &str, script: &str) -> Result<String> {
        self.hotcell("sandbox exec", &[sandbox, "--", "sh", "-c", script])
    }

    /// Makes a sandbox with a file and a process, and checks the one that `change` returns.
    fn keeps_state(
        &self,
        keeps_processes: bool,
        change: impl FnOnce(&str) -> Result<String>,
    ) -> Result<Value> {
        let first = self.in_a_guest("sandbox create", &[])?;
        self.exec(&first, "echo kept > file; sleep 9999 > /dev/null 2>&1 & echo $! > pid")?;
        let second = change(&first)?;
        let script = if keeps_processes { "kill -0 $(cat pid) && cat file" } else { "cat file" };
        let found = self.exec(&second, script)?;
        self.hotcell("sandbox rm", &[&*first, &*second][..1 + usize::from(first != second)])?;
        expect("the sandbox's file", &found, "kept")
    }

    fn pause(&self) -> Result<Value> {
        self.keeps_state(self.is_microvm(), |id| {
            self.hotcell("sandbox pause", &[id])?;
            self.hotcell("sandbox resume", &[id]).map(|_| id.into())
        })
    }

    fn fork(&self) -> Result<Value> {
        self.keeps_state(true, |id| self.hotcell("sandbox fork", &[id]))
    }

    fn restart(&self) -> Result<Value> {
        self.keeps_state(true, |id| {
            self.hotcell("down --keep-running", &[])?;
            self.up().map(|_| id.into())
        })
    }

    fn benchmark(&self) -> Result<Value> {
        let mut report: Value =
            serde_json::from_str(&self.hotcell("bench --quick --runs 5 --json", &[])?)?;
        Ok(report["goals"].take())
    }
}
