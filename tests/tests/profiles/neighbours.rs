//! One tenant does its worst, and neither another tenant nor the daemon suffers.

use std::fs;
use std::io::{self, Read};
use std::time::Duration;

use hotcell_e2e::neighbour::{self, Neighbour, Pack, run_task};
use hotcell_e2e::privileges::Process;
use hotcell_e2e::{Api, Instance, SmallDisk, eventually, noise};
use serde_json::json;

const MAX_MEMORY_KIB: u64 = 512 << 10;
/// What caches, such as SQLite's, may have grown by.
const SPARE_MEMORY_KIB: u64 = 32 << 10;
/// The runtime keeps idle threads for ten seconds, and the daemon uses one each second.
const SPARE_THREADS: u64 = 10;
/// The three files of the neighbour's store, and two for each image that the host keeps mounted for
/// a while: its drive, the template that it saves, and the drive of that template's first start. And
/// up to three more idle connections to the warden.
const SPARE_DESCRIPTORS: u64 = 3 + 3 * 2 + 3;
const SPARE_DISK_BYTES: u64 = 8 << 20;

fn figure(daemon: &Instance, name: &str) -> u64 {
    Process(daemon.daemon_pid()).figure(name)
}

/// With files that have no name.
fn used_disk(daemon: &Instance) -> u64 {
    let disk = rustix::fs::statvfs(&daemon.home).unwrap();
    (disk.f_blocks - disk.f_bfree) * disk.f_frsize
}

fn threads_named(daemon: &Instance, name: &str) -> usize {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.daemon_pid())).unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    names.filter(|found| found.trim() == name).count()
}

#[test]
fn a_bad_neighbour_harms_nobody_and_leaves_nothing_behind() {
    let (config, address) = neighbour::config("");
    let daemon = Instance::new("neighbours", &config);
    let _disk = SmallDisk::under(&daemon.home);
    daemon.hotcell(&["up"]).ok();
    let key = neighbour::tenant(&daemon, "quiet", json!({})).key.unwrap();
    let quiet = Api::over_tcp(address).with_key(&key);
    run_task(&quiet, "first");
    daemon.await_quiet();
    let usage = || {
        let descriptors = daemon.descriptors() as u64;
        [figure(&daemon, "RssAnon"), figure(&daemon, "Threads"), descriptors]
    };
    let (before, disk_before) = (usage(), used_disk(&daemon));

    let noisy = Neighbour::move_in(&daemon, address);
    let (stored, mut tasks) = (used_disk(&daemon), 0);
    let mut check = |flood: &str| {
        tasks += 1;
        run_task(&quiet, &format!("task-{tasks}"));
        let (peak, threads) = (figure(&daemon, "VmHWM"), figure(&daemon, "Threads"));
        assert!(peak < MAX_MEMORY_KIB, "{peak} KiB during {flood}");
        assert!(threads < before[1] + 64, "{threads} threads during {flood}");
    };
    noisy.flood_the_costly_routes(|flood| {
        std::thread::sleep(Duration::from_millis(500));
        check(flood);
        // The neighbour's command may still be writing its 20 MB, to a file and to its log.
        assert!(used_disk(&daemon) < stored + (64 << 20), "{flood} is kept on disk");
    });
    let stalled = noisy.stall_uploads();
    check("uploads that never start");
    drop(stalled);
    eventually("the work stops with its requests", || {
        (threads_named(&daemon, "tenant-work") == 0).then_some(())
    });
    noisy.try_every_route(&mut check);

    // The tenant is still there, so its deletion hides no leak.
    eventually("the neighbour's work has ended", || {
        let sandboxes = noisy.api.get("sandboxes?ended=false").json();
        for sandbox in sandboxes["sandboxes"].as_array()? {
            noisy.api.send("DELETE", &format!("sandboxes/{}", sandbox["sandbox"].as_str()?), "");
        }
        let status = daemon.status();
        (status["active_sandboxes"] == 0 && status["active_tasks"] == 0).then_some(())
    });
    daemon.await_quiet();
    let allowed =
        [before[0] + SPARE_MEMORY_KIB, before[1] + SPARE_THREADS, before[2] + SPARE_DESCRIPTORS];
    println!("before {before:?}; now {:?}", usage());
    eventually(&format!("memory, threads and descriptors are within {allowed:?}"), || {
        usage().iter().zip(allowed).all(|(now, allowed)| *now <= allowed).then_some(())
    });
    println!("peak {} KiB; before {before:?}; after {:?}", figure(&daemon, "VmHWM"), usage());
    daemon.hotcell(&["tenant", "delete", neighbour::TENANT]).ok();
    daemon.await_quiet();
    // The host lets go of its mounts of the tenant's drives within a few seconds.
    eventually("the disk is as free as before", || {
        (used_disk(&daemon) < disk_before + SPARE_DISK_BYTES).then_some(())
    });
    daemon.hotcell(&["down"]).ok();
}

#[test]
fn large_answers_arrive_whole_and_one_that_is_not_read_is_cut() {
    let (config, address) = neighbour::config("request_timeout = '2s'");
    let daemon = Instance::start("downloads", &config);
    let (api, content) = (daemon.api(), noise(1, 20 << 20));
    let mut pack = Pack::default();
    let (large, small, empty) = (pack.blob(&content), pack.blob(b"line\n"), pack.blob(b""));
    let row = pack.directory(small, 400, 3);
    let tree = pack.directory(row, 300, 3).digest();
    api.send("POST", "objects", pack.finish()).ok();

    let route = format!("blobs/{}", large.digest());
    assert!(api.get(&route).body == content);
    let mut expected = Pack::default();
    [b"".as_slice(), &content, b"line\n"].iter().for_each(|bytes| _ = expected.blob(bytes));
    let digests = [empty, large, small].map(|it| it.digest());
    assert!(api.post("objects/download", json!({ "digests": digests })).body == expected.finish());
    // More than one batch of changes.
    let count = |what: &str, field: &str| {
        api.get(&format!("trees/{tree}/{what}")).ok()[field].as_array().unwrap().len()
    };
    assert_eq!((count("changes", "changes"), count("stat", "files")), (120_300, 120_000));

    let key = daemon.tenant("default", "read").key.unwrap();
    let mut unread = Api::over_tcp(address).with_key(&key).request("GET", &route).send().unwrap();
    unread.read_exact(&mut [0]).unwrap();
    let is_open =
        || daemon.open_files().iter().any(|file| file.to_string_lossy().contains("store/large/"));
    assert!(is_open());
    eventually("the daemon gives up on its client", || (!is_open()).then_some(()));
    assert!(io::copy(&mut unread, &mut io::sink()).is_err());
}
