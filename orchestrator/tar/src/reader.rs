//! Walks an archive from header to header.

use std::io::{self, Read, Seek};

use tar::Header;

use crate::entry::{Entry, Extensions, unsigned};
use crate::pax::Pax;
use crate::{BLOCK_BYTES, Error, Result, sparse};

const MAX_EXTENSIONS: usize = 16;

/// Gives entries through [`Reader::next_entry`], and the bytes after each through [`Read`]. Tools
/// disagree on whether anything but a file has content, so the caller reads or skips that itself.
pub struct Reader<R> {
    input: R,
    position: u64,
    max_extension_bytes: u64,
    has_end_marker: bool,
}

impl<R: Read> Reader<R> {
    /// `max_extension_bytes` limits each long name, pax header and sparse map in an entry's headers.
    pub fn new(input: R, max_extension_bytes: u64) -> Self {
        Self { input, position: 0, max_extension_bytes, has_end_marker: false }
    }

    /// Returns `None` at the archive's end marker, or if the input ends between two entries.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut extensions = Extensions::default();
        for _ in 0..=MAX_EXTENSIONS {
            let Some(header) = self.header()? else {
                return match extensions {
                    Extensions { pax: None, path: None, target: None, .. } => Ok(None),
                    _ => Err(Error::Truncated),
                };
            };
            match header.as_old().linkflag {
                [b'x'] => extensions.pax = Some(Pax::parse(self.extension(&header)?)?),
                [b'L'] => extensions.path = Some(until_nul(self.extension(&header)?)),
                [b'K'] => extensions.target = Some(until_nul(self.extension(&header)?)),
                // Container runtimes ignore global pax headers too.
                [b'g'] => drop(self.extension(&header)?),
                [flag] => {
                    if flag == b'S' {
                        let limit = self.max_extension_bytes;
                        extensions.gnu_sparse = Some(sparse::read_gnu_map(&header, self, limit)?);
                    }
                    return Ok(Some(Entry::new(header, extensions)));
                }
            }
        }
        Err(Error::Malformed("an entry has too many extended headers"))
    }

    /// Whether the archive ended with a block of zeros. Without one, entries may be missing.
    pub fn has_end_marker(&self) -> bool {
        self.has_end_marker
    }

    /// How many bytes of the input have been read or skipped.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn input(&self) -> &R {
        &self.input
    }

    pub fn into_input(self) -> R {
        self.input
    }

    fn header(&mut self) -> Result<Option<Header>> {
        let padding = self.position.wrapping_neg() as usize % BLOCK_BYTES;
        self.fill(&mut [0; BLOCK_BYTES][..padding])?;
        let mut block = [0; BLOCK_BYTES];
        let is_whole = self.fill(&mut block)? == BLOCK_BYTES;
        if block == [0; BLOCK_BYTES] {
            self.has_end_marker = is_whole;
            return Ok(None);
        } else if !is_whole {
            return Err(Error::Truncated);
        }
        let header = Header::from_byte_slice(&block).clone();
        // The checksum counts its own field as spaces.
        block[148..156].fill(b' ');
        if header.cksum().ok() != Some(block.iter().copied().map(u32::from).sum()) {
            return Err(Error::Malformed(
                "a header has a wrong checksum, or this is no tar archive",
            ));
        }
        Ok(Some(header))
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size = unsigned(&header.as_old().size)?;
        if size > self.max_extension_bytes {
            return Err(Error::HeaderTooLarge);
        }
        let mut bytes = vec![0; size as usize];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads less than `buffer` holds only at the end of the input.
    fn fill(&mut self, mut buffer: &mut [u8]) -> Result<usize> {
        Ok(io::copy(&mut self.take(buffer.len() as u64), &mut buffer)? as usize)
    }
}

impl<R: Seek> Reader<R> {
    /// Skips content without reading it.
    pub fn seek_past(&mut self, bytes: u64) -> Result<()> {
        let step = i64::try_from(bytes).or(Err(Error::Truncated))?;
        self.input.seek_relative(step)?;
        self.position += bytes;
        Ok(())
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.position += length as u64;
        Ok(length)
    }
}

fn until_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
    bytes
}
