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
/// A restored guest closes its old connections, and may silently close a brand-new one with them.
/// Connecting again loses nothing, so the wait starts short. It doubles for a guest that is slow.
const FIRST_HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(50);
const MAX_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Connects again whenever the connection breaks. Closes the link, with the reason, when the VM
/// ends or its guest breaks the protocol.
pub async fn stay_connected(jail: Jail, process: Arc<Process>, link: Link) {
    tokio::select! {
        () = serve(&link, || dial(&jail), || process.has_ended()) => {}
        () = process.pager_lost() => {}
    }
    link.close(LinkError::Closed(cause_of_death(&jail, &process)));
}

async fn serve<F: Future<Output = io::Result<UnixStream>>>(
    link: &Link,
    dial: impl Fn() -> F,
    has_ended: impl Fn() -> bool,
) {
    let (mut delay, mut limit) = (Duration::from_millis(2), FIRST_HANDSHAKE_TIMEOUT);
    while !has_ended() {
        let has_timed_out = match timeout(limit, dial()).await {
            Ok(Ok(mut socket)) => {
                let (reader, writer) = socket.split();
                tokio::select! {
                    error = link.serve(reader, writer) => match error {
                        LinkError::Disconnected => false,
                        violation => return link.close(violation),
                    },
                    Err(_) = timeout(limit, link.connected()) => true,
                }
            }
            Ok(Err(_)) => false,
            Err(_) => true,
        };
        if has_timed_out {
            limit = (limit * 2).min(MAX_HANDSHAKE_TIMEOUT);
        } else {
            sleep(delay).await;
            delay = (delay * 2).min(MAX_RETRY_DELAY);
        }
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::pending;

    use hotcell_protocol::guest;

    use super::*;

    #[tokio::test]
    async fn it_gives_up_silent_connections_and_waits_longer_for_a_slow_guest() {
        let (link, dials) = (Link::default(), Cell::new(0));
        let dial = || async {
            let number = dials.replace(dials.get() + 1);
            if number == 0 {
                pending::<()>().await;
            }
            let (ours, mut theirs) = UnixStream::pair()?;
            tokio::spawn(async move {
                if number == 1 {
                    pending::<()>().await;
                }
                sleep(FIRST_HANDSHAKE_TIMEOUT * 6).await;
                let (reader, writer) = theirs.split();
                guest::Link::default().serve(reader, writer, |_, _| ()).await
            });
            Ok(ours)
        };
        tokio::select! {
            () = serve(&link, dial, || dials.get() > 12) => panic!("the guest was never reached"),
            connected = link.connected() => connected.unwrap(),
        }
    }
}
