//! Keeps a VM's link connected to its agent over vsock for as long as the VM lives.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hotcell_protocol::host::Link;
use hotcell_protocol::{AGENT_PORT, LinkError};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::jail::{Jail, Process};

pub const VSOCK_SOCKET: &str = "vsock.sock";
/// A connection that is opened just after a restore may never get an answer. The next one does.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Connects again whenever the connection breaks. Closes the link, with the reason, when the VM
/// ends or its guest breaks the protocol.
pub async fn stay_connected(jail: Jail, process: Arc<Process>, link: Link) {
    tokio::select! {
        () = serve(&jail, &process, &link) => {}
        () = process.pager_lost() => {}
    }
    link.close(LinkError::Closed(cause_of_death(&jail, &process)));
}

async fn serve(jail: &Jail, process: &Process, link: &Link) {
    let mut delay = Duration::from_millis(2);
    while !process.has_ended() {
        if let Ok(Ok(mut socket)) = timeout(HANDSHAKE_TIMEOUT, dial(jail)).await {
            let (reader, writer) = socket.split();
            tokio::select! {
                error = link.serve(reader, writer) => {
                    if error != LinkError::Disconnected {
                        return link.close(error);
                    }
                }
                Err(_) = timeout(HANDSHAKE_TIMEOUT, link.connected()) => {}
            }
        }
        sleep(delay).await;
        delay = (delay * 2).min(MAX_RETRY_DELAY);
    }
}

async fn dial(jail: &Jail) -> io::Result<UnixStream> {
    let mut socket = jail.connect(VSOCK_SOCKET).await?;
    socket.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
    // The agent says nothing before our hello, so this reads Firecracker's line and no more.
    let mut line = Vec::with_capacity(32);
    while !line.ends_with(b"\n") {
        if line.len() >= 32 || socket.read_buf(&mut line).await? == 0 {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
    }
    Ok(socket)
}

fn cause_of_death(jail: &Jail, process: &Process) -> String {
    let cause = if process.has_panicked() {
        "the guest kernel panicked"
    } else if jail.was_out_of_memory() {
        "the host killed the VM for passing its memory limit (memory_overhead under [jail])"
    } else if process.has_lost_its_pager() {
        "the page server, which holds the memory of a resumed or forked VM, has died"
    } else {
        "the VM stopped: its guest rebooted, or Firecracker was killed"
    };
    match process.console_tail() {
        tail if tail.is_empty() => cause.to_owned(),
        tail => format!("{cause}; its console:\n{tail}"),
    }
}
