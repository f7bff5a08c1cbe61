//! Templates, checkpoints and ports, on one shared daemon with small guests.

mod builds;
mod forks;
mod hosts;
mod pauses;
mod ports;
mod reseeding;
mod sizes;
mod trust;
mod working_set;

use std::sync::OnceLock;

use hotcell_e2e::{Instance, Run};
use serde_json::Value;

/// `scripts/test` stops it.
fn daemon() -> &'static Instance {
    static SHARED: OnceLock<Instance> = OnceLock::new();
    SHARED.get_or_init(|| Instance::start_small("shared", 1, ""))
}

#[track_caller]
fn sandbox(instance: &Instance, arguments: &[&str]) -> Value {
    instance.hotcell(&[&["sandbox", "--json"], arguments].concat()).ok().json()
}

#[track_caller]
fn sh(instance: &Instance, id: &str, script: &str) -> String {
    instance.exec(id, &[], script).run().ok().out()
}

/// A process whose only state is a number in its memory. `echo > /tmp/ask; cat /tmp/answer` counts.
const COUNTER: &str = "mkfifo /tmp/ask /tmp/answer; (n=0; while read _ < /tmp/ask; do n=$((n + 1)); echo $n > /tmp/answer; done) > /dev/null 2>&1 &";
const COUNT: &str = "echo > /tmp/ask; cat /tmp/answer";
