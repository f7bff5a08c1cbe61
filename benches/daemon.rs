//! The daemon and the task that the benchmarks of load share.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use hotcell_e2e::{Api, Directory, Events, Instance, Run, profile, text};
use serde_json::json;

const REPOSITORIES: usize = 20;
/// The task prints, and leaves a change that the store does not have.
const SCRIPT: &str = "read id < /proc/sys/kernel/random/uuid; echo $id; echo $id >> file";

pub struct Daemon {
    pub instance: Instance,
    pub api: Api,
    trees: Vec<String>,
    submitted: AtomicUsize,
}

impl Daemon {
    /// Starts a daemon with the default pools, which may use only `cores`, and so may its guests.
    pub fn start(cores: Option<&str>, more_config: &str) -> Self {
        let instance = Instance::new("load", &format!("[host]\nmemory = '64 TiB'\n{more_config}"));
        let mut up = Command::new(cores.map_or("env", |_| "taskset"));
        up.args(cores.iter().flat_map(|list| ["--cpu-list", list])).arg("hotcell");
        up.args(profile::in_arguments(&["up"])).env("HOTCELL_HOME", &instance.home).run().ok();
        instance.allow_the_profile("default");
        let upload = |index: usize| {
            let repository = Directory::with(&[("file", &index.to_string())]);
            instance.hotcell(&["upload", "--repo", &repository.at("")]).ok().out().trim().to_owned()
        };
        let trees = (0..REPOSITORIES).map(upload).collect();
        let daemon = Self { api: instance.api(), instance, trees, submitted: AtomicUsize::new(0) };
        (0..REPOSITORIES).for_each(|_| _ = daemon.run_task());
        daemon.instance.await_quiet();
        daemon
    }

    /// Runs a task on the next repository as the CLI would, and returns whether it started warm.
    pub fn run_task(&self) -> bool {
        let number = self.submitted.fetch_add(1, Ordering::Relaxed);
        let sandbox = json!({ "base": self.trees[number % REPOSITORIES] });
        let task = json!({ "command": { "argv": ["sh", "-c", SCRIPT] }, "sandbox": sandbox });
        let request =
            self.api.request("POST", "tasks?attach=true").header("idempotency-key", number);
        let result = Events::of(request.json(&profile::in_request(task))).finish().1;
        assert_eq!(
            (&result["exit_code"], &result["changes"][0]["path"]),
            (&json!(0), &json!("file"))
        );
        self.api.get(&format!("tasks/{}/receipt", text(&result["task"]))).ok();
        result["start"] == "pool"
    }
}
