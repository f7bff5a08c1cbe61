//! Relays bytes unchanged. Most go to the guest, and those are spliced without leaving the kernel.

use std::io;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use super::inspection::Watch;
use super::meter::{Inlet, Metered};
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
    let (inlet, (replies, mut requests)) = (guest.inlet(), upstream.split());
    let (mut watch, mut refusal) = (name.map(Watch::new), None);
    let send = async {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        while guest.read_buf(&mut buffer).await? > 0 {
            if let Some(Err(rule)) = watch.as_mut().map(|watch| watch.check(&buffer)) {
                refusal = Some(Refusal::for_good(rule));
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            requests.write_all(&buffer).await?;
            buffer.clear();
        }
        requests.shutdown().await
    };
    let receive =
        async { to_guest(replies.as_ref(), &inlet, u64::MAX).await.and_then(|_| inlet.close()) };
    let _ = tokio::try_join!(send, receive);
    refusal.map_or(Ok(()), Err)
}

/// Splices up to `due` bytes from the server to the guest. Returns how many were missing when the
/// server closed.
pub async fn to_guest(upstream: &TcpStream, guest: &Inlet, mut due: u64) -> io::Result<u64> {
    let (held, hold) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // The kernel refuses this for a user with many pipes. A small pipe is only slower.
    let _ = fcntl_setpipe_size(&hold, PIPE_BYTES);
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    while due > 0 {
        let most = guest.portion(due.min(PIPE_BYTES as u64) as usize);
        let take = || Ok(splice(upstream, None, &hold, None, most, flags)?);
        let mut left = upstream.async_io(Interest::READABLE, take).await?;
        if left == 0 {
            break;
        }
        due -= left as u64;
        while left > 0 {
            left -=
                guest.give(|socket| Ok(splice(&held, None, socket, None, left, flags)?)).await?;
        }
    }
    Ok(due)
}
