//! Requests for the files of a running guest. Paths are absolute, or relative to the workspace.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The limit on one file's metadata, names and values together, so that it fits one ext4 block.
pub const MAX_METADATA_BYTES: usize = 3000;

/// The key-value pairs that a client has attached to a file.
pub type Metadata = BTreeMap<String, String>;

/// Returns the size of `metadata`, including ext4's overhead for each entry.
pub fn metadata_bytes(metadata: &Metadata) -> usize {
    metadata.iter().map(|(name, value)| name.len() + value.len() + 32).sum()
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileRequest {
    /// The user whose permissions apply, and who owns new files.
    pub user: String,
    /// If set, a microVM applies root's permissions instead. A container ignores this.
    pub is_privileged: bool,
    pub path: Vec<u8>,
    pub operation: FileOperation,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileOperation {
    /// Describes the path itself, even if it is a symlink.
    Stat,
    /// Lists up to `limit` entries whose names sort after `after`, or fewer if a frame is full.
    List {
        after: Vec<u8>,
        limit: u32,
    },
    /// Streams a regular file on `Main`.
    Read,
    /// Writes the content that arrives as `Input`. The file appears only once the input has ended.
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
    /// Streams [`FileEvent`] records on `Main` until the request is released.
    Watch {
        recursive: bool,
    },
    /// No longer sent. It keeps its place, since the variants after it are numbered by position.
    Copy {
        to: Vec<u8>,
    },
    /// Like `Write`, but always writes in place, so an existing file keeps its inode.
    Overwrite {
        metadata: Metadata,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: Vec<u8>,
    /// The full `st_mode`, including the file type bits.
    pub mode: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub modified_unix_ms: i64,
    pub symlink_target: Option<Vec<u8>>,
    /// The mode of a symlink's target, if the target exists.
    pub target_mode: Option<u32>,
    /// The names of `uid` and `gid`, or their numbers if they have no names.
    pub owner: String,
    pub group: String,
    pub metadata: Metadata,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileFault {
    NotFound,
    Denied,
    /// The path's current state does not allow the operation.
    Conflict,
    NoRoom,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileEvent {
    pub kind: FileEventKind,
    /// The path, relative to the watched directory.
    pub path: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileEventKind {
    /// The first event of a stream. Every change after it is reported.
    Watching,
    Created,
    Written,
    /// The file's mode, owner or times changed.
    AttributesChanged,
    MovedAway,
    Removed,
    /// Events were lost, because they came faster than they were read.
    Overflow,
}
