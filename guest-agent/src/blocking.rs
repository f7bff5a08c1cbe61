use std::io::{self, BufWriter, Write};

use hotcell_protocol::guest::Stream;
use tokio::runtime::Handle;

/// Adapts a stream to the host to `std::io::Write`, for use on blocking threads.
pub struct BlockingStream {
    stream: Stream,
    runtime: Handle,
}

impl BlockingStream {
    pub fn buffered(stream: Stream) -> BufWriter<Self> {
        BufWriter::with_capacity(64 << 10, Self { stream, runtime: Handle::current() })
    }
}

impl Write for BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.runtime.block_on(self.stream.write(bytes)).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
