//! Requests and replies. Postcard numbers variants and fields by position, so any change but
//! a new last variant is a new protocol version.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::files::{FileFault, FileInfo, FileRequest};
use crate::{OuterIgnoreRules, RequestId};

pub const SIGKILL: u8 = 9;

/// The agent starts requests in the order of their ids.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// Renews what clones of a snapshot share, and mounts the workspace.
    Claim(Box<Claim>),
    /// Streams stdout on `Main` and stderr on `Stderr`, and replies with the [`Exit`].
    Exec(Command),
    /// Replies once a command's stdin, or a file that is being written, has taken the bytes. With
    /// the `offset` of their first, none is taken twice.
    Input {
        exec: RequestId,
        offset: Option<u64>,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        end: bool,
    },
    /// Signals a command's process group. [`SIGKILL`] reaches all its descendants.
    Signal {
        exec: RequestId,
        signal: u8,
    },
    Resize {
        exec: RequestId,
        size: TerminalSize,
    },
    File(FileRequest),
    /// Streams each file that is closed in `/artifacts`, until `Finish`. Past `max_bytes`, files
    /// wait for the end, where the host allows as much again.
    WatchArtifacts {
        max_bytes: u64,
    },
    /// Kills every process and sends the last artifacts; `sync` also flushes the drives.
    Finish {
        sync: bool,
    },
    /// Streams the workspace's changes: see [`crate::export`]. Commands are frozen, and later
    /// requests wait, until it is done.
    Export(ExportOptions),
    /// Kills every process, and makes the workspace its base again.
    Reset,
    /// Unmounts the workspace and closes its drives.
    Unmount,
    /// Freezes every command and flushes the drives, for a snapshot. It holds until `Thaw`, and
    /// no timeout runs meanwhile.
    Freeze,
    /// Renews what a snapshot has made stale, and lets the commands go on.
    Thaw(Renewal),
    /// Streams what has changed outside the workspace, as an OCI layer.
    ExportRoot,
    /// Connects to a TCP port on the guest's loopback. The end of `Stderr` says that it has; then
    /// `Input` goes to the socket, and `Main` comes from it.
    Connect {
        port: u16,
    },
    /// Streams what processes do, until `Finish`: see [`crate::report`].
    Observe,
    /// Streams all that a cache of the claim holds as a tar archive, or nothing if it is unchanged.
    ExportCache {
        index: u8,
    },
    /// A container's `Claim`. The host has made the mounts, those of the secrets too.
    Enter(Equipment),
    /// After a rehearsal: unmounts all but the workspace drive, and empties that for the next claim.
    StandBy,
    /// After `StandBy`: mounts the workspace on this repository, which the next claim must name.
    Expect(DriveIdentity),
    /// Right after an `Exec`: replies with the id of its process, or `Done` if it has none.
    Pid {
        exec: RequestId,
    },
    /// Replies with the home directory of this user.
    Home(String),
    Usage,
    /// Kills every process, and leaves the files.
    KillAll,
    /// From now on, what a microVM syncs reaches the host's disk.
    MakeDurable,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    pub entropy: [u8; 32],
    /// `None` for a guest that is no new clone.
    pub boot_id: Option<String>,
    pub unix_time: Duration,
}

/// The guest's drives, in the order in which a VM gets them: `/dev/vda`, `/dev/vdb` and so on.
/// A snapshot fixes the set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Root,
    Scratch,
    Repository,
    Delta,
    FirstCache,
    SecondCache,
    Workspace,
    /// What the steps of a template have changed, as an overlay layer on `Root`.
    Steps,
}

impl Slot {
    pub const ALL: [Self; 8] = [
        Self::Root,
        Self::Scratch,
        Self::Repository,
        Self::Delta,
        Self::FirstCache,
        Self::SecondCache,
        Self::Workspace,
        Self::Steps,
    ];

    pub const CACHES: [Self; 2] = [Self::FirstCache, Self::SecondCache];

    pub fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::Scratch => "scratch",
            Self::Repository => "repository",
            Self::Delta => "delta",
            Self::FirstCache => "cache1",
            Self::SecondCache => "cache2",
            Self::Workspace => "workspace",
            Self::Steps => "steps",
        }
    }

    pub fn is_writable(self) -> bool {
        matches!(self, Self::Scratch | Self::Workspace)
    }

    pub fn device(self) -> String {
        format!("/dev/vd{}", char::from(b'a' + self as u8))
    }
}

/// How the guest knows that a slot holds the new drive and no longer the old one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriveIdentity {
    pub bytes: u64,
    pub uuid: [u8; 16],
}

impl DriveIdentity {
    /// Where ext4 keeps its UUID.
    pub const UUID_OFFSET: u64 = 1024 + 0x68;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub renewal: Renewal,
    pub repository: DriveIdentity,
    pub delta: Option<DriveIdentity>,
    pub workspace: DriveIdentity,
    pub access: Access,
    /// Only a guest that has it gets a route to the proxy.
    pub equipment: Option<Equipment>,
}

/// What a claim gives commands besides the workspace.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Equipment {
    /// In the order of [`Slot::CACHES`].
    pub caches: Vec<CacheMount>,
    /// The names and contents of the files in [`crate::SECRETS_DIR`].
    pub secrets: Vec<(String, Vec<u8>)>,
    /// For every command.
    pub variables: Vec<(String, String)>,
    /// A certificate for TLS clients to trust, in PEM.
    pub authority: Option<String>,
}

impl std::fmt::Debug for Equipment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Equipment").field("caches", &self.caches).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CacheMount {
    /// Absolute.
    pub path: String,
    /// Without one, it starts empty.
    pub drive: Option<DriveIdentity>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadWrite,
    ReadOnly,
    /// The workspace drive comes from another VM: mount it for `Export` alone.
    Inspect,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<Vec<u8>>,
    pub env: Vec<(Vec<u8>, Vec<u8>)>,
    /// Absolute, or relative to the workspace.
    pub directory: Vec<u8>,
    /// A name or `UID[:GID]`.
    pub user: String,
    /// Whether `Input` will follow. If not, stdin is `/dev/null`.
    pub stdin: bool,
    /// With a terminal, all output is on `Main`, and `Input` may always follow.
    pub terminal: Option<TerminalSize>,
    pub timeout: Option<Duration>,
    /// Whether what it started may live on after it has exited by itself.
    pub leave_descendants: bool,
    pub max_processes: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ExportOptions {
    pub include_ignored: bool,
    pub outer_rules: OuterIgnoreRules,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Exited(Exit),
    /// The request was wrong, such as an unknown user. The guest is well.
    Refused(String),
    /// The agent could not do it.
    Failed(String),
    Files {
        entries: Vec<FileInfo>,
        has_more: bool,
    },
    FileFailed(FileFault, String),
    /// The host has failed a write to a drive, so what the guest holds cannot be trusted.
    DriveFailed,
    Pid(u32),
    Home(String),
    Usage(Usage),
}

/// Of the whole guest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Since it booted, over all its CPUs.
    pub busy_ticks: u64,
    pub all_ticks: u64,
    pub memory_bytes: u64,
    pub used_memory_bytes: u64,
    pub cached_bytes: u64,
    /// Of the root filesystem.
    pub disk_bytes: u64,
    pub used_disk_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub status: Status,
    pub timed_out: bool,
    /// The kernel killed one of the command's processes for lack of memory.
    pub out_of_memory: bool,
    pub hit_process_limit: bool,
    pub workspace_full: bool,
    pub root_full: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Code(u8),
    Signal(u8),
}
