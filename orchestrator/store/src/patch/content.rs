//! The content of one side of a file pair. It is held in memory if it may be text, and otherwise
//! streamed from the store.

use std::io::{self, Write};

use sha1::{Digest, Sha1};
use sha2::Sha256;

use super::{ObjectFormat, writing};
use crate::{IoContext, Item, Result, Store};

/// Larger files count as binary, because a line diff holds both sides in memory.
pub const MAX_TEXT_BYTES: u64 = 8 << 20;
/// How far git looks for the NUL that makes a file binary.
const SNIFFED_BYTES: usize = 8000;

pub(crate) fn is_text(bytes: &[u8]) -> bool {
    !bytes[..bytes.len().min(SNIFFED_BYTES)].contains(&0)
}

pub(super) enum Content {
    Absent,
    Loaded(Vec<u8>),
    Large(Item),
}

impl Content {
    pub fn load(store: &Store, side: Option<Item>) -> Result<Self> {
        match side {
            None => Ok(Self::Absent),
            Some(item) if item.size > MAX_TEXT_BYTES => Ok(Self::Large(item)),
            Some(item) => {
                let mut bytes = Vec::with_capacity(item.size as usize);
                store.copy_blob(item.digest, &mut bytes)?;
                Ok(Self::Loaded(bytes))
            }
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Absent => 0,
            Self::Loaded(bytes) => bytes.len() as u64,
            Self::Large(item) => item.size,
        }
    }

    /// Returns the content as text, or `None` if it is binary.
    pub fn text(&self) -> Option<&[u8]> {
        match self {
            Self::Absent => Some(&[]),
            Self::Loaded(bytes) if is_text(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn copy_to(&self, store: &Store, target: &mut impl Write) -> Result<()> {
        match self {
            Self::Absent => Ok(()),
            Self::Loaded(bytes) => target.write_all(bytes).cannot(writing),
            Self::Large(item) => store.copy_blob(item.digest, target),
        }
    }

    /// Returns git's object id for the blob. This reads all of it, so damage is found before any of
    /// it is written to the patch.
    pub fn git_id(&self, store: &Store, format: ObjectFormat) -> Result<String> {
        match format {
            ObjectFormat::Sha1 => self.hash::<Sha1>(store),
            ObjectFormat::Sha256 => self.hash::<Sha256>(store),
        }
    }

    fn hash<D: Digest>(&self, store: &Store) -> Result<String> {
        if matches!(self, Self::Absent) {
            return Ok("00".repeat(<D as Digest>::output_size()));
        }
        let mut hasher = HashWriter(D::new_with_prefix(format!("blob {}\0", self.size())));
        self.copy_to(store, &mut hasher)?;
        Ok(hasher.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

struct HashWriter<D>(D);

impl<D: Digest> Write for HashWriter<D> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
