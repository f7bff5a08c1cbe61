//! What the CLI does on the user's machine with a guest's output, files and changes. None of it
//! depends on the profile, so the quickest one serves.

use std::process::{Command, Stdio};

use hotcell_e2e::{Directory, Run, text};

use crate::{BOTH, DAEMON, INTERNET, under};

const TRUSTED: &str = "--trust internal --profile container";

/// What a terminal gets from a shell command.
fn on_terminal(directory: &Directory, command: &str) -> String {
    let mut script = Command::new("script");
    script.args(["-qec", command, "/dev/null"]).current_dir(directory.path());
    // At the end of its input, `script` would type Ctrl-D.
    let (input, _open) = std::io::pipe().unwrap();
    script.env("HOTCELL_HOME", &DAEMON.home).stdin(Stdio::from(input)).run().ok().out()
}

#[test]
fn a_guest_only_draws_on_a_terminal_and_a_pipe_gets_every_byte() {
    let bytes = "\x1b[31mred\x1b]52;c;aGk=\x07\x1b[21tend\n";
    let (repository, script) =
        (Directory::with(&[("file", bytes)]), "cat file; cat file >&2; cat file > copy");
    let piped = DAEMON.sh(&repository, &under("container", &[]), script).ok().says(bytes);
    assert_eq!(piped.out(), bytes);
    let (task, id) = (piped.task(), DAEMON.sandbox(&repository, &under("container", &[])));
    let command = text(&DAEMON.exec(&id, &["--json"], script).run().ok().json()["command"]);
    for arguments in [
        format!("run {TRUSTED} -- sh -c '{script}'"),
        format!("run {TRUSTED} -t -- cat file"),
        format!("run {TRUSTED} --patch /dev/tty -- sh -c 'cat file >> copy; echo x >> copy'"),
        format!("logs {task}"),
        format!("diff --patch {task}"),
        format!("sandbox exec {id} -- cat file"),
        format!("sandbox attach {id} {command}"),
        format!("sandbox logs {id} {command}"),
        format!("sandbox cp {id}:file -"),
        format!("sandbox cp {id}:file /dev/tty"),
    ] {
        let shown = on_terminal(&repository, &format!("hotcell {arguments}"));
        let expected = if arguments.contains("--patch") { "red\\x1b]52" } else { "\x1b[31mredend" };
        assert!(shown.contains(expected), "{arguments}: {shown:?}");
        assert!(!shown.contains("\x1b]") && !shown.contains("\x1b[21t"), "{arguments}: {shown:?}");
    }
    DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn the_changes_of_a_subdirectory_apply_from_there_and_from_the_top() {
    let (repository, scratch) =
        (Directory::with(&[("a/b/text", "1\n"), ("a/b/binary", "\0")]), Directory::empty());
    repository.git(&["init", "--quiet", "--object-format=sha256"]);
    repository.git(&["add", "."]);
    let (inner, patch, script) =
        (repository.at("a/b"), scratch.at("patch"), "echo 2 | tee -a text >> binary");
    let options = under("container", &["--repo", &inner, "--patch", &patch]);
    let task =
        DAEMON.hotcell(&[&["run"], &options[..], &["--", "sh", "-c", script]].concat()).ok().task();
    let assert_applied = || {
        assert_eq!(
            [repository.read("a/b/text"), repository.read("a/b/binary")],
            ["1\n2\n", "\u{0}2\n"]
        );
        repository.git(&["checkout", "--quiet", "--", "."]);
    };
    for place in [repository.at(""), inner.clone()] {
        repository.git(&["-C", &place, "apply", &patch]);
        assert_applied();
        DAEMON.hotcell(&["apply", &task, &place]).ok();
        assert_applied();
    }
    let create = [&["sandbox", "create"], &under("container", &["--from", &task])[..]].concat();
    let id = DAEMON.hotcell(&create).ok().out().trim().to_owned();
    DAEMON.exec(&id, &[], "echo > new").run().ok();
    assert!(DAEMON.hotcell(&["diff", &id]).ok().out().starts_with("diff --git a/a/b/new "));
    assert_eq!(DAEMON.hotcell(&["diff", &task]).ok().out(), scratch.read("patch"));
    DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn git_lfs_files_are_clean_in_the_guest_and_only_apply_carries_them() {
    let repository =
        Directory::with(&[(".gitattributes", "*.bin filter=lfs\n"), ("a.bin", "one\n")]);
    for step in
        [&["init"][..], &["lfs", "install", "--local"], &["add", "."], &["commit", "-m", "a"]]
    {
        repository.git(step);
    }
    let scratch = Directory::empty();
    let script = "git status -s; echo lost > a.bin; git -c user.name=a -c user.email=a stash -q; echo two >> a.bin";
    let run = DAEMON.sh(
        &repository,
        &under("container", &["--with-git", "--patch", &scratch.at("patch")]),
        script,
    );
    let run = run.ok().says("only `hotcell apply").says("filter: a.bin");
    assert_eq!(run.out(), "");
    DAEMON.hotcell(&["apply", &run.task(), &repository.at("")]).ok();
    assert_eq!(repository.read("a.bin"), "one\ntwo\n");
}

#[test]
fn a_withheld_file_is_not_deleted() {
    let (repository, key) =
        (Directory::with(&[("z/z", "mine")]), Directory::with(&[("key", "the-value")]));
    let secret = format!("T=@{}", key.at("key"));
    let options = under("container", &["--secret", &secret, "--apply"]);
    DAEMON
        .sh(&repository, &options, "rm -r z; mkdir z; cat /run/secrets/T > z/z")
        .ok()
        .says("withheld");
    assert_eq!(repository.read("z/z"), "mine");
}

#[test]
fn another_manifest_misses_the_cache_and_says_so() {
    let repository = Directory::with(&[("package.json", r#"{"version":"1"}"#)]);
    let options = under("container", &["--cache", "node_modules", "--project", "manifests"]);
    let run = || {
        DAEMON
            .sh(
                &repository,
                &options,
                "cp -n package.json node_modules; cat node_modules/package.json",
            )
            .ok()
    };
    run().says("missed the cache /workspace/node_modules");
    run().says("read the cache");
    repository.write("package.json", r#"{"version":"2"}"#);
    assert_eq!(run().says("missed the cache").out(), r#"{"version":"2"}"#);
}

#[test]
fn cp_writes_through_links_and_keeps_modes_in_both_directions() {
    const MAKE: &str = "for f in target private twin closed; do echo old > $f; done
        ln -s target link; ln -s absent dangling; ln twin hard; chmod 600 private; chmod 444 closed";
    const CHECK: &str = "test -L link && test $(stat -c %a private) = 600 && test ! -e absent &&
        test $(cat target private twin closed) = newnewnewold";
    for profile in BOTH {
        let (here, outside) =
            (Directory::with(&[("new", "new")]), Directory::with(&[("rc", "mine")]));
        let id = DAEMON.sandbox(&here, &under(profile, &[]));
        let cp = |from: &str, to: &str| DAEMON.hotcell(&["sandbox", "cp", from, to]);
        let there = |name: &str| format!("{id}:{name}");
        DAEMON.exec(&id, &[], MAKE).run().ok();
        here.sh(MAKE);
        for name in ["link", "private", "hard"] {
            cp(&here.at("new"), &there(name)).ok();
            cp(&there("new"), &here.at(name)).ok();
        }
        cp(&here.at("new"), &there("closed")).refuses(&["Permission denied"]);
        cp(&here.at("new"), &there("dangling")).refuses(&["leads nowhere"]);
        cp(&there("new"), &here.at("dangling")).refuses(&["cannot write"]);
        DAEMON.exec(&id, &[], CHECK).run().ok();
        here.sh(CHECK);

        // A link that the user has not named is followed only within its directory.
        here.sh(&format!("rm new; ln -s {} new", outside.at("rc")));
        cp(&there("new"), &here.at("")).refuses(&["leads out"]);
        assert_eq!(outside.read("rc"), "mine");
        DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
    }
}

#[test]
fn another_name_is_refused_on_every_port_however_it_is_sent() {
    let client = r#"
import socket, ssl, time
def send(*pieces):
    with socket.create_connection(("web.test", 8080)) as line:
        try:
            for piece in pieces:
                line.sendall(piece)
                time.sleep(0.1)
            print(line.recv(12)[9:].decode() or "-")
        except OSError:
            print("-")
hello = ssl.MemoryBIO()
try:
    ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="api.test").do_handshake()
except ssl.SSLWantReadError:
    pass
send(b"GET /echo?in-pieces HT", b"TP/1.1\r\nHost: web.test\r\n\r\n")
send(b"GET /echo?evaded HT", b"TP/1.1\r\nHost: api.test\r\n\r\n")
send(b"\r\nGET /echo?evaded HTTP/1.1\r\nHost: api.test\r\n\r\n")
send(b"STARTTLS\r\n", hello.read())
send(b"OTHER /echo?other-protocol\r\n\r\n")
"#;
    let repository = Directory::with(&[("client.py", client)]);
    let options = under("container", &["--allow", "web.test:8080"]);
    let run = DAEMON.sh(&repository, &options, "python3 client.py").ok();
    assert_eq!(run.says("its TLS greeting names api.test").out(), "200\n403\n-\n-\n200\n");
    assert!(INTERNET.web.requests("evaded").is_empty());
}
