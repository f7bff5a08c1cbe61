//! What holds a container in.

use std::fs;
use std::process::Command;

use hotcell_e2e::{Directory, Instance, Run, Running, changes, eventually, text};
use serde_json::{Value, json};

use crate::{BOTH, DAEMON, INTERNET, start, under};

fn subjects(result: &Value, kind: &str) -> Vec<String> {
    let denials = result["denials"].as_array().unwrap().iter();
    denials.filter(|denial| denial["kind"] == kind).map(|denial| text(&denial["subject"])).collect()
}

#[test]
fn even_root_has_no_capability_and_cannot_reach_the_agent() {
    let script = "grep -E '^Cap(Prm|Eff|Bnd)' /proc/self/status | cut -f2 | sort -u
        python3 -c 'import ctypes; print(ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))'
        for attempt in 'mount -t tmpfs none /mnt' 'mknod /tmp/disk b 8 0' 'unshare -U true' 'ls /run/hotcell' 'cat /proc/1/mem' 'ls /proc/1/fd/0/'; do
            if $attempt > /dev/null 2>&1; then echo $attempt works; fi
        done; echo end";
    for profile in BOTH {
        let result =
            DAEMON.result(&Directory::empty(), &under(profile, &["--user", "root"]), script, 0);
        assert_eq!(result["stdout"], "0000000000000000\n1\nend\n", "{profile}");
    }
}

#[test]
fn a_container_has_namespaces_of_its_own_and_a_blocked_call_is_named() {
    let kinds = ["user", "mnt", "pid", "ipc", "uts", "net"];
    let script = format!(
        "cd /proc/self/ns; readlink {}; unshare -m true; python3 -c 'import ctypes; ctypes.CDLL(None).syscall(321)'",
        kinds.join(" ")
    );
    let result = DAEMON.result(&Directory::empty(), &under("container", &[]), &script, 0);
    let inside = text(&result["stdout"]);
    for (kind, line) in kinds.iter().zip(inside.lines().chain(["missing"])) {
        let daemons = fs::read_link(format!("/proc/{}/ns/{kind}", DAEMON.daemon_pid())).unwrap();
        assert!(line.starts_with(kind) && line != daemons.to_str().unwrap(), "{line}");
    }
    assert_eq!(subjects(&result, "syscall"), ["the system call unshare", "the system call bpf"]);
}

#[test]
fn a_container_cannot_make_the_host_handle_its_core_dumps() {
    let script = "python3 -c 'import ctypes; from resource import *
setrlimit(RLIMIT_CORE, (0, 0)); ctypes.CDLL(None).syscall(160, RLIMIT_CORE, bytes(16))
setrlimit(RLIMIT_NOFILE, (99, 99)); print(getrlimit(RLIMIT_CORE), getrlimit(RLIMIT_NOFILE))'";
    let result = DAEMON.result(&Directory::empty(), &under("container", &[]), script, 0);
    assert_eq!(result["stdout"], "(1, 1) (99, 99)\n");
}

#[test]
fn a_core_file_limit_that_root_cannot_raise_is_named_and_leaves_gvisor() {
    let (daemon, empty) =
        (Instance::new("no-core-files", &Instance::small_config(1, "")), Directory::empty());
    let limited = |command: &str| {
        let script = format!("ulimit -c 0; exec setpriv --bounding-set -sys_resource {command}");
        Command::new("sh").args(["-c", &script]).env("HOTCELL_HOME", &daemon.home).run()
    };
    let words = ["the hard limit on core files is 0", "ulimit -Hc"];
    let report = limited("hotcell doctor --profiles container").exits(1).out();
    assert!(words.iter().all(|words| report.contains(words)), "{report}");
    let without_root = limited("unshare --user hotcell doctor --profiles container").exits(1).out();
    assert!(
        without_root.contains("with sudo") && !without_root.contains(words[0]),
        "{without_root}"
    );
    limited("hotcell up --profiles container").refuses(&words);
    limited("hotcell up --profiles gvisor").ok();
    daemon.sh(&empty, &under("gvisor", &[]), "true").ok();
    daemon.sh(&empty, &under("container", &[]), "true").refuses(&words);
}

#[test]
fn each_limit_holds_and_is_named() {
    let empty = Directory::empty();
    for profile in BOTH {
        let result = DAEMON.result(
            &empty,
            &under(profile, &["--disk", "16MiB"]),
            "head -c 30M /dev/zero > big.log",
            1,
        );
        assert_eq!(subjects(&result, "limit"), ["workspace disk"], "{profile}");
        let result =
            DAEMON.result(&empty, &under(profile, &[]), "head -c 100M /dev/zero > /tmp/big", 1);
        assert_eq!(subjects(&result, "limit"), ["root disk"], "{profile}");
        let result = DAEMON.result(
            &empty,
            &under(profile, &["--timeout", "3s"]),
            "echo > made; trap '' TERM; sleep 100",
            124,
        );
        assert_eq!(changes(&result), ["added made"]);

        let forks = "import os, time\nfor n in range(500):\n  try: os.fork() or time.sleep(100)\n  except OSError: break\nprint(30 < n < 100)";
        let result =
            DAEMON.result(&empty, &under(profile, &[]), &format!("python3 -c '{forks}'"), 0);
        assert_eq!(result["stdout"], "True\n", "{profile}");
        assert_eq!(subjects(&result, "limit") == ["processes"], profile == "container");

        // The host can kill only all of gVisor.
        let status = if profile == "container" { 137 } else { 125 };
        let result = DAEMON.result(
            &empty,
            &under(profile, &[]),
            "echo | tee made /tmp/made; python3 -c 'b\"x\" * (2 << 30)'",
            status,
        );
        assert!(result.to_string().contains("raise --memory"), "{result}");
        assert!(
            DAEMON.ledger(&text(&result["task"])).iter().any(|event| event["path"] == "/tmp/made")
        );
        assert_eq!(changes(&result), ["added made"]);
    }
}

#[test]
fn the_proxy_and_the_caches_are_those_of_a_microvm() {
    let repository = Directory::with(&[("ca.pem", &INTERNET.authority())]);
    for profile in BOTH {
        let options = under(
            profile,
            &["--json", "--allow", "web.test", "--cache", "deps", "--project", profile],
        );
        let script = "curl -fsS --cacert ca.pem -o deps/page https://web.test/echo; curl -s -m 20 http://host.test/ http://11.0.0.1/; true";
        let result = DAEMON.script(&repository, &options, script).run().ok().json();
        assert_eq!(
            (&result["stderr"], &result["caches"][0]["published"]),
            (&json!(""), &json!(true)),
            "{result}"
        );
        assert_eq!(
            (subjects(&result, "connection").len(), changes(&result).len()),
            (2, 0),
            "{result}"
        );
        let later = DAEMON.result(
            &repository,
            &under(profile, &["--cache", "deps", "--project", profile]),
            "cd deps; ls page",
            0,
        );
        assert_eq!(
            (&later["stdout"], &later["caches"][0]["published"]),
            (&json!("page\n"), &json!(false))
        );
    }
}

#[test]
fn a_brokered_secret_reaches_its_host_and_not_the_guest() {
    for profile in BOTH {
        let options =
            under(profile, &["--secret", "TOKEN=env:TOKEN", "--broker", "TOKEN=api.test"]);
        let script = r#"rev /run/secrets/TOKEN; curl -fsS -H "Authorization: Bearer $TOKEN" https://api.test/echo | rev"#;
        let value = format!("the-value-for-{profile}");
        let shown = DAEMON
            .script(&Directory::empty(), &options, script)
            .env("TOKEN", &value)
            .run()
            .ok()
            .out();
        assert!(shown.contains("*** reraeB") && !shown.contains("eulav-eht"), "{shown}");
    }
}

#[test]
fn a_symlink_in_the_repository_leads_no_mount_astray() {
    let repository = Directory::with(&[("file", "")]);
    repository.sh("ln -s /etc deps");
    for profile in BOTH {
        DAEMON
            .sh(&repository, &under(profile, &["--cache", "deps/cache"]), "true")
            .refuses(&["symlink", "choose another path"]);
    }
}

#[test]
fn ignore_rules_cannot_fill_the_daemons_memory() {
    let script = "yes a | head -n 40000 > .gitignore; for level in 1 2 3; do mkdir d; ln .gitignore d; cd d; done";
    DAEMON
        .sh(&Directory::empty(), &under("container", &[]), script)
        .refuses(&["100000 patterns", "d/d/.gitignore"]);
}

#[test]
fn a_program_that_is_started_by_its_descriptor_is_in_the_ledger() {
    let result = DAEMON.result(
        &Directory::empty(),
        &under("container", &[]),
        "exec 9< /bin/echo; /dev/fd/9 hidden",
        0,
    );
    let events = DAEMON.ledger(&text(&result["task"]));
    assert!(
        events.iter().any(|event| event["argv"] == json!(["/dev/fd/9", "hidden"])),
        "{events:?}"
    );
}

#[test]
fn the_evidence_says_what_is_absent() {
    for profile in BOTH {
        let result = DAEMON.result(
            &Directory::empty(),
            &under(profile, &["--verify-diff"]),
            "echo > /tmp/note; /bin/echo > file",
            0,
        );
        let (id, page) = (text(&result["task"]), Directory::empty());
        let events = DAEMON.ledger(&id);
        let has = |field: &str, value: &str| events.iter().any(|event| event[field] == value);
        assert!(
            has("action", "absent") && has("path", "/tmp/note") && has("path", "/workspace/file"),
            "{events:?}"
        );
        let absent = result["absent_events"].as_array().unwrap();
        assert_eq!(
            (has("kind", "exec"), has("kind", "read")),
            (!absent.contains(&json!("exec")), !absent.contains(&json!("read")))
        );
        assert_eq!(result["diff_verified"], true);
        DAEMON.hotcell(&["report", &id, "-o", &page.at("page")]).ok();
        assert_eq!(page.read("page").matches("does not show which").count(), 1);
        assert!(page.read("page").contains("Nothing stands out"), "{profile}");
        DAEMON.hotcell(&["replay", &id]).ok();
    }
}

#[test]
fn a_task_outlives_its_daemon_and_down_leaves_nothing() {
    let (daemon, empty) = (start("crash"), Directory::empty());
    for profile in BOTH {
        let mut command = daemon.script(
            &empty,
            &under(profile, &["--allow", "web.test"]),
            "echo ready; until curl -fs -o page http://web.test/echo && sleep 3; do :; done; echo end",
        );
        let running = Running::until_ready(&mut command);
        daemon.kill_daemon();
        INTERNET.up(&daemon);
        assert_eq!(running.finish().ok().says("1 change").out(), "end\n");
    }
    daemon.sandbox(&empty, &under("container", &[]));
    daemon.await_quiet();
    let holders = daemon
        .files("jails")
        .into_iter()
        .filter(|file| file.ends_with("holder.pid") || file.ends_with("first.pid"));
    let pids: Vec<_> = holders.map(|file| fs::read_to_string(file).unwrap()).collect();
    let loops = || {
        let backing = fs::read_dir("/sys/block").unwrap().flat_map(|device| {
            fs::read_to_string(device.unwrap().path().join("loop/backing_file"))
        });
        backing.filter(|file| file.contains(daemon.home.to_str().unwrap())).count()
    };
    assert!(pids.len() == 5 && loops() > 0, "{pids:?}");
    daemon.kill_daemon();
    daemon.hotcell(&["down"]).ok();
    assert!(
        pids.iter()
            .all(|pid| fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty())
    );
    eventually("the loop devices are free", || (loops() == 0).then_some(()));
}
