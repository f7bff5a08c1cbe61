//! The control protocol between the daemon and a proxy: JSON lines on a Unix socket. The proxy
//! exits when the socket closes. Both ends are the same binary, so the protocol has no version.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hotcell_evidence::Event;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Broker, Identity, Policy, Uplink};

/// The hidden command that runs a proxy.
pub const COMMAND: &str = "serve-egress";
const MAX_LINE_BYTES: u64 = 4 << 20;

/// The daemon's first message.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub policy: Policy,
    pub brokered: Vec<Brokered>,
    pub identity: Option<Identity>,
    /// The text that all of the guest's decoys share.
    pub decoy: Option<String>,
    pub connections: usize,
    /// Zero is no limit.
    pub bytes_per_second: u64,
    pub uplink: Uplink,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Brokered {
    pub broker: Broker,
    pub placeholder: String,
    pub value: Vec<u8>,
}

/// A later message from the daemon to the proxy.
#[derive(Serialize, Deserialize)]
pub enum DaemonMessage {
    Enforce(Policy),
    Resolved {
        id: u64,
        addresses: Vec<IpAddr>,
    },
    /// Asks the proxy to report everything that the guest has tried so far, and then to confirm.
    Flush,
}

/// A message from the proxy to the daemon.
#[derive(Serialize, Deserialize)]
pub enum ProxyMessage {
    Event(Box<Event>),
    /// Asks the daemon to resolve a name. The confined proxy cannot read the resolver's
    /// configuration.
    Resolve {
        id: u64,
        name: String,
    },
    Flushed,
}

pub async fn send(
    target: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    target.write_all(&line).await
}

/// Returns `None` when the socket has closed. A partial line stays in `line`, so this is safe to
/// cancel.
pub async fn receive<T: DeserializeOwned>(
    source: &mut (impl AsyncBufRead + Unpin),
    line: &mut Vec<u8>,
) -> io::Result<Option<T>> {
    source.take(MAX_LINE_BYTES - line.len() as u64).read_until(b'\n', line).await?;
    let line = std::mem::take(line);
    Ok((!line.is_empty()).then(|| serde_json::from_slice(&line)).transpose()?)
}

/// The TCP listener, the UDP socket, and a raw socket that sees the SYN of each connection attempt.
pub type Sockets<T> = [T; 3];

/// The sockets must be sent before the [`Setup`].
pub fn send_sockets(channel: impl AsFd, sockets: Sockets<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&sockets));
    Ok(sendmsg(channel, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL).map(drop)?)
}

pub(crate) fn receive_sockets(channel: impl AsFd) -> io::Result<Sockets<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    recvmsg(channel, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
    let sockets: Vec<_> = match rights.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(sockets)) => sockets.collect(),
        _ => Vec::new(),
    };
    sockets.try_into().map_err(|_| io::Error::other("the daemon sent no sockets"))
}
