//! The unit in `packaging/`, under a real service manager that the test starts.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use hotcell_e2e::{Directory, Instance, Run, Running, eventually, signal};
use rustix::process::Signal;

const UNIT: &str = include_str!("../../../packaging/hotcell.service");

struct Manager {
    process: Child,
    directory: Directory,
}

impl Manager {
    fn start(unit: &str) -> Self {
        let directory =
            Directory::with(&[("units/hotcell.service", unit), ("units/default.target", "[Unit]")]);
        // It takes this to mean that cgroups are set up. A host that booted with systemd has it.
        fs::create_dir_all("/run/systemd/system").unwrap();
        let mut systemd = Command::new("/lib/systemd/systemd");
        systemd
            .arg("--user")
            .env("XDG_RUNTIME_DIR", directory.path())
            .env("SYSTEMD_UNIT_PATH", directory.at("units:"));
        let manager = Self { process: systemd.spawn().unwrap(), directory };
        eventually("systemd listens", || {
            manager.directory.path().join("systemd/private").exists().then_some(())
        });
        manager
    }

    #[track_caller]
    fn tell(&self, verb: &str) {
        Command::new("systemctl")
            .args(["--user", verb, "hotcell"])
            .env("XDG_RUNTIME_DIR", self.directory.path())
            .run()
            .ok();
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        signal(self.process.id() as i32, Signal::TERM);
        self.process.wait().unwrap();
    }
}

#[test]
fn guests_survive_a_restart_and_a_crash_and_a_stop_drains() {
    let instance = Instance::new("systemd", &Instance::small_config(0, ""));
    let binary = instance.home.with_file_name("bin/hotcell");
    let start = format!(
        "Environment=HOTCELL_HOME={}\nExecStart={}",
        instance.home.display(),
        binary.display()
    );
    let manager = Manager::start(&UNIT.replace("ExecStart=/usr/local/bin/hotcell", &start));
    manager.tell("start");
    eventually("it serves", || (instance.hotcell(&["status"]).status == 0).then_some(()));
    let sandbox = instance.sandbox(&Directory::empty(), &[]);
    let mut client = Running::until_ready(
        instance.exec(&sandbox, &["-i"], "echo ready; tee seen").stdin(Stdio::piped()),
    );
    let vms = instance.vms();

    for way in ["restart", "crash"] {
        let before = instance.daemon_pid();
        if way == "restart" {
            // As an upgrade of the .deb does.
            manager.tell("try-restart")
        } else {
            signal(before, Signal::KILL)
        }
        writeln!(client.child.stdin.as_mut().unwrap(), "{way}").unwrap();
        assert_eq!(client.line(), way);
        assert!(instance.daemon_pid() != before && instance.vms() == vms);
    }
    drop(client.child.stdin.take());
    client.finish().ok();
    manager.tell("stop");
    assert!(!vms[0].is_running());
    instance.hotcell(&["up"]).ok();
    assert!(instance.hotcell(&["diff", &sandbox]).ok().out().ends_with("+restart\n+crash\n"));
}
