//! Reads a range of a file without using the file position, which duplicates of the descriptor
//! share.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

pub struct FileRange<'a> {
    file: &'a File,
    offset: u64,
    left: u64,
}

impl<'a> FileRange<'a> {
    pub fn new(file: &'a File, offset: u64, size: u64) -> Self {
        Self { file, offset, left: size }
    }
}

impl Read for FileRange<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.left.min(buffer.len() as u64) as usize;
        let read = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += read as u64;
        self.left -= read as u64;
        Ok(read)
    }
}
