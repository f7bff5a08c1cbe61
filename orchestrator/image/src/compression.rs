//! The compression formats of layers.

use std::fs::File;
use std::io::{self, BufReader, Read};

use serde::{Deserialize, Serialize};

use crate::file_range::FileRange;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Detects the format from the first bytes, because archives give no media type and some images
    /// give a wrong one.
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let mut start = Vec::new();
        FileRange::new(file, 0, 4).read_to_end(&mut start)?;
        Ok(match start[..] {
            [0x1f, 0x8b, 0x08, _] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Self::Zstd,
            _ => Self::None,
        })
    }

    /// Reads all of `file`, through every gzip member or zstd frame.
    pub(crate) fn decode(self, file: &File) -> io::Result<Box<dyn Read + '_>> {
        let packed = BufReader::with_capacity(128 << 10, FileRange::new(file, 0, u64::MAX));
        Ok(match self {
            Self::None => Box::new(packed),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            // By default it refuses a window above 128 MiB, which bounds its memory.
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(packed)?),
        })
    }
}
