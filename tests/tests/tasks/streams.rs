//! Stdin and stdout over vsock.

use std::io::Write;
use std::process::Stdio;

use hotcell_e2e::{Directory, Running, noise};

use crate::daemon;

#[test]
fn stdin_comes_back_byte_for_byte() {
    let input = noise(1, 1_500_000);
    let repository = Directory::empty();
    let mut running =
        Running::start(daemon().script(&repository, &["-i"], "cat").stdin(Stdio::piped()));
    let mut stdin = running.child.stdin.take().unwrap();
    let sent = input.clone();
    std::thread::spawn(move || stdin.write_all(&sent));
    assert!(running.finish().ok().stdout == input);
}

#[test]
fn a_lost_connection_loses_nothing() {
    let script = format!(
        "{}
for round in range(3):
    sys.stdout.buffer.write(bytes([round]) * 300000); sys.stdout.flush()
    connection().shutdown(socket.SHUT_RDWR)
open('survived', 'w')",
        crate::guest_failures::AGENT_CONNECTION
    );
    let repository = Directory::with(&[("script.py", &script)]);
    let run =
        daemon().sh(&repository, &["--user", "root"], "python3 script.py").ok().says("1 change");
    assert!(run.stdout == [[0; 300_000], [1; 300_000], [2; 300_000]].concat());
}
