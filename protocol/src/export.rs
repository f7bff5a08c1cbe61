//! What flows in the streams of `Export` and `WatchArtifacts`.
//!
//! An export is a manifest of [`Entry`] records, parents first, closed by `End`; then the content
//! of each `File`, in the same order. The whole manifest comes first so that the host can refuse
//! an oversized diff before any content moves. Artifacts are a series of [`Artifact`] records.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{TreePath, frame};

const MAX_RECORD_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    /// With `fresh`, it has nothing of what the base had at this path.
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
    /// Left out, because a tree cannot hold it. It still replaces what the base had there.
    Special {
        path: TreePath,
        kind: SpecialKind,
    },
    /// The ignored files at or below one entry of the root.
    Ignored {
        top: TreePath,
        files: u64,
        bytes: u64,
    },
    /// Ignored, but only because of rules that the task wrote.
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
    /// Its content follows, unless it is past the limits and so ends the stream.
    File { path: TreePath, size: u64 },
    /// A close of this file did not fit the allowance. What is there at the end is still sent.
    Deferred { path: TreePath },
}

pub fn write_record(target: &mut impl Write, record: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(record, &mut bytes);
    target.write_all(&bytes)
}

/// A record and its length on the wire, or `None` if the stream ends before one begins.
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

/// Takes a record off the front of `buffer`, if the whole of it has come.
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
