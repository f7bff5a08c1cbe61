//! Counts a connection's bytes, and applies one rate limit to all connections of a guest.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustix::net::{Shutdown, shutdown};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, Sleep, sleep_until};

/// How far spending may run ahead of the rate before a caller has to wait.
const BURST: Duration = Duration::from_millis(100);

/// A rate limit that its clones share.
#[derive(Clone)]
pub struct RateLimiter {
    per_second: u64,
    free_at: Arc<Mutex<Instant>>,
}

impl RateLimiter {
    /// Zero is no limit.
    pub fn new(per_second: u64) -> Self {
        Self { per_second, free_at: Arc::new(Mutex::new(Instant::now())) }
    }

    pub fn spend(&self, amount: usize) {
        if let Some(nanoseconds) = (amount as u64 * 1_000_000_000).checked_div(self.per_second) {
            let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
            *free_at = Instant::now().max(*free_at) + Duration::from_nanos(nanoseconds);
        }
    }

    pub async fn ready(&self) {
        if let Some(pause) = self.pause() {
            pause.await;
        }
    }

    fn pause(&self) -> Option<Sleep> {
        let free_at = *self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
        (free_at > Instant::now() + BURST).then(|| sleep_until(free_at - BURST))
    }
}

#[derive(Default)]
pub struct Counts {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// The guest's end of a connection.
pub struct Metered {
    writer: GuestWriter,
    /// Bytes that were read for inspection, and that the next reads return again.
    pub unread: Bytes,
    pause: Option<Pin<Box<Sleep>>>,
}

/// A second handle for writing to the guest, which can be used while [`Metered`] is being read.
#[derive(Clone)]
pub struct GuestWriter {
    stream: Arc<TcpStream>,
    counts: Arc<Counts>,
    limiter: RateLimiter,
    flushes: Arc<Notify>,
}

impl GuestWriter {
    /// Waits for the next flush of the [`Metered`] stream.
    pub async fn flushed(&self) {
        self.flushes.notified().await;
    }

    /// Writes once the rate limit and the socket allow it. `write` must not block, and returns the
    /// bytes written.
    pub async fn write_with(
        &self,
        write: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.limiter.ready().await;
        let count = self.stream.async_io(Interest::WRITABLE, || write(&self.stream)).await?;
        self.count(&self.counts.received, count);
        Ok(count)
    }

    /// The most bytes to write at once, so that a low rate limit is not exceeded in bursts.
    pub fn chunk_size(&self, most: usize) -> usize {
        Some(self.limiter.per_second as usize / 10)
            .filter(|&bytes| bytes > 0)
            .unwrap_or(most)
            .min(most)
    }

    pub fn close(&self) -> io::Result<()> {
        Ok(shutdown(&self.stream, Shutdown::Write)?)
    }

    fn count(&self, direction: &AtomicU64, count: usize) {
        self.limiter.spend(count);
        direction.fetch_add(count as u64, Ordering::Relaxed);
    }
}

impl Metered {
    pub fn new(
        stream: impl Into<Arc<TcpStream>>,
        counts: Arc<Counts>,
        limiter: RateLimiter,
    ) -> Self {
        let writer =
            GuestWriter { stream: stream.into(), counts, limiter, flushes: Arc::default() };
        Self { writer, unread: Bytes::new(), pause: None }
    }

    pub fn writer(&self) -> GuestWriter {
        self.writer.clone()
    }

    fn poll_limiter(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.pause = self.pause.take().or_else(|| self.writer.limiter.pause().map(Box::pin));
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(context));
        }
        self.pause = None;
        Poll::Ready(())
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let count = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..count]);
            self.unread.advance(count);
            return Poll::Ready(Ok(()));
        }
        loop {
            // Wait for data before the rate limit, so that an idle direction does not take the busy
            // one's turn.
            ready!(self.writer.stream.poll_read_ready(context))?;
            ready!(self.poll_limiter(context));
            match self.writer.stream.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => {
                    return Poll::Ready(
                        read.map(|bytes| self.writer.count(&self.writer.counts.sent, bytes)),
                    );
                }
            }
        }
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_limiter(context));
        loop {
            ready!(self.writer.stream.poll_write_ready(context))?;
            match self.writer.stream.try_write_vectored(pieces) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => {
                    let count =
                        |count: &usize| self.writer.count(&self.writer.counts.received, *count);
                    return Poll::Ready(written.inspect(count));
                }
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.flushes.notify_waiters();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.writer.close())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_is_spent_must_be_waited_for_and_zero_is_no_limit() {
        let (limiter, unlimited, start) =
            (RateLimiter::new(1000), RateLimiter::new(0), Instant::now());
        [&limiter, &unlimited].into_iter().for_each(|limiter| limiter.spend(3_600_000));
        assert!(limiter.pause().unwrap().deadline() >= start + Duration::from_hours(1) - BURST);
        assert!(unlimited.pause().is_none());
    }
}
