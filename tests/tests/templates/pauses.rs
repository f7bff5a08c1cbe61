//! Pause and resume.

use std::fs;
use std::time::Duration;

use hotcell_e2e::privileges::Process;
use hotcell_e2e::{Directory, Instance, Run, Running, changes, eventually, noise, signal, text};
use rustix::process::Signal;
use serde_json::json;

use crate::{COUNT, COUNTER, daemon, sandbox, sh};

#[test]
fn a_pause_in_heavy_output_loses_nothing_however_often() {
    let (repository, content) = (Directory::empty(), noise(1, 1 << 20));
    repository.write("data", &content);
    let (api, id) = (daemon().api(), daemon().sandbox(&repository, &[]));
    sh(daemon(), &id, COUNTER);
    let route = format!("sandboxes/{id}");
    // It writes through a descriptor that stays open, and goes on until it is told to stop.
    let script =
        "exec 3> log; until [ -e /tmp/stop ]; do cat data; echo round >&3; sleep 0.2; done";
    let events = api.events(&format!("{}/events", api.start(&route, script)));
    let reader = std::thread::spawn(move || events.finish());
    // More often than there may be layers.
    for round in 1..=6 {
        api.send("PUT", &format!("{route}/files?path=acknowledged"), round.to_string()).ok();
        assert_eq!(api.post(&format!("{route}/pause"), json!({})).ok()["state"], "paused");
        api.get(&format!("{route}/files?path=log")).problem(
            409,
            "sandbox_paused",
            "sandbox resume",
        );
        api.post(&format!("{route}/resume"), json!({})).ok();
        assert_eq!(
            sh(daemon(), &id, &format!("cat acknowledged; {COUNT}")),
            format!("{round}{round}\n")
        );
    }
    sh(daemon(), &id, "touch /tmp/stop");
    let (stdout, result) = reader.join().unwrap();
    let rounds = sh(daemon(), &id, "cat log").lines().count();
    assert!(rounds > 1 && stdout == content.repeat(rounds), "{rounds} {result}");
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
    assert!(daemon().files("data").iter().all(|path| !path.to_string_lossy().contains(&id)));
}

#[test]
fn a_paused_sandbox_needs_nothing_but_its_data() {
    let instance = Instance::start_small("paused", 0, "");
    let repository = Directory::committed(&[("base", "text\n"), (".gitignore", "out\n")]);
    let [id, unfit] = [(); 2].map(|()| instance.sandbox(&repository, &["--lifetime", "5m"]));
    sh(&instance, &id, COUNTER);
    let waiting = Running::until_ready(&mut instance.exec(
        &id,
        &[],
        "echo ready; until [ -e go ]; do sleep 0.3; done; date +%s; exit 4",
    ));
    sh(&instance, &unfit, "echo edited > base; echo built > out; echo home > ~/c");
    let expiry = text(&sandbox(&instance, &["pause", &id])["expires_at"]);
    sandbox(&instance, &["pause", &unfit]);
    eventually("their memory is free", || instance.vms().is_empty().then_some(()));
    let usage = instance.api().get("tenants/default").ok()["usage"].take();
    assert!(
        usage["memory_bytes"] == 0 && usage["stored_bytes"].as_u64().unwrap() > 2 << 20,
        "{usage}"
    );

    // All that a restart of the host, an upgrade or a collection could take away.
    instance.hotcell(&["gc", "--max-age", "0s"]).ok();
    instance.hotcell(&["down"]).ok();
    for directory in ["cache/images", "cache/drives"] {
        fs::remove_dir_all(instance.home.join(directory)).unwrap();
    }
    let snapshots = instance.home.join("cache/snapshots");
    fs::rename(&snapshots, instance.home.join("aside")).unwrap();
    let about = instance
        .files("data")
        .into_iter()
        .find(|path| path.ends_with("checkpoint.json") && path.to_string_lossy().contains(&unfit))
        .unwrap();
    fs::write(
        &about,
        fs::read_to_string(&about).unwrap().replace("\"host\":\"", "\"host\":\"another"),
    )
    .unwrap();
    instance.hotcell(&["up"]).ok();
    assert!(text(&sandbox(&instance, &["resume", &id])["expires_at"]) > expiry);
    assert_eq!(sh(&instance, &id, &format!("cat base; {COUNT}; touch go")), "text\n1\n");
    let clock: u64 = waiting.finish().exits(4).out().trim().parse().unwrap();
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(clock) < 30);

    // Its page server is adopted with it, and a daemon that dies in a pause harms nothing.
    for (delay, count) in [(0, 2), (150, 3), (600, 4)] {
        let api = instance.api();
        let pausing = api.request("POST", &format!("sandboxes/{id}/pause"));
        let pauser = std::thread::spawn(move || drop(pausing.send()));
        std::thread::sleep(Duration::from_millis(delay));
        instance.kill_daemon();
        pauser.join().unwrap();
        instance.hotcell(&["up"]).ok();
        sandbox(&instance, &["resume", &id]);
        assert_eq!(sh(&instance, &id, COUNT), format!("{count}\n"));
    }

    fs::rename(instance.home.join("aside"), &snapshots).unwrap();
    assert_eq!(changes(&sandbox(&instance, &["diff", &unfit])), ["modified base"]);
    instance.hotcell(&["sandbox", "resume", &unfit]).ok().says("CPU or kernel has changed");
    assert_eq!(sh(&instance, &unfit, "cat base out ~/c"), "edited\nbuilt\nhome\n");

    // Without its page server, a sandbox fails at once, and keeps its workspace.
    sh(&instance, &id, "sync");
    let busy = Running::until_ready(&mut instance.exec(&id, &[], "echo ready; sleep 3000"));
    let in_cgroups = instance.vms().into_iter().filter(|vm| vm.is_running()).flat_map(|vm| {
        let listed = fs::read_to_string(vm.cgroup().join("cgroup.procs")).unwrap();
        listed
            .lines()
            .map(|pid| pid.parse().unwrap())
            .filter(|&pid| pid != vm.pid)
            .collect::<Vec<i32>>()
    });
    let [pager] = in_cgroups.collect::<Vec<_>>().try_into().unwrap();
    Process(pager).assert_confined();
    assert_eq!(fs::read_dir(format!("/proc/{pager}/root")).unwrap().count(), 0);
    signal(pager, Signal::KILL);
    busy.finish().refuses(&["the page server"]);
    assert_eq!(changes(&sandbox(&instance, &["diff", &id])), ["added go"]);
}

#[test]
fn a_pause_stops_timeouts_and_outlasts_a_resume_that_fails() {
    let instance = Instance::start_small("timeouts", 0, "");
    let id = instance.sandbox(&Directory::empty(), &[]);
    let script = "echo ready; until [ -e go ]; do sleep 0.3; done";
    let timed = Running::until_ready(&mut instance.exec(&id, &["--timeout", "25s"], script));
    sandbox(&instance, &["pause", &id]);
    eventually("its VM is gone", || instance.vms().is_empty().then_some(()));
    std::thread::sleep(Duration::from_secs(25));
    let resuming = Running::start(&mut instance.command(&["sandbox", "resume", &id]));
    while instance.files("jails").is_empty() {
        std::thread::sleep(Duration::from_millis(10));
    }
    // A request that comes meanwhile waits.
    instance.api().send("PUT", &format!("sandboxes/{id}/files?path=go"), "kept").ok();
    resuming.finish().ok();
    timed.finish().ok();

    // Without this device, the restored guest cannot take its new entropy.
    instance.exec(&id, &["--user", "root"], "rm /dev/urandom").run().ok();
    sandbox(&instance, &["pause", &id]);
    for _ in 0..2 {
        instance.hotcell(&["sandbox", "resume", &id]).refuses(&["reseed", "resume --cold"]);
        assert_eq!(sandbox(&instance, &["show", &id])["state"], "paused");
    }
    sandbox(&instance, &["resume", "--cold", &id]);
    assert_eq!(sh(&instance, &id, "cat go"), "kept");
    instance.hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn an_idle_sandbox_pauses_and_its_next_use_resumes_it() {
    let id = daemon().sandbox(&Directory::empty(), &["--pause-after-idle", "2s"]);
    let state = || sandbox(daemon(), &["show", &id])["state"].take();
    let await_pause = || eventually("it pauses", || (state() == "paused").then_some(()));
    // An attached client counts as use.
    let busy = Running::until_ready(&mut daemon().exec(
        &id,
        &[],
        &format!("{COUNTER} echo ready; sleep 5"),
    ));
    busy.finish().ok();
    await_pause();
    assert_eq!(daemon().exec(&id, &[], &format!("{COUNT} | tee count")).run().ok().out(), "1\n");
    await_pause();
    assert_eq!(daemon().hotcell(&["sandbox", "cp", &format!("{id}:count"), "-"]).ok().out(), "1\n");
    await_pause();
    assert_eq!(sandbox(daemon(), &["stop", &id])["end_reason"], "stopped");
    assert_eq!(changes(&sandbox(daemon(), &["diff", &id])), ["added count"]);
}
