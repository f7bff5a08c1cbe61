//! What one task can see of another, and of the host.

use std::collections::HashSet;
use std::thread;

use hotcell_e2e::Directory;

use crate::daemon;

/// Runs `count` tasks, `at_once` at a time, and returns their outputs in order.
fn run_many(count: usize, at_once: usize, run: impl Fn(usize) -> String + Sync) -> Vec<String> {
    let indices: Vec<_> = (0..count).collect();
    let run = &run;
    thread::scope(|scope| {
        let lanes = indices.chunks(count / at_once).map(|lane| {
            scope.spawn(move || lane.iter().map(|&index| run(index)).collect::<Vec<_>>())
        });
        lanes.collect::<Vec<_>>().into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    })
}

#[test]
fn drives_of_equal_size_are_never_confused_and_no_two_clones_share_randomness() {
    let repositories = ["first", "other"].map(|id| Directory::with(&[("id", id)]));
    let script =
        "cat id; echo; od -An -N32 -tx8 -w32 /dev/urandom; cat /proc/sys/kernel/random/boot_id";
    let outputs =
        run_many(40, 4, |index| daemon().sh(&repositories[index % 2], &[], script).ok().out());
    let (mut random, mut boot_ids) = (HashSet::new(), HashSet::new());
    for (index, output) in outputs.iter().enumerate() {
        let [id, bytes, boot_id] = output.lines().collect::<Vec<_>>().try_into().unwrap();
        assert_eq!(id, ["first", "other"][index % 2]);
        assert_eq!((bytes.len(), boot_id.len()), (68, 36));
        assert!(random.insert(bytes) && boot_ids.insert(boot_id), "{output}");
    }
}

#[test]
fn a_vm_never_serves_twice() {
    let repository = Directory::empty();
    let script = "for place in /tmp /dev/shm ~ /workspace /artifacts; do [ ! -e $place/mark ] && echo > $place/mark || exit 1; done";
    // More tasks than the pool holds, so a VM that went back to it would come round.
    for _ in 0..=daemon().status()["pool"]["target"].as_u64().unwrap() {
        daemon().sh(&repository, &[], script).ok();
    }
}

#[test]
fn a_guest_cannot_write_a_shared_drive() {
    let script = "cat /sys/block/vd?/ro | tr -d '\\n'";
    assert_eq!(daemon().sh(&Directory::empty(), &[], script).ok().out(), "101111011111");
}

#[test]
fn a_command_cannot_reach_the_agents_mounts() {
    daemon()
        .sh(&Directory::empty(), &[], "ls /run/hotcell || head -c1 /dev/vdc")
        .exits(1)
        .says("Permission denied");
}
