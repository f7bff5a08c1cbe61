//! What the host and the agent of a container agree on.

use std::ops::Range;

/// The agent's one argument: it is the first process of a container, or only holds its namespaces.
pub const UNDER_RUNC: &str = "container";
pub const UNDER_RUNSC: &str = "gvisor";
pub const HOLD: &str = "hold";

/// No command can enter it.
pub const LINK_DIR: &str = "/run/hotcell";
/// In that directory: the agent, and the socket on which the host listens.
pub const AGENT_FILE: &str = "agent";
pub const SOCKET_FILE: &str = "host.sock";

/// How many uids and gids a container has. They are those of users, then tags, then the last.
pub const IDS: u32 = 1 << 17;
pub const USERS: Range<u32> = 0..1 << 16;
/// Groups that tell the processes of one command from those of another.
pub const TAGS: Range<u32> = USERS.end..LINK_OWNER;
pub const LINK_OWNER: u32 = IDS - 1;
