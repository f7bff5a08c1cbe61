use std::io::{self, Cursor, Read};
use std::sync::Arc;

use hotcell_protocol::Channel;
use hotcell_protocol::host::Call;
use tokio::runtime::Handle;

use crate::{Code, Error};

/// A stream from the guest, for threads that write to the store. Closing the link unblocks it.
/// Its errors wrap an [`Error`].
pub struct StreamReader {
    call: Arc<Call>,
    runtime: Handle,
    chunk: Cursor<Vec<u8>>,
}

impl StreamReader {
    /// `already_read` is the start of the stream.
    pub fn new(call: Arc<Call>, already_read: Vec<u8>) -> Self {
        Self { call, runtime: Handle::current(), chunk: Cursor::new(already_read) }
    }
}

impl Read for StreamReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let next = self.runtime.block_on(self.call.read(Channel::Main));
            let next = next.map_err(|error| io::Error::other(Error::from(error)))?;
            self.chunk = Cursor::new(next.unwrap_or_default());
        }
        self.chunk.read(buffer)
    }
}

/// An error in reading a record, for which only the guest can be to blame.
pub fn guest_fault(error: io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(|error| malformed(&error))
}

pub fn malformed(what: &dyn std::fmt::Display) -> Error {
    Code::GuestFailed.because(format!("the guest sent something malformed: {what}"))
}

/// Hashes and stores the next `size` bytes of the stream.
pub fn store_content(
    batch: &mut hotcell_store::Batch<'_>,
    stream: &mut impl Read,
    size: u64,
) -> crate::Result<hotcell_store::Digest> {
    batch.put_blob(stream, size).map_err(|error| match error {
        hotcell_store::Error::Io { cause, .. } if cause.kind() == io::ErrorKind::UnexpectedEof => {
            malformed(&"a file is cut short")
        }
        other => other.into(),
    })
}
