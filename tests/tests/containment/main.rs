//! Egress, secrets, caches and evidence, on a daemon whose only neighbour is the tests' own server.

mod brokers;
mod caches;
mod e2b;
mod egress;
mod evidence;
mod guides;
mod profiles;
mod secrets;

use std::sync::LazyLock;

use hotcell_e2e::internet::Internet;
use hotcell_e2e::{Directory, Instance, Run, text};
use serde_json::Value;

const TOKEN: &str = "s3cr3t/value+of the-token";

static INTERNET: LazyLock<Internet> = LazyLock::new(Internet::start);
/// `scripts/test` stops it.
static DAEMON: LazyLock<Instance> = LazyLock::new(|| start("shared", ""));

fn start(name: &str, config: &str) -> Instance {
    let instance = Instance::small(name, 1, config);
    INTERNET.up(&instance);
    instance
}

/// The result of a script that must succeed. `env:TOKEN` is [`TOKEN`].
#[track_caller]
fn run(repository: &Directory, options: &[&str], script: &str) -> Value {
    let mut command = DAEMON.script(repository, &[&["--json"], options].concat(), script);
    command.env("TOKEN", TOKEN).run().ok().json()
}

/// A repository with the certificate of the server's authority as `ca.pem`.
fn trusting() -> Directory {
    Directory::with(&[("ca.pem", &INTERNET.authority())])
}

/// A result's denials, as "SUBJECT: RULE; FLAG".
fn denials(result: &Value) -> Vec<String> {
    let describe = |denial: &Value| {
        let flag = denial["allow_with"].as_str().unwrap_or("-");
        format!("{}: {}; {flag}", text(&denial["subject"]), text(&denial["rule"]))
    };
    result["denials"].as_array().unwrap().iter().map(describe).collect()
}

/// The first event that has all the fields of `wanted`.
#[track_caller]
fn find(events: &[Value], wanted: Value) -> &Value {
    let fields = wanted.as_object().unwrap();
    let found =
        events.iter().find(|event| fields.iter().all(|(name, value)| event[name] == *value));
    found.unwrap_or_else(|| {
        let lines: Vec<_> = events.iter().take(200).map(Value::to_string).collect();
        panic!("no event has {wanted}:\n{}", lines.join("\n"))
    })
}
