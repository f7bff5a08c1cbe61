//! Git's literal binary hunks: zlib, then lines of base 85.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::content::Content;
use super::writing;
use crate::{IoContext, Result, Store};

const BYTES_PER_LINE: usize = 52;
/// A line starts with the letter for the number of bytes that it holds.
const LENGTHS: &[u8; BYTES_PER_LINE] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

pub(super) fn write_literal(store: &Store, content: &Content, out: &mut impl Write) -> Result<()> {
    writeln!(out, "literal {}", content.size()).cannot(writing)?;
    let lines = Base85Lines { out, pending: Vec::new() };
    let mut encoder = ZlibEncoder::new(lines, Compression::fast());
    content.copy_to(store, &mut encoder)?;
    encoder.finish().and_then(Base85Lines::finish).cannot(writing)
}

struct Base85Lines<W> {
    out: W,
    pending: Vec<u8>,
}

impl<W: Write> Base85Lines<W> {
    fn finish(mut self) -> io::Result<()> {
        self.write_pending(self.pending.len())?;
        self.out.write_all(b"\n")
    }

    fn write_pending(&mut self, length: usize) -> io::Result<()> {
        let mut text = Vec::with_capacity(length * 4 / 3);
        for line in self.pending[..length].chunks(BYTES_PER_LINE) {
            text.push(LENGTHS[line.len() - 1]);
            for group in line.chunks(4) {
                let mut padded = [0; 4];
                padded[..group.len()].copy_from_slice(group);
                let value = u32::from_be_bytes(padded);
                let places = [85 * 85 * 85 * 85, 85 * 85 * 85, 85 * 85, 85, 1];
                text.extend(places.map(|place| DIGITS[(value / place % 85) as usize]));
            }
            text.push(b'\n');
        }
        self.pending.drain(..length);
        self.out.write_all(&text)
    }
}

impl<W: Write> Write for Base85Lines<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend_from_slice(bytes);
        self.write_pending(self.pending.len() / BYTES_PER_LINE * BYTES_PER_LINE)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
