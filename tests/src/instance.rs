use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{Api, Directory, Outcome, Run, eventually, profile};

/// One home, and its daemon, which is stopped on drop.
pub struct Instance {
    pub home: PathBuf,
    pub assets: Option<PathBuf>,
}

/// A Firecracker process of an instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vm {
    pub jail: PathBuf,
    pub pid: i32,
}

impl Instance {
    /// The daemon of the tests that need nothing special. `scripts/test` stops it.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Instance> = OnceLock::new();
        SHARED.get_or_init(|| {
            let tasks = "[tasks]\nstored_output = '1 MiB'\nmax_processes = 64";
            Self::start(
                "shared",
                &format!("{tasks}\n[templates.base]\nmemory = '256 MiB'\nworking_set = 0\npool = 2\nmax_pool = 2"),
            )
        })
    }

    pub fn new(name: &str, config: &str) -> Self {
        let root =
            std::env::var_os("HOTCELL_TEST_HOMES").expect("these tests run from scripts/test");
        let home = Path::new(&root).join(name);
        fs::create_dir_all(&home).unwrap();
        fs::write(home.join("config.toml"), config).unwrap();
        Self { home, assets: None }
    }

    #[track_caller]
    pub fn start(name: &str, config: &str) -> Self {
        let instance = Self::new(name, config);
        instance.up();
        instance
    }

    /// With small guests. Their snapshot is built once, and shared by all such homes.
    #[track_caller]
    pub fn start_small(name: &str, pool: u32, more_config: &str) -> Self {
        let instance = Self::small(name, pool, more_config);
        instance.up();
        instance
    }

    /// The same, not yet started.
    #[track_caller]
    pub fn small(name: &str, pool: u32, more_config: &str) -> Self {
        let instance = Self::new(name, &Self::small_config(pool, more_config));
        if profile::is_container() {
            return instance;
        }
        static MODEL: OnceLock<Instance> = OnceLock::new();
        let model = MODEL.get_or_init(|| {
            let model = Self::start("model", &Self::small_config(1, ""));
            model.hotcell(&["down"]).ok();
            model
        });
        for file in model.files("cache/snapshots") {
            let link = instance.home.join(file.strip_prefix(&model.home).unwrap());
            fs::create_dir_all(link.parent().unwrap())
                .and_then(|()| fs::hard_link(file, link))
                .unwrap();
        }
        instance
    }

    #[track_caller]
    pub fn up(&self) {
        self.hotcell(&["up"]).ok();
        self.allow_the_profile("default");
    }

    /// Lets a tenant use the tests' profile, whatever its work has or does.
    #[track_caller]
    pub fn allow_the_profile(&self, tenant: &str) {
        if profile::is_container() {
            let (floor, waived) =
                (["--floor", "container"], ["--waive", "secrets,native_code,root"]);
            self.hotcell(&[&["tenant", "set", tenant], &floor[..], &waived].concat()).ok();
        }
    }

    pub fn small_config(pool: u32, more_config: &str) -> String {
        format!(
            "[templates.base]\npool = {pool}\nmax_pool = {pool}\nvcpus = 1\nmemory = '256 MiB'\nroot_disk = '64 MiB'\nworking_set = 0\n{more_config}"
        )
    }

    /// For `up --emulate`, whose host would otherwise have a way out.
    pub fn offline_config(pool: u32, more_config: &str) -> String {
        Self::small_config(pool, &format!("[egress]\nenabled = false\n{more_config}"))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("hotcell");
        command.args(profile::in_arguments(arguments));
        command.env("HOTCELL_HOME", &self.home).stdin(Stdio::null());
        command
            .env("XDG_CACHE_HOME", self.home.join("client"))
            .env_remove("HOTCELL_URL")
            .env_remove("HOTCELL_KEY");
        command.envs(self.assets.iter().map(|assets| ("HOTCELL_ASSETS", assets)));
        command
    }

    pub fn hotcell(&self, arguments: &[&str]) -> Outcome {
        self.command(arguments).run()
    }

    /// `hotcell run` of a shell script.
    pub fn script(&self, repository: &Directory, options: &[&str], script: &str) -> Command {
        let run = ["run", "--repo", &repository.at("")];
        self.command(&[&run, options, &["--", "sh", "-c", script]].concat())
    }

    pub fn sh(&self, repository: &Directory, options: &[&str], script: &str) -> Outcome {
        self.script(repository, options, script).run()
    }

    /// The result of a script that must exit with `status`.
    #[track_caller]
    pub fn result(
        &self,
        repository: &Directory,
        options: &[&str],
        script: &str,
        status: i32,
    ) -> Value {
        self.sh(repository, &[&["--json"], options].concat(), script).exits(status).json()
    }

    pub fn status(&self) -> Value {
        self.api().get("status").ok()
    }

    /// As the home's owner.
    pub fn api(&self) -> Api {
        Api::new(&self.home.join("run/api.sock"))
    }

    /// With a new key.
    pub fn tenant(&self, name: &str, scope: &str) -> Api {
        let trust = if profile::is_container() { "internal" } else { "external" };
        let key = serde_json::json!({ "tenant": name, "scope": scope, "trust": trust });
        let new = self.api().post("keys", key).ok();
        self.allow_the_profile(name);
        self.api().with_key(new["key"].as_str().unwrap())
    }

    #[track_caller]
    pub fn sandbox(&self, repository: &Directory, options: &[&str]) -> String {
        let create = ["sandbox", "create", "--repo", &repository.at("")];
        self.hotcell(&[&create, options].concat()).ok().out().trim().to_owned()
    }

    /// `hotcell sandbox exec` of a shell script.
    pub fn exec(&self, sandbox: &str, options: &[&str], script: &str) -> Command {
        self.command(
            &[&["sandbox", "exec", sandbox], options, &["--", "sh", "-c", script]].concat(),
        )
    }

    /// The events of a task or a sandbox.
    #[track_caller]
    pub fn ledger(&self, id: &str) -> Vec<Value> {
        let lines = self.hotcell(&["ledger", id]).ok().out();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.join("daemon.log")).unwrap()
    }

    pub fn descriptors(&self) -> usize {
        self.open_files().len()
    }

    /// What each of the daemon's descriptors leads to.
    pub fn open_files(&self) -> Vec<PathBuf> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.daemon_pid())).unwrap();
        descriptors.flatten().filter_map(|it| fs::read_link(it.path()).ok()).collect()
    }

    pub fn await_quiet(&self) {
        eventually("the pool is full and the daemon idle", || {
            let status = self.status();
            let is_idle = status["active_tasks"] == 0 && status["background_work"] == 0;
            (is_idle && status["pool"]["ready"] == status["pool"]["target"]).then_some(())
        });
    }

    pub fn daemon_pid(&self) -> i32 {
        Self::daemon_pid_in(&self.home).unwrap()
    }

    /// Of a home that need not be a test's own.
    pub fn daemon_pid_in(home: &Path) -> Option<i32> {
        let endpoint = fs::read(home.join("run/endpoint.json")).ok()?;
        Some(serde_json::from_slice::<Value>(&endpoint).ok()?["pid"].as_i64()? as i32)
    }

    /// `kill -9`, and waits until the home is free.
    pub fn kill_daemon(&self) {
        signal(self.daemon_pid(), Signal::KILL);
        fs::File::open(self.home.join("run/lock")).unwrap().lock_shared().unwrap();
    }

    /// The directory of each VM and container.
    pub fn jails(&self) -> Vec<PathBuf> {
        let kinds = fs::read_dir(self.home.join("jails")).unwrap().flatten();
        let jails = kinds.flat_map(|kind| fs::read_dir(kind.path())).flatten().flatten();
        jails.map(|jail| jail.path()).collect()
    }

    /// The guests of the tests' profile. A container's process is its first one.
    pub fn vms(&self) -> Vec<Vm> {
        let pid_file = if profile::is_container() { "first.pid" } else { "root/firecracker.pid" };
        let with_pid = |jail: PathBuf| {
            let pid = fs::read_to_string(jail.join(pid_file)).ok()?.trim().parse().ok()?;
            Some(Vm { jail, pid })
        };
        self.jails().into_iter().filter_map(with_pid).collect()
    }

    /// Every file below a directory of the home.
    pub fn files(&self, directory: &str) -> Vec<PathBuf> {
        let (mut files, mut pending) = (Vec::new(), vec![self.home.join(directory)]);
        while let Some(path) = pending.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => pending.extend(entries.flatten().map(|entry| entry.path())),
                Err(_) => files.extend(path.exists().then_some(path)),
            }
        }
        files.sort();
        files
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read(self.home.join("daemon.log")).unwrap_or_default();
            eprintln!(
                "daemon.log:\n{}",
                String::from_utf8_lossy(&log[log.len().saturating_sub(4000)..])
            );
        }
        if self.hotcell(&["down", "--timeout", "0s"]).status == 0 {
            let _ = fs::remove_dir_all(&self.home);
        }
    }
}

impl Vm {
    /// A file below `/proc/PID`, or nothing once the process is gone.
    pub fn proc(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.pid)).unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        !self.proc("cmdline").is_empty()
    }

    /// The jail's cgroup. A container's processes are in a child of it, perhaps with cgroup v1.
    pub fn cgroup(&self) -> PathBuf {
        let listed = self.proc("cgroup");
        let (top, path) = match listed.split_once(":pids:") {
            Some((_, rest)) => ("/sys/fs/cgroup/pids", rest),
            None => ("/sys/fs/cgroup", listed.strip_prefix("0::").unwrap()),
        };
        format!("{top}{}", path.lines().next().unwrap().trim_end_matches("/guest")).into()
    }
}

/// Only for processes that the test has started, itself or through its daemon.
pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Holds a process with SIGSTOP, and lets it go on even if the test fails.
pub struct Stopped(Pid);

impl Stopped {
    pub fn new(pid: i32) -> Self {
        signal(pid, Signal::STOP);
        Self(Pid::from_raw(pid).unwrap())
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

/// A `hotcell` process whose stdout the test reads as it comes.
pub struct Running {
    pub child: Child,
    pub stdout: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Starts it, and waits until it prints the line "ready".
    #[track_caller]
    pub fn until_ready(command: &mut Command) -> Self {
        let mut running = Self::start(command);
        if running.line() != "ready" {
            panic!("it never got ready: {}", running.finish().err());
        }
        running
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.child.id() as i32, which);
    }

    /// Leaves stdin as it is, open or closed, until the process has ended.
    pub fn finish(mut self) -> Outcome {
        let _stdin = self.child.stdin.take();
        let mut stdout = Vec::new();
        self.stdout.read_to_end(&mut stdout).unwrap();
        Outcome { stdout, ..self.child.wait_with_output().unwrap().into() }
    }
}
