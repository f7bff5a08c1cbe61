//! What is the same in every profile: the API, the CLI, tenants, quotas, diffs and the proxy.
//! `scripts/test` runs these on containers, which is fast, and without `--quick` on microVMs too.

mod bad_input;
mod branches;
mod brokers;
mod caches;
mod commands;
mod curl;
mod diffs;
mod downloads;
mod egress;
mod events;
mod ignored;
mod imports;
mod inputs;
mod merges;
mod quotas;
mod results;
mod rotation;
mod routes;
mod sandbox_evidence;
mod sandbox_files;
mod sandboxes;
mod sdk;
mod secrets;
mod service_protocols;
mod services;
mod storage;
mod streams;
mod supervision;
mod syncs;
mod tenants;
mod tls;
mod usage;
mod volumes;

use std::sync::LazyLock;

use hotcell_e2e::internet::{Internet, TOKEN};
use hotcell_e2e::{Directory, Instance, Run};
use serde_json::Value;

static INTERNET: LazyLock<Internet> = LazyLock::new(Internet::start);
/// The daemon that has a network. `scripts/test` stops it.
static ONLINE: LazyLock<Instance> = LazyLock::new(|| start("online", ""));

fn daemon() -> &'static Instance {
    Instance::shared()
}

fn start(name: &str, config: &str) -> Instance {
    let instance = Instance::small(name, 1, config);
    INTERNET.up(&instance);
    instance
}

/// The result of a script that must succeed. `env:TOKEN` is [`TOKEN`].
#[track_caller]
fn run(repository: &Directory, options: &[&str], script: &str) -> Value {
    let mut command = ONLINE.script(repository, &[&["--json"], options].concat(), script);
    command.env("TOKEN", TOKEN).run().ok().json()
}
