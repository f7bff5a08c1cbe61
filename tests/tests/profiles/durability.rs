//! A container's sandbox keeps its files, whatever ends its guest.

use std::fs;
use std::process::Command;
use std::time::Duration;

use hotcell_e2e::{Directory, Instance, Run, Running, Stopped, changes, eventually, signal, text};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{BOTH, DAEMON, start, under};

/// A source file, an ignored one, and what lies outside the workspace, with odd owners, modes and links.
const WRITE: &str = "echo edited > a; rm gone; echo built > out; echo home > ~/c; echo tmp > /tmp/t
    echo cached > /tmp/cache/c; ln ~/c ~/twin; ln -s /nowhere ~/link; chmod 4710 ~/c";
const READ: &str =
    "cat a out ~/c /tmp/t /tmp/cache/c; ls; stat -c '%U %a %h' ~/twin; readlink ~/link
    echo more >> ~/twin && truncate -s 5 ~/c";
const FILES: &str = "edited\nbuilt\nhome\ntmp\ncached\na\nout\n";

fn create(instance: &Instance, profile: &str, more: &[&str]) -> String {
    let repository =
        Directory::committed(&[("a", "old\n"), ("gone", "\n"), (".gitignore", "out\n")]);
    let options = under(profile, &[&["--cache", "/tmp/cache"], more].concat());
    let id = instance.sandbox(&repository, &options);
    instance.exec(&id, &[], WRITE).run().ok();
    id
}

#[track_caller]
fn assert_whole(instance: &Instance, id: &str) {
    let seen = instance.exec(id, &[], READ).run().ok().out();
    assert_eq!(seen, format!("{FILES}user 4710 2\n/nowhere\n"));
    instance.exec(id, &[], "chmod 4710 ~/c").run().ok();
}

fn sandbox(instance: &Instance, arguments: &[&str]) -> Value {
    instance.hotcell(&[&["sandbox"], arguments, &["--json"]].concat()).ok().json()
}

/// To write "1" to one of these files kills a container.
fn kill_switches(instance: &Instance) -> Vec<String> {
    let holders = instance.files("jails").into_iter().filter(|it| it.ends_with("holder.pid"));
    let switch = |pid: String| {
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        let group = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
        assert!(group.starts_with("hotcell-"), "{groups}");
        let jail = Vec::from_iter(group.split('/').take(2)).join("/");
        let files = ["", "/unified"].map(|root| format!("/sys/fs/cgroup{root}/{jail}/cgroup.kill"));
        files.into_iter().find(|file| fs::exists(file).unwrap())
    };
    holders.flat_map(fs::read_to_string).filter_map(switch).collect()
}

#[test]
fn a_pause_keeps_every_file_and_says_that_the_processes_are_gone() {
    for profile in BOTH {
        let id = create(&DAEMON, profile, &[]);
        let deep = "mkdir ~/deep; cd ~/deep; perl -e 'mkdir q(d) and chdir q(d) for 1..3000'";
        DAEMON.exec(&id, &[], deep).run().ok();
        let held = "exec 3> ~/open; echo unclosed >&3; echo ready; sleep 999";
        let busy = Running::until_ready(&mut DAEMON.exec(&id, &[], held));
        DAEMON.hotcell(&["sandbox", "pause", &id]).ok().says("only its files were kept");
        busy.finish().exits(137).says("paused without its processes");
        DAEMON.exec(&id, &[], "true").run().refuses(&["sandbox resume"]);
        let diff = sandbox(&DAEMON, &["diff", &id]);
        assert_eq!(changes(&diff), ["modified a", "deleted gone"]);
        assert_eq!(diff["salvaged"], false);

        DAEMON.hotcell(&["sandbox", "resume", &id]).ok().says("started cold");
        assert_whole(&DAEMON, &id);
        let last = "cat ~/open; cd ~/deep; perl -e 'chdir q(d) for 1..3000; mkdir q(x) or die'";
        assert_eq!(DAEMON.exec(&id, &[], last).run().ok().out(), "unclosed\n", "{profile}");
        DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
        assert!(DAEMON.files("data").iter().all(|path| !path.to_string_lossy().contains(&id)));
    }
}

#[test]
fn files_outlive_a_stop_a_crash_and_their_guest() {
    let instance = start("outlive");
    let ids = BOTH.map(|profile| create(&instance, profile, &[]));
    let brief = create(&instance, "container", &[]);

    sandbox(&instance, &["extend", &brief, "5s"]);
    instance.hotcell(&["down"]).ok();
    std::thread::sleep(Duration::from_secs(5));
    instance.hotcell(&["up"]).ok();
    for id in &ids {
        assert_eq!(sandbox(&instance, &["show", id])["state"], "paused");
        instance.exec(id, &[], "true").run().ok().says("started cold");
        assert_whole(&instance, id);
    }
    // Its lifetime stood still without a daemon, and then ran out although nobody came back for it.
    let ended = eventually("it expires", || {
        Some(sandbox(&instance, &["show", &brief])).filter(|it| it["state"] == "ended")
    });
    assert_eq!(ended["end_reason"], "expired");
    assert_eq!(changes(&sandbox(&instance, &["diff", &brief])), ["modified a", "deleted gone"]);

    ids.iter().for_each(|id| _ = instance.exec(id, &[], "sync ~/c").run().ok());
    let outlasted = create(&instance, "container", &["--lifetime", "10s"]);
    instance.kill_daemon();
    instance.hotcell(&["down"]).ok();
    std::thread::sleep(Duration::from_secs(10));
    instance.hotcell(&["up"]).ok();
    sandbox(&instance, &["extend", &outlasted, "1h"]);
    ids.iter().chain([&outlasted]).for_each(|id| assert_whole(&instance, id));

    let busy = Running::until_ready(&mut instance.exec(&ids[0], &[], "echo ready; sleep 999"));
    kill_switches(&instance).iter().for_each(|it| _ = fs::write(it, "1"));
    busy.finish().refuses(&["the container stopped"]);
    assert_eq!(sandbox(&instance, &["diff", &ids[0]])["salvaged"], true);
    assert_whole(&instance, &ids[0]);
}

#[test]
fn a_client_is_told_when_the_next_daemon_has_no_record_of_its_command() {
    let instance = start("forgotten");
    let id = instance.sandbox(&Directory::empty(), &under("container", &[]));
    let client = Running::until_ready(&mut instance.exec(&id, &[], "echo ready; sleep 999"));
    client.signal(Signal::STOP);
    instance.kill_daemon();
    instance.hotcell(&["up"]).ok();
    instance.hotcell(&["sandbox", "rm", &id]).ok();
    client.signal(Signal::CONT);
    client.finish().refuses(&["has no record of", "may have run in part"]);
}

/// The home is on a filesystem of its own, which is cut off from its device with all that it has cached.
#[test]
fn synced_files_and_the_logs_of_a_finished_task_outlive_a_loss_of_power() {
    let host = "[host]\nprofiles = ['container', 'gvisor']\nmin_free_disk = '64 MiB'";
    let config = Instance::small_config(0, host);
    let instance = Instance::new("power", &config);
    let (home, image) = (&instance.home, instance.home.with_extension("img"));
    let sh = |script: &str| {
        Command::new("sh").args(["-ec", script, "sh"]).arg(home).arg(&image).run().status == 0
    };
    assert!(sh(r#"truncate -s 6G "$2"; mke2fs -qt ext4 "$2"; mount -o loop "$2" "$1""#));
    fs::write(home.join("config.toml"), &config).unwrap();
    instance.hotcell(&["up"]).ok();
    assert!(sh(r#"sync --file-system "$1""#));
    let ids = BOTH.map(|profile| create(&instance, profile, &[]));
    for id in &ids {
        instance.exec(id, &[], "sync a out . ~/c ~ /tmp/t /tmp /tmp/cache/c").run().ok();
    }

    let task = instance.sh(&Directory::empty(), &under("container", &[]), "echo said").ok().task();
    let ledger = instance.ledger(&task);

    fs::write(home.join("unsynced"), "text").unwrap();
    // EXT4_IOC_SHUTDOWN, without a flush of the journal.
    let cut = "import fcntl, os, sys; fcntl.ioctl(os.open(sys.argv[1], 0), 0x8004587D, bytes([2, 0, 0, 0]))";
    let guests = kill_switches(&instance);
    instance.kill_daemon();
    Command::new("python3").args(["-c", cut]).arg(home).run().ok();
    guests.iter().for_each(|it| _ = fs::write(it, "1"));
    eventually("nothing holds the disk", || sh(r#"umount "$1""#).then_some(()));
    // On a new device, since another test's mount namespace may still hold the dead filesystem.
    assert!(sh(
        r#"device=$(losetup --find --show "$2"); mount "$device" "$1"; losetup -d "$device""#
    ));
    assert_eq!(fs::read(home.join("unsynced")).unwrap_or_default(), b"");

    instance.hotcell(&["up"]).ok();
    assert_eq!(instance.hotcell(&["logs", &task]).ok().out(), "said\n");
    assert_eq!(instance.ledger(&task), ledger);
    for id in &ids {
        assert!(text(&sandbox(&instance, &["resume", id])["notices"][0]).contains("started cold"));
        assert_whole(&instance, id);
    }
    instance.hotcell(&["down"]).ok();
    eventually("nothing holds the disk", || sh(r#"umount "$1"; rm "$2""#).then_some(()));
}

#[test]
fn a_task_whose_container_had_not_started_gets_another() {
    let host = "[host]\nprofiles = ['gvisor']\n[log]\nlevel = 'debug'";
    let instance = Instance::start("unstarted", &Instance::small_config(1, host));
    let repository = Directory::empty();
    let claims = || instance.log().matches("\"claimed\"").count();
    for delay in [0, 20, 50] {
        let (before, options) = (claims(), under("gvisor", &[]));
        let mut client = Running::start(&mut instance.script(&repository, &options, "echo ran"));
        while claims() == before && client.child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(5));
        }
        std::thread::sleep(Duration::from_millis(delay));
        instance.hotcell(&["down", "--keep-running"]).ok();
        instance.hotcell(&["up"]).ok();
        assert_eq!(client.finish().ok().out(), "ran\n");
    }
}

#[test]
fn a_task_whose_container_died_in_its_claim_gets_another_from_the_next_daemon() {
    let host = "[host]\nprofiles = ['container']";
    let instance = Instance::start("unclaimed", &Instance::small_config(1, host));
    let (repository, options) = (Directory::empty(), under("container", &[]));
    instance.sh(&repository, &options, "true").ok();
    instance.await_quiet();
    let pooled = fs::read_to_string(instance.jails()[0].join("first.pid")).unwrap();

    // The claim needs the warden for its first mount, and waits there.
    let _stopped = Stopped::new(instance.warden_pid());
    let client = Running::start(&mut instance.script(&repository, &options, "echo ran"));
    eventually("the task's record names its container", || {
        let events = instance.api().get("events").text();
        (events.matches("task.started").count() == 2).then_some(())
    });
    signal(pooled.parse().unwrap(), Signal::KILL);
    instance.kill_warden();
    instance.hotcell(&["up"]).ok();
    assert_eq!(client.finish().ok().out(), "ran\n");
}

#[test]
fn a_stop_keeps_the_files_during_a_pause_and_when_their_diff_is_too_large() {
    for delay in [0, 5, 10, 20, 40] {
        let id = create(&DAEMON, "container", &[]);
        let post = |action: &str| DAEMON.api().post(&format!("sandboxes/{id}/{action}"), json!({}));
        std::thread::scope(|scope| {
            scope.spawn(|| post("pause"));
            std::thread::sleep(Duration::from_millis(delay));
            post("stop").ok();
        });
        assert_eq!(changes(&sandbox(&DAEMON, &["diff", &id])), ["modified a", "deleted gone"]);
    }

    let id = create(&DAEMON, "container", &["--disk", "16MiB"]);
    DAEMON.exec(&id, &[], "truncate -s 1G sparse").run().ok();
    DAEMON.hotcell(&["sandbox", "stop", &id]).refuses(&["runs on", "sandbox rm"]);
    DAEMON.exec(&id, &[], "rm sparse").run().ok();
    assert_whole(&DAEMON, &id);
    DAEMON.hotcell(&["sandbox", "stop", &id]).ok();
}

#[test]
fn a_stop_that_passes_its_check_and_then_cannot_export_leaves_a_pause() {
    // The file is past the limit half of the time, so it can come between the two exports.
    let toggle = "while :; do truncate -s 1G sparse; truncate -s 0 sparse; done";
    let id = eventually("a stop fails after its check", || {
        let id = create(&DAEMON, "container", &["--disk", "16MiB"]);
        DAEMON.exec(&id, &["--background"], toggle).run().ok();
        if DAEMON.hotcell(&["sandbox", "stop", &id]).err().contains("stays paused") {
            return Some(id);
        }
        DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
        None
    });
    DAEMON.hotcell(&["sandbox", "stop", &id]).refuses(&["stays paused", "sandbox rm"]);
    DAEMON.exec(&id, &[], "rm sparse").run().ok();
    assert_whole(&DAEMON, &id);
    DAEMON.hotcell(&["sandbox", "stop", &id]).ok();
}
