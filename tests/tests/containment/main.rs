//! Egress, secrets, caches and evidence, on a daemon whose only neighbour is the tests' own server.

mod caches;
mod e2b;
mod egress;
mod evidence;
mod guides;
mod profiles;
mod secrets;
mod vet;

use std::sync::LazyLock;

use hotcell_e2e::internet::{Internet, TOKEN};
use hotcell_e2e::{Directory, Instance, Run};
use serde_json::Value;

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
