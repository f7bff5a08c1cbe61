//! Records that a host cannot read, as when another version wrote them.

use std::process::Command;

use hotcell_e2e::fleet::{Fleet, SHORT_TIMEOUT, script, started};
use hotcell_e2e::{Run, eventually, text};

use crate::only;

#[test]
fn they_keep_no_other_task_from_a_new_host() {
    let mut fleet = Fleet::new("unreadable", 1);
    fleet.add(&format!("{SHORT_TIMEOUT}[host]\nsandboxes = 6"));
    fleet.add(SHORT_TIMEOUT);
    let [lost, survivor] = &fleet.hosts[..] else { unreachable!() };
    only(&fleet, 0);
    let submit = || text(&lost.api().post("tasks", script("sleep 600")).ok()["task"]);
    let running = [(); 6].map(|()| submit());
    running.iter().for_each(|task| _ = started(&survivor.api(), task));
    let queued = [(); 2].map(|()| submit());
    survivor.api().get(&format!("tasks/{}", queued[1])).ok();

    survivor.hotcell(&["down"]).ok();
    let spoil = r#"import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as index:
    for task in sys.argv[2:]:
        assert index.execute("update tasks set job = '[]' where id = ?", [task]).rowcount == 1"#;
    let mut python = Command::new("python3");
    python.args(["-c", spoil]).arg(survivor.home.join("data/records.db"));
    python.args(&running[..4]).arg(&queued[0]).run().ok();
    lost.kill_daemon();
    fleet.up(survivor).run().ok();
    survivor.hotcell(&["host", "drain", "--undo"]).ok();

    let name = fleet.name_of(1);
    for task in running[4..].iter().chain(&queued[1..]) {
        eventually("the survivor runs it", || {
            let task = survivor.api().get(&format!("tasks/{task}")).ok();
            (task["host"] == name && task["start"].is_string()).then_some(())
        });
    }
}
