//! Set-up and the emulated host, from outside. These run on the machine itself, without root.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use hotcell_e2e::{Directory, Instance, Run, Running, noise};

#[test]
fn emulate_passes_stdio_and_status_and_shows_only_what_is_shared() {
    let instance = Instance::new("emulate", "");
    let [current, shared, private] =
        ["here", "shared", "private"].map(|text| Directory::with(&[("a, 'b'/file", text)]));
    let script = r#"cat file "$0/file" >&2; cat; [ "$(id -u)" = 0 ] && [ ! -e "$1" ] && ! touch new 2> /dev/null && exit 7"#;
    let (share, input) = (shared.at("a, 'b'"), noise(1, 1_000_000));
    let mut command = instance.command(&[
        "emulate",
        "--share",
        &share,
        "--",
        "sh",
        "-c",
        script,
        &share,
        &private.at(""),
    ]);
    let mut running =
        Running::start(command.current_dir(current.at("a, 'b'")).stdin(Stdio::piped()));
    let mut stdin = running.child.stdin.take().unwrap();
    // Nothing is read until all is written and the machine has had time to power off.
    stdin.write_all(&input).unwrap();
    drop(stdin);
    std::thread::sleep(std::time::Duration::from_secs(5));
    let outcome = running.finish().exits(7);
    assert_eq!(outcome.err(), "hereshared");
    assert!(outcome.stdout == input);
    instance
        .hotcell(&["emulate", "--share", "/no/such", "--", "true"])
        .refuses(&["/no/such is no directory"]);
}

#[test]
fn an_idle_emulated_host_gets_interrupts_that_need_no_timer() {
    let script = r#"
        device=$(basename /sys/bus/virtio/drivers/virtio_rng/virtio*)
        beats() { grep "$device-input" /proc/interrupts | tr -s ' ' | cut -d ' ' -f 3; }
        first=$(beats)
        for _ in $(seq 60); do sleep 1; [ "$(beats)" -gt $((first + 8)) ] && exit; done
        cat /proc/interrupts; exit 1"#;
    let (instance, here) = (Instance::new("heartbeat", ""), Directory::empty());
    instance.command(&["emulate", "--", "sh", "-c", script]).current_dir(here.path()).run().ok();
}

#[test]
fn an_emulated_daemon_needs_its_key_and_keeps_its_data() {
    let instance = Instance::new("emulated, with a comma", &Instance::offline_config(1, ""));
    let mut locked = Command::new("flock");
    locked.arg(&instance.home).args(["hotcell", "up", "--emulate", "--json"]);
    let first = locked.env("HOTCELL_HOME", &instance.home).run().ok().json();
    fs::File::open(&instance.home).unwrap().try_lock().expect("QEMU inherits no lock");
    assert_eq!((&first["emulated"], &first["pool"]["ready"]), (&true.into(), &1.into()));
    let (url, qemu) = (first["url"].as_str().unwrap(), instance.daemon_pid());
    assert_eq!(instance.hotcell(&["up", "--emulate", "--json"]).ok().json()["url"], url);

    let repository = Directory::empty();
    let task = instance.sh(&repository, &[], "echo kept > file").ok().says("emulated").task();
    let remote = |key: &str| {
        instance.command(&["tasks"]).env("HOTCELL_URL", url).env("HOTCELL_KEY", key).run()
    };
    remote("").refuses(&["HOTCELL_KEY"]);
    remote("e2b_00").refuses(&["valid key"]);
    assert!(
        remote(&fs::read_to_string(instance.home.join("run/key")).unwrap())
            .ok()
            .out()
            .contains(&task)
    );

    let report = instance.hotcell(&["bench", "--quick", "--json", "--runs", "2"]).ok().json();
    for measure in ["bare_exec", "warm_task", "restore_task", "cold_task"] {
        let figure = |name: &str| report[measure][name].as_f64().unwrap();
        assert!(0.0 < figure("p50_ms") && figure("p50_ms") <= figure("p99_ms"), "{report}");
    }

    // A reported result and a sandbox's synced files survive even the loss of the whole machine.
    let sandbox = instance.sandbox(&repository, &[]);
    instance.exec(&sandbox, &[], "echo synced | tee file > ~/c; sync").run().ok();
    instance.kill_daemon();
    instance.hotcell(&["status"]).refuses(&["no daemon"]);
    fs::write(instance.home.join("config.toml"), Instance::offline_config(0, "")).unwrap();
    instance.hotcell(&["up", "--emulate"]).ok();
    assert!(instance.hotcell(&["diff", &task]).ok().out().ends_with("+kept\n"));
    let back = instance.exec(&sandbox, &[], "cat file ~/c").run().ok().says("started cold");
    assert_eq!(back.out(), "synced\nsynced\n");
    let second = instance.daemon_pid();
    instance.hotcell(&["down"]).ok();
    assert!(
        [qemu, second]
            .iter()
            .all(|pid| fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty())
    );
}

/// Boots the emulated host with a first guess of its clock rate that is `permille` of the true one.
/// The kernel's own measurement replaces a guess only if that is within 1%.
fn up_with_clock(instance: &Instance, true_khz: u64, permille: u64) {
    let (bin, khz) = (Directory::empty(), true_khz * permille / 1000);
    let wrapper = format!(
        r#"#!/bin/bash
        PATH=${{PATH#*:}} exec qemu-system-x86_64 "${{@/#console=/tsc_early_khz={khz} tsc=nowatchdog console=}}""#
    );
    bin.write("qemu-system-x86_64", wrapper);
    bin.sh("chmod +x *");
    let path = format!("{}:{}", bin.path().display(), std::env::var("PATH").unwrap());
    instance.command(&["up", "--emulate"]).env("PATH", path).run().ok();
}

#[test]
fn a_pause_outlasts_a_bad_guess_of_the_clock_rate_and_goes_cold_at_another_rate() {
    let (instance, empty) =
        (Instance::new("clock", &Instance::offline_config(0, "")), Directory::empty());
    let script =
        "/opt/hotcell/busybox dmesg | sed -n 's/.*Refined TSC.*: \\(.*\\) MHz/\\1/p' | tr -d .";
    let measured =
        instance.command(&["emulate", "--", "sh", "-c", script]).current_dir(empty.path()).run();
    let true_khz = measured.ok().out().trim().parse().unwrap();

    up_with_clock(&instance, true_khz, 995);
    let sandbox = instance.sandbox(&empty, &[]);
    let sh = |id: &str, script: &str| instance.exec(id, &[], script).run().ok().out();
    sh(&sandbox, "echo file > a; echo memory > /dev/shm/a");
    instance.hotcell(&["down"]).ok();

    up_with_clock(&instance, true_khz, 1000);
    instance.hotcell(&["sandbox", "resume", &sandbox]).ok();
    assert_eq!(sh(&sandbox, "cat a /dev/shm/a"), "file\nmemory\n");
    instance.hotcell(&["down"]).ok();

    up_with_clock(&instance, true_khz, 1030);
    let fork = instance.hotcell(&["sandbox", "fork", &sandbox]).ok().out();
    instance.hotcell(&["sandbox", "resume", &sandbox]).ok().says("started cold").says("clock");
    for id in [&sandbox, fork.trim()] {
        assert_eq!(sh(id, "cat a; ls /dev/shm"), "file\n");
    }
}

#[test]
fn plain_up_names_emulation_where_it_is_needed() {
    let instance = Instance::new("plain", "[templates.base]\npool = 0");
    let doctor = instance.hotcell(&["doctor", "--json"]).json();
    for finding in doctor["findings"].as_array().unwrap() {
        assert_eq!(finding["fix"].is_string(), finding["severity"] != "ok", "{finding}");
    }
    let up = instance.hotcell(&["up"]);
    if doctor["needs_emulation"] == false && rustix::process::geteuid().is_root() {
        up.ok();
    } else {
        up.refuses(&["hotcell up --emulate"]);
        assert_eq!(instance.files("").len(), 1);
    }
}

#[test]
fn setup_does_nothing_twice_and_names_what_it_lacks() {
    let mut instance = Instance::new("setup", "");
    assert_eq!(instance.hotcell(&["setup"]).ok().says("ready").err().lines().count(), 1);

    let (assets, only_hotcell) = (Directory::empty(), Directory::empty());
    only_hotcell.sh("ln -s \"$(command -v hotcell)\" .");
    instance.assets = Some(assets.path().into());
    instance
        .command(&["setup"])
        .env("PATH", only_hotcell.path())
        .run()
        .refuses(&["apt-get install curl"]);
    instance
        .hotcell(&["setup", "--firecracker", &only_hotcell.at("")])
        .refuses(&["has no firecracker"]);
    assert!(assets.snapshot().is_empty());
    assert!(instance.hotcell(&["doctor"]).exits(1).out().contains("fix: run `hotcell setup`"));
}
