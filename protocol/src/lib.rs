//! The protocol between the host and the guest agent. `docs/protocol.md` describes the wire format.

pub mod build;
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
pub mod watched;

pub use frame::{Channel, LinkError, RequestId};
pub use ignore::{IgnoreFile, OuterIgnoreRules};
pub use message::*;
pub use path::{
    PathError, TreePath, check_name, escape, escape_git_names, escape_start, is_git_dir,
    unescape_git_names,
};

/// The vsock port on which the agent listens.
pub const AGENT_PORT: u32 = 52;
/// The uid and gid of `user`, as whom commands run unless their template names another.
pub const DEFAULT_UID: u32 = 1000;
/// Where the workspace is, unless a request or a template puts it elsewhere.
pub const WORKSPACE_DIR: &str = "/workspace";
pub const ARTIFACTS_DIR: &str = "/artifacts";
pub const SECRETS_DIR: &str = "/run/secrets";
/// The start of the paths of the files that make clients trust the brokers.
pub const BROKER_FILES: &str = "/run/broker-";
