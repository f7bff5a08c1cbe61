//! Measures services against their baselines. `benches/on-own-daemon` starts it, and
//! `docs/performance.md` gives the method.
//!
//! Usage: `services [RUNS]`, as root, under `tests/run`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hotcell_e2e::service::Visitor;
use hotcell_e2e::{Answer, Api, Directory, Instance, eventually, text};
use serde_json::{Value, json};

const REPLIES_PER_RUN: usize = 40;
const CLIENTS: usize = 16;
const REQUESTS: usize = 1000;
/// Each measure, with its baseline.
const PAIRS: [(&str, &str); 4] = [
    ("first_reply", "boot_and_start"),
    ("first_reply_without_a_pool", "boot_and_start"),
    ("reply", "reply_of_an_exposed_port"),
    ("reply_on_a_new_connection", "reply_of_an_exposed_port_after_a_rest"),
];

struct Bench {
    instance: Instance,
    api: Api,
    samples: BTreeMap<&'static str, Vec<f64>>,
}

fn main() -> Result<()> {
    let runs: usize = std::env::args()
        .nth(1)
        .map_or(Ok(5), |runs| runs.parse())
        .context("usage: services [RUNS]")?;
    let instance =
        Instance::start("services", "[templates.base]\npool = 0\nvcpus = 1\nmemory = '256 MiB'");
    let example = Directory::with(&[
        ("server.py", include_str!("../examples/web/server.py")),
        ("template.toml", include_str!("../examples/web/template.toml")),
    ]);
    instance.hotcell(&["template", "build", "--pool", "0", &example.at("")]).ok();
    let mut bench = Bench { api: instance.api(), instance, samples: BTreeMap::new() };
    for _ in 0..runs {
        bench.first_reply("first_reply", 1)?;
        bench.first_reply("first_reply_without_a_pool", 0)?;
        bench.boot_and_start()?;
    }
    bench.replies(runs * REPLIES_PER_RUN)?;
    let emulated = bench.instance.status()["emulated"].take();
    for (measure, baseline) in PAIRS {
        let (took, other, samples) =
            (bench.median(measure), bench.median(baseline), bench.samples[measure].len());
        let ratio = (took / other * 1000.0).round() / 1000.0;
        println!(
            "{}",
            json!({ "measure": measure, "p50_ms": took, "baseline": baseline, "baseline_p50_ms": other, "ratio": ratio, "samples": samples, "emulated": emulated })
        );
    }
    bench.load()
}

impl Bench {
    fn deploy(&self, scaling: Value) -> Visitor {
        Visitor::deploy(
            &self.api,
            "web",
            &json!({ "sandbox": { "template": "web" }, "scaling": scaling }),
        )
    }

    fn time(&mut self, name: &'static str, visit: impl FnOnce(&Api) -> Answer) -> Result<()> {
        let (started, answer) = (Instant::now(), visit(&self.api));
        self.samples.entry(name).or_default().push(started.elapsed().as_secs_f64() * 1000.0);
        ensure!(
            answer.text().starts_with("hello, "),
            "the service did not answer: {}",
            answer.text()
        );
        Ok(())
    }

    fn median(&self, name: &str) -> f64 {
        let mut samples = self.samples[name].clone();
        samples.sort_by(f64::total_cmp);
        (samples[samples.len() / 2] * 10.0).round() / 10.0
    }

    fn await_rest(&self, warm: u64) {
        eventually("only the warm guests are left", || {
            let status = self.instance.status();
            (status["active_sandboxes"] == 0 && status["pool"]["ready"] == warm).then_some(())
        });
        self.instance.await_quiet();
    }

    fn first_reply(&mut self, name: &'static str, pool: u64) -> Result<()> {
        let visitor = self.deploy(json!({ "idle_ms": 1000, "pool": pool }));
        self.await_rest(pool);
        self.time(name, |_| visitor.get("/"))
    }

    /// The time that it takes to expose the port is left out.
    fn boot_and_start(&mut self) -> Result<()> {
        self.await_rest(0);
        let started = Instant::now();
        let made = self
            .api
            .post("sandboxes", json!({ "sandbox": { "template": "web", "start": "boot" } }))
            .ok();
        let (booting, sandbox) = (started.elapsed(), text(&made["sandbox"]));
        let port = self.expose(&sandbox);
        self.time("boot_and_start", |_| port.get("/"))?;
        self.samples
            .entry("boot_and_start")
            .or_default()
            .last_mut()
            .map(|it| *it += booting.as_secs_f64() * 1000.0)
            .context("no sample")?;
        self.api.send("DELETE", &format!("sandboxes/{sandbox}"), "").ok();
        Ok(())
    }

    fn expose(&self, sandbox: &str) -> Visitor {
        Visitor::of(
            &self.api,
            &self.api.send("PUT", &format!("sandboxes/{sandbox}/ports/8000"), "").ok(),
        )
    }

    /// Both ways lead to the same instance, and take turns.
    fn replies(&mut self, count: usize) -> Result<()> {
        let visitor = self.deploy(json!({ "min_instances": 1, "pool": 0 }));
        self.instance.await_quiet();
        let port = self
            .expose(&text(&self.api.get("sandboxes?ended=false").ok()["sandboxes"][0]["sandbox"]));
        for number in 0..count {
            self.time("reply", |_| visitor.get("/"))?;
            self.time("reply_of_an_exposed_port", |_| port.get("/"))?;
            if number % 10 == 9 {
                // The front door has given its connection up by then.
                std::thread::sleep(Duration::from_secs(1));
                self.time("reply_on_a_new_connection", |_| visitor.get("/"))?;
                std::thread::sleep(Duration::from_secs(1));
                self.time("reply_of_an_exposed_port_after_a_rest", |_| port.get("/"))?;
                visitor.get("/");
            }
        }
        Ok(())
    }

    /// Four clients share each key. All rest twice, for long enough that their instances begin to pause.
    fn load(&self) -> Result<()> {
        let scaling = json!({ "mode": "key", "key_header": "x-user", "idle_ms": 1000 });
        let (visitor, rests) = (self.deploy(scaling.clone()), std::sync::Barrier::new(CLIENTS));
        let client = |number: usize| {
            let own = (number..REQUESTS).step_by(CLIENTS).enumerate().filter(|(step, _)| {
                if [15, 45].contains(step) {
                    rests.wait();
                    std::thread::sleep(Duration::from_millis(1100 + 400 * (number % 4) as u64));
                }
                visitor.get_as(&(number % 4).to_string(), "/").status != 200
            });
            own.count()
        };
        let failed: usize = std::thread::scope(|scope| {
            let clients = Vec::from_iter((0..CLIENTS).map(|number| scope.spawn(move || client(number))));
            eventually("an instance has resumed", || self.api.get("events?limit=1000").text().contains("sandbox.resumed").then_some(()));
            Visitor::deploy(&self.api, "web", &json!({ "sandbox": { "template": "web" }, "scaling": scaling, "replace_keys": true }));
            let is_under_load = clients.iter().any(|client| !client.is_finished());
            let failed = clients.into_iter().map(|client| client.join().unwrap_or(REQUESTS)).sum();
            is_under_load.then_some(failed)
        })
        .context("the requests ended before the deploy")?;
        let pauses = self.api.get("events?limit=1000").text().matches("sandbox.paused").count();
        println!(
            "{}",
            json!({ "requests": REQUESTS, "clients": CLIENTS, "deploys": 1, "pauses": pauses, "failed": failed })
        );
        ensure!(failed == 0, "{failed} requests failed");
        Ok(())
    }
}
