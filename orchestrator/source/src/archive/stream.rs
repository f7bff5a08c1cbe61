//! The bytes of a tar archive, decompressed if need be.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use flate2::bufread::GzDecoder;

use crate::error::{Error, Result, show};

const BLOCK_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 128 << 10;
const GZIP: &[u8] = b"\x1f\x8b";
const OTHER_FORMATS: [(&[u8], &str); 5] = [
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"\xfd7zXZ\0", "xz"),
    (b"BZh", "bzip2"),
    (b"PK\x03\x04", "zip"),
    (b"PK\x05\x06", "zip"),
];

/// Reads `path` once from start to end, so that it may be a pipe.
pub(super) fn open(path: &Path) -> Result<Box<dyn Read>> {
    let failed = |cause| Error::unreadable(path, cause);
    let mut file = File::open(path).map_err(failed)?;
    let mut head = Vec::new();
    (&mut file).take(BLOCK_BYTES).read_to_end(&mut head).map_err(failed)?;
    // A plain archive starts with a file's name, which could look like any magic.
    let is_plain = head.get(257..262) == Some(b"ustar");
    let starts_with = |magic| !is_plain && head.starts_with(magic);
    if let Some((_, format)) = OTHER_FORMATS.iter().find(|(magic, _)| starts_with(magic)) {
        return Err(Error::Invalid(format!(
            "\"{}\" is a {format} file, and only plain and gzipped tar archives are read; \
             convert it, or unpack it and name the directory",
            show(path)
        )));
    }
    let is_gzip = starts_with(GZIP);
    let bytes = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(head).chain(file));
    Ok(if is_gzip { Box::new(Members(Some(GzDecoder::new(bytes)))) } else { Box::new(bytes) })
}

/// Decodes concatenated gzip members. Unlike `MultiGzDecoder`, it accepts the zeros that BSD tar
/// pads its output with.
struct Members<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let more = member.get_mut().fill_buf()?.first().is_some_and(|&byte| byte != 0);
            self.0 = self.0.take().filter(|_| more).map(|done| GzDecoder::new(done.into_inner()));
        }
        Ok(0)
    }
}
