//! The formats of the `Export` and `WatchArtifacts` streams.
//!
//! An export starts with a manifest of [`Entry`] records, parents first, closed by `End`. The
//! content of each `File` follows in the same order. The whole manifest comes first so that the
//! host can refuse an oversized diff before any content is sent. Artifacts are a series of
//! [`Artifact`] records.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{TreePath, frame};

const MAX_RECORD_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    /// If `fresh` is set, the directory keeps nothing of what the base had at this path.
    Directory {
        path: TreePath,
        fresh: bool,
    },
    File {
        path: TreePath,
        executable: bool,
        size: u64,
    },
    Symlink {
        path: TreePath,
        #[serde(with = "serde_bytes")]
        target: Vec<u8>,
    },
    /// A file or symlink of the base that moved with its directory. No content follows.
    Moved {
        path: TreePath,
        from: TreePath,
    },
    Deleted {
        path: TreePath,
    },
    /// A file that is left out because a tree cannot hold its kind. It still replaces what the base
    /// had at this path.
    Special {
        path: TreePath,
        kind: SpecialKind,
    },
    /// The totals of the ignored files at or below one top-level entry.
    Ignored {
        top: TreePath,
        files: u64,
        bytes: u64,
    },
    /// A path that is ignored only because of rules that the task wrote.
    HiddenByTask {
        path: TreePath,
    },
    End,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpecialKind {
    Socket,
    Fifo,
    Device,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Artifact {
    /// The file's content follows. If the size is past the limits, the stream ends instead.
    File { path: TreePath, size: u64 },
    /// The file was closed after the budget for closes had run out. Its final version is still sent
    /// when the task ends.
    Deferred { path: TreePath },
}

/// What the process that inflates git's objects writes, so that they can be searched for secrets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Inflated {
    /// Up to [`Inflated::MAX_BYTES`] more of the present file's content.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The file has been given whole, or with `None`, only in part.
    End(Option<TreePath>),
}

impl Inflated {
    pub const MAX_BYTES: usize = MAX_RECORD_BYTES / 2;
}

pub fn write_record(target: &mut impl Write, record: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(record, &mut bytes);
    target.write_all(&bytes)
}

/// Reads a record and returns it with its encoded length, or `None` at the end of the stream.
pub fn read_record<T: DeserializeOwned>(source: &mut impl Read) -> io::Result<Option<(T, usize)>> {
    let mut prefix = [0; 4];
    if source.read(&mut prefix[..1])? == 0 {
        return Ok(None);
    }
    source.read_exact(&mut prefix[1..])?;
    let length = frame::checked_length(prefix, MAX_RECORD_BYTES).map_err(io::Error::other)?;
    let mut bytes = vec![0; length];
    source.read_exact(&mut bytes)?;
    Ok(Some((frame::decode(&bytes).map_err(io::Error::other)?, length)))
}

/// Removes the first record from `buffer`, if all of it has arrived.
pub fn take_record<T: DeserializeOwned>(buffer: &mut VecDeque<u8>) -> io::Result<Option<T>> {
    match read_record(&mut &*buffer.make_contiguous()) {
        Ok(Some((record, length))) => {
            buffer.drain(..4 + length);
            Ok(Some(record))
        }
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(None),
    }
}

/// Sends exactly `size` bytes, as the record promised, even if the file has changed since.
pub fn write_content(target: &mut impl Write, file: impl Read, size: u64) -> io::Result<()> {
    io::copy(&mut file.chain(io::repeat(0)).take(size), target).map(drop)
}
