//! MicroVMs, in two emulated hosts.

use std::process::Command;

use hotcell_e2e::fleet::Fleet;
use hotcell_e2e::{Directory, Instance, Run, Running, changes, eventually, text};

use crate::{busybox_image, only};

/// With the template `small`. Only the first host takes work.
fn two_hosts(name: &str, host_timeout: &str) -> Fleet {
    let mut fleet = Fleet::new(name, 1);
    let config = Instance::offline_config(0, &format!("[fleet]\nhost_timeout = '{host_timeout}'"));
    fleet.hosts = [0, 1].map(|index| Instance::new(&format!("{name}-{index}"), &config)).into();
    std::thread::scope(|scope| {
        let ups = fleet.hosts.iter().map(|host| fleet.up_with(host, &["--emulate"]));
        ups.for_each(|mut up| drop(scope.spawn(move || up.run().ok())));
    });
    let (_dir, image) = busybox_image();
    fleet.hosts[0].hotcell(&["template", "import", "small", &image, "--pool", "0"]).ok();
    only(&fleet, 0);
    fleet
}

#[test]
fn a_paused_sandbox_resumes_on_another_host_and_e2bs_sdk_may_ask_either() {
    let (fleet, repository) = (two_hosts("microvms", "2m"), Directory::with(&[("a.txt", "old\n")]));
    let [first, second] = &fleet.hosts[..] else { unreachable!() };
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

#[test]
fn sandboxes_of_a_lost_host_go_on_from_their_pause_or_checkpoint() {
    let (fleet, repository) = (two_hosts("bereft", "30s"), Directory::with(&[("a.txt", "old\n")]));
    let [lost, heir] = &fleet.hosts[..] else { unreachable!() };
    let [paused, saved] = [(); 2].map(|()| heir.sandbox(&repository, &["--template", "small"]));
    for id in [&paused, &saved] {
        heir.exec(id, &[], &format!("echo {id} > a.txt; sleep 9999 >/dev/null 2>&1 &")).run().ok();
    }
    heir.hotcell(&["sandbox", "diff", &paused]).ok();
    heir.hotcell(&["sandbox", "pause", &paused]).ok();
    heir.hotcell(&["sandbox", "checkpoint", &saved, "early"]).ok();
    heir.exec(&saved, &[], "echo later > a.txt").run().ok();
    heir.hotcell(&["host", "drain", "--undo"]).ok();
    lost.kill_daemon();

    eventually("its host is lost", || {
        heir.hotcell(&["host", "list"]).out().contains(" lost ").then_some(())
    });
    heir.hotcell(&["sandbox", "rollback", &saved, "early"]).ok();
    for (id, diffs) in [(&paused, 2), (&saved, 1)] {
        let resumed = heir.hotcell(&["sandbox", "resume", id, "--json"]).ok().json();
        assert_eq!(resumed["host"], fleet.name_of(1));
        let seen = heir.exec(id, &[], "cat a.txt; pidof sleep | wc -w").run().ok().out();
        assert_eq!(seen, format!("{id}\n1\n"));
        let diff = heir.hotcell(&["sandbox", "diff", id, "--json"]).ok().json();
        assert_eq!((changes(&diff), &diff["diff"]), (vec!["modified a.txt".into()], &diffs.into()));
        heir.hotcell(&["sandbox", "stop", id]).ok();
    }
    assert!(heir.hotcell(&["ledger", &paused]).ok().out().contains("sleep 9999"));
}
