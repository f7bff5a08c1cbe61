use std::fs;
use std::path::Path;

use hotcell_e2e::{Directory, Instance, Run, Running, Vm, changes, eventually};
use rustix::process::Signal;
use serde_json::json;

/// What `vms` had on the host, to be looked for again later.
fn traces(vms: &[Vm]) -> Vec<std::path::PathBuf> {
    let of = |vm: &Vm| {
        let uid = vm.jail.file_name()?.to_str()?.split('-').next()?;
        Some([vm.jail.clone(), Path::new("/run/hotcell/uids").join(uid), vm.cgroup()])
    };
    vms.iter().filter(|vm| vm.is_running()).filter_map(of).flatten().collect()
}

/// Whether a process has a namespace open. Its TAP device lives exactly as long as it does.
fn is_held(pid: i32, namespace: &Path) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).any(|link| link == namespace)
}

#[track_caller]
fn assert_gone(vms: &[Vm], traces: &[std::path::PathBuf]) {
    assert!(!vms.iter().any(Vm::is_running), "{vms:?}");
    let left: Vec<_> = traces.iter().filter(|path| path.symlink_metadata().is_ok()).collect();
    assert!(left.is_empty(), "{left:?}");
}

#[test]
fn nothing_is_left_after_kill_9_and_another_instance_is_untouched() {
    let (instance, other) =
        (Instance::start_small("killed", 2, ""), Instance::start_small("other", 1, ""));
    let (others_vms, repository) = (other.vms(), Directory::empty());
    let finished = instance.sh(&repository, &[], "echo kept | tee file").ok().task();
    let busy =
        || Running::until_ready(&mut instance.script(&repository, &[], "echo ready; sleep 3000"));

    // With tasks running and the pool refilling.
    let clients = [busy(), busy()];
    instance.kill_daemon();
    let vms = instance.vms();
    let left = traces(&vms);
    assert!(left.len() >= 6, "VMs outlive their daemon: {left:?}");
    let parent_cgroup = left[2].parent().unwrap().to_owned();
    instance.hotcell(&["status"]).refuses(&["no daemon"]);
    instance.hotcell(&["up"]).ok();
    assert_eq!(vms.iter().filter(|vm| vm.is_running()).count(), 2);
    for client in clients {
        client.signal(Signal::INT);
        client.finish().exits(130);
    }
    instance.await_quiet();
    assert_gone(&vms, &left);
    assert_eq!(instance.hotcell(&["logs", &finished]).ok().out(), "kept\n");
    assert!(instance.hotcell(&["diff", &finished]).ok().out().ends_with("+kept\n"));

    // `down` with a task running, and `down` in place of a restart.
    for (kill_first, status) in [(false, 130), (true, 125)] {
        let client = busy();
        eventually("the pool is full", || (instance.status()["pool"]["ready"] == 2).then_some(()));
        let vms = instance.vms();
        let left = traces(&vms);
        if kill_first {
            instance.kill_daemon();
        }
        instance.hotcell(&["down", "--timeout", "0s"]).ok();
        assert_gone(
            &vms,
            &[left, vec![parent_cgroup.clone(), instance.home.join("jails")]].concat(),
        );
        instance.hotcell(&["up"]).ok();
        client.finish().exits(status).says(if kill_first {
            "its VM was lost"
        } else {
            "the daemon was stopped"
        });
    }
    assert!(!fs::read_to_string("/proc/mounts").unwrap().contains(instance.home.to_str().unwrap()));

    assert_eq!(other.vms(), others_vms);

    // A VM that has served leaves nothing either, while its daemon lives on.
    let namespace = fs::read_link(format!("/proc/{}/ns/net", others_vms[0].pid)).unwrap();
    let left = traces(&others_vms);
    assert!(is_held(other.daemon_pid(), &namespace));
    assert_eq!(other.result(&repository, &[], "true", 0)["start"], "pool");
    other.await_quiet();
    assert_gone(&others_vms, &left);
    // The kernel may give the number of a namespace that is gone to the next VM's.
    let reused = |vm: &Vm| fs::read_link(format!("/proc/{}/ns/net", vm.pid)).unwrap() == namespace;
    assert_eq!(is_held(other.daemon_pid(), &namespace), other.vms().iter().any(reused));
}

#[test]
fn down_drains_and_what_it_cuts_short_keeps_its_diff() {
    let instance = Instance::start_small(
        "drains",
        1,
        "[host]\nsandboxes = 3\n[server]\ndrain_timeout = '10m'",
    );
    let api = instance.api();
    let sandbox = instance.sandbox(&Directory::empty(), &[]);
    instance.exec(&sandbox, &[], "echo idle | tee file > ~/c; sleep 9999 > /dev/null &").run().ok();
    let [willing, stubborn] = [(); 2].map(|()| api.submit("echo busy > file; echo ready; cat"));
    [&willing, &stubborn]
        .iter()
        .for_each(|task| _ = api.events(&format!("tasks/{task}/events")).until("ready\n"));
    instance.hotcell(&["tenant", "set", "default", "--sandboxes", "1"]).ok();
    let queued = api.submit("echo later > file");

    let down = Running::start(&mut instance.command(&["down"]));
    eventually("it drains", || (instance.status()["draining"] == true).then_some(()));
    api.get("ready").problem(503, "interrupted", "stopping");
    api.post("tasks", json!({ "command": { "argv": ["true"] } })).problem(
        503,
        "interrupted",
        "stopping",
    );
    api.send("POST", &format!("tasks/{willing}/stdin?end=true"), "").ok();
    assert_eq!(api.finished(&willing)["outcome"], "exited");
    instance.hotcell(&["down", "--timeout", "0s"]).ok();
    down.finish().ok().says("waiting for");

    instance.hotcell(&["up"]).ok();
    for (task, outcome) in [(stubborn, "cancelled"), (queued, "exited")] {
        let result = api.finished(&task);
        assert_eq!(
            (changes(&result), &result["outcome"]),
            (vec!["added file".to_owned()], &json!(outcome))
        );
    }
    assert!(instance.hotcell(&["diff", &sandbox]).ok().out().ends_with("+idle\n"));
    assert_eq!(api.get(&format!("sandboxes/{sandbox}")).ok()["state"], "paused");
    assert_eq!(
        instance.exec(&sandbox, &[], "cat ~/c; pgrep -c sleep").run().ok().out(),
        "idle\n1\n"
    );
}
