//! Reads the start of a patch or of an output stream.

use std::io::{self, Read};

pub const MAX_PATCH_BYTES: usize = 1 << 20;
pub const MAX_OUTPUT_BYTES: usize = 64 << 10;

pub struct Excerpt {
    pub text: String,
    pub is_truncated: bool,
}

impl Excerpt {
    /// Reads up to `limit` bytes. A longer text is cut at whitespace, because half a credential
    /// would no longer match the patterns that mask it.
    pub fn of(source: Option<impl Read>, limit: usize) -> io::Result<Self> {
        let mut bytes = Vec::new();
        source.map(|source| source.take(limit as u64 + 1).read_to_end(&mut bytes)).transpose()?;
        let is_truncated = bytes.len() > limit;
        if is_truncated {
            bytes.truncate(bytes.iter().rposition(u8::is_ascii_whitespace).unwrap_or(0));
        }
        Ok(Self { text: String::from_utf8_lossy(&bytes).into_owned(), is_truncated })
    }
}
