//! The daemon dies or is replaced, and the work goes on.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Stdio;
use std::time::Duration;

use hotcell_e2e::{
    Directory, Instance, Run, Running, Stopped, changes, digest, eventually, noise, signal, text,
};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, tee};
use rustix::process::Signal;
use serde_json::{Value, json};

/// The log of a daemon, through a pipe that holds one line. While a line is left there, the daemon
/// stands still when it comes to write its next.
struct Turnstile(File);

impl Turnstile {
    fn serve(instance: &Instance) -> (Self, std::process::Child) {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::DIRECT).unwrap();
        fcntl_setpipe_size(&writer, 4096).unwrap();
        let (mut log, daemon) =
            (Self(reader.into()), instance.command(&["serve"]).stderr(writer).spawn().unwrap());
        while log.peek()["message"] != "serving" {
            log.pass();
        }
        (log, daemon)
    }

    fn peek(&self) -> Value {
        let (mut copy, writer) = std::io::pipe().unwrap();
        tee(&self.0, writer, 4096, SpliceFlags::empty()).unwrap();
        let mut line = [0; 4096];
        let length = copy.read(&mut line).unwrap();
        serde_json::from_slice(&line[..length]).unwrap()
    }

    fn pass(&mut self) {
        assert!(self.0.read(&mut [0; 4096]).unwrap() > 0);
    }

    /// Waits until the daemon cannot write.
    fn await_standstill(pid: u32) {
        let is_stuck = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("wchan"))
                .is_ok_and(|wait| wait.contains("pipe_write"))
        };
        eventually("the daemon stands still", || {
            fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().any(is_stuck).then_some(())
        });
    }
}

#[test]
fn a_task_survives_a_daemon_that_dies_between_one_vm_and_the_next() {
    let instance = Instance::start_small("between", 1, "[log]\nlevel = 'debug'");
    let (repository, first) = (Directory::empty(), instance.vms().remove(0));
    let _stopped = Stopped::new(first.pid);
    let client = Running::start(&mut instance.script(&repository, &[], "echo ran"));
    eventually("the task has its VM", || instance.log().contains("\"claimed\"").then_some(()));
    signal(first.pid, Signal::KILL);
    eventually("that VM is given up", || (!first.jail.exists()).then_some(()));
    instance.kill_daemon();
    instance.hotcell(&["up"]).ok();
    assert_eq!(client.finish().ok().out(), "ran\n");

    // For another size of disk, the VM is needed before the claim.
    instance.await_quiet();
    let (second, ready) = (instance.vms().remove(0), instance.log().matches("drive_ready").count());
    let _stopped = Stopped::new(second.pid);
    let client = Running::start(&mut instance.script(&repository, &["--disk", "1GiB"], "echo ran"));
    eventually("the task wants its VM", || {
        (instance.log().matches("drive_ready").count() > ready).then_some(())
    });
    std::thread::sleep(Duration::from_millis(500));
    signal(second.pid, Signal::KILL);
    assert_eq!(client.finish().ok().out(), "ran\n");
}

#[test]
fn a_task_runs_exactly_once_whichever_step_the_daemon_is_killed_at() {
    let instance = Instance::start_small("steps", 0, "[log]\nlevel = 'debug'");
    let repository = Directory::with(&[("base", "text")]);
    let script = "cat /proc/sys/kernel/random/uuid | tee -a run /artifacts/run; rm base; exit 3";
    let options = ["--json", "--verify-diff"];
    instance.sh(&repository, &options, script).exits(3);
    let lines = instance
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect::<Vec<Value>>();
    let steps: Vec<_> = lines
        .iter()
        .filter(|line| line["message"] == "task step")
        .map(|line| text(&line["step"]))
        .collect();
    assert!(steps.len() >= 11, "{steps:?}");

    // It stops at the line after the one named: first before it has recorded the task, and last
    // when the result is durable but not reported.
    let mut results = Vec::new();
    for step in [None].into_iter().chain(steps.iter().map(Some)) {
        instance.hotcell(&["down"]).ok();
        let (mut log, mut daemon) = Turnstile::serve(&instance);
        let client = Running::start(&mut instance.script(&repository, &options, script));
        while step.is_some_and(|step| log.peek()["step"] != step.as_str()) {
            log.pass();
        }
        Turnstile::await_standstill(daemon.id());
        daemon.kill().unwrap();
        daemon.wait().unwrap();
        instance.hotcell(&["up"]).ok();

        let result = client.finish().exits(3).json();
        let stdout = text(&result["stdout"]);
        assert_eq!(changes(&result), ["deleted base", "added run"], "{step:?}");
        assert_eq!(
            (stdout.len(), &result["diff_verified"]),
            (37, &json!(true)),
            "{step:?}: {result}"
        );
        assert_eq!(
            [&result["changes"][1]["digest"], &result["artifacts"][0]["digest"]],
            [&json!(digest(&stdout)); 2],
            "{step:?}"
        );
        results.push(result);
        eventually("every VM is gone", || instance.vms().is_empty().then_some(()));
    }
    let api = instance.api();
    assert_eq!(api.get("tasks").ok()["tasks"].as_array().unwrap().len(), results.len() + 1);
    for reported in results {
        let stored = api.finished(&text(&reported["task"]));
        assert!(
            stored.as_object().unwrap().iter().all(|(field, value)| reported[field] == *value),
            "{stored}\n{reported}"
        );
    }
}

#[test]
fn processes_output_input_and_the_queue_outlive_the_daemon() {
    let instance = Instance::start_small(
        "adopts",
        1,
        "[host]\nsandboxes = 2\n[tasks]\nstored_output = '1 MiB'",
    );
    let (repository, content) = (Directory::empty(), noise(1, 1 << 20));
    repository.write("data", &content);
    let (api, id) = (instance.tenant("default", "run"), instance.sandbox(&repository, &[]));
    let counter =
        "n=0; echo ready; while read line; do n=$((n + 1)); echo $n $line | tee -a seen; done";
    let mut clients =
        [instance.exec(&id, &["-i"], counter), instance.script(&repository, &["-i"], counter)]
            .map(|mut command| Running::until_ready(command.stdin(Stdio::piped())));
    let queued = api.submit("echo late > file");
    let cancelled = api.submit("echo never > file");

    for (round, way) in ["kill", "hand-over"].into_iter().enumerate() {
        // It is in the middle of its output, with its client far behind, when the daemon goes.
        let flood = Running::until_ready(&mut instance.exec(
            &id,
            &[],
            "echo ready; for n in 1 2 3 4 5 6; do cat data; done",
        ));
        let unwatched = api.start(&format!("sandboxes/{id}"), "sleep 2; echo meanwhile; exit 6");
        assert_eq!(api.get(&format!("tasks/{queued}")).ok()["state"], "queued");
        api.post(&format!("tasks/{cancelled}/cancel"), json!({})).ok();
        let before = instance.daemon_pid();
        match way {
            "kill" => instance.kill_daemon(),
            _ => _ = instance.hotcell(&["down", "--keep-running"]).ok(),
        }
        clients
            .iter_mut()
            .for_each(|client| writeln!(client.child.stdin.as_mut().unwrap(), "{way}").unwrap());
        std::thread::sleep(Duration::from_secs(3));
        // A guest keeps its size when the template changes, and with it the snapshot.
        fs::write(
            instance.home.join("config.toml"),
            fs::read_to_string(instance.home.join("config.toml")).unwrap().replace("256", "224"),
        )
        .unwrap();
        instance.hotcell(&["up"]).ok();
        assert_ne!(instance.daemon_pid(), before);

        assert!(flood.finish().ok().stdout == content.repeat(6));
        clients
            .iter_mut()
            .for_each(|client| assert_eq!(client.line(), format!("{} {way}", round + 1)));
        let (stdout, result) = api.events(&format!("{unwatched}/events")).finish();
        assert_eq!(
            (stdout.as_slice(), &result["exit_code"]),
            (b"meanwhile\n".as_slice(), &json!(6))
        );
    }
    assert!(
        instance
            .api()
            .get("/metrics")
            .text()
            .contains("hotcell_adoptions_total{result=\"alive\"} 2\n")
    );
    let [_, task] = clients.map(|mut client| {
        drop(client.child.stdin.take());
        client.finish().ok()
    });
    for name in [task.task(), id.clone()] {
        assert!(instance.hotcell(&["diff", &name]).ok().out().ends_with("+1 kill\n+2 hand-over\n"));
    }
    assert_eq!(changes(&api.finished(&queued)), ["added file"]);
    assert_eq!(api.finished(&cancelled)["outcome"], "cancelled");

    // A guest that dies while no daemon runs is reported, with what had reached its drive.
    instance.exec(&id, &[], "sync").run().ok();
    instance.await_quiet();
    instance.kill_daemon();
    instance.vms().iter().for_each(|vm| signal(vm.pid, Signal::KILL));
    instance.hotcell(&["up"]).ok();
    assert!(
        instance.hotcell(&["diff", &id]).ok().says("salvaged").out().ends_with("+2 hand-over\n")
    );
}

#[test]
fn output_is_exact_though_the_daemon_stalls() {
    let instance = Instance::start_small("stalls", 1, "");
    let (api, content) = (instance.api(), noise(2, 1 << 20));
    let sandbox = api.sandbox();
    api.send("PUT", &format!("{sandbox}/files?path=data"), content.clone()).ok();
    // Together they send more than the host's socket holds.
    let commands =
        [(); 3].map(|()| api.start(&sandbox, "for n in 1 2 3; do sleep 1; cat data; done"));
    for _ in 0..4 {
        let stopped = Stopped::new(instance.daemon_pid());
        std::thread::sleep(Duration::from_secs(2));
        drop(stopped);
        std::thread::sleep(Duration::from_millis(200));
    }
    for command in commands {
        let (stdout, result) = api.events(&format!("{command}/events")).finish();
        assert!(stdout == content.repeat(3), "{result}");
    }
}
