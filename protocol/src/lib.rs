//! The protocol between the host and the guest agent. `docs/protocol.md` describes the wire format.

pub mod container;
pub mod export;
pub mod files;
mod frame;
pub mod guest;
pub mod host;
mod ignore;
pub mod limits;
mod message;
pub mod network;
mod path;
pub mod report;
mod shared;

pub use frame::{Channel, LinkError, RequestId};
pub use ignore::{IgnoreFile, OuterIgnoreRules};
pub use message::*;
pub use path::{PathError, TreePath, check_name, escape, escape_start, is_git_dir};

/// The vsock port on which the agent listens.
pub const AGENT_PORT: u32 = 52;
/// The uid and gid of `user`, who owns the workspace.
pub const WORKSPACE_OWNER: u32 = 1000;
pub const WORKSPACE_DIR: &str = "/workspace";
pub const SECRETS_DIR: &str = "/run/secrets";
