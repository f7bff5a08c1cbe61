//! The framing of the link: a little-endian `u32` length, then that many bytes of postcard.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Reply, Request};

/// The protocol version, which goes up whenever a message changes. A snapshot or a running VM keeps
/// its old agent, so both sides state their versions in the handshake.
pub(crate) const VERSION: u16 = 1;
pub(crate) const MAX_FRAME_BYTES: usize = 2 << 20;
/// How many bytes of a stream may be unacknowledged.
pub(crate) const WINDOW_BYTES: usize = 256 << 10;

/// Request ids count up from 1 over the life of a VM, across connections.
pub type RequestId = u64;

/// One of the byte streams that a request can send back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Channel {
    Main,
    Stderr,
}

impl Channel {
    pub const BOTH: [Self; 2] = [Self::Main, Self::Stderr];
}

/// The host's first frame. Its format is the same in every version.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub oldest_version: u16,
    pub newest_version: u16,
}

/// The guest's first frame. Its format is the same in every version.
#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub version: u16,
    pub last_request: RequestId,
    pub unreleased: Vec<Unreleased>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Unreleased {
    pub id: RequestId,
    pub name: Option<String>,
    /// The offset at which each stream resumes.
    pub acknowledged: [u64; 2],
}

#[derive(Serialize, Deserialize)]
pub(crate) enum HostFrame {
    Request {
        id: RequestId,
        /// The name by which a restarted daemon recognises the request.
        name: Option<String>,
        request: Request,
    },
    Ack {
        id: RequestId,
        channel: Channel,
        offset: u64,
    },
    /// The guest may forget the request's reply and streams.
    Release {
        id: RequestId,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum GuestFrame {
    Reply {
        id: RequestId,
        reply: Reply,
    },
    Data {
        id: RequestId,
        channel: Channel,
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        end: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// The connection broke. No data is lost, and the caller can connect again.
    #[error("the connection was lost")]
    Disconnected,
    #[error("the guest broke the protocol: {0}")]
    Violation(String),
    /// The VM is gone, for the reason given.
    #[error("{0}")]
    Closed(String),
}

pub(crate) fn encode(value: &impl Serialize, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend([0; 4]);
    postcard::to_io(value, &mut *buffer).expect("our own types serialise into memory");
    let length = (buffer.len() - start - 4) as u32;
    buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, LinkError> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(LinkError::Violation("a frame is malformed".into())),
    }
}

pub(crate) fn checked_length(prefix: [u8; 4], limit: usize) -> Result<usize, LinkError> {
    match u32::from_le_bytes(prefix) as usize {
        length if length <= limit => Ok(length),
        length => Err(LinkError::Violation(format!(
            "a frame of {length} bytes is past the limit of {limit}"
        ))),
    }
}

pub(crate) async fn read<T: DeserializeOwned>(
    source: &mut (impl AsyncRead + Unpin),
) -> Result<T, LinkError> {
    let mut prefix = [0; 4];
    source.read_exact(&mut prefix).await.map_err(|_| LinkError::Disconnected)?;
    let mut bytes = vec![0; checked_length(prefix, MAX_FRAME_BYTES)?];
    source.read_exact(&mut bytes).await.map_err(|_| LinkError::Disconnected)?;
    decode(&bytes)
}

pub(crate) async fn send(
    target: &mut (impl AsyncWrite + Unpin),
    frames: &[u8],
) -> Result<(), LinkError> {
    target.write_all(frames).await.map_err(|_| LinkError::Disconnected)
}

pub(crate) async fn write(
    target: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> Result<(), LinkError> {
    let mut frame = Vec::new();
    encode(value, &mut frame);
    send(target, &frame).await
}
