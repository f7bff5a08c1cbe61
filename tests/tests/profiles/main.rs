//! The container and gVisor profiles, on the machine itself: they need no KVM.

mod boundaries;
mod client;
mod disks;
mod drives;
mod durability;
mod golden;
mod layout;
mod matrix;
mod neighbours;
mod pools;
mod privileges;
mod records;
mod released;
mod routing;
mod sandboxes;
mod trust;

use std::sync::LazyLock;

use hotcell_e2e::internet::Internet;
use hotcell_e2e::{Instance, conformance};

const BOTH: [&str; 2] = ["container", "gvisor"];

static INTERNET: LazyLock<Internet> = LazyLock::new(Internet::start);
/// `scripts/test` stops it.
static DAEMON: LazyLock<Instance> = LazyLock::new(|| {
    let daemon = start("shared");
    conformance::waive_signals(&daemon);
    daemon
});

fn start(name: &str) -> Instance {
    let more = "[host]\nprofiles = ['container', 'gvisor']\n[tasks]\nmax_processes = 64";
    let instance = Instance::new(name, &Instance::small_config(1, more));
    INTERNET.up(&instance);
    instance
}

/// The options for trusted code in this profile, and more.
fn under<'a>(profile: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    [&["--trust", "internal", "--profile", profile], more].concat()
}

#[test]
fn both_conform() {
    conformance::check(&DAEMON, &BOTH);
}
