//! Who is root, and what somebody who had taken over the daemon could do.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};

use hotcell_e2e::privileges::{Process, assert_only_the_warden_is_root};
use hotcell_e2e::{Directory, Instance, Run, Stopped, changes, eventually, text};
use serde_json::json;

use crate::{BOTH, INTERNET, start, under};

const CONTAINERS: &str = "[host]\nprofiles = ['container']";

#[test]
fn only_the_warden_is_root_and_the_daemon_cannot_become_it() {
    let (instance, empty) = (start("privileges"), Directory::empty());
    hotcell_e2e::conformance::waive_signals(&instance);
    for profile in BOTH {
        let sandbox = instance.sandbox(&empty, &under(profile, &["--allow", "web.test"]));
        instance.exec(&sandbox, &[], "curl --silent web.test/echo").run().ok();
    }
    let processes = assert_only_the_warden_is_root(&instance);
    let proxies =
        Vec::from_iter(processes.iter().filter(|it| it.command().contains("serve-egress")));
    assert_eq!(proxies.len(), 2);
    proxies.into_iter().for_each(Process::assert_confined);

    let jail = instance.jails().into_iter().find(|it| it.join("first.pid").exists()).unwrap();
    let holder = fs::read_to_string(jail.join("holder.pid")).unwrap();
    let as_daemon = |script: &str| {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--user=/proc/{}/ns/user", instance.daemon_pid()));
        nsenter.arg(format!("--mount=/proc/{holder}/ns/mnt"));
        let script = format!("cd \"$0\"; {script}");
        nsenter.args(["sh", "-ec", &script]).arg(&instance.home).run().status == 0
    };
    assert!(as_daemon("cat config.toml; touch data/probe; rm data/probe"));
    assert!(as_daemon("mount -o remount,bind,dev /run/hotcell"));
    let warden = processes.iter().find(|it| it.command() == "hotcell warden").unwrap().0;
    for attempt in [
        "cat /etc/shadow",
        "touch config.toml",
        "touch new",
        "touch run/new",
        "chmod u+w cache/images/*/root.ext4",
        "mknod data/disk b 7 0",
        "mount -o remount,bind,dev /run/hotcell/scratch",
        "mount -o remount,bind,suid /run/hotcell/scratch",
        "mount -o remount,bind,dev /run/hotcell/root",
        &format!("kill -0 {warden}"),
        &format!("cat /proc/{warden}/environ"),
    ] {
        assert!(!as_daemon(attempt), "the daemon can {attempt}");
    }
}

#[test]
fn a_daemon_in_the_foreground_cannot_type_into_its_shell() {
    let instance = Instance::new("foreground", &Instance::small_config(0, CONTAINERS));
    let mut terminal = Command::new("script");
    terminal.args(["-qc", "hotcell serve; true", "/dev/null"]).env("HOTCELL_HOME", &instance.home);
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    eventually("it serves", || (instance.hotcell(&["status"]).status == 0).then_some(()));
    let daemon = instance.daemon_pid().to_string();
    let has_terminal = |pid: &str| {
        Command::new("ps").args(["-o", "tty=", pid]).run().ok().out().starts_with("pts/")
    };
    let shell = Process(instance.daemon_pid()).field("PPid");
    assert_eq!([has_terminal(&shell), has_terminal(&daemon)], [true, false]);
    instance.hotcell(&["down"]).ok();
    terminal.wait().unwrap();
}

#[test]
fn nothing_keeps_a_file_that_was_open_when_the_daemon_started() {
    let instance = Instance::new("inherited", &Instance::small_config(1, CONTAINERS));
    let flock = |command: &[&str]| {
        let mut flock = Command::new("flock");
        flock.arg("--nonblock").arg(instance.home.join("deploy.lock")).args(command);
        flock.env("HOTCELL_HOME", &instance.home).run().ok();
    };
    flock(&["hotcell", "up"]);
    flock(&["true"]);
}

#[test]
fn the_parsers_confine_themselves_before_they_read() {
    let directory = Directory::empty();
    File::create(directory.at("layer")).unwrap().set_len(16 << 30).unwrap();
    let limits = json!({ "layers": 1, "bytes": 32_u64 << 30, "entries": 1, "metadata_bytes": 1, "depth": 1 });
    let layer = json!([directory.at("layer"), "none", format!("sha256:{}", "0".repeat(64))]);
    let job =
        json!({ "layers": [layer], "product": "RootImage", "limits": limits, "target": "image" });
    directory.write("job.json", job.to_string());
    for helper in [&["unpack-layers"][..], &["inflate-objects"], &["read-archive", "1"]] {
        let mut command = Command::new("hotcell");
        command.args(helper).current_dir(directory.path()).stdin(Stdio::piped());
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        let process = Process(child.id() as i32);
        eventually("it has a filter", || {
            assert!(child.try_wait().unwrap().is_none(), "{helper:?} has ended");
            (process.field("Seccomp_filters") > Process::own().field("Seccomp_filters"))
                .then_some(())
        });
        process.assert_confined();
        child.kill().and_then(|()| child.wait()).unwrap();
    }
}

#[test]
fn a_private_home_and_a_backup_that_root_has_restored_work() {
    let instance = Instance::new("private/below/home", &Instance::small_config(0, CONTAINERS));
    let private = [instance.home.as_path(), instance.home.ancestors().nth(2).unwrap()];
    private.iter().for_each(|it| fs::set_permissions(it, Permissions::from_mode(0o700)).unwrap());
    instance.up();
    let task =
        instance.sh(&Directory::empty(), &under("container", &[]), "echo kept | tee a").ok().task();
    instance.hotcell(&["down"]).ok();
    let restore = "cp -R data copy; rm -r data; mv copy data; ln -s /etc/shadow data/link;";
    Command::new("sh").args(["-ec", restore]).current_dir(&instance.home).run().ok();
    instance.up();
    assert_eq!(instance.hotcell(&["logs", &task]).ok().out(), "kept\n");
    instance.sh(&Directory::empty(), &under("container", &[]), "echo more > a").ok();
    let owners =
        ["data/link", "config.toml"].map(|it| fs::metadata(instance.home.join(it)).unwrap().uid());
    assert_eq!(owners, [0, 0]);
    assert_eq!(private.map(|it| fs::metadata(it).unwrap().mode() & 0o777), [0o710, 0o700]);
}

#[test]
fn a_daemon_that_loses_its_warden_leaves_its_guests_to_the_next() {
    let instance = start("wardenless");
    let sandbox = instance.sandbox(&Directory::empty(), &under("container", &[]));
    instance.exec(&sandbox, &[], "echo kept > /dev/shm/a").run().ok();
    // No pool has this size, so the task is waiting for the warden when that dies.
    instance.await_quiet();
    let jails = instance.jails().len();
    let _stopped = Stopped::new(instance.warden_pid());
    let wanted = json!({ "trust": "internal", "profile": "container", "memory_mib": 300 });
    let request = json!({ "sandbox": wanted, "command": { "argv": ["touch", "made"] } });
    let task = text(&instance.api().post("tasks", request).ok()["task"]);
    eventually("it needs a new jail", || (instance.jails().len() > jails).then_some(()));
    instance.kill_warden();
    assert!(instance.log().contains("the warden has ended"));

    let config = instance.home.join("config.toml");
    let usual = fs::read_to_string(&config).unwrap();
    fs::write(&config, format!("{usual}\n[jail]\ncontainer_count = 9")).unwrap();
    instance.hotcell(&["up"]).refuses(&["other ids", "hotcell down"]);
    fs::write(&config, usual).unwrap();
    INTERNET.up(&instance);
    assert_eq!(instance.exec(&sandbox, &[], "cat /dev/shm/a").run().ok().out(), "kept\n");
    assert_eq!(changes(&instance.api().finished(&task)), ["added made"]);
}
