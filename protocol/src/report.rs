//! What flows in the stream of `Observe`, as records of [`crate::export`].

use serde::{Deserialize, Serialize};

/// The most of a path, and of a command's arguments together, that is reported.
pub const MAX_TEXT_BYTES: usize = 4096;
pub const MAX_ARGUMENTS: usize = 256;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Counts from 1 in each stream.
    pub number: u64,
    pub unix_ms: u64,
    pub pid: Option<u32>,
    pub program: Option<Vec<u8>>,
    pub seen: Seen,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Seen {
    /// A line of the mount table, as the command finds it.
    Mounted {
        path: Vec<u8>,
        description: String,
    },
    /// `errno` is 0 if it succeeded.
    MountCall {
        call: String,
        path: Vec<u8>,
        errno: u16,
    },
    Exec {
        parent: u32,
        uid: u32,
        argv: Vec<Vec<u8>>,
        is_cut: bool,
    },
    /// 128 + N for signal N.
    Exit {
        status: u8,
    },
    /// It still ran when its command had exited.
    Outlived,
    Read {
        path: Vec<u8>,
    },
    Wrote {
        path: Vec<u8>,
    },
    /// What the root overlay shows at the end, and no open has.
    Changed {
        path: Vec<u8>,
        is_deleted: bool,
    },
    /// For its permissions, or because its filesystem is read-only.
    Refused {
        path: Vec<u8>,
        is_read_only: bool,
    },
    /// The guest's kernel could not queue at least this many events.
    Lost {
        of_files: bool,
        count: u64,
    },
    /// A container's seccomp filter has refused a system call.
    Blocked {
        call: String,
    },
}
