//! Passes bytes on as they are. Those for the guest, which are most, never leave the kernel.

use std::io;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncWriteExt, BufReader, Interest, copy_buf};
use tokio::net::TcpStream;

use super::meter::{Inlet, Metered};

const BUFFER_BYTES: usize = 64 << 10;
const PIPE_BYTES: usize = 1 << 20;

/// How a connection breaks is for its two ends to notice.
pub async fn both_ways(guest: Metered, mut upstream: TcpStream) {
    let (inlet, (replies, mut requests)) = (guest.inlet(), upstream.split());
    let send = async {
        copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, guest), &mut requests).await?;
        requests.shutdown().await
    };
    let _ = tokio::try_join!(send, to_guest(replies.as_ref(), &inlet));
}

/// Until the server has no more to say, which the guest then learns too.
pub async fn to_guest(upstream: &TcpStream, guest: &Inlet) -> io::Result<()> {
    let (held, hold) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // A user with many pipes gets only small ones.
    let _ = fcntl_setpipe_size(&hold, PIPE_BYTES);
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    loop {
        let take = || Ok(splice(upstream, None, &hold, None, guest.portion(PIPE_BYTES), flags)?);
        let mut left = upstream.async_io(Interest::READABLE, take).await?;
        if left == 0 {
            return guest.close();
        }
        while left > 0 {
            left -=
                guest.give(|socket| Ok(splice(&held, None, socket, None, left, flags)?)).await?;
        }
    }
}
