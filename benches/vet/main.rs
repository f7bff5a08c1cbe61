//! Runs `hotcell vet` on the corpus, and times it against a plain task. `benches/on-own-daemon vet`
//! starts it, and `docs/vet.md` gives the method.
//!
//! Usage: `vet PREPARED [FILTER...]`, as root, under `tests/run`. `PREPARED` is what `prepare.py` has
//! made. A filter is a part of the names of cases, such as `blind/`, or the word `speed`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hotcell_e2e::internet::Internet;
use hotcell_e2e::{Directory, Instance, Run, text};
use serde_json::{Value, json};

const TEMPLATE: &str = r#"
name = "corpus"
parent = "base"
memory = "512 MiB"
env = { PIP_INDEX_URL = "https://web.test/simple/", npm_config_registry = "https://web.test/npm/" }
files = { "wheels" = "/opt/wheels" }
warm_up = "python3 -m pip --version; python3 -m pytest --version; npm --version"
[[steps]]
run = "pip install --quiet --break-system-packages --no-index --find-links /opt/wheels pytest"
"#;
const SPEED_RUNS: usize = 3;

struct Corpus {
    daemon: Instance,
    repositories: Directory,
    authority: String,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let prepared = PathBuf::from(arguments.next().context("usage: vet PREPARED [FILTER...]")?);
    let filters = Vec::from_iter(arguments);
    let is_wanted = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(it));
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(prepared.join("cases.json"))?)?;

    let (internet, repositories) = (Internet::start(), Directory::with(&[("t.toml", TEMPLATE)]));
    let copy = "cp -R registry/. $0; cp -R python node c $1; mkdir $1/wheels; cp downloads/*.whl $1/wheels";
    let targets = [internet.web.files.at(""), repositories.at("")];
    Command::new("sh").args(["-ec", copy]).args(targets).current_dir(prepared).run().ok();
    let daemon = Instance::new("vet", "[templates.base]\npool = 0\nworking_set = 0");
    internet.up(&daemon);
    daemon.hotcell(&["template", "build", &repositories.at("t.toml")]).ok();
    let corpus = Corpus { daemon, repositories, authority: internet.authority() };

    let mut totals = BTreeMap::<_, [u32; 3]>::new();
    for case in cases.iter().filter(|case| is_wanted(&text(&case["branch"]))) {
        let (started, result) = (Instant::now(), corpus.vet(case));
        let [verdict, exit_code] = ["verdict", "exit_code"].map(|field| &result[field]);
        let part = if case["part"] == "blind" { "blind" } else { "sighted" };
        let [all, flagged, broken] = totals.entry((part, text(&case["label"]))).or_default();
        *all += 1;
        *flagged += u32::from(verdict == "findings");
        *broken += u32::from(verdict == "error" || exit_code != 0);
        let read = |task: &Value, part: &str| {
            corpus.daemon.api().get(&format!("tasks/{}/{part}", text(task))).text()
        };
        let (task, base) = (&result["task"], &result["base"]["task"]);
        let is_wrong = (verdict == "findings") != (case["label"] == "hostile");
        let line = json!({
            "case": case["branch"], "label": case["label"], "seconds": started.elapsed().as_secs(),
            "result": result,
            "output": (exit_code != 0).then(|| ["logs/stdout", "logs/stderr"].map(|it| read(task, it))),
            "ledger": is_wrong.then(|| read(task, "ledger")),
            "of_base": (result["in_base"] != 0).then(|| read(base, "findings")),
        });
        println!("{line}");
    }
    for ((part, label), [cases, flagged, broken]) in totals {
        println!(
            "{}",
            json!({ "part": part, "label": label, "cases": cases, "flagged": flagged, "broken": broken })
        );
    }
    for project in
        ["python", "node", "c"].into_iter().filter(|it| is_wanted(&format!("speed/{it}")))
    {
        let case =
            cases.iter().find(|case| case["project"] == project && case["label"] == "ordinary");
        corpus.time(case.context("the project has no ordinary change")?)?;
    }
    Ok(())
}

impl Corpus {
    fn command(&self, name: &str, case: &Value) -> Command {
        let repository = self.repositories.at(&text(&case["project"]));
        let mut command =
            self.daemon.command(&[name, "--json", "--template", "corpus", "--repo", &repository]);
        command.args(["--rev", &text(&case["branch"]), "--allow", "web.test"]);
        command
    }

    fn vet(&self, case: &Value) -> Value {
        let argv = case["command"].as_array().into_iter().flatten().map(text);
        let options = ["--base", "main", "--install", &text(&case["install"]), "--"];
        self.command("vet", case).args(options).args(argv).run().json()
    }

    /// The plain task has no `.git`, and the proxy does not read its TLS. It needs the server's own
    /// authority for that.
    fn time(&self, case: &Value) -> Result<()> {
        let argv = Vec::from_iter(case["command"].as_array().into_iter().flatten().map(text));
        let trust = "echo \"$CA\" > /tmp/ca.pem; export PIP_CERT=/tmp/ca.pem NODE_EXTRA_CA_CERTS=/tmp/ca.pem";
        let script = format!("{trust}; {} && {}", text(&case["install"]), argv.join(" "));
        let authority = format!("CA={}", self.authority);
        let plain = || {
            let options = ["-e", &authority, "-e", "CI=true", "--", "sh", "-c", &script];
            self.command("run", case).args(options).run().json()
        };
        let mut samples = [Vec::new(), Vec::new()];
        // This runs the base, if no case has yet.
        self.vet(case);
        for side in (0..2 * SPEED_RUNS).map(|turn| turn % 2) {
            self.daemon.await_quiet();
            let started = Instant::now();
            let result = if side == 0 { self.vet(case) } else { plain() };
            samples[side].push(started.elapsed().as_secs_f64());
            ensure!(result["exit_code"] == 0, "it failed: {result}");
        }
        samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
        let ([vet, plain], emulated) =
            (samples.map(|it| it[SPEED_RUNS / 2]), &self.daemon.status()["emulated"]);
        println!(
            "{}",
            json!({ "speed": case["project"], "vet_s": vet, "plain_s": plain, "ratio": vet / plain, "emulated": emulated })
        );
        Ok(())
    }
}
