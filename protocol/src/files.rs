//! Files in a running guest. Paths are absolute, or relative to the workspace.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// For the names and values of one file's metadata together. They fit one block of ext4.
pub const MAX_METADATA_BYTES: usize = 3000;

/// What a client has noted on a file.
pub type Metadata = BTreeMap<String, String>;

/// With what ext4 takes for each entry.
pub fn metadata_bytes(metadata: &Metadata) -> usize {
    metadata.iter().map(|(name, value)| name.len() + value.len() + 32).sum()
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileRequest {
    /// Whose permissions apply, and who owns what is made.
    pub user: String,
    /// In a microVM, root's permissions apply instead.
    pub is_privileged: bool,
    pub path: Vec<u8>,
    pub operation: FileOperation,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileOperation {
    /// Describes the path itself, even if it is a symlink.
    Stat,
    /// Entries whose names sort after `after`: fewer than `limit` if they would not fit a frame.
    List {
        after: Vec<u8>,
        limit: u32,
    },
    /// Streams a regular file on `Main`.
    Read,
    /// Takes the content as `Input`. The file appears, whole, once that has ended.
    Write {
        mode: Option<u32>,
    },
    MakeDirectory,
    Symlink {
        target: Vec<u8>,
    },
    Move {
        to: Vec<u8>,
    },
    Remove {
        recursive: bool,
    },
    /// Streams [`FileEvent`] records on `Main` until it is released.
    Watch {
        recursive: bool,
    },
    /// Copies a file, or what is in a directory.
    Copy {
        to: Vec<u8>,
    },
    /// Like `Write`, but into the file that is there, also through a symlink.
    Overwrite {
        metadata: Metadata,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: Vec<u8>,
    /// With the bits of the file's type.
    pub mode: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub modified_unix_ms: i64,
    pub symlink_target: Option<Vec<u8>>,
    /// Of what a symlink leads to, if that is there.
    pub target_mode: Option<u32>,
    /// The names of `uid` and `gid`, or their digits.
    pub owner: String,
    pub group: String,
    pub metadata: Metadata,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileFault {
    NotFound,
    Denied,
    /// The path is there, but in a state that does not allow this.
    Conflict,
    NoRoom,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileEvent {
    pub kind: FileEventKind,
    /// Relative to the watched directory.
    pub path: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileEventKind {
    /// The first event: later changes are seen.
    Watching,
    Created,
    Written,
    /// Its mode, owner or times.
    AttributesChanged,
    MovedAway,
    Removed,
    /// Events were lost, because they came faster than they were read.
    Overflow,
}
