//! A decompressed layer, of which every byte is counted and hashed.

use std::io::{ErrorKind, Read};

use super::LayerError;
use super::limits::within;
use crate::digest::Hasher;
use crate::{Digest, shown};

pub struct Stream<'a> {
    layer: Box<dyn Read + 'a>,
    diff_id: &'a Digest,
    hasher: Hasher,
    earlier_bytes: u64,
    position: u64,
    limit: u64,
}

impl<'a> Stream<'a> {
    /// `limit` also covers the `earlier_bytes` of the layers below.
    pub fn new(
        layer: Box<dyn Read + 'a>,
        diff_id: &'a Digest,
        earlier_bytes: u64,
        limit: u64,
    ) -> Self {
        Self { layer, diff_id, hasher: diff_id.hasher(), earlier_bytes, position: 0, limit }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Fails if so many more bytes would pass the limit.
    pub fn expect(&self, bytes: u64) -> Result<(), LayerError> {
        let total = (self.earlier_bytes + self.position).saturating_add(bytes);
        within(total, self.limit, "bytes once decompressed")
    }

    /// Gives less than `buffer` holds only at the end.
    pub fn fill(&mut self, buffer: &mut [u8]) -> Result<usize, LayerError> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.layer.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    ErrorKind::UnexpectedEof => return Err(LayerError::Truncated),
                    _ => return Err(LayerError::Unreadable(shown(error.to_string()))),
                },
            }
        }
        self.expect(filled as u64)?;
        self.position += filled as u64;
        self.hasher.update(&buffer[..filled]);
        Ok(filled)
    }

    pub fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), LayerError> {
        if self.fill(buffer)? == buffer.len() { Ok(()) } else { Err(LayerError::Truncated) }
    }

    /// Reads what follows the archive, checks the diff id, and gives the bytes of all layers so far.
    pub fn finish(mut self) -> Result<u64, LayerError> {
        let mut rest = vec![0; 32 << 10];
        while self.fill(&mut rest)? > 0 {}
        let found = self.hasher.finish();
        if found != *self.diff_id {
            return Err(LayerError::WrongDiffId { expected: self.diff_id.clone(), found });
        }
        Ok(self.earlier_bytes + self.position)
    }
}
