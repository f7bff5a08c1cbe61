//! The guest's end of the link. It holds replies until the host releases them and stream bytes
//! until the host acknowledges them, so a lost connection loses nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite, BufReader};

use crate::frame::{
    self, GuestFrame, Hello, HostFrame, Unreleased, VERSION, WINDOW_BYTES, Welcome,
};
use crate::shared::Shared;
use crate::{Channel, LinkError, Reply, Request, RequestId};

/// Limits one data frame, so that a busy stream cannot delay the others.
const MAX_DATA_BYTES: usize = 64 << 10;
/// Limits one write to the socket. Linux, including the updates of 6.12, splits a vsock packet of
/// about 32 KiB or more over several buffers. Firecracker before 1.14 repeats part of such a packet
/// when the host's socket is full.
const MAX_WRITE_BYTES: usize = 31 << 10;

#[derive(Clone, Default)]
pub struct Link(Arc<Shared<State>>);

#[derive(Default)]
struct State {
    last_request: RequestId,
    held: BTreeMap<RequestId, Held>,
    corks: usize,
}

#[derive(Default)]
struct Held {
    name: Option<String>,
    reply: Option<Reply>,
    reply_sent: bool,
    /// If set, the reply is not sent until something else has to be.
    is_lazy: bool,
    streams: BTreeMap<Channel, Outgoing>,
}

#[derive(Default)]
struct Outgoing {
    /// The offset of the first byte of `buffer`.
    acknowledged: u64,
    buffer: VecDeque<u8>,
    /// How much of `buffer` has been sent over the current connection.
    sent: usize,
    ended: bool,
    end_sent: bool,
}

impl Link {
    /// Runs the link over one connection until that connection ends. `handle` sees each request
    /// once and in order, even if the host resends it.
    pub async fn serve(
        &self,
        reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        mut handle: impl FnMut(Request, Responder),
    ) -> Result<(), LinkError> {
        let mut reader = BufReader::new(reader);
        // The guest speaks one version, so it ignores the host's range and lets the host decide.
        let _: Hello = frame::read(&mut reader).await?;
        frame::write(&mut writer, &self.0.update(State::rewind)).await?;
        let receive = async {
            loop {
                let frame = frame::read(&mut reader).await?;
                if let Some((id, request)) = self.0.update(|state| state.receive(frame)) {
                    handle(request, Responder { link: self.clone(), id });
                }
            }
        };
        let send = async {
            loop {
                for piece in self.0.until(State::unsent_frames).await.chunks(MAX_WRITE_BYTES) {
                    frame::send(&mut writer, piece).await?;
                }
            }
        };
        tokio::select! { result = receive => result, result = send => result }
    }
}

impl State {
    /// Marks everything as unsent, because the last connection may have lost it, and returns the
    /// handshake for the new connection.
    fn rewind(&mut self) -> Welcome {
        for held in self.held.values_mut() {
            held.reply_sent = false;
            for stream in held.streams.values_mut() {
                stream.sent = 0;
                stream.end_sent = false;
            }
        }
        let describe = |(&id, held): (&RequestId, &Held)| Unreleased {
            id,
            name: held.name.clone(),
            acknowledged: Channel::BOTH
                .map(|channel| held.streams.get(&channel).map_or(0, |stream| stream.acknowledged)),
        };
        let unreleased = self.held.iter().map(describe).collect();
        Welcome { version: VERSION, last_request: self.last_request, unreleased }
    }

    fn receive(&mut self, frame: HostFrame) -> Option<(RequestId, Request)> {
        match frame {
            HostFrame::Request { id, name, request } if id > self.last_request => {
                self.last_request = id;
                self.held.insert(id, Held { name, ..Held::default() });
                return Some((id, request));
            }
            HostFrame::Request { .. } => {}
            HostFrame::Ack { id, channel, offset } => {
                let stream = self.held.get_mut(&id)?.streams.get_mut(&channel)?;
                let count = offset.saturating_sub(stream.acknowledged) as usize;
                let count = count.min(stream.buffer.len());
                stream.buffer.drain(..count);
                stream.acknowledged += count as u64;
                stream.sent = stream.sent.saturating_sub(count);
            }
            HostFrame::Release { id } => drop(self.held.remove(&id)),
        }
        None
    }

    fn should_send(&self) -> bool {
        let mut streams = self.held.values().flat_map(|held| held.streams.values());
        if self.corks > 0 {
            return streams.any(|it| it.buffer.len() - it.sent >= MAX_WRITE_BYTES);
        }
        streams.any(|it| it.buffer.len() > it.sent || it.ended != it.end_sent)
            || self.held.values().any(|it| it.reply.is_some() && !it.reply_sent && !it.is_lazy)
    }

    fn unsent_frames(&mut self) -> Option<Vec<u8>> {
        let mut frames = self.should_send().then(Vec::new)?;
        for (&id, held) in &mut self.held {
            for (&channel, stream) in &mut held.streams {
                let (start, stop) =
                    (stream.sent, stream.buffer.len().min(stream.sent + MAX_DATA_BYTES));
                let end = stream.ended && stop == stream.buffer.len();
                if stop > start || (end && !stream.end_sent) {
                    let offset = stream.acknowledged + start as u64;
                    let bytes = stream.buffer.range(start..stop).copied().collect();
                    frame::encode(
                        &GuestFrame::Data { id, channel, offset, bytes, end },
                        &mut frames,
                    );
                    (stream.sent, stream.end_sent) = (stop, end);
                }
            }
            if let Some(reply) = held.reply.as_ref().filter(|_| !held.reply_sent) {
                frame::encode(&GuestFrame::Reply { id, reply: reply.clone() }, &mut frames);
                held.reply_sent = true;
            }
        }
        Some(frames)
    }
}

/// A handle for answering one request.
#[derive(Clone)]
pub struct Responder {
    link: Link,
    id: RequestId,
}

impl Responder {
    pub fn id(&self) -> RequestId {
        self.id
    }

    pub fn stream(&self, channel: Channel) -> Stream {
        Stream { link: self.link.clone(), id: self.id, channel }
    }

    /// Waits until the host releases the request.
    pub async fn released(&self) {
        self.link.0.until(|state| (!state.held.contains_key(&self.id)).then_some(())).await;
    }

    pub fn reply(self, reply: Reply) {
        self.set_reply(reply, false);
    }

    /// Queues a reply that is sent only with the next frame. Use it if the host does not wait for
    /// the reply.
    pub fn reply_lazily(self, reply: Reply) {
        self.set_reply(reply, true);
    }

    fn set_reply(self, reply: Reply, is_lazy: bool) {
        self.link.0.update(|state| {
            if let Some(held) = state.held.get_mut(&self.id) {
                (held.reply, held.is_lazy) = (Some(reply), is_lazy);
            }
        });
    }

    pub fn cork(&self) -> Cork {
        self.link.0.update(|state| state.corks += 1);
        Cork(self.link.clone())
    }
}

/// While a cork exists, the link sends nothing until a stream can fill a packet. This batching
/// matters because each packet costs several VM exits.
pub struct Cork(Link);

impl Drop for Cork {
    fn drop(&mut self) {
        self.0.0.update(|state| state.corks -= 1);
    }
}

/// The host has released the request, so nobody reads the stream.
#[derive(Debug, thiserror::Error)]
#[error("the host no longer reads this stream")]
pub struct Released;

/// A byte stream to the host, which ends when it is dropped.
pub struct Stream {
    link: Link,
    id: RequestId,
    channel: Channel,
}

impl Stream {
    /// Queues `bytes` for the host, waiting while the window is full.
    pub async fn write(&self, mut bytes: &[u8]) -> Result<(), Released> {
        while !bytes.is_empty() {
            let step = |state: &mut State| {
                let Some(stream) = self.outgoing(state) else { return Some(Err(Released)) };
                let count = bytes.len().min(WINDOW_BYTES - stream.buffer.len());
                stream.buffer.extend(&bytes[..count]);
                (count > 0).then_some(Ok(count))
            };
            let count = self.link.0.until(step).await?;
            bytes = &bytes[count..];
        }
        Ok(())
    }

    fn outgoing<'a>(&self, state: &'a mut State) -> Option<&'a mut Outgoing> {
        Some(state.held.get_mut(&self.id)?.streams.entry(self.channel).or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.link.0.update(|state| {
            if let Some(stream) = self.outgoing(state) {
                stream.ended = true;
            }
        });
    }
}
