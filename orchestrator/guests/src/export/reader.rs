use std::io::{self, Cursor, Read};
use std::sync::Arc;

use hotcell_api::{Code, Error, Result};
use hotcell_evidence::{MaskStream, Masker};
use hotcell_protocol::Channel;
use hotcell_protocol::host::Call;
use hotcell_store::{Batch, Digest};
use tokio::runtime::Handle;

/// A blocking reader of a stream from the guest, for threads that write to the store. Closing the
/// link unblocks it. Its errors wrap an [`Error`].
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

/// Converts an error from reading a record. Unless it wraps an [`Error`], the guest sent malformed
/// data.
pub fn guest_fault(error: io::Error) -> Error {
    error.downcast::<Error>().unwrap_or_else(|error| malformed(&error))
}

pub fn malformed(what: &dyn std::fmt::Display) -> Error {
    Code::GuestFailed.because(format!("the guest sent something malformed: {what}"))
}

/// Hashes and stores the next `size` bytes of the stream. If they or `name` hold a secret, it skips
/// them and returns `None`.
pub fn store_content(
    batch: &mut Batch<'_>,
    stream: &mut impl Read,
    (name, size): (&[u8], u64),
    masker: &Masker,
) -> Result<Option<Digest>> {
    let mut content = Screened {
        source: stream.take(size),
        search: masker.stream(),
        has_secret: masker.finds(name),
    };
    let stored = (!content.has_secret).then(|| batch.put_blob(&mut content, size));
    match stored.filter(|_| !content.has_secret) {
        None => match io::copy(&mut content.source, &mut io::sink()).map_err(guest_fault)? {
            _ if content.source.limit() > 0 => Err(malformed(&"a file is cut short")),
            _ => Ok(None),
        },
        Some(Err(hotcell_store::Error::Io { cause, .. }))
            if cause.kind() == io::ErrorKind::UnexpectedEof =>
        {
            Err(malformed(&"a file is cut short"))
        }
        Some(stored) => Ok(Some(stored?)),
    }
}

/// Fails at the read that would complete a secret, so that the store never gets it.
struct Screened<R> {
    source: R,
    search: MaskStream,
    has_secret: bool,
}

impl<R: Read> Read for Screened<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.has_secret |= self.search.finds_in(&buffer[..length]);
        if self.has_secret { Err(io::ErrorKind::PermissionDenied.into()) } else { Ok(length) }
    }
}
