//! Hosts that die or are cut off, and NATS and S3 that go away.

use std::process::{Child, Command};

use hotcell_e2e::fleet::{
    CONTAINER, Fleet, SHORT_TIMEOUT, churn, container, host, script, started,
};
use hotcell_e2e::{Directory, Run, Running, eventually, text};
use serde_json::{Value, json};

use crate::only;

/// It ends well on SIGUSR1.
fn waiting() -> Value {
    script("trap 'echo done > file; exit 0' USR1; echo ready; while :; do sleep 0.1; done")
}

/// A network namespace, joined to the tests' own at 10.99.0.1.
struct Island(Child);

impl Island {
    fn new() -> Self {
        let island =
            Self(Command::new("unshare").args(["--net", "sleep", "3600"]).spawn().unwrap());
        let namespace = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
        let pid = island.0.id().to_string();
        eventually("it has its namespace", || (namespace(&pid) != namespace("self")).then_some(()));
        let bridge = "ip link add main type veth peer island netns $0; ip address add 10.99.0.1/24 dev main; ip link set main up";
        Command::new("sh").args(["-ec", bridge, &pid]).run().ok();
        island
            .sh("ip address add 10.99.0.2/24 dev island; ip link set island up; ip link set lo up");
        island
    }

    fn around(&self, inner: &Command) -> Command {
        let mut outer = Command::new("nsenter");
        outer
            .arg(format!("--net=/proc/{}/ns/net", self.0.id()))
            .arg(inner.get_program())
            .args(inner.get_args());
        outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        outer
    }

    fn sh(&self, script: &str) {
        self.around(Command::new("sh").args(["-ec", script])).run().ok();
    }
}

impl Drop for Island {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn no_task_is_lost_or_recorded_twice_when_a_host_and_a_nats_server_are_killed() {
    churn(&mut Fleet::start("churn", 3, &format!("{SHORT_TIMEOUT}[host]\nsandboxes = 3")), 80);
}

#[test]
fn a_host_that_is_cut_off_loses_its_work_and_cannot_overwrite_it() {
    let (island, mut fleet) = (Island::new(), Fleet::new("island", 3));
    fleet.address = "10.99.0.1".into();
    (0..2).for_each(|_| fleet.add(SHORT_TIMEOUT));
    let cut = host("island-2", SHORT_TIMEOUT);
    island.around(&fleet.up(&cut)).run().ok();
    fleet.hosts.push(cut);
    let [front, other, cut] = &fleet.hosts[..] else { unreachable!() };
    only(&fleet, 2);

    let (api, repository) = (front.api(), Directory::empty());
    let mut online = waiting();
    online["sandbox"]["network"] = json!({ "allow": ["packages.example"] });
    let mut repeatable = online.clone();
    repeatable["retries"] = 1.into();
    let [offline, online, repeatable] =
        [waiting(), online, repeatable].map(|it| text(&api.post("tasks", it).ok()["task"]));
    let [sandbox, awaited, brief] = [(); 3].map(|()| front.sandbox(&repository, &CONTAINER));
    let command = api.start(&format!("sandboxes/{sandbox}"), "sleep 600");
    front.exec(&awaited, &[], "echo kept > ~/c").run().ok();
    let mut attached =
        Running::until_ready(&mut front.script(&repository, &CONTAINER, "echo ready; sleep 600"));
    for id in [&offline, &online, &repeatable] {
        api.events(&format!("tasks/{id}/events")).until("ready\n");
    }
    other.hotcell(&["host", "drain", "--undo"]).ok();
    cut.hotcell(&["host", "drain"]).ok();
    front.hotcell(&["sandbox", "extend", &brief, "5s"]).ok();
    island.sh("nft add table inet cut; for hook in input output; do nft add chain inet cut $hook \"{ type filter hook $hook priority 0; policy drop; }\"; done");

    let lost = api.finished(&online);
    assert_eq!(
        (&lost["error"]["code"], &lost["exit_code"]),
        (&json!("host_lost"), &json!(125)),
        "{lost}"
    );
    assert!(text(&lost["error"]["message"]).contains("--retries"));
    assert_eq!(attached.line(), "ready");
    attached.signal(rustix::process::Signal::INT);
    attached.finish().exits(130).says("attempt 2");
    // A sandbox waits for its host, until its lifetime ends or its owner gives it up.
    api.get(&format!("sandboxes/{awaited}/files?path=.")).problem(503, "unavailable", "is lost");
    eventually("the brief one has ended", || {
        (other.api().get(&format!("sandboxes/{brief}")).ok()["state"] == "ended").then_some(())
    });
    let record = api.post(&format!("sandboxes/{sandbox}/stop"), json!({})).ok();
    assert_eq!(record["error"]["code"], "host_lost");
    assert_eq!(api.get(&command).ok()["error"]["code"], "host_lost");
    assert!(front.hotcell(&["host", "list"]).ok().out().contains(" lost "));

    // The first attempt ends well where nobody hears of it, and the second is killed.
    cut.api().post(&format!("tasks/{offline}/signal"), json!({ "signal": "SIGUSR1" })).ok();
    eventually("its result waits", || cut.log().contains("a result waits on disk").then_some(()));
    cut.api().post("tasks", waiting()).problem(503, "unavailable", "NATS");
    for id in [&offline, &repeatable] {
        assert_eq!(
            (fleet.index_of(&started(&api, id)), &started(&api, id)["attempt"]),
            (1, &json!(2))
        );
        api.post(&format!("tasks/{id}/signal"), json!({ "signal": "SIGKILL" })).ok();
        assert_eq!(api.finished(id)["exit_code"], 137);
    }
    let told = api.get("tasks").ok();
    island.sh("nft delete table inet cut");
    eventually("it has given up all its work", || {
        let status = cut.status();
        (status["active_tasks"] == 0 && status["active_sandboxes"] == 1).then_some(())
    });
    assert_eq!(front.exec(&awaited, &[], "cat ~/c").run().ok().out(), "kept\n");
    assert!(cut.log().contains("a result is dropped"));
    for host in &fleet.hosts {
        assert_eq!(host.api().get("tasks").ok(), told);
        assert_eq!(host.api().get(&format!("sandboxes/{sandbox}")).ok(), record);
    }
    only(&fleet, 2);
    front.sh(&repository, &CONTAINER, "true").ok().says(&fleet.name_of(2));
}

#[test]
fn while_s3_or_nats_is_away_new_work_is_refused_and_results_wait_on_disk() {
    let mut fleet = Fleet::new("outage", 1);
    // An address of its own, so that only this fleet loses S3.
    fleet.address = "127.0.0.9".into();
    (0..2).for_each(|_| fleet.add(SHORT_TIMEOUT));
    only(&fleet, 1);
    let [front, runner] = [0, 1].map(|index| fleet.hosts[index].api());
    let ids = [(); 2].map(|()| text(&front.post("tasks", waiting()).ok()["task"]));
    ids.iter().for_each(|id| drop(front.events(&format!("tasks/{id}/events")).until("ready\n")));
    let sandbox = text(&front.post("sandboxes", json!({ "sandbox": container() })).ok()["sandbox"]);
    let nft = |command: &str| Command::new("nft").arg(command).run().ok();
    let away = |fleet: &Fleet, service: &str, index: usize| {
        runner.post(&format!("tasks/{}/signal", ids[index]), json!({ "signal": "SIGUSR1" })).ok();
        front.post("tasks", waiting()).problem(503, "unavailable", service);
        runner.post("sandboxes", json!({ "sandbox": container() })).problem(
            503,
            "unavailable",
            service,
        );
        eventually("it is not ready", || (runner.get("ready").status == 503).then_some(()));
        eventually("the result waits", || {
            (fleet.hosts[1].log().matches("waits on disk").count() > index).then_some(())
        });
        assert_eq!(front.get(&format!("tasks/{}", ids[index])).ok()["state"], "running");
        fleet.hosts[0].exec(&sandbox, &[], "true").run().ok();
    };
    let arrives = |index: usize| {
        let task = eventually("the result arrives", || {
            Some(front.get(&format!("tasks/{}", ids[index])).json())
                .filter(|it| it["state"] == "finished")
        });
        assert_eq!(
            (&task["exit_code"], &task["attempt"], &task["changes"][0]["path"]),
            (&json!(0), &json!(1), &json!("file"))
        );
    };

    nft(
        "table ip outage { chain out { type filter hook output priority 0; ip daddr 127.0.0.9 tcp dport 8333 reject with tcp reset; }; }",
    );
    away(&fleet, "S3", 0);
    fleet.hosts[1].kill_daemon();
    nft("delete table ip outage");
    fleet.up(&fleet.hosts[1]).run().ok();
    arrives(0);

    let keyed = fleet.hosts[0].tenant("default", "read");
    fleet.nats.kill(0);
    away(&fleet, "NATS", 1);
    // This host cannot know whether the key has been revoked.
    keyed.get("tasks").problem(503, "unavailable", "NATS");
    fleet.nats.revive();
    arrives(1);
    eventually("keys are known again", || (keyed.get("tasks").status == 200).then_some(()));
    assert_eq!(front.get(&format!("sandboxes/{sandbox}")).ok()["state"], "running");
}

#[test]
fn a_cancelled_task_does_not_start_again_and_a_new_host_knows_who_is_lost() {
    let mut fleet = Fleet::new("cancelled", 1);
    fleet.address = "127.0.0.10".into();
    (0..2).for_each(|_| fleet.add(SHORT_TIMEOUT));
    only(&fleet, 1);
    let (front, nft) =
        (fleet.hosts[0].api(), |command: &str| Command::new("nft").arg(command).run().ok());
    let id = text(&front.post("tasks", waiting()).ok()["task"]);
    front.events(&format!("tasks/{id}/events")).until("ready\n");
    // Its result cannot leave its host.
    nft(
        "table ip cancelled { chain out { type filter hook output priority 0; ip daddr 127.0.0.10 tcp dport 8333 reject with tcp reset; }; }",
    );
    front.post(&format!("tasks/{id}/cancel"), json!({})).ok();
    fleet.hosts[1].kill_daemon();
    nft("delete table ip cancelled");
    let task = front.finished(&id);
    assert_eq!((&task["outcome"], &task["attempt"]), (&json!("cancelled"), &json!(1)));

    fleet.add(SHORT_TIMEOUT);
    assert!(fleet.hosts[2].hotcell(&["host", "list"]).ok().out().contains(" lost "));
}
