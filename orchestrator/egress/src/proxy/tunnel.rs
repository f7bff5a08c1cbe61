//! Relays bytes unchanged. Most go to the guest, and those are spliced without leaving the kernel.

use std::io;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use super::inspection::Inspector;
use super::meter::{GuestWriter, Metered};
use crate::Refusal;

const BUFFER_BYTES: usize = 64 << 10;
const PIPE_BYTES: usize = 1 << 20;

/// Relays until the connection ends. With a `name`, the guest must not name any other host. I/O
/// errors are not reported, since both ends notice them.
pub async fn both_ways(
    mut guest: Metered,
    mut upstream: TcpStream,
    name: Option<&str>,
) -> Result<(), Refusal> {
    let (writer, (replies, mut requests)) = (guest.writer(), upstream.split());
    let (mut inspector, mut refusal) = (name.map(Inspector::new), None);
    let send = async {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        while guest.read_buf(&mut buffer).await? > 0 {
            if let Some(Err(rule)) = inspector.as_mut().map(|inspector| inspector.check(&buffer)) {
                refusal = Some(Refusal::permanent(rule));
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            requests.write_all(&buffer).await?;
            buffer.clear();
        }
        requests.shutdown().await
    };
    let receive =
        async { to_guest(replies.as_ref(), &writer, u64::MAX).await.and_then(|_| writer.close()) };
    let _ = tokio::try_join!(send, receive);
    refusal.map_or(Ok(()), Err)
}

/// Splices up to `due` bytes from the server to the guest. Returns how many were missing when the
/// server closed.
pub async fn to_guest(upstream: &TcpStream, guest: &GuestWriter, mut due: u64) -> io::Result<u64> {
    let (pipe_out, pipe_in) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // The kernel refuses this for a user with many pipes. A small pipe is only slower.
    let _ = fcntl_setpipe_size(&pipe_in, PIPE_BYTES);
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    while due > 0 {
        let most = guest.chunk_size(due.min(PIPE_BYTES as u64) as usize);
        let take = || Ok(splice(upstream, None, &pipe_in, None, most, flags)?);
        let mut left = upstream.async_io(Interest::READABLE, take).await?;
        if left == 0 {
            break;
        }
        due -= left as u64;
        while left > 0 {
            left -= guest
                .write_with(|socket| Ok(splice(&pipe_out, None, socket, None, left, flags)?))
                .await?;
        }
    }
    Ok(due)
}
