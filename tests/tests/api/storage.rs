use std::fs;
use std::io::Write;
use std::process::Stdio;

use hotcell_e2e::{Directory, Instance, Running, digest, noise};

const LARGE_BLOBS: &str = "data/tenants/default/store/large";

fn repository(seed: u64) -> Directory {
    let repository = Directory::empty();
    repository.write("data", noise(seed, 1 << 20));
    repository
}

#[test]
fn gc_and_fsck() {
    let instance = Instance::start_small("storage", 1, "");
    let [old, new, busy] = [1, 2, 3].map(repository);
    let [old_task, new_task] = [&old, &new]
        .map(|repository| instance.sh(repository, &[], "echo x | tee edit").ok().task());
    let script = "echo ready; read line; mv data moved";
    let mut running =
        Running::until_ready(instance.script(&busy, &["-i"], script).stdin(Stdio::piped()));
    let gc =
        |options: &[&str]| instance.hotcell(&[&["gc", "--json"], options].concat()).ok().json();

    assert_eq!(gc(&[])["objects_removed"], 0);
    assert_eq!(gc(&["--max-size", "1.5MiB"])["tasks_removed"], 1);
    instance.hotcell(&["diff", &old_task]).refuses(&["no task"]);
    instance.hotcell(&["checkout", &new_task, &Directory::empty().at("")]).ok();
    assert_eq!(instance.files(LARGE_BLOBS).len(), 2);
    assert_eq!(gc(&["--max-age", "0s"])["tasks_removed"], 1);
    assert_eq!((instance.files(LARGE_BLOBS).len(), instance.files("cache/drives").len()), (1, 1));

    running.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    let task = running.finish().ok().task();
    let checkout =
        |directory: &Directory| instance.hotcell(&["checkout", &task, &directory.at("")]);
    checkout(&Directory::empty()).ok();
    instance.hotcell(&["fsck"]).ok();

    let [blob] = instance.files(LARGE_BLOBS).try_into().unwrap();
    fs::write(blob, noise(4, 1 << 20)).unwrap();
    let target = Directory::empty();
    checkout(&target).refuses(&["is damaged", "hotcell fsck"]);
    assert!(target.snapshot().is_empty());
    let report = instance.hotcell(&["fsck", "--json"]).exits(1).json();
    assert_eq!(
        (&report["damaged"][0], &report["affected_tasks"][0]),
        (&digest(noise(3, 1 << 20)).into(), &task.as_str().into())
    );

    instance.sh(&busy, &[], "true").ok();
    instance.hotcell(&["fsck"]).ok();
    checkout(&target).ok();

    // The daemon collects by itself too.
    instance.hotcell(&["down"]).ok();
    fs::write(
        instance.home.join("config.toml"),
        Instance::small_config(0, "[gc]\ninterval = '1s'\nmax_age = '1s'"),
    )
    .unwrap();
    instance.hotcell(&["up"]).ok();
    hotcell_e2e::eventually("the store is empty", || {
        instance.files(LARGE_BLOBS).is_empty().then_some(())
    });
}
