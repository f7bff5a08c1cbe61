//! What other people's tools make of Hotcell's output. These run on the machine itself: on
//! containers, and without `--quick` on the microVMs of an emulated daemon too.

mod api;
mod evidence;

use std::net::{SocketAddr, TcpListener};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use hotcell_e2e::{Instance, profile, text};

/// Where a native daemon listens. An emulated one picks its own port.
static ADDRESS: LazyLock<SocketAddr> =
    LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());

fn url(instance: &Instance) -> String {
    match profile::is_container() {
        true => format!("http://{}", *ADDRESS),
        false => text(&instance.hotcell(&["status", "--json"]).ok().json()["url"]),
    }
}

/// For one test at a time, since schemathesis collects the tasks of others. `scripts/test` stops it.
fn daemon() -> MutexGuard<'static, Instance> {
    static SHARED: LazyLock<Mutex<Instance>> = LazyLock::new(|| {
        // Or a case at the edge of the schema would boot 32 vCPUs.
        let config = "[quotas]\nsandboxes = 2\nvcpus = 2\nqueued = 2\n[tasks]\ntimeout = '10s'";
        if profile::is_container() {
            let config = format!("{config}\n[server]\nlisten = '{}'", *ADDRESS);
            return Instance::start("judged", &Instance::offline_config(1, &config)).into();
        }
        let instance = Instance::new("judged", &Instance::offline_config(1, config));
        instance.hotcell(&["up", "--emulate"]).ok();
        instance.into()
    });
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}
