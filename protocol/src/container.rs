//! Constants that the host and a container's agent share.

use std::ops::Range;

/// The agent's only argument is one of these three. It either serves as the first process of a
/// container under runc or gVisor, or just keeps namespaces open.
pub const UNDER_RUNC: &str = "container";
pub const UNDER_RUNSC: &str = "gvisor";
pub const HOLD: &str = "hold";

/// The directory that links the agent to the host. No command can enter it.
pub const LINK_DIR: &str = "/run/hotcell";
/// The names in [`LINK_DIR`] of the agent's binary and of the socket on which the host listens.
pub const AGENT_FILE: &str = "agent";
pub const SOCKET_FILE: &str = "host.sock";

/// How many uids and gids a container has: [`USERS`], then [`TAGS`], then [`LINK_OWNER`].
pub const IDS: u32 = 1 << 17;
pub const USERS: Range<u32> = 0..1 << 16;
/// Supplementary groups that mark which command a process belongs to.
pub const TAGS: Range<u32> = USERS.end..LINK_OWNER;
pub const LINK_OWNER: u32 = IDS - 1;
