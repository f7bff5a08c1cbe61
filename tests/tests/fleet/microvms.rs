//! MicroVMs, in two emulated hosts.

use std::process::Command;

use hotcell_e2e::fleet::Fleet;
use hotcell_e2e::{Directory, Instance, Run, Running, changes, text};

use crate::{busybox_image, only};

#[test]
fn a_paused_sandbox_resumes_on_another_host_and_e2bs_sdk_may_ask_either() {
    let mut fleet = Fleet::new("microvms", 1);
    let config = Instance::offline_config(0, "[fleet]\nhost_timeout = '2m'");
    fleet.hosts = ["microvms-0", "microvms-1"].map(|name| Instance::new(name, &config)).into();
    std::thread::scope(|scope| {
        let ups = fleet.hosts.iter().map(|host| fleet.up_with(host, &["--emulate"]));
        ups.for_each(|mut up| drop(scope.spawn(move || up.run().ok())));
    });
    let [first, second] = &fleet.hosts[..] else { unreachable!() };
    let (repository, (_dir, image)) = (Directory::with(&[("a.txt", "old\n")]), busybox_image());
    first.hotcell(&["template", "import", "small", &image, "--pool", "0"]).ok();
    only(&fleet, 0);
    let id = second.sandbox(&repository, &["--template", "small"]);
    // Its number is in its memory alone.
    let work =
        "n=41; echo ready; until [ -e /tmp/go ]; do sleep 0.3; done; echo $((n + 1)) | tee a.txt";
    let waiting = Running::until_ready(&mut second.exec(&id, &[], work));

    let url = |host: &Instance| text(&host.hotcell(&["status", "--json"]).ok().json()["url"]);
    let key = first.hotcell(&["key", "create", "--tenant", "default"]).ok().out();
    let python = |part: &str| {
        let mut python = Command::new("python3");
        python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/e2b/fleet.py"), part]);
        python.envs(
            ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]
                .map(|name| (name, url(second))),
        );
        python.envs([
            ("E2B_API_KEY", key.trim()),
            ("E2B_DOMAIN", "localhost"),
            ("PYTHONDONTWRITEBYTECODE", "1"),
        ]);
        python.run().ok();
    };
    python("relayed");

    second.hotcell(&["sandbox", "pause", &id]).ok();
    only(&fleet, 1);
    first.hotcell(&["host", "drain", "--wait"]).ok();
    first.hotcell(&["down"]).ok();
    let resumed = second.hotcell(&["sandbox", "resume", &id, "--json"]).ok().json();
    assert_eq!(resumed["host"], fleet.name_of(1));
    second.exec(&id, &[], "touch /tmp/go").run().ok();
    assert_eq!(waiting.finish().ok().out(), "42\n");
    assert_eq!(
        changes(&second.hotcell(&["sandbox", "diff", &id, "--json"]).ok().json()),
        ["modified a.txt"]
    );
    python("restored");
    // This host takes a snapshot of its own.
    assert_eq!(second.sh(&repository, &["--template", "small"], "cat a.txt").ok().out(), "old\n");
}
