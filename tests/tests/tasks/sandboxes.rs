//! The terminals, diffs and failures of a sandbox in a microVM.

use std::fs::File;
use std::io::{Read, Write};

use hotcell_e2e::{Directory, Run, Running, changes, eventually};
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
fn diffs_compare_any_two_moments_and_reset_goes_back() {
    let repository = Directory::committed(&[
        ("kept", "1\n"),
        ("edited", "1\n"),
        ("dir/gone", "1\n"),
        (".gitignore", "out\n"),
    ]);
    let id = daemon().sandbox(&repository, &[]);
    let sh = |script| daemon().exec(&id, &[], script).run().ok().out();
    sh("echo 2 > edited; echo 1 > brief; mkdir out; touch out/built /tmp/outside");
    let first = sandbox(&["diff", &id]);
    assert_eq!(changes(&first), ["added brief", "modified edited"]);
    assert_eq!(first["ignored"][0]["path"], "out");
    sh("rm -r brief dir; echo 3 > edited");
    assert_eq!(
        changes(&sandbox(&["diff", &id, "--since", "1"])),
        ["deleted brief", "deleted dir/gone", "modified edited"]
    );
    assert_eq!(
        changes(&sandbox(&["diff", &format!("{id}@2")])),
        ["deleted dir/gone", "modified edited"]
    );
    daemon().hotcell(&["sandbox", "diff", &id, "--since", "9"]).refuses(&["no diff 9"]);

    let (judged, scratch) = (repository.copy(), Directory::empty());
    for (name, options) in [(format!("{id}@1"), &[][..]), (format!("{id}@2"), &["--since", "1"])] {
        scratch.write(
            "patch",
            daemon().hotcell(&[&["sandbox", "diff", &name], options].concat()).ok().stdout,
        );
        judged.git(&["apply", &scratch.at("patch")]);
    }
    let applied = repository.copy();
    daemon().hotcell(&["apply", &id, &applied.at("")]).ok();
    assert_eq!((applied.snapshot(), applied.read("edited")), (judged.snapshot(), "3\n".into()));

    let busy =
        Running::until_ready(&mut daemon().exec(&id, &[], "exec 3> held; echo ready; sleep 3000"));
    sandbox(&["reset", &id]);
    busy.finish().exits(137);
    assert_eq!(
        sh("ls -A . dir /tmp/outside | xargs; cat edited"),
        "/tmp/outside .: .gitignore dir edited kept dir: gone\n1\n"
    );
    let after = sandbox(&["diff", &id]);
    assert_eq!(after["result"], after["base"]);
    sh("echo again > new");
    assert_eq!(changes(&sandbox(&["diff", &id])), ["added new"]);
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
fn a_sandbox_whose_guest_dies_comes_back_with_what_it_had_synced() {
    let id = daemon().sandbox(&Directory::empty(), &[]);
    daemon()
        .exec(
            &id,
            &["--user", "root"],
            "echo saved | tee file > /etc/kept; sync; echo b > /proc/sysrq-trigger; sleep 3000",
        )
        .run()
        .exits(125);
    let diff = sandbox(&["diff", &id]);
    assert_eq!((changes(&diff), &diff["salvaged"]), (vec!["added file".to_owned()], &json!(true)));
    assert_eq!(sandbox(&["show", &id])["error"]["code"], "guest_failed");
    let back = daemon().exec(&id, &[], "cat file /etc/kept").run().ok().says("started cold");
    assert_eq!(back.out(), "saved\nsaved\n");
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn a_file_that_root_replaces_keeps_its_owner_and_mode() {
    let source = Directory::with(&[("new", "new")]);
    let id = daemon().sandbox(&Directory::empty(), &[]);
    daemon().exec(&id, &[], "echo old > file; chmod 755 file").run().ok();
    daemon()
        .hotcell(&["sandbox", "cp", "--user", "root", &source.at("new"), &format!("{id}:file")])
        .ok();
    assert_eq!(
        daemon().exec(&id, &[], "stat -c '%U %a' file; cat file").run().ok().out(),
        "user 755\nnew"
    );
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}
