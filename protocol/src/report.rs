//! The records of the `Observe` stream, which are framed as in [`crate::export`].

use serde::{Deserialize, Serialize};

/// A path, or a command's arguments taken together, is truncated to this many bytes.
pub const MAX_TEXT_BYTES: usize = 4096;
pub const MAX_ARGUMENTS: usize = 256;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The report's sequence number, which starts at 1 in each stream.
    pub number: u64,
    pub unix_ms: u64,
    pub pid: Option<u32>,
    pub program: Option<Vec<u8>>,
    pub observation: Observation,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Observation {
    /// An entry of the mount table at the time when the command starts.
    Mounted {
        path: Vec<u8>,
        description: String,
    },
    /// A mount system call. `errno` is 0 if it succeeded.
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
    /// A process exited. The status is 128 + N if signal N killed it.
    Exit {
        status: u8,
    },
    /// The process was still running when its command exited.
    Outlived,
    Read {
        path: Vec<u8>,
    },
    Wrote {
        path: Vec<u8>,
    },
    /// A change in the root overlay that was found at the end, and that no open had reported.
    Changed {
        path: Vec<u8>,
        is_deleted: bool,
    },
    /// Access to a path was denied, by its permissions or by a read-only filesystem.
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
    /// A process named one of the paths of [`crate::watched`], exactly as it is here.
    LookedUp {
        path: Vec<u8>,
    },
    ReadDecoy {
        path: Vec<u8>,
    },
    /// A process connected a socket to an address outside the guest.
    Dialed {
        port: u16,
    },
    /// The next report is of a process that has started no program. `parent` is the nearest ancestor
    /// that has.
    Forked {
        parent: u32,
    },
}
