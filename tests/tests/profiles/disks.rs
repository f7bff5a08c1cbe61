//! What a guest writes counts against its tenant, and a write that the host has failed is no result.

use hotcell_e2e::{Directory, Instance, Run, Running, SmallDisk, eventually, text};
use serde_json::json;

use crate::{BOTH, start, under};

fn stored(instance: &Instance) -> u64 {
    instance.api().get("tenants/default").ok()["usage"]["stored_bytes"].as_u64().unwrap()
}

#[test]
fn the_guest_that_writes_past_the_quota_is_the_one_that_fails() {
    let (instance, repository) = (start("metered"), Directory::empty());
    let create = || instance.sandbox(&repository, &under("container", &["--memory", "1GiB"]));
    let (bystander, writer) = (create(), create());
    instance.hotcell(&["tenant", "set", "default", "--stored", "50MiB"]).ok();
    let waiting = "echo ready; until [ -e go ]; do date > log; sleep 0.1; done";
    let waiting = Running::until_ready(&mut instance.exec(&bystander, &[], waiting));

    for (profile, file) in [("container", "big"), ("container", "/tmp/big"), ("gvisor", "big")] {
        let script = format!("head -c 60M /dev/zero > {file}");
        let result = instance.result(&repository, &under(profile, &[]), &script, 125);
        assert_eq!(result["error"]["code"], "quota_exceeded", "{result}");
        assert!(result["result"].is_null());
        eventually("its room is free", || (stored(&instance) < 20 << 20).then_some(()));
    }

    let script = "echo kept > small; head -c 600M /dev/zero > big; sleep 999";
    instance.exec(&writer, &[], script).run().refuses(&["tenant's quota of 50.0 MiB"]);
    instance.hotcell(&["sandbox", "resume", &writer]).refuses(&["quota"]);
    instance.hotcell(&["tenant", "set", "default", "--stored", "2GiB"]).ok();
    assert_eq!(instance.exec(&writer, &[], "cat small").run().ok().out(), "kept\n");
    instance.exec(&bystander, &[], "touch go").run().ok();
    waiting.finish().ok();
    instance.hotcell(&["sandbox", "rm", &writer, &bystander]).ok();
    eventually("all is free", || (stored(&instance) < 1 << 20).then_some(()));
}

#[test]
fn a_full_disk_gives_no_result_and_the_guest_that_fills_it_frees_it() {
    let host = "[host]\nprofiles = ['container', 'gvisor']\nmin_free_disk = '64 MiB'";
    let instance = Instance::new("brim", &Instance::small_config(0, host));
    let disk = SmallDisk::under(&instance.home);
    instance.hotcell(&["up"]).ok();
    let api = instance.api();
    let submit = |profile: &str, script: &str| {
        let script = format!("echo ready; read go; {script}");
        let command = json!({ "argv": ["sh", "-c", script], "stdin": true });
        let sandbox = json!({ "trust": "internal", "profile": profile });
        let task = api.post("tasks", json!({ "sandbox": sandbox, "command": command })).ok();
        let task = text(&task["task"]);
        api.events(&format!("tasks/{task}/events")).until("ready\n");
        task
    };
    let go = |task: &str| api.send("POST", &format!("tasks/{task}/stdin?end=true"), "\n").ok();
    let await_room =
        || eventually("there is room", || (api.get("ready").status == 204).then_some(()));
    // While the daemon's own reserve is open here, to delete it frees nothing.
    let ballast = instance.home.join("data/ballast");
    let hold_ballast = || eventually("there is a reserve", || std::fs::File::open(&ballast).ok());

    for (profile, place) in
        BOTH.into_iter().flat_map(|it| ["/tmp", "/artifacts", "."].map(|at| (it, at)))
    {
        // Less than a guest may always write, so only the failed write tells.
        let task = submit(
            profile,
            &format!("head -c 4M /dev/urandom > {place}/f; sync {place}/f; echo > done"),
        );
        // The last guest's drives would make room for that write if they went later.
        eventually("the last guest takes no room", || {
            (instance.jails().len() == 1 && disk.unlinked_bytes() < 1 << 20).then_some(())
        });
        let held = hold_ballast();
        disk.fill();
        eventually("the reserve is gone", || (!ballast.exists()).then_some(()));
        disk.fill();
        go(&task);
        eventually("its guest is given up", || {
            instance.files("jails").iter().all(|file| !file.ends_with("scratch.img")).then_some(())
        });
        drop(held);
        disk.free();
        let result = api.finished(&task);
        assert_eq!(result["error"]["code"], "host_disk_full", "{profile} {place}: {result}");
        assert!(result["result"].is_null(), "{result}");
        await_room();
    }

    let hog = submit("container", "cat /dev/zero > big; sleep 999");
    go(&hog);
    assert_eq!(api.finished(&hog)["error"]["code"], "host_disk_full");
    await_room();

    let idle = submit("container", "true");
    let held = hold_ballast();
    disk.fill();
    api.post(&format!("tasks/{idle}/cancel"), json!({})).ok();
    drop(held);
    assert_eq!(api.finished(&idle)["outcome"], "cancelled");
    disk.free();
    instance.hotcell(&["down"]).ok();
}

#[test]
fn no_task_gets_a_guest_that_was_warm_while_the_disk_was_full() {
    let host = "[host]\nprofiles = ['container']\nmin_free_disk = '64 MiB'";
    let instance = Instance::new("spoiled", &Instance::small_config(2, host));
    let disk = SmallDisk::under(&instance.home);
    instance.hotcell(&["up"]).ok();
    instance.await_quiet();
    let earlier = instance.jails();
    assert_eq!(earlier.len(), 2);
    disk.fill();
    eventually("they are gone", || instance.jails().is_empty().then_some(()));
    disk.free();
    instance.await_quiet();
    let task = instance.result(&Directory::empty(), &under("container", &[]), "date > file", 0);
    assert_eq!(task["start"], "pool");
    instance.hotcell(&["down"]).ok();
}
