//! Output over vsock.

use hotcell_e2e::Directory;

use crate::daemon;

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
