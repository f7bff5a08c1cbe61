//! Reads blobs from any source, bounded by their size and checked against their digest.

use std::io::Read;

use super::FetchError;
use crate::digest::Hasher;
use crate::{Digest, Limits};

const MAX_DOCUMENT_BYTES: u64 = 8 << 20;

/// A registry serves manifests and indexes apart from other blobs.
#[derive(Clone, Copy)]
pub enum BlobKind {
    Manifest,
    Other,
}

pub trait Blobs {
    fn open(&mut self, kind: BlobKind, digest: &Digest) -> Result<Box<dyn Read + '_>, FetchError>;
}

/// The digest and size that a blob must have.
pub struct Expected {
    pub digest: Option<Digest>,
    pub size: u64,
}

impl Expected {
    pub fn check(&self, what: &str, found: &Digest, size: u64) -> Result<(), FetchError> {
        if size != self.size {
            return Err(FetchError::WrongSize { what: what.to_owned(), expected: self.size });
        }
        self.digest.as_ref().map_or(Ok(()), |expected| check_digest(what, expected, found))
    }

    pub fn hasher(&self) -> Hasher {
        self.digest.as_ref().map_or_else(Hasher::sha256, Digest::hasher)
    }

    /// Reads at most one byte more than expected, which is enough to show that a blob is too long.
    pub fn bound(&self, blob: impl Read) -> impl Read {
        blob.take(self.size.saturating_add(1))
    }

    pub fn document(&self, what: &str, blob: impl Read) -> Result<Vec<u8>, FetchError> {
        let bytes = document(what, self.bound(blob))?;
        self.check(what, &self.hasher().digest_of(&bytes), bytes.len() as u64)?;
        Ok(bytes)
    }
}

pub fn check_digest(what: &str, expected: &Digest, found: &Digest) -> Result<(), FetchError> {
    if expected == found {
        return Ok(());
    }
    let (expected, found) = (expected.clone(), found.clone());
    Err(FetchError::WrongDigest { what: what.to_owned(), expected, found })
}

/// Reads a manifest or another small document into memory.
pub fn document(what: &str, blob: impl Read) -> Result<Vec<u8>, FetchError> {
    let mut bytes = Vec::new();
    let read = blob.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes);
    let size = read.map_err(|error| FetchError::read(what, &error))?;
    check_limit(what, size as u64, MAX_DOCUMENT_BYTES, "bytes")?;
    Ok(bytes)
}

/// Refuses an image that is too large to unpack, before anything is downloaded.
pub fn check_layer_sizes(sizes: impl ExactSizeIterator<Item = u64>) -> Result<(), FetchError> {
    let limits = Limits::default();
    check_limit("the image", sizes.len() as u64, limits.layers as u64, "layers")?;
    check_limit("the image", sizes.fold(0, u64::saturating_add), limits.bytes, "bytes")
}

pub fn check_limit(
    what: &str,
    amount: u64,
    limit: u64,
    unit: &'static str,
) -> Result<(), FetchError> {
    if amount > limit {
        return Err(FetchError::Limit { what: what.to_owned(), limit, unit });
    }
    Ok(())
}
