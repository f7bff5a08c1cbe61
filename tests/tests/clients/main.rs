//! Hotcell as other people's clients use it. These run on the machine itself.

mod dashboard;
mod e2b;
mod examples;
mod mcp;

use std::sync::LazyLock;

use hotcell_e2e::Instance;

/// For what needs microVMs, with a tenant for each test. `scripts/test` stops it.
fn daemon() -> &'static Instance {
    static SHARED: LazyLock<Instance> = LazyLock::new(|| {
        let instance = Instance::new("clients", &Instance::offline_config(1, ""));
        instance.hotcell(&["up", "--emulate"]).ok();
        instance
    });
    &SHARED
}
