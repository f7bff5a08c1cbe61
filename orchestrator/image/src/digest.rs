//! The digests that name an image's parts.

use std::fmt;
use std::str::FromStr;

use ring::digest::{Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::{FetchError, escaped};

/// `sha256:` or `sha512:` and lower-case hex, so it is safe in a path, a URL and a message.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn sha256(bytes: &[u8]) -> Self {
        Hasher::sha256().digest_of(bytes)
    }

    /// Returns a hasher for this digest's algorithm.
    pub(crate) fn hasher(&self) -> Hasher {
        Hasher(Context::new(if self.0.starts_with("sha512") { &SHA512 } else { &SHA256 }))
    }
}

impl FromStr for Digest {
    type Err = FetchError;

    fn from_str(text: &str) -> Result<Self, FetchError> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':').map(|(algorithm, hex)| (algorithm, hex.len(), is_hex(hex))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text.to_owned())),
            _ => Err(FetchError::BadDigest(escaped(text))),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = FetchError;

    fn try_from(text: String) -> Result<Self, FetchError> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub struct Hasher(Context);

impl Hasher {
    pub fn sha256() -> Self {
        Self(Context::new(&SHA256))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn digest_of(mut self, bytes: &[u8]) -> Digest {
        self.update(bytes);
        self.finish()
    }

    pub fn digest_of_reader(mut self, mut content: impl std::io::Read) -> std::io::Result<Digest> {
        let mut buffer = vec![0; 128 << 10];
        loop {
            match content.read(&mut buffer)? {
                0 => return Ok(self.finish()),
                length => self.update(&buffer[..length]),
            }
        }
    }

    pub fn finish(self) -> Digest {
        let algorithm = if self.0.algorithm() == &SHA512 { "sha512" } else { "sha256" };
        let hash = self.0.finish();
        let hex: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Digest(format!("{algorithm}:{hex}"))
    }
}
