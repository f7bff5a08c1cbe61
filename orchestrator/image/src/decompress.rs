//! Decompresses an archive by its first bytes, as tar and Docker do.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::GzDecoder;

const BLOCK_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 128 << 10;
const MAX_XZ_MEMORY_KIB: u32 = 1 << 20;

/// Decodes gzip, bzip2, xz and zstd, and passes anything else on. It reads `source` once from start
/// to end, so that may be a pipe.
pub fn decompress<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    (&mut source).take(BLOCK_BYTES).read_to_end(&mut head)?;
    let packed = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(head.clone()).chain(source));
    Ok(match head[..] {
        // A plain archive starts with a file's name, which could look like any magic.
        _ if head.get(257..262) == Some(b"ustar") => Box::new(packed),
        [0x1f, 0x8b, ..] => Box::new(GzipMembers(Some(GzDecoder::new(packed)))),
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(packed, true, MAX_XZ_MEMORY_KIB))
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(packed)?)
        }
        _ => Box::new(packed),
    })
}

/// Decodes concatenated gzip members. Unlike `MultiGzDecoder`, it accepts the zeros that BSD tar
/// pads its output with.
struct GzipMembers<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for GzipMembers<R> {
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
