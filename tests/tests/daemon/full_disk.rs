use hotcell_e2e::{Directory, Instance, SmallDisk, changes, eventually};
use serde_json::json;

#[test]
fn a_full_disk_refuses_new_work_and_keeps_the_old() {
    let instance =
        Instance::new("full", &Instance::small_config(1, "[host]\nmin_free_disk = '64 MiB'"));
    let disk = SmallDisk::under(&instance.home);
    instance.hotcell(&["up"]).ok();
    let (api, repository) = (instance.api(), Directory::empty());
    let old = instance.sh(&repository, &[], "echo old | tee file").ok().task();
    let running = api.submit("echo during > file; sync; echo ready; cat");
    api.events(&format!("tasks/{running}/events")).until("ready\n");
    let sandbox = api.sandbox();
    eventually("the pool is full", || (instance.status()["pool"]["ready"] == 1).then_some(()));

    disk.fill();
    instance.sh(&repository, &[], "true").refuses(&["disk is full"]);
    api.post("sandboxes", json!({})).problem(507, "host_disk_full", "free some space");
    api.get("ready").problem(503, "host_disk_full", "full");
    api.get("health").ok();
    assert!(instance.hotcell(&["diff", &old]).ok().out().ends_with("+old\n"));
    assert_eq!(instance.hotcell(&["logs", &old]).ok().out(), "old\n");

    // Accepted work still gets its result stored, from the daemon's reserve.
    api.send("POST", &format!("tasks/{running}/stdin?end=true"), "more").ok();
    let result = api.finished(&running);
    assert_eq!(
        (changes(&result), &result["exit_code"]),
        (vec!["added file".to_owned()], &json!(0)),
        "{result}"
    );

    // Nor does a restart need room.
    disk.fill();
    instance.kill_daemon();
    instance.hotcell(&["up"]).refuses(&["disk is full", "the daemon runs and keeps trying"]);
    assert_eq!(api.finished(&running), result);
    assert_eq!(api.get(&sandbox).ok()["state"], "running");

    disk.free();
    eventually("it is ready again", || (api.get("ready").status == 204).then_some(()));
    assert_eq!(
        api.events(&format!("{}/events", api.start(&sandbox, "echo alive"))).finish().0,
        b"alive\n"
    );
    instance.sh(&repository, &[], "true").ok();
    instance.hotcell(&["fsck"]).ok();
    instance.hotcell(&["down"]).ok();
}
