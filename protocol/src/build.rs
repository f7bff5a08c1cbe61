//! Requests that only a build's guest takes. Such a guest has no workspace, and runs many steps.

use serde::{Deserialize, Serialize};

/// The agent has this variable in a build's guest.
pub const VARIABLE: &str = "HOTCELL_BUILD";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum BuildRequest {
    /// Extracts the archive that arrives as `Input`, as `COPY` would. Only its file or directory
    /// `from` is copied.
    Extract { from: String, to: String, chown: Option<String>, chmod: Option<String> },
    /// Streams an archive of the selected files.
    Pack(Selection),
    /// Makes a directory and its parents. The new ones belong to `user`.
    MakeDirectory { path: String, user: String },
    /// Moves aside whatever is at `path`, until `EndStep`.
    Cover { path: String, with: Cover },
    /// Undoes each `Cover`, and discards what was put there. No command may still run.
    EndStep,
    /// Streams what has changed in a microVM's root since the last such request, as an OCI layer.
    ExportChanges,
    /// Streams a directory of the root as an export on an empty base: see [`crate::export`].
    ExportTree { path: String },
    /// Replies with the ids of `USER[:GROUP]`.
    FindUser(String),
}

/// The sources of a `COPY`, with its options.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub paths: Vec<String>,
    pub exclude: Vec<String>,
    pub parents: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Cover {
    /// An `Extract` follows.
    Nothing,
    Directory(Ownership),
    /// A file that stays in memory.
    Secret(Vec<u8>, Ownership),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
}

impl std::fmt::Debug for BuildRequest {
    /// Shows no field, since one can be a secret.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::mem::discriminant(self).fmt(f)
    }
}
