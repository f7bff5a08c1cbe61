//! The host's end of the link, which outlives connections. It does not trust the guest, which can
//! only answer the host's requests, and only up to the flow-control window.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite, BufReader};

use crate::frame::{self, GuestFrame, Hello, HostFrame, VERSION, WINDOW_BYTES, Welcome};
use crate::shared::Shared;
use crate::{Channel, LinkError, Reply, Request, RequestId};

/// This is more than the number of commands that a sandbox may run at once.
const MAX_ADOPTED_CALLS: usize = 256;

#[derive(Clone, Default)]
pub struct Link(Arc<Shared<State>>);

#[derive(Default)]
struct State {
    last_request: RequestId,
    has_handshake: bool,
    /// The named calls of the previous daemon, or `None` if this link adopts none.
    adopted: Option<BTreeMap<String, RequestId>>,
    calls: BTreeMap<RequestId, Pending>,
    /// The frames to send on the current connection. A new connection rebuilds them.
    outbox: Vec<u8>,
    /// Release frames that are sent with the next request, or `None` if releases are not deferred.
    deferred: Option<Vec<u8>>,
    failure: Option<LinkError>,
}

#[derive(Default)]
struct Pending {
    /// The encoded request, which is kept for resending until its reply arrives.
    frame: Vec<u8>,
    reply: Option<Reply>,
    streams: [Incoming; 2],
}

#[derive(Default)]
struct Incoming {
    acknowledged: u64,
    /// The offset up to which the reader has consumed the stream.
    consumed: u64,
    buffer: Vec<u8>,
    ended: bool,
}

impl Link {
    /// Creates a link to a guest that a previous daemon used. See [`Link::adopted_calls`].
    pub fn adopting() -> Self {
        let link = Self::default();
        link.0.update(|state| state.adopted = Some(BTreeMap::new()));
        link
    }

    /// Sends a request. Call this only after [`Link::connected`], because ids continue from the
    /// last that the guest has seen, and a restored guest saw some before its snapshot.
    pub fn call(&self, request: Request) -> Call {
        Call { link: self.clone(), id: self.0.update(|state| state.send(None, request)) }
    }

    /// Like [`Link::call`], but names the request so that a restarted daemon can adopt it.
    pub fn call_named(&self, name: &str, request: Request) -> Call {
        Call { link: self.clone(), id: self.0.update(|state| state.send(Some(name), request)) }
    }

    /// Like [`Link::call`], but first waits for room in the outbox, so that requests cannot pile up
    /// for a guest that does not read. This is safe to cancel.
    pub async fn call_with_backpressure(&self, request: Request) -> Call {
        let mut request = Some(request);
        let send = |state: &mut State| {
            let has_room = state.outbox.len() < WINDOW_BYTES || state.failure.is_some();
            request.take_if(|_| has_room).map(|request| state.send(None, request))
        };
        Call { link: self.clone(), id: self.0.until(send).await }
    }

    /// Takes the named calls that the guest still holds. Call this once, after [`Link::connected`].
    /// Their streams resume at [`Call::position`], and the guest resends their replies.
    pub fn adopted_calls(&self) -> BTreeMap<String, Call> {
        let adopted = self.0.update(|state| state.adopted.take()).unwrap_or_default();
        adopted.into_iter().map(|(name, id)| (name, Call { link: self.clone(), id })).collect()
    }

    /// From now on, sends the release of a finished call only with the next request. A call is
    /// finished once it has its reply or the end of `Main`. This saves an interrupt per call, and
    /// suits a guest that will soon be destroyed.
    pub fn defer_releases(&self) {
        self.0.update(|state| _ = state.deferred.get_or_insert_default());
    }

    /// Waits for the first handshake.
    pub async fn connected(&self) -> Result<(), LinkError> {
        self.0
            .until(|state| state.failure.clone().map(Err).or(state.has_handshake.then_some(Ok(()))))
            .await
    }

    /// Fails every current and future call. Only the first reason is kept.
    pub fn close(&self, reason: LinkError) {
        self.0.update(|state| {
            state.failure.get_or_insert(reason);
        });
    }

    /// Waits for [`Link::close`].
    pub async fn closed(&self) -> LinkError {
        self.0.until(|state| state.failure.clone()).await
    }

    pub fn is_closed(&self) -> bool {
        self.0.read(|state| state.failure.is_some())
    }

    /// Runs the link over one connection until that connection ends. After
    /// [`LinkError::Disconnected`], call this again with a new connection.
    pub async fn serve(
        &self,
        reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
    ) -> LinkError {
        let mut reader = BufReader::new(reader);
        let result: Result<(), LinkError> = async {
            let hello = Hello { oldest_version: VERSION, newest_version: VERSION };
            frame::write(&mut writer, &hello).await?;
            let welcome = frame::read(&mut reader).await?;
            self.0.update(|state| state.resume(&welcome))?;
            let receive = async {
                loop {
                    let frame = frame::read(&mut reader).await?;
                    self.0.update(|state| state.receive(frame))?;
                }
            };
            let send = async {
                loop {
                    let take = |state: &mut State| {
                        (!state.outbox.is_empty()).then(|| std::mem::take(&mut state.outbox))
                    };
                    frame::send(&mut writer, &self.0.until(take).await).await?;
                }
            };
            tokio::select! { result = receive => result, result = send => result }
        }
        .await;
        result.err().unwrap_or(LinkError::Disconnected)
    }
}

impl State {
    fn send(&mut self, name: Option<&str>, request: Request) -> RequestId {
        self.last_request += 1;
        let (id, name, mut pending) = (self.last_request, name.map(Into::into), Pending::default());
        if self.failure.is_none() {
            frame::encode(&HostFrame::Request { id, name, request }, &mut pending.frame);
            self.deferred.iter_mut().for_each(|releases| self.outbox.append(releases));
            self.outbox.extend(&pending.frame);
        }
        self.calls.insert(id, pending);
        id
    }

    fn adopt(&mut self, welcome: &Welcome) -> Result<(), LinkError> {
        let Some(adopted) = self.adopted.as_mut().filter(|_| !self.has_handshake) else {
            return Ok(());
        };
        for held in &welcome.unreleased {
            let Some(name) = &held.name else { continue };
            let streams = held.acknowledged.map(|offset| Incoming {
                acknowledged: offset,
                consumed: offset,
                ..Incoming::default()
            });
            if held.id > welcome.last_request
                || held.acknowledged.iter().any(|&offset| offset > u64::MAX / 2)
                || adopted.len() >= MAX_ADOPTED_CALLS
                || adopted.insert(name.clone(), held.id).is_some()
                || self.calls.insert(held.id, Pending { streams, ..Pending::default() }).is_some()
            {
                return Err(violation("it holds requests that were never sent"));
            }
        }
        Ok(())
    }

    fn resume(&mut self, welcome: &Welcome) -> Result<(), LinkError> {
        if welcome.version != VERSION {
            return Err(violation(format!("it speaks version {}, not {VERSION}", welcome.version)));
        }
        if welcome.last_request > RequestId::MAX / 2
            || (self.has_handshake && welcome.last_request > self.last_request)
        {
            return Err(violation("it has seen requests that were never sent"));
        }
        self.adopt(welcome)?;
        self.has_handshake = true;
        self.last_request = self.last_request.max(welcome.last_request);
        self.outbox.clear();
        for held in welcome.unreleased.iter().filter(|held| !self.calls.contains_key(&held.id)) {
            frame::encode(&HostFrame::Release { id: held.id }, &mut self.outbox);
        }
        for (&id, pending) in &self.calls {
            if id > welcome.last_request {
                self.outbox.extend(&pending.frame);
            }
            for channel in Channel::BOTH {
                let offset = pending.streams[channel as usize].acknowledged;
                if offset > 0 {
                    frame::encode(&HostFrame::Ack { id, channel, offset }, &mut self.outbox);
                }
            }
        }
        Ok(())
    }

    fn receive(&mut self, frame: GuestFrame) -> Result<(), LinkError> {
        let (GuestFrame::Reply { id, .. } | GuestFrame::Data { id, .. }) = frame;
        if id > self.last_request {
            return Err(violation("it answered a request that was never sent"));
        }
        // The guest may have sent this frame before it received the call's release.
        let Some(pending) = self.calls.get_mut(&id) else { return Ok(()) };
        match frame {
            GuestFrame::Reply { reply, .. } => {
                pending.frame = Vec::new();
                pending.reply.get_or_insert(reply);
                Ok(())
            }
            GuestFrame::Data { channel, offset, bytes, end, .. } => {
                pending.streams[channel as usize].receive(offset, &bytes, end)
            }
        }
    }
}

impl Incoming {
    fn receive(&mut self, offset: u64, bytes: &[u8], end: bool) -> Result<(), LinkError> {
        let received = self.consumed + self.buffer.len() as u64;
        let repeated =
            received.checked_sub(offset).ok_or_else(|| violation("a stream has a gap"))?;
        let fresh = usize::try_from(repeated).ok().and_then(|skip| bytes.get(skip..));
        let fresh = fresh.unwrap_or_default();
        if self.ended && !fresh.is_empty() {
            return Err(violation("a stream goes on after its end"));
        }
        if received + fresh.len() as u64 > self.acknowledged + WINDOW_BYTES as u64 {
            return Err(violation("a stream overran its window"));
        }
        self.buffer.extend(fresh);
        self.ended |= end;
        Ok(())
    }
}

fn violation(what: impl Into<String>) -> LinkError {
    LinkError::Violation(what.into())
}

/// A request in flight. The guest keeps its reply and streams until this is dropped.
pub struct Call {
    link: Link,
    id: RequestId,
}

impl Call {
    pub fn id(&self) -> RequestId {
        self.id
    }

    pub async fn reply(&self) -> Result<Reply, LinkError> {
        let id = self.id;
        self.link
            .0
            .until(|state| {
                let reply = state.calls.get(&id).and_then(|pending| pending.reply.clone());
                reply.map(Ok).or_else(|| state.failure.clone().map(Err))
            })
            .await
    }

    /// Returns the reply if it has arrived.
    pub fn try_reply(&self) -> Option<Reply> {
        self.link.0.read(|state| state.calls.get(&self.id)?.reply.clone())
    }

    /// Returns the offset at which the next read starts.
    pub fn position(&self, channel: Channel) -> u64 {
        let consumed = |pending: &Pending| pending.streams[channel as usize].consumed;
        self.link.0.read(|state| state.calls.get(&self.id).map_or(0, consumed))
    }

    /// Returns the next bytes of a stream, or `None` at its end. Each read acknowledges the earlier
    /// ones, so a slow reader slows the writer. This is safe to cancel.
    pub async fn read(&self, channel: Channel) -> Result<Option<Vec<u8>>, LinkError> {
        self.read_keeping(channel, 0).await
    }

    /// Like [`Call::read`], but leaves the last `kept` bytes unacknowledged, so that a restarted
    /// daemon receives them again. `kept` is capped at half a window.
    pub async fn read_keeping(
        &self,
        channel: Channel,
        kept: usize,
    ) -> Result<Option<Vec<u8>>, LinkError> {
        let id = self.id;
        self.link.0.update(|state| {
            let Some(pending) = state.calls.get_mut(&id) else { return };
            let stream = &mut pending.streams[channel as usize];
            let offset = stream.consumed.saturating_sub(kept.min(WINDOW_BYTES / 2) as u64);
            if offset.saturating_sub(stream.acknowledged) >= WINDOW_BYTES as u64 / 4 {
                stream.acknowledged = offset;
                frame::encode(&HostFrame::Ack { id, channel, offset }, &mut state.outbox);
            }
        });
        self.link
            .0
            .until(|state| {
                let stream = &mut state.calls.get_mut(&id)?.streams[channel as usize];
                if !stream.buffer.is_empty() {
                    stream.consumed += stream.buffer.len() as u64;
                    Some(Ok(Some(std::mem::take(&mut stream.buffer))))
                } else if stream.ended {
                    Some(Ok(None))
                } else {
                    state.failure.clone().map(Err)
                }
            })
            .await
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.link.0.update(|state| {
            let is_over = |call: Pending| call.reply.is_some() || call.streams[0].ended;
            let can_wait = state.calls.remove(&self.id).is_some_and(is_over);
            let frames = state.deferred.as_mut().filter(|_| can_wait).unwrap_or(&mut state.outbox);
            frame::encode(&HostFrame::Release { id: self.id }, frames);
        });
    }
}
