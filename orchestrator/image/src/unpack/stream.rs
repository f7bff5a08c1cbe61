//! A decompressed layer, of which every byte is counted and hashed.

use std::io::{self, ErrorKind, Read};

use super::LayerError;
use super::limits::check_limit;
use crate::digest::Hasher;
use crate::{Digest, MAX_TAR_HEADER_BYTES, escaped};

pub struct Stream<'a> {
    layer: Box<dyn Read + 'a>,
    diff_id: &'a Digest,
    hasher: Hasher,
    earlier_bytes: u64,
    position: u64,
    limit: u64,
}

impl<'a> Stream<'a> {
    /// `limit` applies to this layer together with the `earlier_bytes` of the layers below it.
    pub fn new(
        layer: Box<dyn Read + 'a>,
        diff_id: &'a Digest,
        earlier_bytes: u64,
        limit: u64,
    ) -> Self {
        Self { layer, diff_id, hasher: diff_id.hasher(), earlier_bytes, position: 0, limit }
    }

    /// Fails if so many more bytes would pass the limit.
    pub fn expect(&self, bytes: u64) -> Result<(), LayerError> {
        let total = (self.earlier_bytes + self.position).saturating_add(bytes);
        check_limit(total, self.limit, "bytes once decompressed")
    }

    /// Reads the rest of the layer and checks its diff id. Returns the size of all layers so far.
    pub fn finish(mut self) -> Result<u64, LayerError> {
        io::copy(&mut self, &mut io::sink()).map_err(read_error)?;
        let found = self.hasher.finish();
        if found != *self.diff_id {
            return Err(LayerError::WrongDiffId { expected: self.diff_id.clone(), found });
        }
        Ok(self.earlier_bytes + self.position)
    }
}

impl Read for Stream<'_> {
    /// Passing the limit is an error with a [`LayerError`] inside, which [`read_error`] takes out.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.layer.read(buffer)?;
        self.expect(length as u64).map_err(io::Error::other)?;
        self.position += length as u64;
        self.hasher.update(&buffer[..length]);
        Ok(length)
    }
}

pub fn read_error(error: io::Error) -> LayerError {
    error.downcast().unwrap_or_else(|error| match error.kind() {
        ErrorKind::UnexpectedEof => LayerError::Truncated,
        _ => LayerError::Unreadable(escaped(error.to_string())),
    })
}

impl From<hotcell_tar::Error> for LayerError {
    fn from(error: hotcell_tar::Error) -> Self {
        match error {
            hotcell_tar::Error::Truncated => Self::Truncated,
            hotcell_tar::Error::Malformed(what) => Self::Malformed(what),
            hotcell_tar::Error::HeaderTooLarge => {
                Self::Limit { limit: MAX_TAR_HEADER_BYTES, of: "bytes in an extended header" }
            }
            hotcell_tar::Error::Io(error) => read_error(error),
        }
    }
}
