//! Work that takes several steps, as a user does it with the CLI. A fault may fail a step, which is
//! then tried again. But it may never change what a step finds.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hotcell_e2e::service::PROGRAM;
use hotcell_e2e::{Directory, Instance, Outcome, Run, profile, text};
use serde_json::Value;

const STEP_TIMEOUT: Duration = Duration::from_mins(10);
const FILES: &str = "note /var/tmp/note";

type Story<'a> = fn(&mut Stories<'a>, &str) -> Result<()>;

pub struct Stories<'a> {
    instance: &'a Instance,
    repository: Directory,
    told: usize,
    /// The steps that have succeeded.
    pub steps: Arc<AtomicUsize>,
    /// The stories of each kind, and the steps that were tried again.
    pub counts: BTreeMap<&'static str, usize>,
}

impl<'a> Stories<'a> {
    pub const KINDS: [(&'static str, Story<'a>); 3] =
        [("sandboxes", Self::sandbox), ("services", Self::service), ("builds", Self::build)];

    pub fn new(instance: &'a Instance) -> Self {
        Self {
            instance,
            repository: Directory::empty(),
            told: 0,
            steps: Arc::default(),
            counts: BTreeMap::new(),
        }
    }

    pub fn tell_next(&mut self) -> Result<()> {
        let (kind, story) = Self::KINDS[self.told % Self::KINDS.len()];
        self.told += 1;
        *self.counts.entry(kind).or_default() += 1;
        story(self, &format!("word-{}", self.told))
    }

    /// Removes the sandboxes whose ids were lost with an answer.
    pub fn tidy_up(&mut self) -> Result<()> {
        let listed = self.hotcell(&["sandbox", "list", "--json"])?.json();
        let unended = listed.as_array().into_iter().flatten().filter(|it| it["state"] != "ended");
        for id in unended.map(|it| text(&it["sandbox"])) {
            self.remove(&["sandbox", "rm", &id])?;
        }
        self.hotcell(&["gc"]).map(drop)
    }

    fn sandbox(&mut self, word: &str) -> Result<()> {
        let (repository, expected) = (self.repository.at(""), format!("{word}\n{word}\n"));
        let id = self.hotcell(&["sandbox", "create", "--repo", &repository])?.out();
        let mut ids = vec![id.trim().to_owned()];
        // The lookup starts a proxy, for a fault to kill.
        let write =
            format!("getent hosts denied.test; echo {word} | tee {FILES} && sync -f {FILES}");
        self.hotcell(&["sandbox", "exec", &ids[0], "--", "sh", "-c", &write])?;
        self.hotcell(&["sandbox", "pause", &ids[0]])?;
        self.hotcell(&["sandbox", "resume", &ids[0]])?;
        if !profile::is_container() {
            ids.push(self.hotcell(&["sandbox", "fork", &ids[0]])?.out().trim().into());
        }
        for id in &ids {
            let found = self.hotcell(&[
                "sandbox",
                "exec",
                id,
                "--",
                "sh",
                "-c",
                &format!("cat {FILES}; true"),
            ])?;
            ensure!(
                found.out() == expected,
                "{id} has lost a synced file: {}{}",
                found.out(),
                found.err()
            );
            let patch = self.hotcell(&["sandbox", "diff", id, "--patch"])?.out();
            ensure!(
                patch.ends_with(&format!("@@ -0,0 +1 @@\n+{word}\n")),
                "{id} has the diff {patch}"
            );
        }
        ids.iter().try_for_each(|id| self.remove(&["sandbox", "rm", id]))
    }

    fn service(&mut self, word: &str) -> Result<()> {
        let deploy = [
            "service",
            "deploy",
            "site",
            "--public",
            "--template",
            "base",
            "--port",
            "8000",
            "--pool",
            "0",
        ];
        self.hotcell(&[&deploy[..], &["--", "python3", "-c", PROGRAM, word]].concat())?;
        let instance = self.instance;
        let answer = self.insist(|| {
            let shown = instance.hotcell(&["service", "show", "site", "--json"]);
            let Ok(service) = serde_json::from_slice::<Value>(&shown.stdout) else { return shown };
            let (mut curl, socket) = (Command::new("curl"), instance.home.join("run/api.sock"));
            if socket.exists() {
                curl.arg("--unix-socket").arg(socket);
            }
            curl.args([
                "--silent",
                "--show-error",
                "--fail",
                "--noproxy",
                "*",
                &text(&service["url"]),
            ])
            .run()
        })?;
        ensure!(
            answer.json()["version"] == word,
            "{word} was deployed, and {} answered",
            answer.out()
        );
        self.remove(&["service", "rm", "site"])
    }

    fn build(&mut self, word: &str) -> Result<()> {
        let recipe = format!("name = 'built'\npool = 0\n[[steps]]\nrun = 'echo {word} > /built'");
        let directory = Directory::with(&[("template.toml", &recipe)]);
        self.hotcell(&["template", "build", &directory.at("")])?;
        let run = [
            "run",
            "--repo",
            &self.repository.at(""),
            "--template",
            "built",
            "--",
            "sh",
            "-c",
            "cat /built; true",
        ];
        let found = self.hotcell(&run)?.out();
        ensure!(found == format!("{word}\n"), "{word} was built, and the template has {found:?}");
        self.remove(&["template", "rm", "built"])
    }

    fn hotcell(&mut self, arguments: &[&str]) -> Result<Outcome> {
        let instance = self.instance;
        self.insist(|| instance.hotcell(arguments))
    }

    /// An earlier try may have removed it already.
    fn remove(&mut self, arguments: &[&str]) -> Result<()> {
        let instance = self.instance;
        let removed = self.insist(|| {
            let outcome = instance.hotcell(arguments);
            if outcome.err().contains("there is no ") {
                Outcome { status: 0, ..outcome }
            } else {
                outcome
            }
        });
        removed.map(drop)
    }

    fn insist(&mut self, step: impl Fn() -> Outcome) -> Result<Outcome> {
        let deadline = Instant::now() + STEP_TIMEOUT;
        loop {
            let outcome = step();
            if outcome.status == 0 {
                self.steps.fetch_add(1, Ordering::SeqCst);
                return Ok(outcome);
            }
            ensure!(Instant::now() < deadline, "a step keeps failing: {}", outcome.err());
            eprintln!(
                "a step is tried again: {}",
                outcome.err().lines().last().unwrap_or_default()
            );
            *self.counts.entry("steps_tried_again").or_default() += 1;
            sleep(Duration::from_secs(1));
        }
    }
}
