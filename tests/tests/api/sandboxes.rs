//! A sandbox's commands, diffs and life.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use hotcell_e2e::{Answer, Directory, Run, Running, eventually, noise, output, text};
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};
use serde_json::{Value, json};

use crate::daemon;

#[track_caller]
fn sandbox(arguments: &[&str]) -> Value {
    daemon().hotcell(&[&["sandbox", "--json"], arguments].concat()).ok().json()
}

#[test]
fn commands_run_side_by_side_and_share_the_guest() {
    let id = daemon()
        .sandbox(&Directory::with(&[("base", "text")]), &["-e", "A=sandbox", "-e", "B=sandbox"]);
    let exec = |options: &[&str], script| daemon().exec(&id, options, script);
    assert_eq!(
        exec(&["-e", "B=command"], "mkfifo /tmp/pipe; echo $A $B $(cat base); exit 3")
            .run()
            .exits(3)
            .out(),
        "sandbox command text\n"
    );
    daemon().hotcell(&["sandbox", "exec", &id, "--", "nothing"]).exits(127);
    exec(&["--user", "nobody-at-all"], "true").run().refuses(&["nobody-at-all"]);
    exec(&["--timeout", "1s"], "sleep 3000").run().exits(124).says("timed out");

    // Neither can end without the other.
    let reader = exec(&["--background"], "cat /tmp/pipe; echo aside >&2; exit 5").run().ok().out();
    assert_eq!(sandbox(&["ps", &id])[0]["command"], reader.trim());
    let mut writer = Running::start(exec(&["-i"], "cat > /tmp/pipe").stdin(Stdio::piped()));
    writer.child.stdin.take().unwrap().write_all(b"through").unwrap();
    writer.finish().ok();
    let attached = daemon()
        .hotcell(&["sandbox", "attach", &id, reader.trim(), "--stdout-offset", "2"])
        .exits(5);
    assert_eq!((attached.out(), attached.err()), ("rough".into(), "aside\n".into()));
    assert_eq!(sandbox(&["logs", &id, reader.trim()])["stdout"], "through");

    // What a command leaves behind lives on.
    exec(&[], "sleep 3000 > /dev/null 2>&1 & echo $! > /tmp/pid").run().ok();
    exec(&[], "kill $(cat /tmp/pid)").run().ok();

    let trapping = Running::until_ready(&mut exec(
        &[],
        "trap 'exit 9' INT; echo ready; while :; do sleep 1; done",
    ));
    trapping.signal(Signal::INT);
    trapping.finish().exits(9);
    let doomed = exec(&["-d"], "sleep 3000").run().ok().out();
    daemon()
        .hotcell(&["sandbox", "kill", &id, doomed.trim(), "--signal", "WHAT"])
        .refuses(&["such as SIGTERM"]);
    daemon().hotcell(&["sandbox", "kill", &id, doomed.trim(), "--signal", "usr1"]).ok();
    daemon().hotcell(&["sandbox", "attach", &id, doomed.trim()]).exits(138);

    let busy = Running::until_ready(&mut exec(&[], "echo ready; sleep 3000"));
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
    busy.finish().refuses(&["removed"]);
    exec(&[], "true").run().refuses(&["no sandbox"]);
    assert!(daemon().files("data").iter().all(|path| !path.to_string_lossy().contains(&id)));
}

#[test]
fn output_is_taken_up_again_at_its_offset_and_input_is_not_doubled() {
    let (api, content) = (daemon().api(), noise(1, 1 << 20));
    let id = api.sandbox();
    api.send("PUT", &format!("{id}/files?path=data"), content.clone()).ok();
    // Past the megabyte that this daemon stores.
    let command = api.start(&id, "cat data data data");
    let (mut received, mut connections) = (Vec::new(), 0);
    while received.len() < 3 << 20 {
        connections += 1;
        for event in api
            .events(&format!("{command}/events?stdout_offset={}", received.len()))
            .skip(1)
            .take(3)
        {
            assert!(
                event["event"] != "stdout" || event["offset"] == received.len(),
                "{}",
                event["offset"]
            );
            received.extend(output(&event));
        }
    }
    assert!(connections > 4 && received == content.repeat(3));

    let command = api.start(&id, "cat");
    for (query, bytes) in
        [("offset=0", "abc"), ("offset=0", "abc"), ("offset=2", "cde"), ("offset=5&end=true", "f")]
    {
        api.send("POST", &format!("{command}/stdin?{query}"), bytes).ok();
    }
    assert_eq!(api.events(&format!("{command}/events")).finish().0, b"abcdef");
    api.send("DELETE", &id, "").ok();
}

#[test]
fn a_sandbox_that_expires_keeps_its_last_diff() {
    let id = daemon().sandbox(
        &Directory::empty(),
        &["--label", "life=short", "--label", "other=x", "--lifetime", "10m"],
    );
    let listed = |options: &[&str]| {
        sandbox(&[&["list"], options].concat())
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["sandbox"] == id.as_str())
    };
    assert!(
        listed(&["--label", "life=short", "--label", "other"])
            && !listed(&["--label", "life=long"])
    );
    assert_eq!(
        sandbox(&["label", &id, "life=long", "--remove", "other"])["labels"],
        json!({ "life": "long" })
    );
    let before = text(&sandbox(&["show", &id])["expires_at"]);
    assert!(text(&sandbox(&["extend", &id, "2h"])["expires_at"]) > before);
    daemon().hotcell(&["sandbox", "extend", &id, "3d"]).refuses(&["sandboxes.max_lifetime"]);

    let busy = Running::until_ready(&mut daemon().exec(
        &id,
        &[],
        "echo last > file; echo ready; sleep 3000",
    ));
    sandbox(&["extend", &id, "1s"]);
    busy.finish().exits(137).says("the sandbox has ended");
    assert!(daemon().hotcell(&["sandbox", "diff", &id]).ok().out().ends_with("+last\n"));
    assert_eq!(sandbox(&["show", &id])["end_reason"], "expired");
    assert!(!listed(&[]) && listed(&["--all"]));
    daemon().exec(&id, &[], "true").run().refuses(&["has ended"]);
    assert_eq!(daemon().hotcell(&["run", "--from", &id, "--", "cat", "file"]).ok().out(), "last\n");
}

#[test]
fn a_shell_gets_the_users_terminal_and_gives_it_back() {
    let id = daemon().sandbox(&Directory::empty(), &[]);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(openpt(flags).unwrap());
    unlockpt(&master).unwrap();
    let peer = File::from(ioctl_tiocgptpeer(&master, flags).unwrap());
    let resize = |ws_row, ws_col| {
        tcsetwinsize(&master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap()
    };
    let is_cooked = || tcgetattr(&master).unwrap().local_modes.contains(LocalModes::ICANON);
    resize(31, 101);
    let mut shell = daemon()
        .command(&["sandbox", "shell", &id])
        .stdin(peer.try_clone().unwrap())
        .stdout(peer)
        .spawn()
        .unwrap();
    let converse = |keys: &str, expected: &str| {
        (&master).write_all(keys.as_bytes()).unwrap();
        let mut screen = Vec::new();
        while !screen.ends_with(expected.as_bytes()) {
            screen.push(0);
            let end = screen.len() - 1;
            (&master).read_exact(&mut screen[end..]).unwrap();
        }
    };
    converse("", "$ ");
    assert!(!is_cooked());
    converse("stty size\r", "31 101");
    converse(
        "sh -c 'trap \"stty size\" WINCH; echo $((6 * 7))s; while :; do sleep 0.2; done'\r",
        "42s",
    );
    resize(40, 120);
    hotcell_e2e::signal(shell.id() as i32, Signal::WINCH);
    converse("", "40 120");
    // Ctrl-C reaches the guest's foreground job, and nothing else.
    converse("\x03", "$ ");
    converse("exit 7\r", "exit");
    assert_eq!(shell.wait().unwrap().code(), Some(7));
    assert!(is_cooked());
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn a_diff_is_of_one_instant() {
    let api = daemon().api();
    let id = api.sandbox();
    // Between its first file and its last, the walk has the large one to send.
    let script = "head -c 3000000 /dev/urandom > m; : > a; : > z; echo ready; while :; do printf x >> a; printf x >> z; done";
    api.events(&format!("{}/events", api.start(&id, script))).until("ready\n");
    let mut before = 0;
    for _ in 0..3 {
        eventually("the writer goes on", || {
            (api.get(&format!("{id}/files/stat?path=z")).ok()["size"].as_u64()? > before)
                .then_some(())
        });
        let diff = api.post(&format!("{id}/diffs"), json!({})).ok();
        let [first, last] = [0, 2].map(|index| diff["changes"][index]["size"].as_u64().unwrap());
        assert!(first == last || first == last + 1, "{diff}");
        before = first;
    }
    api.send("DELETE", &id, "").ok();
}

#[test]
fn every_route_of_a_port_refuses_port_0() {
    let api = daemon().api();
    let sandbox = api.sandbox();
    let port = format!("{sandbox}/ports/0");
    let tunnel = api.request("POST", &format!("{port}/connect")).header("upgrade", "tcp");
    for answer in
        [api.send("PUT", &port, "{}"), api.send("DELETE", &port, ""), Answer::to(tunnel).unwrap()]
    {
        answer.problem(400, "invalid_request", "from 1 to 65535");
    }
    assert_eq!(api.send("DELETE", &sandbox, "").status, 204);
}
