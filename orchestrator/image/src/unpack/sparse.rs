//! Writes a file from its start and leaves holes for zeros, so that a bomb of zeros takes no disk
//! space.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

pub struct SparseWriter<'a> {
    file: &'a File,
    offset: u64,
}

impl<'a> SparseWriter<'a> {
    /// Empties `file`. The caller must set its length at the end, in case it ends with a hole.
    pub fn new(file: &'a File) -> io::Result<Self> {
        file.set_len(0)?;
        Ok(Self { file, offset: 0 })
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl Write for SparseWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const ZEROS: &[u8] = &[0; 4096];
        if !bytes.chunks(ZEROS.len()).all(|chunk| ZEROS.starts_with(chunk)) {
            self.file.write_all_at(bytes, self.offset)?;
        }
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
