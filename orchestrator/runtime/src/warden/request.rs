//! All that the daemon can ask of root. Each comment names the descriptors that go with the request.

use std::path::PathBuf;

use hotcell_api::Profile;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Makes Firecracker's device nodes in a directory: `[directory]`.
    MakeDevices,
    /// Opens the proxy's sockets in the network namespace of a guest's process, or of a thread of
    /// the daemon's.
    Listen {
        thread: i32,
    },
    /// Sets whether the proxy gets connections to bare addresses: `[socket map, listener]`.
    AcceptBareAddresses(bool),
    /// Hard-links a file of root's that anybody may read.
    Link {
        source: PathBuf,
        target: PathBuf,
    },
    /// Opens one of the files that the configuration names.
    Open(PathBuf),
    /// Mounts a container's drive: `[image]`.
    MountDrive {
        is_writable: bool,
    },
    /// Mounts a read-only drive once more, with a container's ids: `[mount, user namespace]`.
    ShareDrive,
    /// Lets a drive's flushes through to the host's disk: `[mount]`.
    EnableBarriers,
    /// Mounts an overlay: `[mount namespace, lower layers…]`, and then the upper and the work
    /// directory if it has those.
    MountOverlay {
        has_upper: bool,
        is_read_only: bool,
    },
    /// Reads the attributes that overlayfs keeps on a directory: `[directory]`.
    ReadMarks,
    CheckHost(Profile),
    /// Runs `hotcell setup` for an optional template.
    MakeTemplate(String),
    /// Ends every guest, and removes the home's cgroup and jails.
    RemoveJails,
    /// Removes the files that tell clients of this daemon.
    Withdraw,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub errno: Option<i32>,
    pub message: String,
}

/// What a request returns, encoded, beside any descriptors.
pub type Reply = Result<Vec<u8>, Failure>;
