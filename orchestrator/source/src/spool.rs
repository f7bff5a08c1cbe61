//! An unlinked temporary file for blobs whose source cannot be read a second time.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use hotcell_store::{Digest, Item, Kind};

use crate::error::{Error, Result};
use crate::objects::{Objects, Origin, hash_stream};

pub(crate) struct Spool(File);

impl Spool {
    /// Hands a blob to `write`, and fails unless it has this digest.
    pub fn send(
        &self,
        offset: u64,
        digest: Digest,
        size: u64,
        write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if hash_stream(ReadAt { file: &self.0, offset }, size, Error::Temporary, write)? == digest {
            return Ok(());
        }
        Err(Error::Temporary(io::Error::other("it changed while it was read")))
    }
}

pub(crate) struct SpoolWriter {
    spool: Arc<Spool>,
    /// Where the blob that is being written starts and ends.
    start: u64,
    end: u64,
    hasher: blake3::Hasher,
}

impl SpoolWriter {
    pub fn to(file: File) -> Self {
        Self { spool: Arc::new(Spool(file)), start: 0, end: 0, hasher: blake3::Hasher::new() }
    }

    /// The size so far of the blob that is being written.
    pub fn written(&self) -> u64 {
        self.end - self.start
    }

    /// Zeros become holes, so that a sparse file takes no room.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        const ZEROS: &[u8] = &[0; 4096];
        if bytes.chunks(ZEROS.len()).any(|chunk| !ZEROS.starts_with(chunk)) {
            self.spool.0.write_all_at(bytes, self.end).map_err(Error::Temporary)?;
        }
        self.hasher.update(bytes);
        self.end += bytes.len() as u64;
        Ok(())
    }

    /// Adds what was written since the last call as one blob. If it is a duplicate, its space is
    /// reused.
    pub fn finish_blob(&mut self, kind: Kind, objects: &mut Objects) -> Result<Item> {
        let item = Item { kind, size: self.written(), digest: self.hasher.finalize().into() };
        if objects.contains(item.digest) {
            self.end = self.start;
        }
        objects.add_blob(item, Origin::Spool { spool: self.spool.clone(), offset: self.start });
        self.spool.0.set_len(self.end).map_err(Error::Temporary)?;
        self.start = self.end;
        self.hasher.reset();
        Ok(item)
    }
}

/// Reads without using the file position, which threads would share.
struct ReadAt<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
