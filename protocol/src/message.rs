//! Requests and replies. Postcard numbers variants and fields by position, so any change but
//! a new last variant is a new protocol version.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::build::BuildRequest;
use crate::files::{FileFault, FileInfo, FileRequest};
use crate::{OuterIgnoreRules, RequestId, TreePath};

pub const SIGKILL: u8 = 9;

/// A request from the host. The agent starts requests in the order of their ids.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// Renews the clock, entropy and boot id that clones of a snapshot share, and mounts the
    /// workspace.
    Claim(Box<Claim>),
    /// Streams stdout on `Main` and stderr on `Stderr`, and replies with the [`Exit`].
    Exec(Command),
    /// Sends bytes to a command's stdin or to a file being written, and replies once they are
    /// consumed. `offset` is the position of the first byte, and makes resending safe.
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
    /// Streams each file that is closed in `/artifacts`, until `Finish`. After `max_bytes`, files
    /// are sent only at the end, for which the host allows another `max_bytes`.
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
    /// Kills every process, and restores the workspace to its base.
    Reset,
    /// Unmounts the workspace and closes its drives.
    Unmount,
    /// Freezes every command and flushes the drives, for a snapshot. Commands and their timeouts
    /// stay stopped until `Thaw`.
    Freeze,
    /// Renews the clock, entropy and boot id after a snapshot, and resumes the commands.
    Thaw(Renewal),
    /// Streams what has changed outside the workspace, as an OCI layer. Commands are frozen meanwhile.
    ExportRoot,
    /// Connects to a TCP port on the guest's loopback. The guest signals success by ending the
    /// `Stderr` stream. Then `Input` is written to the socket, and `Main` carries what is read.
    Connect {
        port: u16,
    },
    /// Streams what processes do, until `Finish`: see [`crate::report`].
    Observe,
    /// Streams one of the claim's caches in full as a tar archive, or nothing if it is unchanged.
    ExportCache {
        index: u8,
    },
    /// Replaces `Claim` in a container, where the host has already made every mount, including that
    /// of the secrets. A build's guest, which has no workspace, gets this before each command.
    Enter(Provisions),
    /// Prepares a warmed-up guest for its claim: unmounts all but the workspace drive, and empties
    /// that drive.
    StandBy,
    /// Pre-mounts the workspace on this repository, after `StandBy`. The next claim must name the
    /// same repository.
    Premount(DriveIdentity),
    /// Replies with the pid of a recent `Exec`, or with `Done` if the command did not start.
    Pid {
        exec: RequestId,
    },
    /// Replies with the home directory of this user.
    Home(String),
    Usage,
    /// Kills every process, and leaves the files.
    KillAll,
    /// Makes every later `fsync` in a microVM wait for the host's disk.
    MakeDurable,
    /// Makes the next claim put the workspace at this path.
    PlaceWorkspace(String),
    Build(BuildRequest),
    /// Starts to note the pages that commands read. The root is read-only until `KeepWorkingSet`.
    RecordWorkingSet,
    /// Keeps up to this much of those pages and of the rest of their files in the page cache.
    KeepWorkingSet {
        max_bytes: u64,
    },
    /// Reads the noted pages, so that the host maps them. A claim ends it early.
    TouchWorkingSet,
    /// Like `Export`, for the workspace with its `.git`, or for a volume.
    ExportPart(ExportPart),
    /// Plants the decoys, and then does what `Observe` does. It also reports who reads a decoy, the
    /// writes of each process apart, and at the end every change in the workspace.
    ObserveWithDecoys(Decoys),
    /// Streams the files that are in `/artifacts` now, as `WatchArtifacts` would.
    ExportArtifacts {
        max_bytes: u64,
    },
    Service(ServiceRequest),
}

/// A request about the template's service. The agent keeps the end of its output, so that the output
/// outlasts snapshots and links.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ServiceRequest {
    /// Kills what is left of the service's last run, and starts a new one.
    Start(Command),
    /// Acts as an `Exec` of the last run, from the output that is kept on. With `is_recorded`, the
    /// host records the run as a command.
    Follow { is_recorded: bool },
    /// Replies with the pid of the last run, or with `Done` if the host has recorded its end.
    Find,
    /// Has every Python and Node.js process of the service reseed its random generators.
    Reseed,
}

/// Worthless files that look like a user's credentials.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Decoys {
    pub user: String,
    /// Each file's path in that user's home, and its content.
    pub files: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    pub entropy: [u8; 32],
    /// The new boot id, or `None` to keep the old one in a guest that is not a new clone.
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
    /// One of the drives for caches and volumes, by its index.
    Cache(u8),
    Workspace,
    /// What the steps of a template have changed, as an overlay layer on `Root`.
    Steps,
}

impl Slot {
    pub const ALL: [Self; 12] = [
        Self::Root,
        Self::Scratch,
        Self::Repository,
        Self::Delta,
        Self::Cache(0),
        Self::Cache(1),
        Self::Workspace,
        Self::Steps,
        Self::Cache(2),
        Self::Cache(3),
        Self::Cache(4),
        Self::Cache(5),
    ];

    pub const CACHES: [Self; 6] = [
        Self::Cache(0),
        Self::Cache(1),
        Self::Cache(2),
        Self::Cache(3),
        Self::Cache(4),
        Self::Cache(5),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::Scratch => "scratch",
            Self::Repository => "repository",
            Self::Delta => "delta",
            Self::Cache(index) => {
                ["cache1", "cache2", "cache3", "cache4", "cache5", "cache6"][usize::from(index)]
            }
            Self::Workspace => "workspace",
            Self::Steps => "steps",
        }
    }

    pub fn is_writable(self) -> bool {
        matches!(self, Self::Scratch | Self::Workspace)
    }

    pub fn device(self) -> String {
        let position = Self::ALL.iter().take_while(|slot| **slot != self).count();
        format!("/dev/vd{}", char::from(b'a' + position as u8))
    }
}

/// Identifies a drive, so that the guest can tell when the host's swap has taken effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DriveIdentity {
    pub bytes: u64,
    pub uuid: [u8; 16],
}

impl DriveIdentity {
    /// The offset of the UUID in an ext4 image.
    pub const UUID_OFFSET: u64 = 1024 + 0x68;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub renewal: Renewal,
    pub repository: DriveIdentity,
    pub delta: Option<DriveIdentity>,
    pub workspace: DriveIdentity,
    pub access: Access,
    /// The guest gets a route to the proxy only if this is set.
    pub provisions: Option<Provisions>,
}

/// What a claim provides to commands besides the workspace.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Provisions {
    /// The caches and then the volumes, in the order of [`Slot::CACHES`].
    pub caches: Vec<CacheMount>,
    /// The names and contents of the files in [`crate::SECRETS_DIR`].
    pub secrets: Vec<(String, Vec<u8>)>,
    /// Environment variables for every command.
    pub variables: Vec<(String, String)>,
    /// A CA certificate in PEM for TLS clients to trust.
    pub authority: Option<String>,
}

impl std::fmt::Debug for Provisions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Equipment").field("caches", &self.caches).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CacheMount {
    /// The absolute path of the mount point.
    pub path: String,
    /// The drive with the cache's content, or `None` for an empty cache.
    pub drive: Option<DriveIdentity>,
    /// Set for a volume, whose drive is laid out as a repository's is.
    pub volume: Option<Access>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadWrite,
    ReadOnly,
    /// The workspace drive comes from another VM, and is mounted only for `Export`.
    Inspect,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<Vec<u8>>,
    pub env: Vec<(Vec<u8>, Vec<u8>)>,
    /// The working directory, which is absolute or relative to the workspace.
    pub directory: Vec<u8>,
    /// The user to run as, by name or as `UID[:GID]`.
    pub user: String,
    /// Whether `Input` will follow. If not, stdin is `/dev/null`.
    pub stdin: bool,
    /// With a terminal, all output is on `Main`, and `Input` may always follow.
    pub terminal: Option<TerminalSize>,
    pub timeout: Option<Duration>,
    /// Whether the command's descendants may keep running after it exits on its own.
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
pub enum ExportPart {
    Workspace {
        options: ExportOptions,
        /// Paths that a sync has added. Like those of the base, they are never ignored.
        synced: Vec<TreePath>,
        /// Whether a second export follows, with the changes to the objects and references in `.git`.
        with_git: bool,
    },
    /// A volume, by its index in [`Provisions::caches`]. Its names are escaped by
    /// [`crate::escape_git_names`].
    Volume(u8),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Exited(Exit),
    /// The request was invalid, such as for an unknown user. The guest is still usable.
    Refused(String),
    /// The request was valid, but the agent failed to carry it out.
    Failed(String),
    Files {
        entries: Vec<FileInfo>,
        has_more: bool,
    },
    FileFailed(FileFault, String),
    /// A write to a drive failed on the host, so the guest's files cannot be trusted.
    DriveFailed,
    Pid(u32),
    Home(String),
    Usage(Usage),
    Ids {
        uid: u32,
        gid: u32,
    },
}

/// The resource usage of the whole guest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Ticks are counted since boot, and summed over all CPUs.
    pub busy_ticks: u64,
    pub all_ticks: u64,
    pub memory_bytes: u64,
    pub used_memory_bytes: u64,
    pub cached_bytes: u64,
    /// The disk figures are those of the root filesystem.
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
