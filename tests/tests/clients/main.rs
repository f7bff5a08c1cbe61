//! Hotcell as other people's clients use it. These run on the machine itself.

mod dashboard;
mod e2b;
mod examples;
mod mcp;
mod report;
mod vet;

use std::net::TcpListener;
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

/// Starts a daemon without microVMs, and returns it with the URL of its TCP port.
fn on_containers(name: &str, profiles: &[&str]) -> (Instance, String) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let more = format!(
        "[host]\nprofiles = {profiles:?}\n[server]\nlisten = '{address}'\n[log]\nlevel = 'debug'"
    );
    (Instance::start(name, &Instance::offline_config(1, &more)), format!("http://{address}"))
}
