//! Ends a connection below HTTP, so that its streams and tunnels end with it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A stream that fails once a future is ready.
pub struct Cutoff<S> {
    stream: S,
    until: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl<S: Unpin> Cutoff<S> {
    pub fn new(stream: S, until: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { stream, until: Some(Box::pin(until)) }
    }

    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut S>> {
        self.until.take_if(|until| until.as_mut().poll(context).is_ready());
        let open = self.until.is_some().then_some(Pin::new(&mut self.stream));
        open.ok_or_else(|| io::ErrorKind::ConnectionAborted.into())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Cutoff<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Cutoff<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio_util::sync::CancellationToken;

    use super::*;

    #[tokio::test]
    async fn a_waiting_read_fails_and_so_does_all_after_it() {
        let ((ours, mut theirs), cut) = (duplex(8), CancellationToken::new());
        let mut ours = Cutoff::new(ours, cut.clone().cancelled_owned());
        theirs.write_u8(1).await.unwrap();
        assert_eq!(ours.read_u8().await.unwrap(), 1);
        let (read, ()) = tokio::join!(biased; ours.read_u8(), async { cut.cancel() });
        theirs.write_u8(2).await.unwrap();
        assert!(read.is_err() && ours.read_u8().await.is_err() && ours.write_u8(3).await.is_err());
    }
}
