//! Splices the long body of a plain HTTP reply to the guest, because hyper would copy each byte
//! twice. hyper forwards the headers and whatever it has already read of the body. The rest is
//! spliced, and a new hyper connection then serves the next request.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;

use super::connection::{Connection, ConnectionError};
use super::http::{self, Body, Replies};
use super::meter::{GuestWriter, Metered, RateLimiter};
use super::tunnel;

/// For a shorter body, restarting hyper costs more than copying.
const LONG_BYTES: u64 = 1 << 20;

pub struct Bypass {
    guest: GuestWriter,
    is_taken: Arc<AtomicBool>,
    /// The bytes of the long body that hyper has not read.
    rest: Cell<u64>,
    start_is_sent: Arc<Notify>,
}

/// The socket to the server, as hyper sees it. Once the bypass is taken, reads report the end of
/// the stream, although the real socket stays open.
struct ServerSocket(Metered, Arc<AtomicBool>);

pub async fn relay(
    connection: &Connection,
    mut guest: Metered,
    upstream: TcpStream,
) -> Result<(), ConnectionError> {
    let upstream = Arc::new(upstream);
    loop {
        let (is_taken, rest, start_is_sent) = Default::default();
        let bypass = Bypass { guest: guest.writer(), is_taken, rest, start_is_sent };
        let unmetered = Metered::new(upstream.clone(), Arc::default(), RateLimiter::new(0));
        let server = ServerSocket(unmetered, bypass.is_taken.clone());
        let relayed = http::relay(connection, guest, server, Replies::Plain(&bypass));
        let Some((returned, read_ahead)) = relayed.await? else { return Ok(()) };
        if !matches!(tunnel::to_guest(&upstream, &bypass.guest, bypass.rest.get()).await, Ok(0)) {
            return Ok(());
        }
        guest = returned;
        guest.unread = [read_ahead, guest.unread].concat().into();
    }
}

impl Bypass {
    /// Returns the body for hyper to send. For a long one, that is only the part already read,
    /// after which it stalls so that the splice can take over.
    pub async fn shorten(&self, mut body: Incoming) -> Body {
        let Some(length) = body.size_hint().exact().filter(|&length| length >= LONG_BYTES) else {
            return body.boxed_unsync();
        };
        self.is_taken.store(true, Ordering::Relaxed);
        // Yield, so that hyper reads again and sees the end of the stream.
        tokio::task::yield_now().await;
        let mut start = Vec::<Bytes>::new();
        while let Some(Ok(frame)) = body.frame().await {
            start.extend(frame.into_data());
        }
        self.rest.set(length - start.iter().map(|piece| piece.len() as u64).sum::<u64>());
        let (guest, start_is_sent) = (self.guest.clone(), self.start_is_sent.clone());
        let stall = async move {
            guest.flushed().await;
            start_is_sent.notify_one();
            std::future::pending().await
        };
        let frames = stream::iter(start).map(|piece| Ok(Frame::data(piece)));
        BodyExt::boxed_unsync(StreamBody::new(frames.chain(stream::once(stall))))
    }

    pub fn is_taken(&self) -> bool {
        self.is_taken.load(Ordering::Relaxed)
    }

    /// Waits until hyper has written its part of a long reply to the guest.
    pub async fn takes_over(&self) {
        self.start_is_sent.notified().await;
    }
}

impl AsyncRead for ServerSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.1.load(Ordering::Relaxed) {
            true => Poll::Ready(Ok(())),
            false => Pin::new(&mut self.0).poll_read(context, buffer),
        }
    }
}

impl AsyncWrite for ServerSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.1.load(Ordering::Relaxed) {
            true => Poll::Ready(Ok(())),
            false => Pin::new(&mut self.0).poll_shutdown(context),
        }
    }
}
