//! The soak test's tasks, each of which has a known result.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hotcell_e2e::{Answer, Api, Directory, Instance, Run, changes, digest, profile, text};
use serde_json::{Value, json};

const REQUEST_TIMEOUT: Duration = Duration::from_mins(10);
/// It lasts a second, so that faults meet running tasks also on a fast host.
const SCRIPT: &str =
    r#"read name < name; echo "$name $0" > out; sleep 1; echo "$name $0"; exit $(($0 % 5))"#;

pub struct Tenant {
    name: String,
    api: Api,
    base: Value,
}

pub struct Report {
    pub number: usize,
    pub task: Value,
    /// Whether Hotcell reported a failure of its own, as opposed to the command's exit status.
    pub failed: bool,
    pub lifetime: Range<Instant>,
}

impl Tenant {
    /// Creates the tenant. Its first task, which is not counted, uploads a repository unique to it.
    pub fn new(instance: &Instance, number: usize) -> Self {
        let name = format!("tenant-{number}");
        let (api, repository) =
            (instance.tenant(&name, "run"), Directory::with(&[("name", &format!("{name}\n"))]));
        let first = instance
            .script(&repository, &["--json"], "true")
            .envs(api.key.iter().map(|key| ("HOTCELL_KEY", key)))
            .run();
        Self { name, api, base: first.ok().json()["base"].take() }
    }

    /// Runs one task, and fails if its result is wrong.
    pub fn run(&self, number: usize) -> Result<Report> {
        let (started, word) = (Instant::now(), number.to_string());
        let request = json!({ "command": { "argv": ["sh", "-c", SCRIPT, word] }, "sandbox": { "base": self.base } });
        let mut request = profile::in_request(request);
        if profile::is_container() && number.is_multiple_of(7) {
            request["sandbox"]["profile"] = "gvisor".into();
        }
        let accepted = retry(|| {
            Answer::to(
                self.api.request("POST", "tasks").header("idempotency-key", &word).json(&request),
            )
            .ok()
        })?;
        let route = format!("tasks/{}", text(&accepted.json()["task"]));
        let task = retry(|| {
            let answer =
                Answer::to(self.api.request("GET", &format!("{route}?wait_ms=60000"))).ok()?;
            (answer.status != 200 || answer.json()["state"] == "finished").then_some(answer)
        })?
        .json();
        let lifetime = started..Instant::now();
        let stdout =
            retry(|| Answer::to(self.api.request("GET", &format!("{route}/logs/stdout"))).ok())?
                .text();

        let (line, failed) = (format!("{} {number}\n", self.name), task["outcome"] == "failed");
        let is_whole = !task["result"].is_null()
            && changes(&task) == ["added out"]
            && task["changes"][0]["digest"] == digest(&line);
        if failed {
            ensure!(line.starts_with(&stdout), "a wrong failure, with {stdout:?}: {task}");
            ensure!(
                is_whole || task["result"].is_null() || task["salvaged"] == true,
                "a part passes for the whole: {task}"
            );
        } else {
            ensure!(
                is_whole && stdout == line && task["exit_code"] == number % 5,
                "a wrong result, with {stdout:?}: {task}"
            );
        }
        Ok(Report { number, task, failed, lifetime })
    }

    /// Checks that the stored records are exactly the results that were reported.
    pub fn check_records<'a>(&self, reports: impl Iterator<Item = &'a Report>) -> Result<()> {
        let mut count = 1;
        for Report { task, .. } in reports {
            let stored = self.api.get(&format!("tasks/{}", text(&task["task"]))).ok();
            ensure!(stored == *task, "{task} was reported, and {stored} is stored");
            count += 1;
        }
        let (mut listed, mut query) = (0, Some(String::new()));
        while let Some(cursor) = query {
            let page = self.api.get(&format!("tasks?{cursor}")).ok();
            listed += page["tasks"].as_array().map_or(0, Vec::len);
            query = page["next_cursor"].as_str().map(|cursor| format!("cursor={cursor}"));
        }
        ensure!(listed == count, "{} submitted {count} tasks, and has {listed}", self.name);
        Ok(())
    }
}

/// Retries a request while the daemon is down or its disk is full.
fn retry(ask: impl Fn() -> Option<Answer>) -> Result<Answer> {
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    while Instant::now() < deadline {
        match ask() {
            Some(answer) if answer.status < 300 => return Ok(answer),
            Some(answer) if answer.status != 507 => bail!("the daemon answered {}", answer.text()),
            _ => sleep(Duration::from_millis(500)),
        }
    }
    bail!("a request got no answer in {REQUEST_TIMEOUT:?}")
}
